"""Keeping a layer's codes and scales as weights, even if they are few enough for the source."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.loading import OnnxModel
from eshkol_import_onnx.tensors import elements
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops.schemas import full_name
from eshkol_onnx_ops.table import FIXED_INPUTS, Unsupported
from eshkol_onnx_ops.types import to_dtype

_QUANTIZED = re.compile(r"Q[A-Z].*|.*([Qq]uantize|Integer|NBits|Bnb4).*")
_PASSING = "Gather", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity"


def set_codes_aside(model: OnnxModel) -> dict[str, np.ndarray]:
    """Make inputs of them, so that translation computes nothing from their values."""
    graph, found = model.content.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and _is_known(tensor) and _is_wanted(value, tensor):
            found[name] = elements(tensor, model.path)
            del graph.initializers[name]
            value.const_value = None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(found[name].shape)
            if not value.is_graph_input():
                graph.inputs.append(value)
    return found


def restore_codes(graph: Graph, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        graph.weights[graph.inputs.pop(name)] = Weight(name, array, "constant")


def _is_known(tensor: ir.TensorProtocol) -> bool:
    """Translation refuses the other types, and says where they are."""
    try:
        return to_dtype(int(tensor.dtype)) != dtypes.STRING
    except Unsupported:
        return False


def _is_wanted(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """A single scale or zero reads better in the source, and a float bias has a role to find."""
    slots = [slot for slot in _slots(value) if _QUANTIZED.fullmatch(slot[0].rpartition(".")[2])]
    if dtypes.is_float(dtype := tensor.dtype.numpy()) and not dtypes.is_narrow(dtype):
        return tensor.size > 1 and not FIXED_INPUTS.isdisjoint(slots)
    return bool(slots) and len(tensor.shape) > 0 and tensor.size > 0


def _slots(value: ir.Value) -> Iterator[tuple[str, int]]:
    for node, position in value.uses():
        if position == 0 and node.op_type in _PASSING:
            yield from _slots(node.outputs[0])
        else:
            yield full_name(node.domain, node.op_type), position
