"""Attributes and operands at the edge of what an operator allows."""

import jax
import numpy as np
import pytest

from eshkol_port import EshkolError
from support.models import assert_round_trip, normal, one_node, parse, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")

GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 1,
    "max_skip_count": 0,
    "ngram_counts": [0],
    "ngram_indexes": [3, 0, 1],
    "pool_int64s": [5, 6, 7],
    "weights": [2.0, 10.0, 100.0],
}
NODES = {
    "weights go by the pool": (
        "TfIdfVectorizer",
        [np.int64([5, 6, 6, 7, 7, 7])],
        {"mode": "TFIDF", **GRAMS},
    ),
    "a negative alpha": ("Celu", [np.float32([-3, -0.5, 0, 0.5, 300])], {"alpha": -2.0}),
    "signed zeros tie": ("TopK", [np.float32([-0.0, 0, -1, 0]), [2]], {"outputs": 2}),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), NODES.values(), ids=NODES)
def test_a_node_agrees_with_onnxruntime(op_type, inputs, attributes, tmp_path):
    original, feed = one_node(op_type, inputs, **attributes)
    assert_round_trip(original, [feed], tmp_path)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ConvInteger", [np.ones((1, 1, 3, 3), "uint8"), np.ones((0, 1, 2, 2), "uint8")]),
        ("DeformConv", [normal(1, 1, 3, 3), normal(0, 1, 2, 2), normal(1, 8, 2, 2)]),
    ],
)
def test_a_convolution_may_have_no_output_channels(op_type, inputs, tmp_path):
    original, feed = one_node(op_type, inputs, opset=19)
    assert port(original, tmp_path)(feed)["out0"].shape == (1, 0, 2, 2)


@pytest.mark.parametrize(("op_type", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_hidden_size_is_exported_though_the_weights_sizes_are_free(op_type, gates, tmp_path):
    original = parse(f"""(float[t, b, n] x, float[i, j, k] w, float[p, q, s] r)
        => (float[?, ?, ?, ?] y) {{y = {op_type} <hidden_size = 2> (x, w, r)}}""")
    feed = {"x": normal(2, 1, 3), "w": normal(1, 2 * gates, 3), "r": normal(1, 2 * gates, 2)}
    assert_round_trip(original, [feed], tmp_path)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_masked_row_that_is_discarded_has_the_gradient_0(op_type, tmp_path):
    original = parse(f"""(float[2, 2] x) => (float[2, 2] y, float[2, 2] raw)
        <float[2, 1] mask = {{0, -inf}}, float zero = {{0}}> {{
          scores = Add(x, mask)  raw = {op_type}(scores)
          is_masked = IsInf(mask)  y = Where(is_masked, zero, raw)}}""")
    model, x = port(original, tmp_path), np.zeros((2, 2), "float32")
    assert np.isnan(model({"x": x})["raw"]).tolist() == [[False, False], [True, True]]
    slopes = jax.grad(lambda x: model.apply(model.params, {"x": x})["y"][:, 0].sum())(x)
    slope = 0.25 if op_type == "Softmax" else 0.5
    assert slopes.tolist() == [[slope, -slope], [0, 0]]


def test_sizes_wrap_around_in_int32(tmp_path):
    original = parse(
        """(float[n] x) => (int64 y, bool z) <int32 k = {2000000000}, int32 zero = {0}> {
             size = Size(x)  narrow = Cast<to = 6>(size)  product = Mul(narrow, k)
             y = Cast<to = 7>(product)  z = Less(product, zero)}"""
    )
    assert_round_trip(original, [{"x": normal(2)}], tmp_path, tolerance=0)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = ReduceMax <keepdims = 2> (x)", "with keepdims = 2"),
        ("y = Celu <alpha = 0.0> (x)", "alpha = 0"),
        (
            """y = Loop("", "", x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] o)
                   {d = Identity(c)  o = Neg(a)}>""",
            "neither a count nor a condition",
        ),
    ],
    ids=["a flag", "Celu", "Loop"],
)
def test_what_has_no_sure_meaning_is_refused(nodes, reason, tmp_path):
    with pytest.raises(EshkolError, match=reason):
        port(parse(f"(float[2] x) => (float[?] y) {{{nodes}}}"), tmp_path)


@pytest.mark.parametrize("width", ["0", "n"])
def test_a_tree_needs_a_feature(width, tmp_path):
    original = parse(f"""(float[6, {width}] x) => (float[6, 1] y) {{
        y = ai.onnx.ml.TreeEnsemble <
            n_targets = 1, tree_roots = [0], leaf_targetids = [0], leaf_weights = float[1] {{1}},
            nodes_featureids = [0], nodes_modes = uint8[1] {{0}}, nodes_splits = float[1] {{0}},
            nodes_trueleafs = [1], nodes_truenodeids = [0],
            nodes_falseleafs = [1], nodes_falsenodeids = [0]> (x)}}""")
    original.opset_import.add(domain="ai.onnx.ml", version=5)
    with pytest.raises(EshkolError, match="one feature or more"):
        port(original, tmp_path)({"x": normal(6, 0)})
