"""The float types that each output of an ONNX model passes through."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from eshkol_import_onnx.loading import OnnxModel, quiet, with_subgraphs
from eshkol_lang.tensors import dtypes

_READ_ONLY_THE_TYPE = {("Shape", 0), ("Size", 0), ("CastLike", 1)}


def _infer_types(model: ir.Model) -> None:
    """onnx-ir could not read a map's type back, so a ZipMap is hidden meanwhile."""
    hidden = [node for node in model.graph.all_nodes() if node.op_type == "ZipMap"]
    for node in hidden:
        node.op_type = "HiddenZipMap"
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in hidden:
        node.op_type = "ZipMap"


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
