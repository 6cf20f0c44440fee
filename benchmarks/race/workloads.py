"""What is timed: a model at one size, with its files and its data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 1e-5
COMPARED_CALLS = 3
BATCHES = 8
"""Training goes round this many, so that no gradient dwindles to subnormal floats."""

OLD_OPSET = 14
HEADS = {"minilm": 12, "distilgpt2": 12, "qllm-micro": 4, "qllm": 4}
QLLM = {
    "qllm-micro": {"dim": 64, "hidden_dim": 256, "num_layers": 2, "vocab_size": 256},
    "qllm": {"dim": 256, "hidden_dim": 1024, "num_layers": 4, "vocab_size": 4096},
}
_VOCABULARY = {"minilm": 30522, "distilgpt2": 50257} | {n: x["vocab_size"] for n, x in QLLM.items()}
_LOSSES = {"minilm": "mse", "resnet-50": "cross-entropy"}

Arrays = dict[str, np.ndarray]
Report = Callable[[Any], None]
"""A contender calls this after each forward pass with its output, or each step with its loss."""


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    length: int | None = None
    folder: Path = Path()
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.model}@{self.batch}" + (f"x{self.length}" if self.length else "")

    @property
    def loss(self) -> str:
        return _LOSSES.get(self.model, "next-token")

    @property
    def port(self) -> Path:
        return self.folder / "ports" / self.model

    @property
    def onnx(self) -> Path:
        return self.folder / "dynamo" / f"{self.model}.onnx"

    @property
    def old_onnx(self) -> Path:
        """The model in an opset that jaxonnxruntime knows."""
        return self.folder / f"opset-{OLD_OPSET}" / f"{self.model}.onnx"

    def weights(self) -> Arrays:
        from safetensors.numpy import load_file

        stored = load_file(self.port / "weights.safetensors")
        return {path: x for path, x in stored.items() if x.dtype == np.float32}

    def batches(self) -> list[tuple[Arrays, np.ndarray]]:
        """Return seeded inputs with targets. The first ones are equal, so that their loss falls."""
        seeds = (max(number, COMPARED_CALLS - 1) for number in range(BATCHES))
        return [self._batch(np.random.default_rng(seed)) for seed in seeds]

    def _batch(self, random: np.random.Generator) -> tuple[Arrays, np.ndarray]:
        if self.length is None:
            images = random.standard_normal((self.batch, 3, 224, 224), np.float32)
            return {"pixel_values": images}, random.integers(0, 1000, self.batch)
        ids = random.integers(1, _VOCABULARY[self.model], (self.batch, self.length))
        if self.model in QLLM:
            return {"input_ids": ids}, ids
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self.model == "distilgpt2":
            return inputs, ids
        inputs["token_type_ids"] = np.zeros_like(ids)
        return inputs, random.standard_normal((*ids.shape, 384), np.float32)


WORKLOADS = [
    Workload("minilm", 1, 16),
    Workload("minilm", 8, 128),
    Workload("distilgpt2", 1, 16),
    Workload("distilgpt2", 8, 128),
    Workload("resnet-50", 1),
    Workload("resnet-50", 8),
    Workload("qllm-micro", 1, 16),
    Workload("qllm", 8, 128),
]


def build(workload: Workload) -> None:
    """Make the port and the ONNX file, unless they are there."""
    if all(path.exists() for path in (workload.port, workload.onnx, workload.old_onnx)):
        return
    import eshkol_port
    import eshkol_qllm
    import zoo_models
    from race import in_pytorch

    for path in (workload.port, workload.onnx, workload.old_onnx):
        path.parent.mkdir(parents=True, exist_ok=True)
    if workload.model in QLLM:
        shared = {"num_heads": HEADS[workload.model], "max_seq_len": 128, "scoring": "geodesic"}
        eshkol_qllm.new_model(QLLM[workload.model] | shared).save(workload.port, force=True)
        in_pytorch.export_qllm(workload)
    else:
        original = zoo_models.build(workload.folder, workload.model, "dynamo")
        eshkol_port.import_model(original).save(workload.port, force=True)
        module = zoo_models.source_of(workload.model)
        zoo_models.export(workload.model, module, "torchscript", workload.old_onnx, OLD_OPSET)
