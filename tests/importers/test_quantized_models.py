"""Whole quantised models: verifying them, dequantising them and training them."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_port.files.arrays import read_safetensors, write_safetensors
from eshkol_port.verification.round_trip import export_verified
from support import quantized
from support.models import SHARED, edit, needs_shared, normal, parse, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

IMAGES = {"x": normal(16, 3, 8, 8)}
WORDS = {"ids": np.arange(60).reshape(6, 10) % 20}
SOURCES = {"conv": (quantized.convolutional, IMAGES), "residual": (quantized.residual, WORDS)}
full = pytest.mark.full


def make(folder, kind, method, **options):
    build, feed = SOURCES[kind]
    return quantized.quantize(build(), folder / "quantized.onnx", method, feed, **options), feed


KINDS = [
    ("residual", "dynamic", {}),
    *(
        pytest.param(*each, marks=full)
        for each in [
            ("conv", "QDQ", {"per_channel": True}),
            ("conv", "QDQ", {}),
            ("conv", "QOperator", {}),
            ("conv", "dynamic", {}),
            ("conv", "QOperator", {"per_channel": True}),
            ("residual", "QDQ", {}),
            ("residual", "QOperator", {}),
            ("residual", "4-bit", {"accuracy_level": 4}),
            ("residual", "4-bit", {"op_types_to_quantize": ("MatMul", "Gather")}),
        ]
    ),
]


@pytest.mark.parametrize(("kind", "method", "options"), KINDS)
def test_a_quantised_model_verifies_and_exports(kind, method, options, tmp_path):
    model = eshkol_port.import_model(make(tmp_path, kind, method, **options)[0])
    assert (report := eshkol_port.verify(model)).verdict == "pass", report
    assert not any("scale" in path for path in model._trained())
    assert (report := export_verified(model, tmp_path / "out.onnx", None, False, None)), report


@pytest.mark.parametrize(("kind", "method", "options"), KINDS)
def test_a_dequantised_model_is_near_the_float_one_and_trains(kind, method, options, tmp_path):
    path, feed = make(tmp_path, kind, method, **options)
    model, original = eshkol_port.import_model(path, dequantize=True), SOURCES[kind][0]()
    assert "quantiz" not in model.source.partition("\n")[2]
    assert "matmul" not in model.source
    floats = {x.name: x.dims for x in original.graph.initializer if x.data_type == x.FLOAT}
    names = {name.removesuffix("_Transposed") for name in model._as_export().outside_weights()}
    assert names == floats.keys()
    assert sum(x.size for x in model._trained().values()) == sum(map(np.prod, floats.values()))
    expected = run_onnxruntime(original, feed)["y"]
    error = np.linalg.norm(model(feed)["y"] - expected) / np.linalg.norm(expected)
    assert error < (0.5 if method == "4-bit" else 0.08)
    assert (report := eshkol_port.verify(model)).verdict == "pass", report
    assert method == "4-bit" or "no activation is rounded" in str(report)
    training = eshkol_port.train(model, feed | {"target": 0 * expected}, loss="mse", steps=3)
    assert training.loss_after < training.loss_before
    assert not training.notes


def saved(path, folder, **options):
    eshkol_port.import_model(path, **options).save(folder / "port")
    return folder / "port"


def on_ties():
    """Its codes are decided by the last digit of a sum, and its output depends on each of them."""
    return parse(
        """(float[n,300] x) => (float[n,300] y) {
            up = Exp(x)
            back = Log(up)
            noise = Sub(back, x)
            near = Add(noise, ties)
            q = QuantizeLinear(near, scale, zero)
            d = DequantizeLinear(q, scale, zero)
            y = Mul(d, x)
        }""",
        ties=np.float32(np.arange(300) % 9 + 0.5) / 8,
        scale=np.float32(0.125),
        zero=np.uint8(3),
    )


@full
def test_a_model_that_rounding_decides_is_checked_op_by_op(tmp_path):
    onnx.save(on_ties(), tmp_path / "m.onnx")
    folder = saved(tmp_path / "m.onnx", tmp_path)
    report = eshkol_port.verify(eshkol_port.load(folder))
    assert report.verdict == "pass"
    assert "op by op" in str(report)
    edit(folder, "p.ties", "(+ p.ties 0.001)")
    assert eshkol_port.verify(eshkol_port.load(folder)).verdict == "fail"


def test_a_fused_operator_may_break_a_tie_its_own_way(tmp_path):
    x, half = quantized.Input(quantized.codes("u8", 9, 999), 1), np.float32(0.05)
    operands = [x, half, np.uint8(9), quantized.codes("u8", 999), half, np.uint8(77)]
    original, _ = quantized.node_model(
        "com.microsoft.QLinearAdd", [*operands, 2 * half, np.uint8(1)]
    )
    onnx.save(original, tmp_path / "m.onnx")
    folder = saved(tmp_path / "m.onnx", tmp_path)
    report = eshkol_port.verify(eshkol_port.load(folder))
    assert report.verdict == "pass"
    assert "op by op" in str(report)
    edit(folder, "(tensor 1 :dtype u8)", "(tensor 2 :dtype u8)")
    assert eshkol_port.verify(eshkol_port.load(folder)).verdict == "fail"


@full
@pytest.mark.exhaustive
@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("method", ["dynamic", "QDQ", "QOperator", "4-bit"])
def test_any_wrong_weight_fails(method, dequantize, tmp_path):
    folder = saved(make(tmp_path, "residual", method)[0], tmp_path, dequantize=dequantize)
    weights = read_safetensors(folder / "weights.safetensors")
    for name, array in weights.items():
        wrong = (array.astype(float) * 1.02 + (array.dtype.kind != "f")).astype(array.dtype)
        write_safetensors(folder / "weights.safetensors", weights | {name: wrong})
        report = eshkol_port.verify(eshkol_port.load(folder), inputs=WORDS)
        assert report.verdict == "fail", (name, report)


def test_training_a_quantised_model_points_to_dequantize(tmp_path):
    path, feed = make(tmp_path, "conv", "QDQ")
    with pytest.raises(EshkolError, match=r"no gradient passes its rounding.*--dequantize"):
        eshkol_port.train(
            eshkol_port.import_model(path), feed | {"target": normal(16, 5)}, loss="mse"
        )


@full
def test_training_the_floats_of_a_quantised_model_says_what_it_leaves(tmp_path):
    path, feed = make(tmp_path, "conv", "dynamic")
    data = feed | {"target": normal(16, 5)}
    training = eshkol_port.train(eshkol_port.import_model(path), data, loss="mse", steps=2)
    assert "--dequantize" in training.notes[0]


def test_dequantising_refuses_arithmetic_on_codes(tmp_path, cli):
    text = "(float[3] x) => (uint8[3] y) { q = QuantizeLinear(x, s) y = Mul(q, q) }"
    onnx.save(parse(text, s=np.float32(0.1)), tmp_path / "m.onnx")
    outcome = cli("", "import", tmp_path / "m.onnx", "-o", "port", "--dequantize")
    assert outcome.status
    assert "* works on its codes" in outcome.err


@full
@pytest.mark.parametrize("dequantize", [False, True])
def test_layers_inside_a_branch(dequantize, tmp_path):
    layer = """{ q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w_quantized, z)
        f = Cast<to = 1>(m) k = Mul(s, w_scale) r = Mul(f, k) }"""
    text = f"""(float[n,40] x, bool c) => (float[n,40] y) {{
        y = If<then_branch = a () => (float[n,40] r) {layer},
               else_branch = b () => (float[n,40] e) {{ e = Neg(x) }}>(c) }}"""
    codes, scale = quantized.codes("i8", 40, 40), quantized.scales(40)
    onnx.save(parse(text, w_quantized=codes, w_scale=scale), tmp_path / "m.onnx")
    model = eshkol_port.import_model(tmp_path / "m.onnx", dequantize=dequantize)
    assert ("dynamic-linear" in model.source) != dequantize
    assert eshkol_port.verify(model, inputs={"x": normal(3, 40), "c": np.True_}).verdict == "pass"


@full
def test_a_dequantised_fused_product_is_compared_without_its_rounding(tmp_path):
    operands = [quantized.Input(normal(3, 8), 1), quantized.codes("u8", 8, 5), quantized.scales(5)]
    original, _ = quantized.node_model("com.microsoft.DynamicQuantizeMatMul", operands)
    onnx.save(original, tmp_path / "m.onnx")
    assert eshkol_port.verify(eshkol_port.import_model(tmp_path / "m.onnx", dequantize=True))


@needs_shared
def test_the_shared_case():
    folder = SHARED / "onnx" / "cases" / "qdq"
    outputs = eshkol_port.import_model(folder / "model.onnx")(dict(np.load(folder / "inputs.npz")))
    for name, expected in np.load(folder / "expected.npz").items():
        assert_allclose(outputs[name], expected, 1e-6, strict=True)
    for dequantize in (False, True):
        assert eshkol_port.verify(
            eshkol_port.import_model(folder / "model.onnx", dequantize=dequantize)
        )
