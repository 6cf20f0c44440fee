"""Xenova/all-MiniLM-L6-v2 in 8, 16 and 4 bits, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import eshkol_port
from eshkol_port.files.arrays import read_safetensors, write_safetensors
from support.models import edit, run_onnxruntime
from support.quantized import quantize

pytestmark = pytest.mark.full
exhaustive = pytest.mark.exhaustive
OUTPUT = "last_hidden_state"


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": ids % 2}


@pytest.fixture(scope="module")
def dynamic():
    return eshkol_port.import_model(download("model_quantized"))


def assert_verifies_and_exports(cli):
    outcome = cli("verify port")
    assert outcome.status == 0, outcome.out
    assert "Passed 3 checks." in outcome.out
    outcome = cli("export port -o out.onnx --verify")
    assert outcome.status == 0, outcome.out + outcome.err


def test_the_dynamic_model_verifies_and_exports(dynamic, cli):
    assert dynamic.source.count("dynamic-linear") == 6
    dynamic.save("port")
    assert_verifies_and_exports(cli)


def test_on_long_inputs_it_is_checked_op_by_op(dynamic):
    report = eshkol_port.verify(dynamic, inputs=sentences(2, 48))
    assert report.verdict == "pass", report
    assert "op by op" in str(report)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("p.output.dense) x)", "p.output.dense) (* x 0.99))"),
        *(
            pytest.param(*each, marks=exhaustive)
            for each in [
                ("(dynamic-linear x p.key", "(dynamic-linear x p.query"),
                (":bias mask", ":bias mask :scale 0.1766"),
                ("(gelu ", "((lambda (x) (gelu x :approximate #t)) "),
                ("(tensor 0.0028470082)", "(tensor 0.00285)"),
            ]
        ),
    ],
)
def test_a_fault_in_the_source_fails_at_its_line(old, new, dynamic, tmp_path):
    dynamic.save(tmp_path / "port")
    edit(tmp_path / "port", old, new)
    report = eshkol_port.verify(eshkol_port.load(tmp_path / "port"), inputs=sentences(2, 48))
    assert report.verdict == "fail"
    assert new in report.faults[0].excerpt, report


@exhaustive
@pytest.mark.parametrize("field", ["weight", "scale", "zero_point"])
def test_one_wrong_number_in_a_layer_fails(field, dynamic, tmp_path):
    dynamic.save(tmp_path / "port")
    weights = read_safetensors(file := tmp_path / "port" / "weights.safetensors")
    wrong = weights[path := f"encoder.layer.3.intermediate.dense.{field}"].copy()
    wrong.flat[7] += wrong.flat[7] / 100 if field == "scale" else 1
    write_safetensors(file, weights | {path: wrong})
    report = eshkol_port.verify(eshkol_port.load(tmp_path / "port"), inputs=sentences(2, 48))
    assert report.verdict == "fail", report


@exhaustive
def test_dequantised_it_is_the_float_model_and_trains(cli):
    assert cli("import --dequantize -o port", download("model_quantized")).status == 0
    assert_verifies_and_exports(cli)
    model, inputs = eshkol_port.load("port"), sentences(2, 12)
    assert model._trained().keys() == eshkol_port.import_model(download("model"))._trained().keys()
    ours, theirs = model(inputs)[OUTPUT], run_onnxruntime(download("model"), inputs)[OUTPUT]
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.99
    training = eshkol_port.train(
        model, inputs | {"target": theirs}, loss="mse", steps=5, learning_rate=1e-6
    )
    assert training.loss_after < training.loss_before


@exhaustive
def test_in_float16(cli):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(download("model"))), "half.onnx")
    assert cli("import half.onnx -o port").status == 0
    assert_verifies_and_exports(cli)


@exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"op_types_to_quantize": ("MatMul", "Gather")},
        {"is_symmetric": True, "accuracy_level": 4},
    ],
)
def test_in_4_bits_it_stays_in_4_bits(options, cli, tmp_path):
    floats = onnx.load(download("model"))
    if "op_types_to_quantize" in options:  # The tool sets this opset without converting the nodes.
        floats = onnx.version_converter.convert_version(floats, 21)
    original = quantize(floats, tmp_path / "q4.onnx", "4-bit", **options)
    assert cli("import q4.onnx -o port").status == 0
    assert eshkol_port.load("port").source.count("block-linear") == 6
    assert_verifies_and_exports(cli)
    for file in ("port/weights.safetensors", "out.onnx"):
        assert (tmp_path / file).stat().st_size < 1.02 * original.stat().st_size
