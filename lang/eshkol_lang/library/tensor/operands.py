"""Reading a procedure's arguments as arrays, dtypes and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.data import List, MutableString, Scalar, Tensor, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import is_number
from eshkol_lang.library import elements
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, parameters
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.sizes import Dim, Size

COLLECTIONS = Tensor | Vector | List


def wrong_type(name: str, wanted: str, value: Any) -> EshkolError:
    return EshkolError("wrong-type", f"{name} needs {wanted}, got {mention(value)}")


def dtype_of(name: str, value: Any) -> dtypes.DType:
    try:
        return parameters.read_dtype(value)
    except parameters.Unfit:
        raise wrong_type(name, "a dtype such as f32", value) from None


def converted(name: str, data: Any, dtype: Any) -> Any:
    """Return a number, a tensor, or nested lists and vectors of them, as an array of `dtype`."""
    dtype = dtype_of(name, dtype)
    if dtype == dtypes.STRING and not isinstance(data, Tensor):
        return _strings(name, data)
    try:
        return as_array(parameters.operand(data), dtype)
    except parameters.Unfit:
        if not isinstance(data, Vector | List):
            raise wrong_type(name, "numbers", data) from None
    return ops.stack([converted(name, row, dtype) for row in items_of(data)])


def _strings(name: str, data: Any) -> np.ndarray:
    def nested(item: Any) -> Any:
        if isinstance(item, Vector | List):
            return list(map(nested, items_of(item)))
        if not isinstance(item, str | MutableString):
            raise wrong_type(name, "strings", item)
        return str(item)

    try:
        return np.array(nested(data), dtypes.STRING)
    except ValueError:
        raise EshkolError(
            "shape-mismatch", "the rows of a tensor must all have one length"
        ) from None


def array_of(name: str, value: Any) -> Any:
    """Return a tensor's array. A vector or a list of numbers counts as a tensor of float64."""
    if isinstance(value, Tensor):
        return value.array
    if not isinstance(value, Vector | List):
        raise wrong_type(name, "a tensor", value)
    return converted(name, value, dtypes.F64)


def arrays_of(name: str, values: Sequence[Any]) -> list[Any]:
    """Return the operands of one op. Beside a tensor, a vector or a list takes its dtype."""
    if any(isinstance(value, Tensor) for value in values):
        return list(values)
    return [array_of(name, value) for value in values]


def items_of(collection: Tensor | Vector | List) -> list[Any]:
    if isinstance(collection, Tensor):
        return elements.numbers_in(collection)
    return collection.items if isinstance(collection, Vector) else list(collection)


def whole(name: str, value: Any) -> Dim:
    """Return a size or a position. It may be inexact, as one that was read from a tensor is."""
    number = elements.plain(value) if isinstance(value, Scalar) else value
    if type(number) is float and number.is_integer():
        return int(number)
    if type(number) not in (int, Size):
        raise wrong_type(name, "a whole number", value)
    return number


def sizes_of(name: str, arguments: Sequence[Any]) -> list[Dim]:
    """Return the sizes that were given one by one, or in one collection."""
    if len(arguments) == 1 and isinstance(arguments[0], COLLECTIONS):
        arguments = items_of(arguments[0])
    return [whole(name, size) for size in arguments]


def real(name: str, value: Any) -> Any:
    """Return `value`, which must be a real number or a tensor of rank 0."""
    is_scalar = is_number(value) or (isinstance(value, Tensor) and not elements.shape_of(value))
    if not is_scalar or type(value) is complex:
        raise wrong_type(name, "a real number", value)
    return value
