"""Keeping a layer's codes as weights, though they are integers that could go into the source."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.loading import OnnxModel
from eshkol_import_onnx.tensors import elements
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.tensors import dtypes

_CODES = {
    **dict.fromkeys(("DequantizeLinear", "DequantizePacked", "GatherBlockQuantized"), (0,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat"), (0, 1)),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "QAttention"), (1,)),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), (0, 3)),
    "QLinearConv": (3, 8),
    "QGemm": (0, 3, 6),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
}
_PASSING = "Gather", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity"


def set_codes_aside(model: OnnxModel) -> dict[str, np.ndarray]:
    """Make inputs of them, so that translation computes nothing from their values."""
    graph, found = model.content.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and _holds_codes(value) and _is_known(tensor) and tensor.shape:
            array = elements(tensor, model.path)
            if array.size and (dtypes.is_integer(array.dtype) or dtypes.is_narrow(array.dtype)):
                found[name] = array
                del graph.initializers[name]
                value.const_value = None
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
                if not value.is_graph_input():
                    graph.inputs.append(value)
    return found


def restore_codes(graph: Graph, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        graph.weights[graph.inputs.pop(name)] = Weight(name, array, "constant")


def _is_known(tensor: ir.TensorProtocol) -> bool:
    """Translation refuses the other types, and says where they are."""
    return tensor.dtype.numpy() in dtypes.BY_NAME.values() if tensor.dtype else False


def _holds_codes(value: ir.Value) -> bool:
    return any(
        position in _CODES.get(node.op_type, ())
        or (position == 0 and node.op_type in _PASSING and _holds_codes(node.outputs[0]))
        for node, position in value.uses()
    )
