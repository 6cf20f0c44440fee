"""The models of `transformers`, and a qLLM written by hand, with fused Adam."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn import functional

import zoo_models
from race.workloads import HEADS, LEARNING_RATE, OLD_OPSET, QLLM, Report, Workload

_MARGIN = 2.0**-12


class _Qllm(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.heads, self.depth = HEADS[workload.model], QLLM[workload.model]["num_layers"]
        self.width = QLLM[workload.model]["dim"]
        for path, array in workload.weights().items():
            self.register_parameter(path.replace(".", "_"), torch.nn.Parameter(torch.tensor(array)))

    def _norm(self, x: Any, name: str) -> Any:
        gamma, beta = (getattr(self, f"{name}_norm_{part}") for part in ("gamma", "beta"))
        return functional.layer_norm(x, [self.width], gamma, beta)

    def _linear(self, x: Any, name: str) -> Any:
        weight, bias = getattr(self, f"{name}_weights"), getattr(self, f"{name}_bias", None)
        return functional.linear(x, weight.t(), bias)

    def _attend(self, x: Any, name: str) -> Any:
        query, key, value = (
            self._linear(x, f"{name}_{part}").view(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        (q, q_square, q_room), (k, k_square, k_room) = _inside(query), _inside(key)
        k, k_square, k_room = (each.transpose(2, 3) for each in (k, k_square, k_room))
        z = 2 * (q_square + k_square - 2 * q @ k).clamp(min=1e-12) / (q_room * k_room)
        scores, positions = -(1 + z + (z * (z + 2)).sqrt()).log(), torch.arange(x.shape[1])
        is_later = (positions > positions[:, None]).to(x.device)
        attended = scores.masked_fill(is_later, -torch.inf).softmax(-1) @ value
        return self._linear(attended.transpose(1, 2).flatten(2), f"{name}_output")

    def forward(self, input_ids: Any) -> Any:
        x = functional.embedding(input_ids, self.embedding_weights)
        for block in (f"blocks_{n}" for n in range(self.depth)):
            x = x + self._attend(self._norm(x, f"{block}_attn"), f"{block}_attention")
            hidden = self._linear(self._norm(x, f"{block}_ff"), f"{block}_feedforward_up")
            x = x + self._linear(functional.gelu(hidden), f"{block}_feedforward_down")
        return self._linear(self._norm(x, "final"), "output")


def _inside(x: Any) -> tuple[Any, Any, Any]:
    square = (x * x).sum(-1, keepdim=True)
    kept = square.clamp(max=(1 - _MARGIN) ** 2)
    return x * (kept / square).sqrt(), kept, 1 - kept


def export_qllm(workload: Workload) -> None:
    ids, free = torch.zeros((2, 8), dtype=torch.int64), ({0: "batch", 1: "sequence"},)
    model = _Qllm(workload).eval()
    torch.onnx.export(model, (ids,), workload.onnx, dynamic_shapes=free, verbose=False)
    old = {"dynamo": False, "opset_version": OLD_OPSET, "input_names": ["input_ids"]}
    torch.onnx.export(model, (ids,), workload.old_onnx, dynamic_axes={"input_ids": free[0]}, **old)


def _model(workload: Workload) -> tuple[Any, Any]:
    """Return the module, and a function from inputs to its output. Nothing is dropped out."""
    torch.set_flush_denormal(True)
    if workload.model in QLLM:
        module = _Qllm(workload).to(workload.device)
        return module, lambda inputs: module(**inputs)
    module = zoo_models.source_of(workload.model)
    module.config.use_cache = False
    if hasattr(module, "pooler"):
        module.pooler = None
    # The ONNX file has no batch norms left, so PyTorch is spared them too.
    for layer in [each for each in module.modules() if hasattr(each, "normalization")]:
        layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()
    module = module.to(workload.device, memory_format=torch.channels_last)
    return module, lambda inputs: module(**inputs)[0]


def _tensors(workload: Workload, inputs: Any) -> dict[str, Any]:
    return {name: torch.from_numpy(x).to(workload.device) for name, x in inputs.items()}


def _next_token(logits: Any, ids: Any) -> Any:
    """As in `transformers`, the labels are shifted, so that the logits are not copied."""
    labels = functional.pad(ids[:, 1:], (0, 1), value=-100)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


_LOSSES: dict[str, Any] = {
    "mse": functional.mse_loss,
    "cross-entropy": functional.cross_entropy,
    "next-token": _next_token,
}


def forward(workload: Workload, report: Report, compiled: bool = False) -> None:
    model, (inputs, _) = _model(workload)[1], workload.batches()[0]
    model = torch.compile(model) if compiled else model
    with torch.no_grad():
        while True:
            report(model(_tensors(workload, inputs)).cpu().numpy())


def train(workload: Workload, report: Report, compiled: bool = False) -> None:
    module, model = _model(workload)
    adam = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)

    def loss_of(inputs: Any, target: Any) -> Any:
        return _LOSSES[workload.loss](model(inputs), target)

    loss_of = torch.compile(loss_of) if compiled else loss_of
    for inputs, target in itertools.cycle(workload.batches()):
        loss = loss_of(_tensors(workload, inputs), torch.from_numpy(target).to(workload.device))
        loss.backward()
        adam.step()
        adam.zero_grad()
        report(loss.item())
