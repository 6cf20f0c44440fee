"""The reference for a dequantised port: the original, in which no activation is rounded.

Codes become floats that keep their fractions. The weights stay codes, for the reference to decode.
This shares nothing with the pass that makes the port, so each checks the other.
"""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

from eshkol_import_onnx.quantized.float_operators import EXPANSIONS, Builder, refusal
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops.types import to_dtype

_SAME_CODES = {
    *("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "Resize", "Upsample", "Relu"),
}
_WITH_OTHER_CODES = {
    **dict.fromkeys(("Concat", "Max", "Min", "Clip"), slice(None)),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
_NO_CODES = "Shape", "Size", "ArgMax", "ArgMin"


def remove_rounding(proto: onnx.ModelProto) -> bool:
    """Change `proto`, and return whether there was anything to remove."""
    inferred = onnx.shape_inference.infer_shapes(_without_data(proto))
    builder = Builder(inferred.graph, {x.domain: x.version for x in proto.opset_import}.get("", 1))
    _rewrite(proto.graph, builder)
    return builder.has_changed


def _without_data(proto: onnx.ModelProto) -> onnx.ModelProto:
    light = onnx.ModelProto()
    light.CopyFrom(proto)
    for tensor in light.graph.initializer:
        if len(tensor.raw_data) > 1024:
            tensor.ClearField("raw_data")
    return light


def _rewrite(graph: onnx.GraphProto, b: Builder) -> None:
    outer, b.nodes = b.nodes, []
    b.constants.update(tensor.name for tensor in graph.initializer)
    for node in graph.node:
        parts = [each.g for each in node.attribute if each.type == each.GRAPH]
        for part in parts:
            _rewrite(part, b)
        given = list(filter(None, node.input))
        if b.constants.issuperset(given) and not (parts or node.op_type.startswith("Random")):
            b.constants.update(node.output)
            b.nodes.append(node)
        elif not _expanded(node, b):
            b.nodes.append(_carrying(node, b) if b.loose.keys() & given else node)
    for output in graph.output:
        if output.name in b.loose:
            _round(output.name, b)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in b.nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    b.nodes = outer


def _expanded(node: onnx.NodeProto, b: Builder) -> bool:
    if node.op_type not in EXPANSIONS:
        return False
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    b.stem = node.name or node.output[0]
    expand = EXPANSIONS[node.op_type]
    is_expanded = expand(b, list(node.output), *node.input, **attributes) is not False
    b.has_changed |= is_expanded
    return is_expanded


def _carrying(node: onnx.NodeProto, b: Builder) -> onnx.NodeProto:
    dtype = next(b.loose[name][1] for name in node.input if name in b.loose)
    settings = {each.name: each.i for each in node.attribute}
    to_floats = node.op_type == "Cast" and dtypes.is_float(to_dtype(settings["to"]))
    adds_bias = node.op_type == "Add" and dtype == TensorProto.INT32
    if node.op_type in _WITH_OTHER_CODES or adds_bias:
        for position in range(len(node.input))[_WITH_OTHER_CODES.get(node.op_type, slice(2))]:
            node.input[position] = node.input[position] and b.codes(node.input[position])
    elif node.op_type in (*_SAME_CODES, *_NO_CODES) or to_floats:
        node.input[0] = b.codes(node.input[0])
    else:
        raise refusal(f"{node.op_type} works on its codes")
    if node.op_type not in _NO_CODES and not to_floats:
        for position, name in enumerate(node.output[: None if node.op_type == "Split" else 1]):
            node.output[position] = f"{name}/unrounded"
            b.loose[name] = node.output[position], dtype
    return node


def _round(name: str, b: Builder) -> None:
    codes, dtype = b.loose[name]
    if not dtypes.is_float(to_dtype(dtype)):
        codes = b.node("Round", codes)
    b.nodes.append(helper.make_node("Cast", [codes], [name], to=dtype))
