"""An ONNX backend that ports the model, reads the printed source back, and runs that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from eshkol_import_onnx.importer import import_proto
from eshkol_import_onnx.protos import holds_map
from eshkol_lang.errors import EshkolError, counted
from eshkol_onnx_ops.ml.ops import label_columns
from eshkol_port.model.model import Model

__all__ = ["prepare", "run_model", "supports_device"]

Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray


class PreparedModel(BackendRep):
    def __init__(self, model: Model, original: onnx.GraphProto) -> None:
        self.model = model
        stored = {each.name for each in original.initializer}
        stored |= {each.values.name for each in original.sparse_initializer}
        self._inputs = [each.name for each in original.input if each.name not in stored]
        self._labels = _labels(model) if any(holds_map(x.type) for x in original.output) else {}

    def run(self, inputs: Inputs, **_: Any) -> tuple[Any, ...]:
        """Return the outputs, by position or by name, for inputs given in either way."""
        if not isinstance(inputs, Mapping):
            names = self._inputs
            arrays = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
            if len(arrays) != len(names):
                wanted = counted(len(names), "input")
                raise EshkolError("input", f"the model takes {wanted}, got {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        outputs = self.model(inputs)
        for name, labels in self._labels.items():
            outputs[name] = [dict(zip(labels, row, strict=True)) for row in outputs[name].tolist()]
        return namedtupledict("Outputs", list(outputs))(*outputs.values())


def supports_device(device: str) -> bool:
    """Return whether `device`, "CPU" or "CUDA", is the one that JAX computes on."""
    return device.partition(":")[0] == ("CUDA" if jax.default_backend() == "gpu" else "CPU")


def prepare(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> PreparedModel:
    with jax.enable_x64(True):
        return PreparedModel(Model(import_proto(model, Path("model.onnx"))), model.graph)


def _labels(model: Model) -> dict[str, Sequence[Any]]:
    """Return the keys of each output that is a sequence of maps."""
    graph = model._record()
    last = {name: graph.producers().get(value) for name, value in graph.outputs.items()}
    return {name: x.call["labels"] for name, x in last.items() if x and x.op is label_columns}


def run_model(
    model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **_: Any
) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)
