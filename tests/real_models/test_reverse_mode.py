"""`reverse-mode` in float32, against PyTorch's autograd."""

import jax
import numpy as np
import pytest

from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.transforms import trees
from eshkol_port import registry

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

MLP = """
(require eshkol/xla eshkol/layers eshkol/losses eshkol/reverse-mode)
(define p [(make-linear 20 64) (make-linear 64 64) (make-linear 64 5)])
(define x (randn [6 20]))
(define (loss p)
  (cross-entropy (fold (lambda (x layer) (tanh (linear x layer))) x p)
                 (tensor [0 4 1 2 3 3] :dtype i64)))
[x p ((jit (reverse-mode loss)) p)]
"""
PORTED = """
(require eshkol/xla eshkol/reverse-mode)
(define model (import-onnx "encoder.onnx"))
(define ids (reshape (arange 3 19 :dtype i64) [2 8]))
(reverse-mode (lambda (p) (sum (sin ((set-params model p) ids)))) (get-params model))
"""


def arrays_of(text):
    with jax.enable_x64(True):
        found = Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(text)
    return {path: np.asarray(x.array) for path, x in trees.named_leaves(found, "")}


def error(ours, weight):
    return np.linalg.norm(ours - weight.grad.numpy()) / weight.grad.norm().item()


def test_an_mlp():
    import torch

    arrays = arrays_of(MLP)
    y = torch.tensor(arrays["0"])
    p = {k[2:]: torch.tensor(x, requires_grad=True) for k, x in arrays.items() if k[:2] == "1."}
    for n in range(3):
        y = torch.tanh(y @ p[f"{n}.weight"] + p[f"{n}.bias"])
    torch.nn.functional.cross_entropy(y, torch.tensor([0, 4, 1, 2, 3, 3])).backward()
    worst = max(error(arrays[f"2.{path}"], weight) for path, weight in p.items())
    print(f"gradients differ by {worst:.1e} of their norms")
    assert worst < 1e-3


def test_a_ported_encoder(tmp_path, monkeypatch):
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(BertModel):
        def forward(self, ids):
            return super().forward(ids)[0]

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=48,
    )  # fmt: skip
    source, ids = Encoder(config, add_pooling_layer=False).eval(), torch.arange(3, 19).view(2, 8)
    for weight in source.parameters():  # Equal ones would be stored once.
        weight.data += 0.1 * torch.randn_like(weight)
    torch.onnx.export(source, (ids,), "encoder.onnx", dynamo=False)
    source(ids).sin().sum().backward()
    slopes = arrays_of(PORTED)
    # Softmax ignores a shift, so the gradient of a key's bias is only rounding.
    weights = {k: w for k, w in source.named_parameters() if not k.endswith("key.bias")}
    turned = {k: x.T if x.ndim == 2 and "embed" not in k else x for k, x in slopes.items()}
    worst = max(error(turned[path], weight) for path, weight in weights.items())
    print(f"gradients differ by {worst:.1e} of their norms")
    assert worst < 1e-3
