"""Which opset can express a node."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

import onnx

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.types import to_code

Operands = tuple[dtypes.DType | None, ...]
"""None is an input that is left out, or whose type is not known."""


class OpsetTooOld(EshkolError):
    def __init__(self, opset: int, needed: int, feature: str) -> None:
        message = f"opset {opset} cannot express {feature}"
        super().__init__("unsupported", message, hint=f"export with --opset {needed}")
        self.needed = needed


class NoOpset(EshkolError):
    """The operator has no form, in any opset, for these element types."""


@cache
def check_node(operator: str, opset: int, operands: Operands, attributes: Collection[str]) -> None:
    if (lacking := _lacking(operator, opset, operands, attributes)) is None:
        return
    for later in range(opset + 1, schemas.NEWEST_OPSET + 1):
        if _lacking(operator, later, operands, attributes) is None:
            raise OpsetTooOld(opset, later, lacking)
    raise NoOpset("unsupported", f"ONNX has no {lacking}")


def check_dtype(dtype: dtypes.DType, opset: int) -> None:
    """Refuse an element type that is newer than `opset`."""
    for later in range(opset, schemas.NEWEST_OPSET + 1):
        if any(_lacking(each, later, (dtype,), ()) is None for each in ("Identity", "Cast")):
            if later > opset:
                raise OpsetTooOld(opset, later, f"the dtype {dtypes.name_of(dtype)}")
            return


def _lacking(
    operator: str, opset: int, operands: Operands, attributes: Collection[str]
) -> str | None:
    schema = schemas.schema_of(operator, opset)
    if schema is None or schema.deprecated:
        return operator
    if len(operands) > schema.max_input:
        return f"{operator} with {len(operands)} inputs"
    if unknown := set(attributes) - schema.attributes.keys():
        return f"{operator} with {min(unknown)}"
    for position, dtype in enumerate(operands):
        if (
            dtype is not None
            and _type_name(dtype) not in schemas.formal(schema.inputs, position).types
        ):
            return f"{operator} of {dtypes.name_of(dtype)}"
    return None


def _type_name(dtype: dtypes.DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(to_code(dtype)).lower()})"
