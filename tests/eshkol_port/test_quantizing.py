"""Post-training quantisation, judged by ONNX Runtime and NumPy."""

import re
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eshkol_port
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, quantize, registry
from eshkol_port.files.npz import opened_npz
from eshkol_port.model.checking import check_folder
from eshkol_port.quantizing.ranges import METHODS, Histogram
from eshkol_port.quantizing.weights import encode
from support.models import (
    assert_same_outputs,
    export,
    handwritten,
    listing,
    needs_shared,
    normal,
    parse,
    port,
    run_onnxruntime,
)

pytestmark = [
    pytest.mark.usefixtures("quickly_compiled"),
    pytest.mark.filterwarnings("ignore::eshkol_port.quantizing.notes.Note"),
]
W, B, X = normal(32, 8) * np.geomspace(1e-2, 1, 8, dtype="f4"), normal(8), normal(16, 32)
DENSE = "(define (forward p [x : (Tensor f32 [batch 32])]) (linear x p.dense))"


@pytest.fixture
def dense(tmp_path):
    return eshkol_port.load(handwritten(tmp_path, DENSE, dense__weight=W, dense__bias=B))


def written(folder, body, **weights):
    return eshkol_port.load(handwritten(folder, body, **weights))


def rounded(x, axis=None, largest=127):
    scale = np.abs(x).max(axis, keepdims=True) / np.float32(largest)
    return np.rint(x / scale) * scale


def only(outputs):
    (value,) = outputs.values()
    return value


def assert_travels(model, feed, folder):
    """It saves, loads and checks, and ONNX Runtime gives its results. Return the export's ops."""
    model.save(folder / "int8", force=True)
    assert not check_folder(folder / "int8").all
    exported = export(loaded := eshkol_port.load(folder / "int8"), folder)
    assert_same_outputs(run_onnxruntime(exported, feed), loaded(feed), 1e-4)
    return [node.op_type for node in exported.graph.node]


@pytest.mark.parametrize("per_channel", [True, False])
def test_without_data_only_weights_are_rounded(per_channel, dense, tmp_path):
    model = quantize(dense, per_channel=per_channel)
    assert "(qdq-linear x p.dense)" in model.source
    assert model._weights["dense.weight"].dtype == np.int8
    expected = X @ rounded(W, 0 if per_channel else None) + B
    assert_allclose(only(model({"x": X})), expected, atol=1e-5)
    assert "QuantizeLinear" not in assert_travels(model, {"x": X}, tmp_path)


def test_with_data_the_input_is_rounded_over_its_range(dense, tmp_path):
    model = quantize(dense, {"x": X, "target": np.zeros(3)})
    step = np.ptp(X) / 255
    values = np.asarray(model._weights["dense.weight"] * model._weights["dense.scale"])
    assert (np.abs(values - W) <= np.abs(W).max(0) / 127).all()
    zero = np.rint(-X.min() / step)
    x = (np.clip(np.rint(2 * X / step) + zero, 0, 255) - zero) * step
    assert_allclose(only(model({"x": 2 * X})), x @ values + B, atol=1e-4)
    assert assert_travels(model, {"x": X}, tmp_path).count("QuantizeLinear") == 1


@pytest.mark.full
@pytest.mark.parametrize("has_data", [False, True])
def test_a_transformer_still_folds(has_data, tiny, tmp_path):
    original, data = eshkol_port.load(tiny), dict(np.load(tmp_path / "data.npz"))
    model = quantize(original, tmp_path / "data.npz" if has_data else None)
    assert model.source.count("qdq-linear") == original.source.count("(linear")
    assert "(fold" in model.source
    del data["target"]
    assert ("QuantizeLinear" in assert_travels(model, data, tmp_path)) == has_data
    before, after = only(run_onnxruntime(str(tmp_path / "tiny.onnx"), data)), only(model(data))
    assert np.linalg.norm(after - before) < 0.05 * np.linalg.norm(before)


