"""Whole graphs: free sizes, names, weights and the printed source."""

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_import_onnx import backend
from support.models import assert_round_trip, assert_same_outputs, normal, parse, port
from support.models import run_onnxruntime as run


def test_a_transformer_reads_as_one_layer_and_a_fold(tiny):
    source = eshkol_port.load(tiny).source
    assert source.count("(attention ") == source.count("(gelu ") == 1
    assert "(fold (lambda (x layer) (block layer x mask)) x p.layer)" in source
    assert "[input_ids : (Tensor i64 [batch sequence])]" in source
    assert max(map(len, source.splitlines())) <= 100


def test_shape_arithmetic_becomes_sizes_that_stay_free(tmp_path):
    original = parse(
        """(float[b, t, 6] x) => (float[?, 3] y, int64[?] at)
           <int64[1] three = {3}, int64 zero = {0}, int64 one = {1}, int64[1] two = {2}> {
             b = Shape<end = 1>(x)  t = Shape<start = 1, end = 2>(x)
             bt = Mul(b, t)  rows = Mul(bt, two)  shape = Concat<axis = 0>(rows, three)
             y = Reshape(x, shape)
             length = Squeeze(t)  at = Range(zero, length, one) }"""
    )
    feeds = [{"x": normal(b, t, 6)} for b, t in [(1, 1), (2, 5), (3, 0)]]
    assert "(arange t " in assert_round_trip(original, feeds[:2], tmp_path).source
    assert eshkol_port.load(tmp_path / "port")(feeds[2])["y"].shape == (0, 3)


def test_sizes_without_names_are_independent(tmp_path):
    original = parse("(float[?, 2] a, float[?, 2] b) => (float[?, 2] y) {y = Concat<axis=0>(a, b)}")
    assert_round_trip(original, [{"a": normal(1, 2), "b": normal(3, 2)}], tmp_path)


def test_a_size_may_come_from_an_inputs_values(tmp_path):
    original = parse("(float[6] x, int64[2] to) => (float[?, ?] y) {y = Reshape(x, to)}")
    feeds = [{"x": normal(6), "to": np.array(to)} for to in ([2, 3], [-1, 1])]
    assert_round_trip(original, feeds, tmp_path)


@settings(max_examples=15)
@given(
    st.lists(
        st.text(min_size=1).filter(lambda s: "\0" not in s), min_size=5, max_size=5, unique=True
    )
)
def test_any_names_survive_a_round_trip(tmp_path_factory, names):
    check_names(names, tmp_path_factory.mktemp("names"))


@pytest.mark.parametrize(
    "names",
    [
        ["lambda", "p", "define", "linear", "forward"],
        ["1e5", "+inf.0", "a.b", "a", "-"],
        ['x") (exit) ("', "a b", "a_b", "#|", ";\n"],
    ],
)
def test_names_that_mean_something_in_eshkol_stay_names(names, tmp_path):
    check_names(names, tmp_path)


def check_names(names, folder):
    x, size, weight, bias, y = names
    described = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gemm", [x, weight, bias], [y], name=f"/{x}/{y}/Gemm")],
        "g",
        [described(x, 1, [size, 3])],
        [described(y, 1, [size, 2])],
        [
            onnx.numpy_helper.from_array(a, n)
            for n, a in {weight: normal(3, 2), bias: normal(2)}.items()
        ],
    )
    original = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    )
    assert_round_trip(original, [{x: normal(4, 3)}], folder)
    assert {t.name for t in onnx.load(folder / "export.onnx").graph.initializer} == {weight, bias}


def test_unsorted_nodes_defaults_and_outputs_that_are_inputs_all_import(tmp_path):
    original = parse(
        "(float[2] x, float[2] w) => (float[2] y, float[2] x) {h = Mul(x, w)  y = Relu(h)}",
        w=normal(2),
    )
    expected = run(original, {"x": normal(2, seed=1)})
    original.graph.node.reverse()
    assert_same_outputs(port(original, tmp_path)({"x": normal(2, seed=1)}), expected)


def test_one_initializer_is_one_weight_and_two_equal_ones_are_two(tmp_path):
    w = normal(3, 3)
    original = parse(
        """(float[n, 3] x) => (float[n, 3] y) {
             a = MatMul(x, tied)  t = Transpose(tied)  b = MatMul(a, t)  y = MatMul(b, other) }""",
        tied=w,
        other=w,
    )
    assert set(assert_round_trip(original, [{"x": normal(2, 3)}], tmp_path).params) == {
        "tied",
        "other",
    }


