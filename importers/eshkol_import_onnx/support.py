"""Which nodes can be translated, and the arguments that their readers get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.loading import OnnxModel, with_subgraphs
from eshkol_import_onnx.tensors import elements
from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.schemas import Schema, plain
from eshkol_onnx_ops.table import Reader, reader_for

# ONNX Runtime's optimiser writes these into models older than the opsets that have them.
_RUN_BEFORE_STANDARD = {
    "LayerNormalization": 17,
    "MeanVarianceNormalization": 9,
    "ThresholdedRelu": 10,
}


@dataclass(frozen=True)
class Operator:
    """An operator by its full name, at the version that a model has of its domain."""

    name: str
    opset: int

    @staticmethod
    def of(node: ir.Node, opsets: Mapping[str, int]) -> Operator:
        domain = "" if node.domain == "ai.onnx" else node.domain
        return Operator(schemas.full_name(domain, node.op_type), opsets.get(domain, 1))

    def __str__(self) -> str:
        domain, _, op_type = self.name.rpartition(".")
        return f"{op_type} ({domain or 'ai.onnx'}, opset {self.opset})"

    @property
    def schema(self) -> Schema | None:
        return schemas.schema_of(self.name, self.opset)

    @property
    def reader(self) -> Reader | None:
        is_too_new = self.schema is None and schemas.is_standard(self.name)
        is_too_new &= self.name not in _RUN_BEFORE_STANDARD
        return None if is_too_new else reader_for(self.name, self.opset)

    @property
    def defaults(self) -> dict[str, Any]:
        opset = max(self.opset, _RUN_BEFORE_STANDARD.get(self.name, 1))
        return schemas.defaults(self.name, opset)

    @property
    def keeps_dtype(self) -> bool:
        """Whether the first output has the first input's type."""
        schema = self.schema
        return bool(
            schema and schema.inputs and schema.inputs[0].type_str == schema.outputs[0].type_str
        )


def refuse_unsupported(model: OnnxModel) -> None:
    """Raise one error that lists every operator, and every attribute, that has no translation."""
    found: Counter[str] = Counter()
    for node in (inner for outer in model.nodes for inner in with_subgraphs(outer)):
        operator = Operator.of(node, model.opsets)
        if operator.name == "Constant":
            continue
        if (reader := operator.reader) is None:
            found[str(operator)] += 1
            continue
        for name, attribute in node.attributes.items():
            is_default = plain(attribute) == operator.defaults.get(name)
            if name not in reader.signature.parameters and not is_default:
                found[f"{operator} with {name} = {plain(attribute)}"] += 1
    if found:
        lines = "".join(f"\n  {title}: {counted(n, 'node')}" for title, n in sorted(found.items()))
        raise EshkolError(
            "unsupported",
            f"{model.path} uses operators that cannot be imported:{lines}",
            hint="export the model without them, for example before it is optimised or quantised",
        )


def keywords(
    node: ir.Node, operator: Operator, reader: Reader, path: Path, *, exact: bool
) -> dict[str, Any]:
    """Return the attributes that `reader` names.

    A float attribute is a float32. Unless it must be `exact`, it gets that type's fewest digits.
    """
    given = {name: plain(attribute) for name, attribute in node.attributes.items()}
    last_used = max(i for i, value in enumerate(node.outputs) if value.name or not i)
    extras = {"opset": operator.opset, "outputs": last_used + 1}
    found = {}
    for name, value in (operator.defaults | given | extras).items():
        if name in reader.signature.parameters:
            if isinstance(value, float) and not exact:
                value = dtypes.shortest(np.float32(value))
            found[name] = elements(value, path) if isinstance(value, ir.TensorProtocol) else value
    return found


def check_against_schema(node: ir.Node, operator: Operator) -> None:
    """Object to a node that lacks what its operator needs, or has an attribute of another type."""
    if (schema := operator.schema) is None:
        return
    rules.require(
        schema.min_input <= len(node.inputs) <= schema.max_input, "has too many or too few inputs"
    )
    for position, value in enumerate(node.inputs):
        formal = schemas.formal(schema.inputs, position)
        is_optional = formal.option == Schema.FormalParameterOption.Optional
        rules.require(value is not None or is_optional, f"lacks its input {formal.name}")
    for name, declared in schema.attributes.items():
        given = node.attributes.get(name)
        rules.require(given is not None or not declared.required, f"lacks its attribute {name}")
        fits = given is None or given.type.value == declared.type.value  # type: ignore[attr-defined]
        rules.require(fits, f"has an attribute {name} of the wrong type")
    unknown = sorted(node.attributes.keys() - schema.attributes.keys())
    rules.require(
        not unknown, f"has {listing(unknown)}, which opset {operator.opset} does not give it"
    )


def check_integer_inputs(operator: Operator, inputs: Sequence[Any]) -> None:
    """Object to an axis, a size or an index that is not an integer."""
    for formal, value in zip(
        operator.schema.inputs if operator.schema else (), inputs, strict=False
    ):
        if isinstance(value, Abstract) and all("int" in each for each in formal.types):
            rules.require(dtypes.is_integer(value.dtype), f"needs integers as its {formal.name}")
