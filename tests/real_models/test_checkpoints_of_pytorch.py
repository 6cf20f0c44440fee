"""Checkpoints of narrow copies of real architectures, judged by PyTorch.

The tutorial does the same for the whole of MiniLM, in `transformers`.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
import zoo_models
from support.models import normal

pytestmark = pytest.mark.filterwarnings("ignore")

# These exporters fold batch norms, reorder an LSTM's gates, and resample a table of positions.
REFUSED = {
    **{("resnet-50", way): "folded" for way in zoo_models.EXPORTERS},
    **{("lstm-tagger", way): "resemble" for way in zoo_models.EXPORTERS},
    ("dinov2-small", "torchscript"): "resemble",
}
SAMPLE = "distilgpt2", "torchscript"
CASES = [
    pytest.param(
        name, way, marks=pytest.mark.full if (name, way) == SAMPLE else pytest.mark.exhaustive
    )
    for name in zoo_models.ZOO
    for way in zoo_models.EXPORTERS
]


def assert_same_function(model, name, module):
    import torch

    inputs = zoo_models.sample(zoo_models.input_axes(name, module))
    with torch.no_grad():
        forward = zoo_models._forward(zoo_models.ZOO[name], module)
        expected = jax.tree.leaves(forward(*map(torch.tensor, inputs.values())))[0].numpy()
    assert_allclose(next(iter(model(inputs).values())), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(("name", "way"), CASES)
def test_weights_go_both_ways_or_are_refused(name, way, tmp_path):
    import torch
    from safetensors.torch import load_model, save_model

    module = zoo_models.source_of(name, narrow=True)
    model = eshkol_port.import_model(zoo_models.export(name, module, way, tmp_path / "m.onnx"))
    save_model(module, base := tmp_path / "base.safetensors")
    if (name, way) in REFUSED:
        with pytest.raises(eshkol_port.EshkolError, match=REFUSED[name, way]):
            model.export(tmp_path / "tuned.safetensors", like=base)
        return
    moved = jax.tree.map(lambda w: np.asarray(w) + 0.02 * normal(*w.shape), model.params)
    (tuned := model.with_params(moved)).export(tmp_path / "tuned.safetensors", like=base)
    load_model(module, tmp_path / "tuned.safetensors", strict=True)
    assert_same_function(tuned, name, module)

    torch.manual_seed(1)
    for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
        torch.nn.init.normal_(weight, std=0.2)
    save_model(module, other := tmp_path / "other.safetensors")
    assert_same_function(model.with_weights(other), name, module)
