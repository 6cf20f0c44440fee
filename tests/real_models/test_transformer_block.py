"""The transformer block of `examples/`, against PyTorch's own encoder layer."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter, find_on_disk

pytestmark = pytest.mark.full

PROGRAM = """
(require eshkol/xla eshkol/losses eshkol/reverse-mode transformer)
(define (disturbed w) (if (tensor? w) (+ w (* 0.1 (randn (shape w)))) w))
(define p (tree-map disturbed (new-block 32 64 4)))
(define x (randn [3 7 32]))
(define target (randn [3 7 32]))
(define-values (loss slopes) ((jit (lambda (p) ({} (lambda (p) (mse (block p x) target)) p))) p))
[p x target loss slopes]
"""


def in_pytorch_layout(p):
    def array(record, field):
        return np.asarray(record.fields[field].array).T

    attention, dense = p.fields["attention"].fields, p.fields["feed-forward"].fields
    layers = {
        "self_attn.out_proj": attention["output"],
        "linear1": dense["up"],
        "linear2": dense["down"],
    }
    layers |= {name: p.fields[name] for name in ("norm1", "norm2")}
    found = {}
    for field in ("weight", "bias"):
        projections = [array(attention[name], field) for name in ("query", "key", "value")]
        found[f"self_attn.in_proj_{field}"] = np.concatenate(projections)
        found |= {f"{name}.{field}": array(layer, field) for name, layer in layers.items()}
    return found


@pytest.mark.parametrize("way", ["value-and-gradient", "value-and-reverse-mode"])
def test_the_loss_and_every_gradient_match(way):
    import torch

    interpreter = Interpreter(find_source=find_on_disk)
    source = Source(str(Path(__file__).parents[2] / "examples" / "check.esk"), PROGRAM.format(way))
    with jax.enable_x64(True):
        p, x, target, loss, slopes = interpreter.run(source, interpreter.new_module(source))
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    layer.load_state_dict({name: torch.tensor(w) for name, w in in_pytorch_layout(p).items()})
    x, target = (torch.tensor(np.asarray(each.array)) for each in (x, target))
    expected = torch.nn.functional.mse_loss(layer(x), target)
    expected.backward()

    assert_allclose(loss.array, expected.item(), rtol=1e-4)
    ours = in_pytorch_layout(slopes)
    errors = [
        np.linalg.norm(ours[name] - weight.grad.numpy()) / weight.grad.norm().item()
        for name, weight in layer.named_parameters()
    ]
    print(f"gradients differ by {max(errors):.1e} of their norms")
    assert max(errors) < 1e-4
