"""A two-layer, two-way LSTM as PyTorch exports it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from support.models import export, normal, run_onnxruntime

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def tagger():
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True)
            self.head = torch.nn.Linear(12, 3)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    torch.manual_seed(0)
    return Tagger().eval()


def to_onnx(module, path):
    import torch

    free = {name: {0: "batch", 1: "time"} for name in ("x", "y")}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": free}
    torch.onnx.export(module, (torch.zeros(1, 4, 5),), path, dynamo=False, **names)
    return path


def test_it_verifies_trains_and_exports(tagger, cli, tmp_path, quickly_compiled):
    to_onnx(tagger, tmp_path / "tagger.onnx")
    assert cli("import tagger.onnx -o tagger").status == 0
    assert cli("verify tagger --gradients").status == 0
    x = normal(8, 7, 5)
    data = {"x": x, "target": np.roll(x[..., :3], 1, axis=1)}
    model = eshkol_port.load(tmp_path / "tagger")
    training = eshkol_port.train(model, data, loss="mse", steps=40, learning_rate=0.04)
    assert training.loss_after < training.loss_before / 4
    exported, feed = export(training.model, tmp_path), {"x": normal(3, 50, 5)}
    assert [node.op_type for node in exported.graph.node].count("LSTM") == 2
    assert_allclose(run_onnxruntime(exported, feed)["y"], training.model(feed)["y"], 0, 1e-5)


def test_its_gradients_are_pytorchs(tagger, tmp_path, quickly_compiled):
    import torch

    model = eshkol_port.import_model(to_onnx(tagger, tmp_path / "tagger.onnx"))
    x, factors = normal(3, 9, 5), normal(3, 9, 3)
    (tagger(given := torch.tensor(x, requires_grad=True)) * torch.tensor(factors)).sum().backward()

    def total(params, x):
        return (model.apply(params, {"x": x})["y"] * factors).sum()

    slopes, slope = jax.jit(jax.grad(total, (0, 1)))(model.params, x)
    assert_allclose(slope, given.grad, 1e-4, 1e-6)
    # PyTorch's exporter puts its gradients in ONNX's layout as it does its weights.
    holder = type(tagger)()
    holder.load_state_dict({name: value.grad for name, value in tagger.named_parameters()})
    expected = eshkol_port.import_model(to_onnx(holder.eval(), tmp_path / "slopes.onnx")).params
    assert sum(x.size for x in jax.tree.leaves(slopes)) == sum(
        map(torch.numel, tagger.parameters())
    )
    jax.tree.map(lambda ours, theirs: assert_allclose(ours, theirs, 1e-4, 1e-6), slopes, expected)
