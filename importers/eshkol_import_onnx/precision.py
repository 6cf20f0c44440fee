"""The float types that each output of an ONNX model passes through."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from eshkol_import_onnx.faults import quiet
from eshkol_import_onnx.loading import OnnxModel, with_subgraphs
from eshkol_import_onnx.protos import MAP_READERS
from eshkol_lang.tensors import dtypes

_READ_ONLY_THE_TYPE = {("Shape", 0), ("Size", 0), ("CastLike", 1)}


def _infer_types(model: ir.Model) -> None:
    """onnx-ir has no type for a map, so the nodes that make or take one are hidden meanwhile."""
    nodes = model.graph.all_nodes()
    hidden = {node: node.op_type for node in nodes if node.op_type in ("ZipMap", *MAP_READERS)}
    for node in hidden:
        node.op_type = "Hidden"
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node, op_type in hidden.items():
        node.op_type = op_type


def float_types(model: OnnxModel) -> dict[str, set[dtypes.DType]]:
    """Return, for each output, the float types of the results that it is computed from.

    An input or a stored tensor is exact in its own type, so that alone does not count.
    """
    with quiet():
        _infer_types(model.content)
    found: dict[ir.Value | None, set[dtypes.DType]] = {}
    for outer in model.nodes:
        types: set[dtypes.DType] = set()
        for node in with_subgraphs(outer):
            for position, value in enumerate(node.inputs):
                if (node.op_type, position) not in _READ_ONLY_THE_TYPE:
                    types.update(found.get(value, ()))
            if node.op_type != "Constant":
                results = (value.dtype for value in node.outputs if value.dtype)
                types.update(each.numpy() for each in results if each.is_floating_point())
        found.update(dict.fromkeys(outer.outputs, types))
    return {str(value.name): found.get(value, set()) for value in model.content.graph.outputs}
