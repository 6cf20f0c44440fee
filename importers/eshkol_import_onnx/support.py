"""Which nodes can be translated, and the arguments that their readers get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from eshkol_import_onnx.loading import DEFAULT_DOMAINS, OnnxModel, with_subgraphs
from eshkol_import_onnx.tensors import elements
from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Reader, reader_for


@cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def find_reader(node: ir.Node, opset: int) -> Reader | None:
    is_standard = node.domain in DEFAULT_DOMAINS and schema_of(node.op_type, opset)
    return reader_for(node.op_type, opset) if is_standard else None


def refuse_unsupported(model: OnnxModel) -> None:
    """Raise one error that lists every operator, and every attribute, that has no translation."""
    found: Counter[str] = Counter()
    for node in (inner for outer in model.nodes for inner in with_subgraphs(outer)):
        version = model.content.opset_imports.get(node.domain, model.opset)
        title = f"{node.op_type} ({node.domain or 'ai.onnx'}, opset {version})"
        if node.op_type == "Constant" and node.domain in DEFAULT_DOMAINS:
            continue
        if (reader := find_reader(node, model.opset)) is None:
            found[title] += 1
            continue
        defaults = _defaults(node.op_type, model.opset)
        for name, attribute in node.attributes.items():
            if name not in reader.signature.parameters and _plain(attribute) != defaults.get(name):
                found[f"{title} with {name} = {_plain(attribute)}"] += 1
    if found:
        lines = "".join(f"\n  {title}: {counted(n, 'node')}" for title, n in sorted(found.items()))
        raise EshkolError(
            "unsupported",
            f"{model.path} uses operators that cannot be imported:{lines}",
            hint="export the model without them, for example before it is optimised or quantised",
        )


def _plain(attribute: ir.Attr) -> Any:
    return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value


@cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op_type, opset)
    declared = schema.attributes.items() if schema else ()
    return {
        name: _plain(ir.serde.deserialize_attribute(each.default_value))
        for name, each in declared
        if each.default_value.type
    }


def keywords(node: ir.Node, reader: Reader, model: OnnxModel, *, exact: bool) -> dict[str, Any]:
    """Return the attributes that `reader` names.

    A float attribute is a float32. Unless it must be `exact`, it gets that type's fewest digits.
    """
    given = {name: _plain(attribute) for name, attribute in node.attributes.items()}
    last_used = max(i for i, value in enumerate(node.outputs) if value.name or not i)
    extras = {"opset": model.opset, "outputs": last_used + 1}
    found = {}
    for name, value in (_defaults(node.op_type, model.opset) | given | extras).items():
        if name in reader.signature.parameters:
            if isinstance(value, float) and not exact:
                value = dtypes.shortest(np.float32(value))
            found[name] = (
                elements(value, model.path) if isinstance(value, ir.TensorProtocol) else value
            )
    return found


def check_against_schema(node: ir.Node, opset: int) -> None:
    """Object to a node that lacks what its operator needs, or has an attribute of another type."""
    schema = schema_of(node.op_type, opset)
    assert schema is not None
    rules.require(
        schema.min_input <= len(node.inputs) <= schema.max_input, "has too many or too few inputs"
    )
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    for position, value in enumerate(node.inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        rules.require(
            value is not None or formal.option == optional, f"lacks its input {formal.name}"
        )
    for name, declared in schema.attributes.items():
        given = node.attributes.get(name)
        rules.require(given is not None or not declared.required, f"lacks its attribute {name}")
        fits = given is None or given.type.value == declared.type.value  # type: ignore[attr-defined]
        rules.require(fits, f"has an attribute {name} of the wrong type")
    unknown = node.attributes.keys() - schema.attributes.keys()
    rules.require(
        not unknown, f"has {listing(sorted(unknown))}, which opset {opset} does not give it"
    )


def check_integer_inputs(node: ir.Node, inputs: Sequence[Abstract | None], opset: int) -> None:
    """Object to an axis, a size or an index that is not an integer."""
    schema = schema_of(node.op_type, opset)
    for formal, value in zip(schema.inputs if schema else (), inputs, strict=False):
        if value and all("int" in each for each in formal.types):
            rules.require(dtypes.is_integer(value.dtype), f"needs integers as its {formal.name}")


def keeps_dtype(node: ir.Node, opset: int) -> bool:
    """Return whether the operator's first output has its first input's type."""
    schema = schema_of(node.op_type, opset)
    return bool(
        schema and schema.inputs and schema.inputs[0].type_str == schema.outputs[0].type_str
    )
