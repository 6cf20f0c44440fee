"""Which nodes can be translated, and the arguments that their readers get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.definitions import advice
from eshkol_import_onnx.loading import GRADIENT, OnnxModel
from eshkol_import_onnx.tensors import elements
from eshkol_lang.errors import counted, listing
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.containers import ListType, OptionalType, Unranked, full_type
from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.schemas import Schema, plain
from eshkol_onnx_ops.table import Reader, Unsupported, reader_for
from eshkol_port.model.port import Blocked

Definitions = Mapping[str, Reader]
"""The readers that the user or a plugin gave, by an operator's full name."""

# ONNX Runtime's optimiser writes these into models older than the opsets that have them.
_RUN_BEFORE_STANDARD = {
    "LayerNormalization": 17,
    "MeanVarianceNormalization": 9,
    "ThresholdedRelu": 10,
}

# Runtimes disagree on whether a value other than 0 and 1 turns these on.
_FLAGS = frozenset(
    """
    align_corners allowzero antialias causal ceil_mode center_point_box channels_last
    count_include_pad detect_negative detect_positive do_rotary exclude_outside exclusive fmod
    input_forget interleaved inverse is_case_sensitive is_causal is_packed_batching keepdims largest
    new_axis noop_with_empty_axes normalize_routing_weights onesided periodic reverse
    rotary_interleaved saturate select_last_index sorted spatial storage_order training_mode
    unidirectional upper zeros
    """.split()  # noqa: SIM905
)

_NEED_NO_RANK = ("Identity", "Loop", "Optional", "SequenceConstruct", "SequenceInsert")


@dataclass(frozen=True)
class Operator:
    """An operator by its full name, at the version that a model has of its domain."""

    name: str
    opset: int

    @staticmethod
    def of(node: ir.Node, opsets: Mapping[str, int]) -> Operator:
        name = schemas.full_name(node.domain, node.op_type)
        return Operator(name, node.version or opsets.get(node.domain, 1))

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
    def has_function(self) -> bool:
        return schemas.has_function(self.schema)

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


def refuse_unsupported(model: OnnxModel, definitions: Definitions) -> None:
    """Raise one error that lists every operator, and every attribute, that has no translation."""
    found: Counter[str] = Counter()
    first: ir.Node | None = None
    for node in model.all_nodes():
        found.update(obstacles := _obstacles(node, Operator.of(node, model.opsets), definitions))
        first = first or (node if obstacles else None)
    if first:
        blockers = [f"{title}: {counted(n, 'node')}" for title, n in sorted(found.items())]
        message = f"{model.path} uses operators that cannot be imported"
        raise Blocked(message, blockers, hint=advice(first))


def _obstacles(node: ir.Node, operator: Operator, definitions: Definitions) -> list[str]:
    if operator.name in ("Constant", GRADIENT):
        return []
    reader = definitions.get(operator.name) or operator.reader
    if reader is None and not operator.has_function:
        return [str(operator)]

    def is_refused(name: str, value: Any) -> bool:
        if name in _FLAGS and operator.name not in definitions and value not in (0, 1):
            return True
        return bool(reader and name not in reader.keywords and value != operator.defaults.get(name))

    given = ((name, plain(attribute)) for name, attribute in node.attributes.items())
    return [f"{operator} with {name} = {x}" for name, x in given if is_refused(name, x)]


def keywords(
    node: ir.Node, operator: Operator, reader: Reader, path: Path, *, exact: bool
) -> dict[str, Any]:
    """Return the attributes that `reader` names.

    A float attribute is a float32. Unless it must be `exact`, it gets that type's fewest digits.
    """
    given = {name: plain(attribute) for name, attribute in node.attributes.items()}
    is_split = operator.name == "Split"  # A part without a name still takes its share.
    last_used = max(i for i, value in enumerate(node.outputs) if value.name or is_split or not i)
    extras = {"opset": operator.opset, "outputs": last_used + 1} if reader.options is None else {}
    found = {}
    for name, value in (operator.defaults | extras | given).items():
        if keyword := reader.keywords.get(name):
            if isinstance(value, bytes):
                raise Unsupported(f"an attribute {name} that is not UTF-8")
            if isinstance(value, float) and not exact:
                value = dtypes.shortest(np.float32(value))
            found[keyword] = (
                elements(value, path) if isinstance(value, ir.TensorProtocol) else value
            )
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


def check_operands(operator: Operator, inputs: Sequence[Any]) -> None:
    """Object to a list in a tensor's place, or the reverse, and to an index that is no integer."""
    schema = operator.schema
    for position, value in enumerate(inputs):
        if value is None:
            continue
        formal = schemas.formal(schema.inputs, position) if schema and schema.inputs else None
        allowed, type_ = formal.types if formal else ["tensor"], full_type(value)
        name = formal.name if formal else f"input {position}"
        kind = {ListType: "seq", OptionalType: "optional"}.get(type(type_), "tensor")
        rules.require(
            any(x.startswith(kind) for x in allowed), f"cannot take a {type_} as its {name}"
        )
        if isinstance(type_, Unranked) and not operator.name.startswith(_NEED_NO_RANK):
            hint = "if it comes from an input of the model, declare that input's shape"
            raise Unsupported(f"as its {name} a tensor of unknown rank", hint)
        if kind == "tensor" and all("int" in each for each in allowed):
            rules.require(dtypes.is_integer(value.dtype), f"needs integers as its {name}")