def test_convolutions_have_a_scale_for_each_output_channel(tmp_path):
    text = """(float[1,4,6,6] x) => (float[1,3,8,8] y) {
        a = Conv<group=2, pads=[1,1,1,1]>(x, k, b)  r = Relu(a)  y = ConvTranspose(r, t) }"""
    weights = {"k": normal(6, 2, 3, 3), "b": normal(6), "t": normal(6, 3, 3, 3)}
    original, x = port(parse(text, **weights), tmp_path), normal(3, 4, 6, 6)
    weights |= {"k": rounded(weights["k"], (1, 2, 3)), "t": rounded(weights["t"], (0, 2, 3))}
    feed = {"x": x[:1]}
    expected = run_onnxruntime(parse(text, **weights), feed)
    assert_same_outputs(quantize(original)(feed), expected, 1e-4)
    model = quantize(original, {"x": x})  # The model takes one example at a time.
    assert assert_travels(model, feed, tmp_path).count("QuantizeLinear") == 1
    assert_allclose(model._weights["k_input_scale"], np.ptp(x) / 255, 1e-6)
    assert "the inputs of t" in model._notes[0]


@pytest.mark.full
def test_a_single_output_in_float64_exports(tmp_path):
    original = written(tmp_path, DENSE.replace("f32", "f64"), dense__weight=W[:, 7:].astype("f8"))
    for data in (None, feed := {"x": X.astype("f8")}):
        assert_travels(quantize(original, data), feed, tmp_path)


def test_a_dead_channel_keeps_its_bias_in_onnxruntime(tmp_path):
    body = DENSE.replace("(linear x p.dense)", "(linear (relu (linear x p.dense)) p.head)")
    dying = W * np.array([0, 1e-12, 1e-8, 1e-4, 1, 1, 1, 1], "f4")
    original = written(tmp_path, body, dense__weight=dying, dense__bias=abs(B), head=normal(8, 2))
    model = quantize(original, feed := {"x": X})
    theirs = only(run_onnxruntime(export(model, tmp_path), feed))
    # It rounds the bias too, which can move a code of the head's input.
    step = model._weights["head_input_scale"] * np.abs(normal(8, 2)).max()
    assert_allclose(theirs, only(model(feed)), atol=float(step))


def test_a_tied_table_stays_one_weight(tmp_path):
    body = """(define (forward p [ids : (Tensor i64 [batch length])])
                (matmul (gather p.table.weight ids) (transpose p.table.weight)))"""
    original, ids = written(tmp_path, body, table__weight=W), np.arange(32).reshape(4, 8)
    table = rounded(W, 1)
    assert_allclose(only(quantize(original)({"ids": ids})), table[ids] @ table.T, atol=1e-5)
    model = quantize(original, {"ids": ids}, method="mse")
    assert [path for path, x in model._weights.items() if x.ndim > 1] == ["table.weight"]
    assert_travels(model, {"ids": ids}, tmp_path)


def test_verify_draws_indices_that_fit_a_table_of_codes(tmp_path, cli):
    body = "(define (forward p [ids : (Tensor i64 [batch length])]) (gather p.table ids))"
    quantize(written(tmp_path, body, table=W[:2])).save("int8")
    outcome = cli("export int8 -o out.onnx --verify")
    assert outcome.status == 0, outcome.err


@pytest.mark.full
def test_weights_on_the_left_in_branches_and_read_both_ways(tmp_path):
    body = """(define (forward p [x : (Tensor f32 [batch 32])])
                (let ([h (if (> (sum x) 0) (linear x p.a) (linear (- x) p.b))])
                  (matmul p.left (transpose (linear (linear h p.c) (transpose p.c))))))"""
    c, left = normal(8, 4), normal(5, 8)
    original = written(tmp_path, body, a=W, b=W[::-1].copy(), c=c, left=left)
    h, c = np.abs(X) @ rounded(W, 0), rounded(c, 0)
    expected = rounded(left, 1) @ (h @ c @ c.T).T
    assert_allclose(only(quantize(original)({"x": np.abs(X)})), expected, atol=1e-3)
    model = quantize(original, {"x": X})
    assert "the inputs of a, b, left" in model._notes[-1]
    assert_travels(model, {"x": X}, tmp_path)


@pytest.mark.parametrize(("name", "real"), [("attention_mask", 1), ("key_padding_mask", 0)])
def test_padding_is_left_out_of_the_ranges(name, real, tmp_path):
    body = f"""(define (forward p [x : (Tensor f32 [b n 32])] [{name} : (Tensor i64 [b n])])
                 (linear x p.dense))"""
    is_real = np.arange(4) < np.array([[4], [1], [2], [3]])
    x = np.where(is_real[..., None], X.reshape(4, 4, 32), -1e9)
    data = {"x": x, name: np.where(is_real, real, 1 - real)}
    model = quantize(written(tmp_path, body, dense__weight=W), data)
    assert_allclose(model._weights["dense.input_scale"], np.ptp(x[is_real]) / 255, 1e-6)


