"""The text of a port: its names, its tied weights, and how little it says."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_demo import transformer
from eshkol_import_onnx import backend
from eshkol_port import EshkolError
from onnx_graphs import node_count, stripped
from support.builder import Builder
from support.models import assert_round_trip, export, handwritten, normal, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")

WITHOUT_NAMES = """\
(module model
  (require eshkol/xla)
  (require eshkol/attention)
  (provide forward)

  (define (make-bias [n1 : (Tensor i64 [batch sequence])])
    (unsqueeze (* (- 1.0 (cast n1 f32)) -10000.0) [1 2]))

  (define (self-attention p
                          [x : (Tensor f32 [batch sequence 32])]
                          [bias : (Tensor f32 [batch 1 1 sequence])])
    (let* ([query (split-heads (linear x p.query) 4)]
           [key (split-heads (linear x p.key) 4)]
           [value (split-heads (linear x p.value) 4)])
      (linear (merge-heads (attention query key value :bias bias)) p.output)))

  (define (block p
                 [x : (Tensor f32 [batch sequence 32])]
                 [bias : (Tensor f32 [batch 1 1 sequence])])
    (let* ([x (layer-norm (+ x (self-attention p.attention x bias)) p.norm_1)]
           [hidden (gelu (linear x p.mlp.up))])
      (layer-norm (+ x (linear hidden p.mlp.down)) p.norm_2)))

  (define (forward p [n0 : (Tensor i64 [batch sequence])] [n1 : (Tensor i64 [batch sequence])])
    (let* ([bias (make-bias n1)]
           [embedding-2 (gather p.embedding_2.weight (arange sequence :dtype i64))]
           [x (+ (gather p.embedding_1.weight n0) embedding-2)]
           [x (fold (lambda (x layer) (block layer x bias)) x p.layers)])
      (linear (gather x 0 :axis 1) p.linear))))
"""


def test_a_transformer_without_names_gets_them_from_roles(rng):
    assert backend.prepare(stripped(transformer.build(rng))).model.source == WITHOUT_NAMES


def test_an_export_is_no_larger_and_comes_back_as_the_same_source(rng, tmp_path):
    model = port(original := transformer.build(rng), tmp_path)
    exported = export(model, tmp_path)
    assert node_count(exported) <= node_count(original)
    assert port(exported, tmp_path).source == model.source


def test_an_anonymous_weight_keeps_its_path_through_an_export(tmp_path):
    g = Builder()
    original = g.model(g.input("x", "n", 3) @ g.weight(3, 2, name="onnx::MatMul_7"))
    original.graph.node[0].name = "/head/dense/MatMul"
    for _ in range(2):
        model = port(original, tmp_path)
        assert "(linear x p.head.dense)" in model.source
        original = export(model, tmp_path)
        assert [tensor.name for tensor in original.graph.initializer] == ["onnx::MatMul_7"]


def language_model(table, head):
    g = Builder()
    x = g.Gather(g.weight(name="embed.weight", array=table), g.input("ids", "n", dtype="int64"))
    return g.model(g.Tanh(x) @ g.weight(name="onnx::MatMul_9", array=head)), g.feed(n=4)


def test_a_transposed_copy_is_the_same_weight_and_adds_to_its_gradient(tmp_path):
    original, feed = language_model(table := normal(5, 3), table.T.copy())
    model = assert_round_trip(original, [feed], tmp_path)
    slopes = jax.grad(lambda p: model.apply(p, feed)["out0"].sum())(model.params)
    expected = jax.grad(lambda w: (jax.numpy.tanh(w[feed["ids"]]) @ w.T).sum())(table)
    assert list(slopes) == ["embed"]
    assert_allclose(slopes["embed"]["weight"], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("table", [normal(5, 3), np.zeros((5, 3), "f"), np.eye(5, 3, dtype="f")])
def test_a_copy_that_differs_or_could_agree_by_chance_is_another_weight(table, tmp_path):
    head = table.T.copy()
    head[-1, -1] += 1e-3 * (len(np.unique(table)) > 2)
    original, feed = language_model(table, head)
    assert len(jax.tree.leaves(assert_round_trip(original, [feed], tmp_path).params)) == 2


@pytest.mark.parametrize(
    ("second", "has_one_bias", "count"),
    [("fc", False, 3), ("fc_1", True, 2), ("fc_1", False, 4), ("other", True, 3)],
)
def test_equal_copies_are_one_weight_only_in_one_module(second, has_one_bias, count, tmp_path):
    g = Builder()
    first, again = (g.weight(array=normal(3, 3)) for _ in range(2))
    bias = g.weight(3, name="fc.bias")
    y = (g.input("x", "n", 3) @ first + bias) @ again + (bias if has_one_bias else g.weight(3))
    original = g.model(y)
    original.graph.node[0].name, original.graph.node[2].name = "/fc/MatMul", f"/{second}/MatMul_1"
    model = assert_round_trip(original, [g.feed(n=2)], tmp_path)
    assert len(jax.tree.leaves(model.params)) == count


def test_a_constant_of_each_layer_takes_one_declaration(tmp_path):
    g = Builder()
    x = g.input("x", "n", 3)
    for index in range(4):
        scale = g.weight(3, name=f"layers.{index}.running_var")
        x = g.Tanh(g.linear(x, 3, 3, f"layers.{index}.fc") * scale)
    model = assert_round_trip(g.model(x), [g.feed(n=2)], tmp_path)
    assert model.source.count("(weight ") == 1
    assert len(jax.tree.leaves(model.params)) == 8


CACHED = """(define (forward p [past : (List (Record [key : (Tensor f32 [n 2])]) 2)])
              (record :sum (+ past.0.key past.1.key n)
                      :present (map (lambda (layer) (record :key (- layer.key))) past)))"""


def test_tensors_in_lists_of_records_are_inputs_and_outputs_of_their_own(tmp_path):
    model = eshkol_port.load(handwritten(tmp_path, CACHED))
    a, b = normal(3, 2), normal(3, 2, seed=1)
    outputs = model({"past.0.key": a, "past.1.key": b})
    assert list(outputs) == ["sum", "present.0.key", "present.1.key"]
    assert_allclose([*outputs.values()], [a + b + 3, -a, -b], 1e-6)
    with pytest.raises(EshkolError, match=r"past\.1\.key must be f32 \[n 2\].*n is 3"):
        model({"past.0.key": a, "past.1.key": b[:2]})
