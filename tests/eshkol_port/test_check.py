"""`check` on model folders."""

import json
import re

import numpy as np
import onnx
import pytest

import eshkol_port
from eshkol_port.model.checking import check_folder
from support import quantized, shape_faults
from support.models import edit, handwritten, normal, parse
from support.originals import ORIGINALS

INPUTS = {
    "transformer": dict.fromkeys(("input_ids", "attention_mask"), np.ones((3, 5), "int64")),
    "convolutional": {"x": normal(3, 3, 8, 8)},
    "gated": {"x": normal(3, 5, 8), "mask": normal(3, 5)},
}


def saved(original, folder):
    onnx.save(original, folder / "original.onnx")
    eshkol_port.import_model(folder / "original.onnx").save(folder / "port")
    return folder / "port"


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_port_passes_and_each_seeded_fault_is_an_error(name, rng, tmp_path):
    port = saved(ORIGINALS[name](rng), tmp_path)
    found = check_folder(port)
    assert found.of("error") == found.of("warning") == []
    assert shape_faults.missed(port, INPUTS[name], 20) == []


@pytest.mark.parametrize("method", ["dynamic", "QDQ"])
def test_a_quantised_port_passes(method, cli, tmp_path):
    feed = {"ids": np.arange(12).reshape(3, 4)}
    quantized.quantize(quantized.residual(), tmp_path / "q.onnx", method, feed)
    assert cli("import q.onnx -o port").status == cli("check --strict port").status == 0


@pytest.fixture
def twice_wrong(tiny):
    edit(tiny, "input_ids) positions)", "input_ids) (concat [positions positions] -1))")
    edit(tiny, "(linear x p.up)", "(linear x p.down)")
    return tiny


def test_every_error_is_given_with_its_line_and_shapes(twice_wrong, cli):
    outcome = cli("check tiny --json")
    lines = (twice_wrong / "model.esk").read_text("utf-8").splitlines()
    first, second = json.loads(outcome.out)["errors"]
    assert outcome.status == 1
    assert "(concat" in lines[first["line"] - 1]
    assert "(linear x p.down)" in lines[second["line"] - 1]
    assert re.search(r"\[batch sequence 32\].*\[64 32\]", second["values"])


def test_the_numbers_of_the_weights_are_not_read(tiny, cli, monkeypatch):
    for library in ("safetensors.numpy.load_file", "numpy.frombuffer", "numpy.fromfile"):
        monkeypatch.setattr(library, None)
    assert cli("check tiny").status == 0


@pytest.mark.parametrize(
    "command",
    [
        "run tiny --inputs data.npz -o out",
        "train tiny --data data.npz --loss cross-entropy -o out",
        "export tiny -o out.onnx",
    ],
)
def test_a_command_checks_first_and_writes_nothing(command, twice_wrong, cli):
    outcome = cli(command)
    assert (outcome.status, outcome.err.count("error[shape-mismatch]")) == (2, 2)
    assert not list(twice_wrong.parent.glob("out*"))


def test_an_edit_that_leaves_one_size_is_an_error_but_runs_at_that_size(cli, tmp_path):
    port = saved(parse("(float[n,2] x) => (float[n,2] y) { y = Relu(x) }"), tmp_path)
    edit(port, "(relu x)", "(+ x (transpose x))")
    np.savez("x.npz", x=normal(2, 2))
    outcome = cli("check port")
    assert (outcome.status, outcome.out.count("works only if n = 2")) == (1, 1)
    assert cli("export port -o out.onnx").status == 2
    assert cli("run port --inputs x.npz -o y.npz").status == 0


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        ("(float[n,2] a, float[m,2] b) => (float[n,2] y) { y = Add(a, b) }", "m = n"),
        ("(float[n,2] a) => (float[n,2] y) { y = MatMul(a, a) }", "n = 2"),
    ],
)
def test_what_the_original_needed_of_its_sizes_is_no_error(text, needed, cli, tmp_path):
    saved(parse(text), tmp_path)
    outcome = cli("check port")
    assert (outcome.status, needed in outcome.out) == (0, True)
    assert cli("export port -o out.onnx").status == 0


def test_a_weight_that_is_not_stored_and_an_effect_without_a_handler_are_errors(cli, tmp_path):
    body = """(require eshkol/effects)
              (define (forward p [x : (Tensor f32 [n 2])]) (put x) (+ x p.bais))"""
    handwritten(tmp_path, body, bias=normal(2))
    found = json.loads(cli("check handwritten --json").out)["errors"]
    assert [each["code"] for each in found] == ["unhandled-effect", "no-such-field"]
