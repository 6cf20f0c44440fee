"""Operators that ONNX defines by a function of simpler ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from eshkol_import_onnx.faults import quiet
from eshkol_import_onnx.support import Operator
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.containers import full_type
from eshkol_onnx_ops.value_types import to_onnx


def body_of(node: ir.Node, operator: Operator, inputs: Sequence[Any]) -> ir.Function:
    """Return the function for these inputs, with the node's attributes put in."""
    with quiet():
        function = ir.serde.deserialize_function(_proto(node, operator, inputs))
    schema = operator.schema
    assert schema is not None
    defaults = (each.default_value for each in schema.attributes.values())
    given = {each.name: ir.serde.deserialize_attribute(each) for each in defaults if each.type}
    given |= node.attributes
    for inner in function.all_nodes():
        for name, attribute in list(inner.attributes.items()):
            if attribute.is_ref():
                del inner.attributes[name]
                if (meant := given.get(str(attribute.ref_attr_name))) is not None:
                    inner.attributes[name] = ir.Attr(name, meant.type, meant.value)
    return function


def _proto(node: ir.Node, operator: Operator, inputs: Sequence[Any]) -> onnx.FunctionProto:
    schema: Any = operator.schema
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, operator.opset)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    version = _nearest(schema.context_dependent_function_opset_versions, operator.opset)
    content = schema.get_context_dependent_function_with_opset_version(
        version, ir.serde.serialize_node(node).SerializeToString(), list(map(_type, inputs))
    )
    rules.require(content, "has inputs or attributes that its definition does not allow")
    return onnx.FunctionProto.FromString(content)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(value: Any) -> bytes:
    if value is None:
        return b""
    known = to_onnx(full_type(value))
    described = ir.Value(name="x", type=known.type, shape=known.shape)
    return ir.serde.serialize_value(described).type.SerializeToString()