def test_statistics_masks_and_settings_do_not_train(tmp_path):
    original = parse(
        """(float[n, 9, 9] x) => (float[n, 9, 9] y) {
             a = BatchNormalization(x, gain, shift, m, v)
             b = Add(a, causal)  c = Softmax(b)  y = Pow(c, exponent) }""",
        gain=normal(9),
        shift=normal(9, seed=1),
        m=normal(9, seed=2),
        v=abs(normal(9)),
        causal=np.triu(np.full((9, 9), -1e9, "float32"), 1),
        exponent=np.float32(2),
    )
    assert set(assert_round_trip(original, [{"x": normal(2, 9, 9)}], tmp_path).params) == {
        "gain",
        "shift",
    }


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("double", "float64", 1e-13), ("float16", "float16", 4e-3)]
)
def test_a_model_keeps_its_float_type(kind, dtype, tolerance, tmp_path):
    text = f"({kind}[n, 3] x) => ({kind}[n, 2] y) {{h = MatMul(x, w)  y = Tanh(h)}}"
    original = parse(text, w=normal(3, 2, dtype=dtype))
    assert_round_trip(original, [{"x": normal(4, 3, dtype=dtype)}], tmp_path, tolerance)


def test_local_response_norm_does_not_overflow_in_float16():
    original = parse("(float16[1, 1, 1, 1] x) => (float16[1, 1, 1, 1] y) {y = LRN<size = 1>(x)}")
    (y,) = backend.run_model(original, [np.full((1, 1, 1, 1), 1000, "float16")])
    assert_allclose(y, 1000 / (1 + 1e-4 * 1000**2) ** 0.75, rtol=1e-3)


def test_a_branch_that_is_not_chosen_stays_out_of_the_gradient(tmp_path):
    original = parse(
        """(float[4] x) => (float[4] y) <float zero = {0}, float three = {3}> {
             root = Sqrt(x)  scaled = Mul(root, three)
             positive = Greater(x, zero)  y = Where(positive, scaled, x) }"""
    )
    x = np.float32([-1, 0, 1, 4])
    model = assert_round_trip(original, [{"x": x}], tmp_path)
    slopes = jax.grad(lambda x: model.apply(model.params, {"x": x})["y"].sum())(x)
    assert_allclose(slopes, [1, 1, 1.5, 0.75])


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("a = Div(x, root2)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half)", "gelu"),
        ("a = Sigmoid(x)  y = Mul(a, x)", "silu"),
        (
            """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  s = Mul(c, c)
               v = ReduceMean<axes = [-1]>(s)  e = Add(v, half)  r = Sqrt(e)  y = Div(c, r)""",
            "layer-norm",
        ),
        ("a = Div(x, half)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half)", "erf"),
    ],
)
def test_a_composite_is_recognised_only_if_it_is_exact(body, name, tmp_path):
    constants = {"root2": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    original = parse(f"(float[n, 5] x) => (float[n, 5] y) {{{body}}}", **constants)
    assert f"({name} " in assert_round_trip(original, [{"x": normal(3, 5)}], tmp_path).source


STEPS = [
    "Relu({a})",
    "Tanh({a})",
    "Add({a}, {b})",
    "Sub({a}, {b})",
    "Mul({a}, {b})",
    "MatMul({a}, w{i})",
    "Softmax<axis = 0>({a})",
    "Identity({a})",
]


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 3)] * 3), min_size=1, max_size=14)
)
def test_random_graphs_in_random_scopes_keep_their_values(tmp_path_factory, steps):
    lines = [
        f"v{i + 1} = " + step.format(a=f"v{max(0, i - a // 3)}", b=f"v{max(0, i - b)}", i=i)
        for i, (step, a, b, _) in enumerate(steps)
    ]
    weights = {f"w{i}": normal(3, 3, seed=i) / 2 for i in range(len(steps))}
    text = f"(float[n, 3] v0) => (float[n, 3] v{len(steps)}) {{{'  '.join(lines)}}}"
    original = parse(text, **weights)
    for i, node in enumerate(original.graph.node):
        node.name = f"/layers.{i // 4}/n{i}" if steps[i][-1] else f"n{i}"
    assert_round_trip(original, [{"v0": normal(2, 3)}], tmp_path_factory.mktemp("graph"), 1e-4)


def test_the_backend_takes_inputs_by_position_and_gives_outputs_by_name():
    original = parse("(float[2] a, float[2] b) => (float[2] y) {y = Sub(a, b)}")
    assert backend.supports_device("CPU") != backend.supports_device("CUDA")
    assert_allclose(backend.prepare(original).run([[3, 1], [1, 1]])["y"], [2, 0])
