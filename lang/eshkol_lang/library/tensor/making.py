"""The tensor library of `eshkol/xla`: the ops, and the procedures that make and inspect tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import List, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, as_number
from eshkol_lang.library import random
from eshkol_lang.library.arithmetic import GENERIC_OPS
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, parameters
from eshkol_lang.tensors.abstract import type_of
from eshkol_lang.tensors.op import Op, as_array

library = Library(dtypes.BY_NAME)

OPS = [op for op in vars(ops).values() if isinstance(op, Op) and op not in GENERIC_OPS]


def _read(name: str, wanted: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except parameters.Unfit:
        raise EshkolError("wrong-type", f"{name} needs {wanted}, got {mention(value)}") from None


def _typed(name: str, data: Any, dtype: Any) -> Any:
    return as_array(
        _read(name, "numbers, or lists of them", parameters.operand, data),
        _read(name, "a dtype such as f32", parameters.read_dtype, dtype),
    )


def _shape(sizes: Sequence[Any]) -> Any:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], List) else sizes


@library.define("tensor")
def _tensor(data: Any, *, dtype: Any = dtypes.F32) -> Tensor:
    """A tensor of a number, or of nested lists of numbers."""
    return Tensor(_typed("tensor", data, dtype))


@library.define("full")
def _full(shape: Any, value: Any, *, dtype: Any = None) -> Tensor:
    """A tensor of `shape` in which every element is `value`."""
    dtype = dtype or (value.array.dtype if isinstance(value, Tensor) else dtypes.F32)
    return Tensor(ops.full(shape, _typed("full", value, dtype)))


@library.define("zeros")
def _zeros(*shape: Any, dtype: Any = dtypes.F32) -> Tensor:
    return _full(_shape(shape), 0, dtype=dtype)


@library.define("ones")
def _ones(*shape: Any, dtype: Any = dtypes.F32) -> Tensor:
    return _full(_shape(shape), 1, dtype=dtype)


@library.define("arange")
def _arange(first: Any, stop: Any = None, step: Any = 1, *, dtype: Any = dtypes.F32) -> Tensor:
    """The integers from `first` up to just before `stop`, or from 0 up to just before `first`."""
    bounds = (0, first) if stop is None else (first, stop)
    return Tensor(ops.arange(*bounds, step, dtype=dtype))


@library.define("randn")
def _randn(*shape: Any, dtype: Any = dtypes.F32, key: Tensor | None = None) -> Tensor:
    """Draws from the standard normal distribution."""
    return random.normal(_shape(shape), dtype=dtype, key=key)


@library.define("tensor?")
def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


@library.define("shape")
def _shape_of(x: Tensor, axis: int | None = None) -> Any:
    """The list of the sizes of `x`, or its size on one axis."""
    shape = x.array.shape
    if axis is None:
        return make_list(shape)
    if not -len(shape) <= axis < len(shape):
        raise EshkolError("shape-mismatch", f"a tensor {type_of(x.array)} has no axis {axis}")
    return shape[axis]


@library.define("rank")
def _rank(x: Tensor) -> int:
    return x.array.ndim


@library.define("dtype")
def _dtype(x: Tensor) -> dtypes.DType:
    return x.array.dtype


@library.define("item")
def _item(x: Tensor) -> Any:
    """The one element of `x`, as a Scheme number."""
    return as_number(ops.reshape(x, []))
