"""If, Loop, Scan, sequences and shapes that depend on data, against ONNX Runtime."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_port import EshkolError
from support.models import assert_round_trip, normal, parse, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

W = normal(3, 3) / 2
CELL = "t = MatMul(h, weight) s = Add(t, row) g = Tanh(s)"
SCAN = f"""(float[3] h0, float[steps, 3] x) => (float[3] last, float[steps, 3] all) {{
    last, all = Scan(h0, x) <num_scan_inputs = 1, OPTIONS body = b (float[3] h, float[3] row)
        => (float[3] g, float[3] out) {{ {CELL} out = Identity(g) }}> }}"""
LOOP = f"""(float[3] h0, float[3] row, int64 n) => (float[3] last, float[?, 3] all) {{
    go = Constant <value = bool {{1}}> ()
    last, all = Loop(n, go, h0) <body = b (int64 i, bool c, float[3] h)
        => (bool more, float[3] g, float[3] out) {{
        {CELL} f = Cast <to = 1> (i) out = Mul(g, f) TEST }}> }}"""
COUNTED = LOOP.replace("TEST", "more = Identity(c)")
ENDING = LOOP.replace(
    "TEST", "z = ReduceSum <keepdims = 0> (out) a = Abs(z) l = Constant <value = float {2}> () "
    "more = Less(a, l)"
)  # fmt: skip


def scanned(steps):
    return {"h0": normal(3), "x": normal(steps, 3)}


def looped(n):
    return {"h0": normal(3), "row": normal(3, seed=1), "n": np.array(n)}


@pytest.mark.parametrize(
    "options", ["", "scan_input_directions = [1],", "scan_output_directions = [1],"]
)
def test_scan_takes_any_length_in_either_direction(options, tmp_path):
    original = parse(SCAN.replace("OPTIONS", options), weight=W)
    model = assert_round_trip(original, [scanned(1), scanned(40)], tmp_path)
    assert "(scan (lambda (h row)" in model.source
    assert model._program.staged.stopped is None
    assert model(scanned(0))["all"].shape == (0, 3)


def test_scan_of_opset_8_stops_each_example_at_its_length(tmp_path):
    text = """(int64[2] n, float[2, 3] h0, float[2, 4, 3] x) => (float[2, 3] y, float[2, 4, 3] z) {
        y, z = Scan(n, h0, x) <num_scan_inputs = 1, directions = [1], body = b (float[3] h,
        float[3] row) => (float[3] g, float[3] out) { g = Add(h, row) out = Mul(g, h) }> }"""
    feed = {"n": np.array([4, 2]), "h0": normal(2, 3), "x": normal(2, 4, 3)}
    assert_round_trip(parse(text, 8), [feed], tmp_path)


@pytest.mark.parametrize("text", [COUNTED, ENDING], ids=["counted", "ending"])
def test_a_loop_gives_as_many_rows_as_it_had_turns(text, tmp_path):
    assert_round_trip(parse(text, weight=W), [looped(0), looped(1), looped(30)], tmp_path)


@pytest.mark.parametrize(
    ("text", "feed"),
    [(SCAN.replace("OPTIONS", ""), scanned(5)), (COUNTED, looped(4)), (ENDING, looped(30))],
    ids=["scan", "counted", "ending"],
)
def test_a_weight_in_a_loop_has_the_gradient_of_differences(text, feed, tmp_path):
    text, direction = text.replace("float", "double").replace("to = 1", "to = 11"), normal(3, 3)
    feed = {n: x.astype(float) if x.dtype.kind == "f" else x for n, x in feed.items()}
    model = port(parse(text, weight=W.astype(float)), tmp_path)
    with jax.enable_x64(True):
        gradient = jax.grad(lambda p: model.apply(p, feed)["all"].sum())(model.params)["weight"]
    above, below = (
        run_onnxruntime(parse(text, weight=W + step * direction.astype(float)), feed)["all"].sum()
        for step in (1e-6, -1e-6)
    )
    assert_allclose(np.vdot(gradient, direction), (above - below) / 2e-6, 1e-6)


def test_each_branch_keeps_its_own_weight_of_one_name(tmp_path):
    text = """(float[n, 2] x, bool c) => (float[n, 2] y) { y = If(c) <
        then_branch = a () => (float[n, 2] u) <float[2] bias = {0.5, 0.7}> { u = Add(x, bias) },
        else_branch = b () => (float[n, 2] u) <float[2] bias = {0.1, 0.3}> { u = Mul(x, bias) }>
    }"""
    feeds = [{"x": normal(n, 2), "c": np.array(n > 1)} for n in (1, 3)]
    assert len(assert_round_trip(parse(text), feeds, tmp_path).params) == 2


SQUEEZE_IF_ONE = """one = Constant <value = int64[1] {1}> ()
    size = Shape <start = 1> (x)  is_one = Equal(size, one)
    s = If(is_one) <then_branch = a () => (u) { u = Squeeze(x, one) },
                    else_branch = b () => (u) { u = Identity(x) }>"""


@pytest.mark.parametrize("squeeze", [SQUEEZE_IF_ONE, "s = Squeeze(x)"], ids=["If", "Squeeze"])
def test_a_rank_may_depend_on_the_inputs(squeeze, tmp_path):
    text = f"(float[3, n] x) => (float[?] y) {{ {squeeze} t = Softmax(s) y = Reshape(t, flat) }}"
    assert_round_trip(parse(text, flat=[-1]), [{"x": normal(3, n)} for n in (1, 2)], tmp_path)


def test_a_rank_that_the_rest_cannot_take_is_an_error_at_run_time(tmp_path):
    text = f"""(float[3, n] x) => (float[?] y) {{
        {SQUEEZE_IF_ONE} y = Concat <axis = 0> (s, tail) }}"""
    model = assert_round_trip(parse(text, tail=normal(2)), [{"x": normal(3, 1)}], tmp_path)
    with pytest.raises(EshkolError, match="gives a rank that the rest"):
        model({"x": normal(3, 2)})


def test_a_sequence_of_fixed_length_leaves_no_trace(tmp_path):
    text = """(float[n, 4] x) => (float[2, n, 2] y) {
        s = SplitToSequence <axis = 1> (x, two)  a = SequenceAt(s, last)  t = SequenceErase(s)
        u = SequenceInsert(t, a, first)  y = ConcatFromSequence <axis = 0, new_axis = 1> (u) }"""
    original = parse(text, two=2, last=-1, first=0)
    assert "list" not in assert_round_trip(original, [{"x": normal(3, 4)}], tmp_path).source


@pytest.mark.parametrize("split", ["<keepdims = 0> (x)", "(x)", "(x, two)"])
def test_a_sequence_may_have_a_free_length(split, tmp_path):
    text = f"""(float[n, 4] x) => (float[SIZES] y, int64 count) {{ s = SplitToSequence {split}
        t = SequenceMap(s) <body = b (float[] a) => (float[] e) {{ e = Exp(a) }}>
        u = SequenceErase(t, first)
        y = ConcatFromSequence <axis = 0> (u)  count = SequenceLength(u) }}"""
    text = text.replace("SIZES", "?" if "keepdims" in split else "?, 4")
    feeds = [{"x": normal(n, 4)} for n in (3, 6)]
    assert_round_trip(parse(text, two=2, first=0), feeds, tmp_path)


def test_run_reads_and_writes_a_list_as_numbered_arrays(cli, tmp_path):
    text = """(seq(float[?]) xs, optional(float[2]) extra) => (seq(float[?]) ys, bool has) {
        ys = SequenceErase(xs)  has = OptionalHasElement(extra) }"""
    port(parse(text, 18), tmp_path)
    np.savez("in.npz", **{f"xs.{n}": normal(n + 1) for n in range(3)})
    assert cli("run port --inputs in.npz -o out.npz").status == 0
    written = dict(np.load("out.npz"))
    assert (list(written), written["has"]) == (["ys.0", "ys.1", "has"], False)
    assert_allclose(written["ys.1"], normal(2))
