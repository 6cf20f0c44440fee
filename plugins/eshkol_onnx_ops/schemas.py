"""What the onnx library says of its operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

Schema = onnx.defs.OpSchema

NEWEST_OPSET = onnx.defs.onnx_opset_version()
_LARGEST_VERSION = 2**31 - 1


def domain_of(name: str) -> str:
    """The default domain has two names."""
    return "" if name == "ai.onnx" else name


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain_of(domain) else op_type


def function_key(function: onnx.FunctionProto) -> tuple[str, str, str]:
    return domain_of(function.domain), function.name, function.overload


def newest_opset(domain: str) -> int:
    return onnx.defs.C.schema_version_map().get(domain, (1, _LARGEST_VERSION))[1]


@cache
def schema_of(operator: str, opset: int) -> Schema | None:
    """`opset` is the version of the operator's own domain."""
    domain, _, op_type = operator.rpartition(".")
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def is_standard(operator: str) -> bool:
    """Return whether some opset defines it. Runtimes put operators of their own in any domain."""
    return schema_of(operator, _LARGEST_VERSION) is not None


def has_function(schema: Any) -> bool:
    return bool(schema) and (schema.has_function or schema.has_context_dependent_function)


def plain(attribute: ir.Attr) -> Any:
    return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value


@cache
def defaults(operator: str, opset: int) -> dict[str, Any]:
    schema = schema_of(operator, opset)
    declared = schema.attributes.items() if schema else ()
    return {
        name: plain(ir.serde.deserialize_attribute(each.default_value))
        for name, each in declared
        if each.default_value.type
    }


def formal(parameters: Sequence[Schema.FormalParameter], position: int) -> Schema.FormalParameter:
    """Return the parameter at `position`. The last one may stand for any number."""
    return parameters[min(position, len(parameters) - 1)]
