"""Making ONNX Runtime compute a quantised model as its operators are defined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from eshkol_import_onnx import runtime

# The positions of each product's left codes and their zero, and of its right codes and theirs.
_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (0, 2, 1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (0, 2, 3, 5)),
    "MatMulIntegerToFloat": (0, 4, 1, 5),
    "DynamicQuantizeMatMul": (0, 0, 1, 3),
    "QAttention": (0, 6, 1, 7),
}
_FULL_PRECISION = (
    "MatMulNBits ran in full precision, though its accuracy_level lets a runtime round its input"
)
_NO_OVERFLOW = (
    "on this processor ONNX Runtime can overflow in products of uint8 and int8, so it was given"
    " the same weights as uint8"
)


def needs_care(op_types: Iterable[str]) -> bool:
    return not {*_PRODUCTS, "MatMulNBits"}.isdisjoint(op_types)


def make_faithful(proto: onnx.ModelProto) -> list[str]:
    """Change `proto` in ways that keep its meaning, and return what to tell the user of that."""
    return list(dict.fromkeys(_changes(proto.graph, ChainMap())))


def _changes(graph: onnx.GraphProto, outer: ChainMap[str, int]) -> Iterator[str]:
    types = outer.new_child({x.name: x.type.tensor_type.elem_type for x in graph.input})
    types.update((x.name, x.data_type) for x in graph.initializer)
    harmless = {x.name for x in graph.initializer if _has_reduced_range(x)}
    position = 0
    while position < len(graph.node):
        node, added = graph.node[position], []
        types.update(_made_types(node, types))
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _changes(attribute.g, types)
            elif attribute.name == "accuracy_level" and attribute.i > 1:
                attribute.i = 0
                yield _FULL_PRECISION
        is_product = node.op_type in _PRODUCTS and len(node.input) > _PRODUCTS[node.op_type][2]
        is_at_risk = is_product and node.input[_PRODUCTS[node.op_type][2]] not in harmless
        if is_at_risk and (added := _unsigned(node, types)):
            yield _NO_OVERFLOW
        for each in added:
            graph.node.insert(position, each)
            position += 1
        position += 1


def _made_types(node: onnx.NodeProto, types: ChainMap[str, int]) -> dict[str, int]:
    """Return the types of the codes and zeros that a node makes, if they are plain to see."""
    if node.op_type == "DynamicQuantizeLinear":
        return dict.fromkeys(node.output[::2], TensorProto.UINT8)
    if node.op_type == "Constant" and node.attribute:
        return {node.output[0]: node.attribute[0].t.data_type}
    is_moved = node.op_type in ("Transpose", "Reshape", "Expand", "Identity")
    return {node.output[0]: types.get(node.input[0], 0)} if is_moved else {}


def _has_reduced_range(tensor: TensorProto) -> bool:
    """Quantisers can keep weights to 7 bits, whose products never overflow."""
    if tensor.data_type != TensorProto.INT8 or tensor.data_location == TensorProto.EXTERNAL:
        return False
    codes = numpy_helper.to_array(tensor)
    return bool(codes.min(initial=0) >= -64 and codes.max(initial=0) <= 64)


def _unsigned(node: onnx.NodeProto, types: ChainMap[str, int]) -> list[onnx.NodeProto]:
    """Move the node's int8 weight and its zero up by 128. Return the nodes that do so."""
    left, left_zero, *slots = _PRODUCTS[node.op_type]
    names = [*node.input, *[""] * slots[1]]
    lefts = types.get(names[left]), types.get(names[left_zero])
    is_unsigned = TensorProto.UINT8 in lefts or node.op_type == "DynamicQuantizeMatMul"
    if not (is_unsigned and types.get(names[slots[0]]) == TensorProto.INT8 and _overflows()):
        return []
    node.input.extend([""] * (slots[1] + 1 - len(node.input)))
    shift = f"{node.output[0]}/shift"
    added = [
        helper.make_node("Constant", [], [shift], value=numpy_helper.from_array(np.array(128)))
    ]
    for slot in slots:
        wide, moved, narrow = (f"{shift}/{slot}/{step}" for step in range(3))
        if names[slot]:
            added.append(helper.make_node("Cast", [names[slot]], [wide], to=TensorProto.INT64))
            added.append(helper.make_node("Add", [wide, shift], [moved]))
        source = moved if names[slot] else shift
        added.append(helper.make_node("Cast", [source], [narrow], to=TensorProto.UINT8))
        node.input[slot] = narrow
    return added


@cache
def _overflows() -> bool:
    """Without VNNI, x86 adds pairs of such products in 16 bits."""
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]>'
        " probe (uint8[4,16] a, int8[16,4] b) => (int32[4,4] y) { y = MatMulInteger(a, b) }"
    )
    session = runtime.open_session(probe.SerializeToString(), Path("probe"))
    inputs = {"a": np.full((4, 16), 255, "u1"), "b": np.full((16, 4), 127, "i1")}
    return bool((runtime.run(session, inputs)["y"] != 16 * 255 * 127).any())
