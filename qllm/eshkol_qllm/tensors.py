"""qLLM's C tensor: its dtypes, and a strided view of a buffer that is checked before it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.sizes import show_shape

MAX_DIMS = 16
# A view with a stride of 0 can claim any size, however small its buffer.
_MOST_REPEATED = 2**28

_QLLM_DTYPES = "float32 float16 int32 int16 int8 uint8 bool complex64 bfloat16"
DTYPES = dict(enumerate(map(np.dtype, _QLLM_DTYPES.split()))) | {64: dtypes.F64, 65: dtypes.I64}
"""By their numbers in C. The last two are not qLLM's."""
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def dtype_named(text: Any, tensor: str) -> dtypes.DType:
    """Take `float32`, `f32` and `QLLM_DTYPE_FLOAT32` alike."""
    spelled = str(text).lower().removeprefix("qllm_dtype_")
    for dtype in NUMBERS:
        if spelled in (dtype.name, dtypes.name_of(dtype)):
            return dtype
    hint = f"the dtypes: {listing(NUMBERS)}"
    raise EshkolError("tensor", f"{tensor} has the unknown dtype {text}", hint=hint)


def sparse(tensor: str) -> EshkolError:
    message = f"{tensor} is a sparse tensor, whose layout is not published"
    return EshkolError("unsupported", message, hint="make it dense first")


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """`strides` count elements, and `capacity` those that the buffer holds from the first on."""

    name: str
    dtype: dtypes.DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    capacity: int

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_DIMS:
            raise self._error(f"has {len(self.shape)} dimensions, and the limit is {MAX_DIMS}")
        if len(self.strides) != len(self.shape):
            raise self._error(f"has {counted(len(self.strides), 'stride')} for its {self.type}")
        if self.reach > self.capacity:
            reaches = f"{self.reach:,} elements, and its buffer holds {self.capacity:,}"
            if self.strides == row_major(self.shape):
                raise self._error(f"is truncated: as {self.type} it has {reaches}")
            raise self._error(
                f"has strides that leave its buffer: {show_shape(self.strides)} reach {reaches}"
            )
        if math.prod(filter(None, self.shape)) > max(self.capacity, _MOST_REPEATED):
            raise self._error(f"is too large for its buffer, as {self.type}")

    def _error(self, objection: str) -> EshkolError:
        return EshkolError("tensor", f"{self.name} {objection}")

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def reach(self) -> int:
        """The elements from the view's first to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    @property
    def reach_in_bytes(self) -> int:
        return self.reach * self.dtype.itemsize

    def over(self, buffer: Any) -> np.ndarray:
        """Return the view as an array that shares the memory of `buffer`."""
        if not self.reach:
            return np.zeros(self.shape, self.dtype)
        steps = zip(self.shape, self.strides, strict=True)
        in_bytes = [step * self.dtype.itemsize if size > 1 else 0 for size, step in steps]
        return np.ndarray(self.shape, self.dtype, buffer, strides=in_bytes)

    def read(self, buffer: Any) -> np.ndarray:
        array = self.over(buffer)
        return np.array(array.view("u1") != 0 if self.dtype == bool else array, order="C")

    def fitted(self, array: np.ndarray) -> np.ndarray:
        """Return `array` as it would be stored in this view. Only floats change their dtype."""
        both_floats = dtypes.is_float(array.dtype) and dtypes.is_float(self.dtype)
        if array.shape != self.shape or not (both_floats or array.dtype == self.dtype):
            raise self._error(
                f"is {self.type}, and cannot take {TensorType(array.dtype, array.shape)}"
            )
        if math.prod(self.shape) > self.reach:
            raise self._error("repeats its elements, so it cannot be written to")
        if self.dtype == np.float16 != array.dtype:
            return truncated_float16(array)
        return array.astype(self.dtype)


def truncated_float16(array: np.ndarray) -> np.ndarray:
    """Return what the C makes of floats: it rounds towards zero, and flushes subnormals."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = np.asarray(array, np.float32)
        kept = np.asarray(single.view(np.uint32) & np.uint32(0xFFFF_E000)).view(np.float32)
        flushed = np.where(abs(kept) < np.finfo(np.float16).tiny, kept * 0, kept)
        return np.where(np.isnan(single), single, flushed).astype(np.float16)