def test_an_activation_with_outliers_is_not_rounded(dense):
    with pytest.warns(UserWarning, match="outliers.*the inputs of dense.weight"):
        model = quantize(dense, {"x": X + 500 * (np.arange(32) == 3)})
    assert "dense.input_scale" not in model._weights


def test_what_stays_in_floats_is_named(tmp_path):
    body = """(define (forward p [x : (Tensor f32 [batch 32])])
      (+ (linear x p.a) (linear x p.head) (linear x p.bad) (einsum "bi,io->bo" [x p.other])))"""
    bad = np.where(W > 0.5, -np.inf, W)
    original = written(tmp_path, body, a=W, head__weight=2 * W, bad=bad, other=3 * W)
    model = quantize(original, exclude=["he*"])
    assert [path for path, x in model._weights.items() if x.dtype == np.int8] == ["a"]
    assert re.search("infinity.*: bad", " ".join(model._notes))
    assert "only by einsum: other" in " ".join(model._notes)


def test_each_method_finds_its_range(rng):
    x, histogram = rng.laplace(size=400_000).astype("f4"), Histogram()
    for part in np.split(x, 4):
        histogram.add(part)
    found = {name: method(histogram) for name, method in METHODS.items()}
    assert (found["minmax"].low, found["minmax"].high) == (x.min(), x.max())
    ends = found["percentile"].low, found["percentile"].high
    assert_allclose(ends, np.percentile(x, [0.01, 99.99]), 2**-7)

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(x.clip(low, high) / step) * step - x) ** 2)

    least = min(error(-reach, reach) for reach in np.linspace(6, 14, 17))
    assert error(found["mse"].low, found["mse"].high) < 1.02 * least < error(x.min(), x.max())


@pytest.mark.parametrize(("shape", "axis"), [((64, 8), 1), ((8, 4, 3, 3), 0)])
def test_two_products_of_codes_fit_16_bits(shape, axis):
    codes, _ = encode(normal(*shape) + 3, axis, per_channel=True, meets_codes=True)
    rows = np.moveaxis(codes, axis, 0).reshape(8, -1).astype(int)
    assert 32000 < 255 * np.abs(rows[:, 1:] + rows[:, :-1]).max() < 2**15


def test_every_form_of_data_gives_the_same_model(dense, tmp_path):
    x = normal(40, 32)
    np.savez_compressed(tmp_path / "rows.npz", x=x.astype(">f8"))
    np.savez(tmp_path / "columns.npz", x=np.asfortranarray(x))
    stream = ({"x": part} for part in np.split(x, [16, 32]))
    for data in ({"x": x.tolist()}, str(tmp_path / "rows.npz"), tmp_path / "columns.npz", stream):
        assert_allclose(quantize(dense, data)._weights["dense.input_scale"], np.ptp(x) / 255, 1e-6)


def test_a_file_is_never_held_whole(tmp_path):
    np.savez(tmp_path / "large.npz", x=np.ones((512, 4096), "f4"))
    tracemalloc.start()
    with opened_npz(tmp_path / "large.npz") as arrays:
        total = sum(arrays["x"][start : start + 16].sum() for start in range(0, 512, 16))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 512 * 4096
    assert peak < 2**21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4"}, "the dtype must be int8"),
        ({"method": "best"}, "one of minmax, percentile, mse"),
        ({"exclude": "head.*"}, "matches none"),
        ({"exclude": "dense"}, "is left to quantise"),
        ({"calibration_data": X}, "must be a dict of arrays"),
        ({"calibration_data": [X]}, "must be a dict"),
        ({"calibration_data": []}, "no examples"),
        ({"calibration_data": {"x": X[:0]}}, "no examples"),
        ({"calibration_data": {"y": X}}, "is missing"),
        ({"calibration_data": {"x": X[:, :3]}}, "the input x"),
        ({"calibration_data": {"x": X * np.nan}}, "NaN or infinity enters the layer of dense"),
        ({"calibration_data": "absent.npz"}, "absent.npz"),
    ],
)
def test_bad_arguments_are_refused(options, message, dense):
    with pytest.raises(EshkolError, match=message):
        quantize(dense, **options)


