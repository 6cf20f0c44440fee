"""Voices whose output has a length that they choose themselves."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import eshkol_port
from support.models import run_onnxruntime

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quickly_compiled")]


@pytest.fixture(scope="module")
def piper(tmp_path_factory):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, folder = hf_hub_download("rhasspy/piper-voices", voice), tmp_path_factory.mktemp("piper")
    (model := eshkol_port.import_model(path)).export(folder / "export.onnx")
    return path, model, folder / "export.onnx"


def without_noise(count):
    phonemes = np.random.default_rng(count).integers(1, 60, (1, count))
    return {"input": phonemes, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


@pytest.mark.parametrize("count", [9, 21])
def test_piper_exports(count, piper):
    original, exported = (run_onnxruntime(path, without_noise(count)) for path in piper[::2])
    np.testing.assert_allclose(exported["output"], original["output"], atol=1e-3, strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [9, 21])
def test_piper_verifies(count, piper):
    assert eshkol_port.verify(piper[1], inputs=without_noise(count)).verdict == "pass"


@pytest.mark.exhaustive
def test_kokoro_gives_finite_audio_of_the_right_length(tmp_path):
    """Its phases come from the rounding noise of silent bins, so no two runtimes agree further."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    feed = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.02, (1, 256)).astype("float32"),
        "speed": np.float32([1]),
    }
    (model := eshkol_port.import_model(path)).export(tmp_path / "export.onnx")
    expected = run_onnxruntime(path, feed)["waveform"]
    for outputs in model(feed), run_onnxruntime(tmp_path / "export.onnx", feed):
        assert outputs["waveform"].shape == expected.shape
        assert np.isfinite(outputs["waveform"]).all()
        assert 0.5 < outputs["waveform"].std() / expected.std() < 2
