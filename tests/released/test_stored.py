"""What an earlier release stored opens whole. The files in `format-1` are never edited."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from support.models import assert_same_outputs, export, normal, run_onnxruntime


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)


def test_a_model_folder_runs_verifies_and_exports(cli, tmp_path):
    model, feed = eshkol_port.load("model"), {"input/ids": np.array([[0, 5, 2], [3, 3, 1]])}
    expected = run_onnxruntime("original.onnx", feed, optimized=False)
    assert_same_outputs(model(feed), expected)
    assert sorted(model.params["bn"]) == ["bias", "weight"]
    assert cli("verify model").status == 0

    exported = export(model, tmp_path)
    assert_same_outputs(run_onnxruntime(exported, feed, optimized=False), expected)
    assert [(x.key, x.value) for x in exported.metadata_props] == [("licence", "MIT")]
    (head,) = (x for x in exported.graph.initializer if x.name == "head.weight")
    assert_allclose(onnx.numpy_helper.to_array(head), normal(2, 4))


def test_a_checkpoint_resumes_as_if_it_had_never_stopped(cli):
    options = "--data data.npz --loss mse --optimizer adam --lr 0.1 --batch-size 8"
    outcome = cli(f"train line {options} --steps 6 --resume -o tuned")
    assert outcome.status == 0, outcome.err
    before = Path("tuned.run/step-3/log.jsonl").read_text()
    assert Path("tuned/log.jsonl").read_text().startswith(before)

    x, target, w, mean, square = normal(8, 3), normal(8, 2), normal(3, 2), 0, 0
    for step in range(1, 7):
        slope = x.T @ (x @ w - target) * 2 / target.size
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        w = w - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    assert_allclose(eshkol_port.load("tuned").params["w"], w, rtol=1e-4)
