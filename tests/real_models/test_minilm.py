"""Xenova/all-MiniLM-L6-v2, against ONNX Runtime and against its PyTorch source."""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import eshkol_port
from profile_accuracy import by_formula
from support import browser
from support.models import edit, normal, run_onnxruntime

pytestmark = pytest.mark.full
OUTPUT = "last_hidden_state"
WITHOUT_ONNXRUNTIME = (
    "import sys; sys.modules['onnxruntime'] = None; from eshkol_port.cli import main"
    "; sys.exit(main(sys.argv[1:]))"
)


@pytest.fixture(scope="module")
def original():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def model(original):
    return eshkol_port.import_model(original)


def sentences(batch, length):
    random = np.random.default_rng(length)
    lengths = [length, *random.integers(1, max(2, length), batch - 1)]
    mask = (np.arange(length) < np.array(lengths)[:, None]).astype("int64")
    return {
        "input_ids": random.integers(0, 30522, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": random.integers(0, 2, mask.shape),
    }


def offline(line):
    command = [sys.executable, "-c", WITHOUT_ONNXRUNTIME, *line.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("sizes", [(1, 1), (2, 16), (8, 128)])
def test_values_match_onnxruntime(sizes, model, original):
    feed = sentences(*sizes)
    assert_allclose(model(feed)[OUTPUT], run_onnxruntime(original, feed)[OUTPUT], 0, 1e-4)


def test_the_readme_quotes_its_source(model):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    excerpt = re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1]
    assert textwrap.indent(excerpt, "  ") in model.source.removesuffix(")\n") + "\n"
    assert f"module of {model.source.count(chr(10))} lines" in " ".join(readme.split())


def test_verify_checks_every_weight(model):
    report = eshkol_port.verify(model, gradients=True)
    assert [check.status for check in report.checks] == ["pass"] * (3 + 101 + 1)


def test_every_gradient_matches_pytorch(model, original, tmp_path):
    import torch
    from transformers import AutoModel

    feed, factors = sentences(2, 16), normal(2, 16, 384)
    source = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    # PyTorch would report 0 for the padding token's row, which is a convention and no derivative.
    source.embeddings.word_embeddings.padding_idx = None
    output = source(**{name: torch.tensor(x) for name, x in feed.items()})[OUTPUT]
    (output * torch.tensor(factors)).mean().backward()
    theirs = [
        (p.detach().numpy(), p.grad.numpy()) for p in source.parameters() if p.grad is not None
    ]
    theirs += [(weight.T, slope.T) for weight, slope in theirs if weight.ndim == 2]

    slopes = jax.grad(lambda p: (model.apply(p, feed)[OUTPUT] * factors).mean())(model.params)
    model.with_params(slopes).export(tmp_path / "slopes.safetensors")
    ours = safetensors.numpy.load_file(tmp_path / "slopes.safetensors")
    stored = [t for t in onnx.load(original).graph.initializer if t.data_type == t.FLOAT]
    assert len(stored) == 101
    for tensor in stored:  # The exporter renamed the matrices, so they are paired by value.
        weight = onnx.numpy_helper.to_array(tensor)
        (expected,) = (slope for known, slope in theirs if np.array_equal(known, weight))
        # Softmax ignores what is added to every score, so a key's bias has no gradient.
        limit = 1e-8 if tensor.name.endswith("key.bias") else 1e-4 * np.linalg.norm(expected)
        assert np.linalg.norm(ours[tensor.name] - expected) <= limit, tensor.name


def test_pytorch_as_the_reference_gives_every_gradient_and_finds_an_epsilon(model, tmp_path):
    from transformers import AutoModel

    source = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    report = eshkol_port.verify(model, source, inputs=sentences(2, 16), gradients=True)
    assert report.verdict == "pass", str(report)
    assert [c.method for c in report.checks if c.kind == "gradient"] == ["reference"] * 101
    model.save(tmp_path / "port")
    edit(tmp_path / "port", "p.output.LayerNorm :eps 1e-12", "p.output.LayerNorm :eps 1e-3")
    (fault,) = eshkol_port.verify(eshkol_port.load(tmp_path / "port"), source).faults
    assert ("1e-3" in fault.excerpt, "epsilon" in fault.cause) == (True, True)
    assert "encoder.layer.0.output.LayerNorm" in fault.node


def test_the_source_alone_defines_the_model(cli, original, tmp_path):
    shutil.copy(original, "model.onnx")
    assert cli("import model.onnx -o port").status == 0
    (tmp_path / "model.onnx").unlink()
    np.savez("in.npz", **(feed := sentences(2, 9)))
    edit(tmp_path / "port", "(gelu ", "(relu ")
    offline("run port --inputs in.npz -o out.npz")
    offline("export port -o edited.onnx")

    edited = np.load("out.npz")[OUTPUT]
    assert abs(edited - run_onnxruntime(original, feed)[OUTPUT]).max() > 0.1
    assert_allclose(run_onnxruntime("edited.onnx", feed)[OUTPUT], edited, 0, 1e-4)
    shutil.copy(original, "model.onnx")
    assert cli("verify port").status == 1
    edit(tmp_path / "port", "(relu ", "(gelu ")
    assert cli("verify port").status == 0


def test_training_lowers_the_loss_and_the_exports_hold_the_result(cli, model, original):
    model.save("port")
    np.savez("data.npz", **(feed := sentences(8, 12)), target=(target := normal(8, 12, 384)))
    offline("train port --data data.npz --loss mse --steps 20 -o tuned")
    offline("export tuned -o tuned.onnx")
    offline("export tuned -o tuned.safetensors")

    onnx.checker.check_model("tuned.onnx", full_check=True)
    before, after = (run_onnxruntime(path, feed)[OUTPUT] for path in (original, "tuned.onnx"))
    assert np.mean((after - target) ** 2) < 0.95 * np.mean((before - target) ** 2)
    tuned = eshkol_port.load("tuned")
    for unseen in (sentences(1, 5), sentences(3, 40)):
        assert_allclose(
            run_onnxruntime("tuned.onnx", unseen)[OUTPUT], tuned(unseen)[OUTPUT], 0, 1e-4
        )
    shapes = {t.name: tuple(t.dims) for t in onnx.load(original).graph.initializer}
    assert {
        n: x.shape for n, x in safetensors.numpy.load_file("tuned.safetensors").items()
    } == shapes


def test_the_profile_counts_what_the_formula_does_on_each_line(model):
    profile = eshkol_port.profile(model, sentences(2, 48))
    assert profile.flops == pytest.approx(by_formula(2, 48), rel=0.05)
    for name, columns in ("p.query", 384), ("p.intermediate.dense", 1536):
        (line,) = (row for row in profile.lines if name in row["source"])
        assert line["flops"] == pytest.approx(6 * 2 * 96 * 384 * columns, rel=0.05)
        assert line["bytes_read"] > 6 * 4 * 384 * columns


@browser.needs_chromium
def test_the_graph_is_legible_on_one_screen(model, tmp_path):
    found = browser.shown(eshkol_port.graph(model, format="html"), tmp_path)
    browser.assert_tidy(found)
    assert browser.encloses((0, 0, 1366, 768), found["figure"])
    assert found["smallest"] >= 10
    assert "encoder-layer, called 6 times" in found["texts"]
