"""Models as PyTorch's two exporters write them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from support.models import export, normal, run_onnxruntime

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"input_ids": np.arange(3, 19).reshape(2, 8), "attention_mask": np.ones((2, 8), "int64")}
IMAGES = {"pixel_values": normal(2, 3, 32, 32)}
ARCHITECTURES = {
    "roberta": (TEXT, {**SMALL, "vocab_size": 99, "intermediate_size": 48}),
    "gpt2": (TEXT, {**SMALL, "vocab_size": 99, "use_cache": False}),
    "llama": (TEXT, {**SMALL, "vocab_size": 99, "intermediate_size": 48, "use_cache": False}),
    "vit": (IMAGES, {**SMALL, "image_size": 32, "patch_size": 8, "intermediate_size": 48}),
    "convnext": (IMAGES, {"hidden_sizes": [8, 8, 16, 16], "depths": [2, 1, 1, 1]}),
}


def to_onnx(module, feed, path, dynamo):
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *arrays):
            return self.model(**dict(zip(feed, arrays, strict=True)))[0]

    axes = {0: "batch", 1: "sequence"} if "input_ids" in feed else {0: "batch"}
    free = {"dynamic_axes": dict.fromkeys(feed, axes)}
    if dynamo:
        free = {"dynamic_shapes": ((dict.fromkeys(axes, torch.export.Dim.DYNAMIC),) * len(feed),)}
    arrays = tuple(map(torch.tensor, feed.values()))
    names = {"input_names": list(feed), "output_names": ["y"]}
    torch.onnx.export(FirstOutput().eval(), arrays, path, dynamo=dynamo, **names, **free)
    return path


@pytest.mark.parametrize("dynamo", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_resnet_50_matches_onnxruntime_and_trains(dynamo, tmp_path):
    from transformers import AutoModelForImageClassification

    source = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = {"pixel_values": normal(2, 3, 224, 224)}
    original = to_onnx(source, images, tmp_path / "resnet.onnx", dynamo)
    model = eshkol_port.import_model(original)
    for batch in (1, 3):
        feed = {"pixel_values": normal(batch, 3, 224, 224)}
        assert_allclose(model(feed)["y"], run_onnxruntime(original, feed)["y"], 0, 1e-4)
    data = images | {"target": [3, 7]}
    training = eshkol_port.train(model, data, loss="cross-entropy", steps=2, learning_rate=1e-6)
    assert training.loss_after < training.loss_before
    exported = run_onnxruntime(export(training.model, tmp_path), feed)
    assert_allclose(exported["y"], training.model(feed)["y"], 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[] if dynamo == index % 2 else [pytest.mark.exhaustive])
        for index, name in enumerate(ARCHITECTURES)
        for dynamo in (False, True)
    ],
)
def test_an_architecture_verifies_and_so_does_its_export(name, dynamo, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    feed, settings = ARCHITECTURES[name]
    source = AutoModel.from_config(AutoConfig.for_model(name, **settings))
    model = eshkol_port.import_model(to_onnx(source, feed, tmp_path / "m.onnx", dynamo))
    assert eshkol_port.verify(model, gradients=True).passed
    export(model, tmp_path)
    assert eshkol_port.verify(model, tmp_path / "export.onnx").passed