def test_the_command_reports_sizes_and_the_change(dense, cli):
    np.savez("data.npz", x=X)
    outcome = cli("quantize handwritten --data data.npz --method mse --per-tensor -o out.onnx")
    assert "from 1.1 kB to 0.3 kB" in outcome.out
    before = X @ W + B
    moved = np.linalg.norm(only(run_onnxruntime("out.onnx", {"x": X})) - before)
    assert f"moves by {moved / np.linalg.norm(before):.2%}" in outcome.out
    assert cli("quantize handwritten -o int8").status == 0
    for line, message in {
        "int8 -o again": "quantised already",
        "handwritten -o int8": "already exists",
        "handwritten -o handwritten --force": "would lose its floats",
        "handwritten -o again.safetensors": "a model folder or an .onnx file",
        "handwritten --data out.onnx -o again": "out.onnx",
        "handwritten --exclude nothing -o again": "matches none",
    }.items():
        outcome = cli(f"quantize {line}")
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not list(Path().glob("again*"))


def run(text, allow=PERMISSIONS):
    with jax.enable_x64(True):
        return Interpreter(registry.installed(), allow=allow).evaluate(text)


def literal(array):
    return f"(tensor {str(array.tolist()).replace(',', '')} :dtype f32)"


@pytest.mark.parametrize(
    ("preamble", "data"),
    [
        ("", '"data.npz"'),
        ("(require eshkol/xla)", "(record :x x)"),
        ("(require eshkol/xla eshkol/quantization)", "x"),
        ("(require eshkol/xla)", "(batches x 8)"),
    ],
)
def test_in_eshkol_quantize_takes_a_model_or_a_tensor(preamble, data, dense, cli):
    np.savez("data.npz", x=X)
    codes = run(f"""{preamble} (module data (require eshkol/xla) (define x {literal(X)}))
        (define model (load-model "handwritten"))
        (save-model (quantize model :dtype int8 :calibration-data {data}) "int8")
        (quantize (tensor [1.0 2.0]) 0.5 :dtype int8)""")
    assert_array_equal(codes.array, [2, 4])
    scale = eshkol_port.load("int8")._weights["dense.input_scale"]
    assert_allclose(scale, np.ptp(X) / 255, 1e-6)


def test_a_path_needs_access_to_files():
    with pytest.raises(EshkolError, match="needs access to files"):
        run('(quantize (lambda (x) x) :calibration-data "data.npz")', allow=())


@needs_shared
def test_the_listing_runs(dense, cli):
    results = run(f"""(require eshkol/xla)
        (define trained-model (load-model "handwritten"))
        (define calibration-set {literal(X)})
        {listing("000", "6.4.2")}
        (list (quantized-model calibration-set)
              (qat-forward (record :W {literal(W)}) calibration-set))""")
    quantized, trained = (each.array for each in results)
    assert np.linalg.norm(quantized - X @ W - B) < 0.02 * np.linalg.norm(X @ W)
    assert_allclose(trained, rounded(X) @ rounded(W), atol=1e-5)


def test_fake_quantize_rounds_passes_its_gradient_and_exports(tmp_path):
    body = """(define (forward p [x : (Tensor f32 [batch 32])])
      (record :y (matmul (fake-quantize x) (fake-quantize p.w :bits 4 :axis -1))
              :zeros (fake-quantize (* 0 x) :axis 0)))"""
    model, feed = written(tmp_path, body, w=W), {"x": X}
    expected = {"y": rounded(X) @ rounded(W, 0, 7), "zeros": 0 * X}
    assert_same_outputs(model(feed), expected)
    assert_same_outputs(run_onnxruntime(export(model, tmp_path), feed), expected)
    gradient = jax.grad(lambda p: model.apply(p, feed)["y"].sum())(model.params)
    assert_allclose(gradient["w"], rounded(X).T @ np.ones((16, 8)), atol=1e-5)
    with pytest.raises(EshkolError, match="from 2 to 16 bits"):
        run("(fake-quantize (tensor [1.0]) :bits 1)")
