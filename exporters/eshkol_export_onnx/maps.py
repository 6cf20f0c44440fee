"""Outputs that are sequences of maps, a type that onnx-ir lacks."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper


def keep_maps_for_outputs(graph: ir.Graph) -> dict[str, onnx.TypeProto]:
    """Give any other reader of a ZipMap its tensor, and return the outputs' types by name."""
    types = {}
    for node in [each for each in graph.all_nodes() if each.op_type == "ZipMap"]:
        (maps,), (tensor,) = node.outputs, node.inputs
        for user, position in list(maps.uses()):
            user.replace_input_with(position, tensor)
        if node.graph is not graph:
            node.op_type, node.domain = "Identity", ""
            node.attributes.clear()
        elif maps.is_graph_output():
            has_names = "classlabels_strings" in node.attributes
            key = TensorProto.STRING if has_names else TensorProto.INT64
            row = helper.make_map_type_proto(
                key, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
            )
            types[str(maps.name)] = helper.make_sequence_type_proto(row)
    return types


def declare(path: Path, types: dict[str, onnx.TypeProto]) -> None:
    """Change the types of outputs of the model at `path`."""
    proto = onnx.load_model_from_string(path.read_bytes())
    for output in proto.graph.output:
        if output.name in types:
            output.type.CopyFrom(types[output.name])
    path.write_bytes(proto.SerializeToString())
