import json
import shutil

import numpy as np
import pytest

import eshkol_port
from support.models import edit, handwritten

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SOURCE = "(define (forward p [x : (Tensor f32 [2])])\n  (* x p.w))"


def model(folder, source=SOURCE, **weights):
    folder.mkdir()
    return eshkol_port.load(handwritten(folder, source, **weights))


def test_each_kind_of_change_is_named_and_measured(tmp_path):
    w, kept = np.float32([3, 4]), np.float32([np.nan, 1])
    first = model(tmp_path / "a", w=w, kept=kept, gone=w, wide=w, long=w, big=[2**60])
    others = {"new": w, "wide": w.astype(float), "long": np.tile(w, 2), "big": [2**60 + 1]}
    second = model(tmp_path / "b", w=np.float32([3, 5]), kept=kept, **others)
    found = eshkol_port.diff(first, second, {"x": np.float32([1, 2])})
    weights = {each.name: each for each in found.weights}
    assert {name: each.status for name, each in weights.items()} == {
        "w": "changed",
        "big": "changed",
        "kept": "same",
        "gone": "removed",
        "new": "added",
        "wide": "retyped",
        "long": "reshaped",
    }
    assert (weights["w"].elements, weights["w"].largest, weights["w"].relative) == (1, 1, 0.2)
    (output,) = found.outputs
    assert (output.largest, output.relative) == (2, pytest.approx(2 / np.hypot(3, 8)))
    assert not found.source


def test_a_model_that_draws_does_not_differ_from_itself(tmp_path):
    noisy = model(tmp_path / "a", SOURCE.replace("p.w", "(rand 2)"))
    assert eshkol_port.diff(noisy, noisy).is_empty


def test_models_with_other_inputs_are_still_compared(tmp_path):
    w = np.float32([3, 4])
    first, second = model(tmp_path / "a", w=w), model(tmp_path / "b", SOURCE.replace("x", "y"), w=w)
    found = eshkol_port.diff(first, second)
    assert "+  (* y p.w))" in found.source
    assert "no outputs were compared" in str(found)


def test_the_command_compares_folders_and_files(cli, tiny):
    assert json.loads(cli("diff tiny.onnx tiny --check --json").out)["same"]
    edit(tiny, "(gelu", "(relu")
    outcome = cli("diff tiny.onnx tiny")
    assert outcome.status == 0
    assert all(x in outcome.out for x in ("(relu", "Weights: the same", "logits  changed"))
    assert cli("diff tiny.onnx tiny --check").status == 1


def test_an_input_that_has_another_name_outside_is_a_difference(cli, tiny):
    shutil.copytree(tiny, "other")
    facts = json.loads((tiny / "model.json").read_text()) | {"inputs": {"input_ids": "ids"}}
    (tiny / "model.json").write_text(json.dumps(facts))
    assert cli("diff other tiny --check").status == 1


def test_codes_are_not_subtracted_from_floats(tmp_path):
    first = model(tmp_path / "a", w=np.float32([3, 4]), big=[2**60])
    second = model(tmp_path / "b", w=np.int8([95, 127]), big=[2**60 + 1])
    assert {x.name: x.largest for x in eshkol_port.diff(first, second).weights} == {
        "w": None,
        "big": 1,
    }
