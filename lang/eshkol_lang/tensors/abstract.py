"""Tensors that have a type but no elements, on which source is checked, recorded and exported."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from eshkol_lang import limits, places
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import Shape, Size, is_natural, show_shape
from eshkol_lang.tensors.tagged import Tagged

MAX_RANK = 64
"""NumPy has no more axes than this."""


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: dtypes.DType
    shape: Shape

    def __str__(self) -> str:
        return f"{dtypes.name_of(self.dtype)} {show_shape(self.shape)}"


@dataclass(frozen=True, eq=False)
class Abstract:
    """A tensor known by its type. Two are the same tensor only if they are one object.

    A literal also has its `content`: an array of numbers, or an object array of sizes.
    """

    dtype: dtypes.DType
    shape: Shape
    content: np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def holds_sizes(self) -> bool:
        return self.content is not None and self.content.dtype == object

    def __str__(self) -> str:
        return f"#<tensor {type_of(self)}>"


ARRAYS = (jax.Array, np.ndarray, Abstract, Tagged)


def literal(content: Any, dtype: dtypes.DType | None = None) -> Abstract:
    """Return the abstract tensor whose elements, numbers or sizes, are `content`."""
    array = np.asarray(content)
    dtype = dtype or array.dtype
    if array.dtype != object or not any(isinstance(element, Size) for element in array.flat):
        array = array.astype(dtype, copy=False)
    return Abstract(dtype, array.shape, array)


def as_abstract(array: Any) -> Abstract:
    """Return any array as an abstract one, which is a literal if its elements are plain numbers."""
    if isinstance(array, Abstract):
        return array
    return literal(array) if is_constant(array) else Abstract(array.dtype, array.shape)


def type_of(array: Any) -> TensorType:
    return TensorType(array.dtype, tuple(array.shape))


def least_bytes(tensor: Any) -> int:
    """Return the size of a tensor or a type, with 1 for each size that is free or 0."""
    return tensor.dtype.itemsize * math.prod([n for n in tensor.shape if isinstance(n, int) and n])


def is_possible(type_: TensorType) -> bool:
    """Return whether a stored tensor can have this type. A size of 0 excuses no absurd other."""
    is_absurd = 0 in type_.shape and least_bytes(type_) > limits.TENSOR.value
    return len(type_.shape) <= MAX_RANK and all(map(is_natural, type_.shape)) and not is_absurd


def check_size(subject: str, type_: TensorType) -> None:
    limits.TENSOR.check(least_bytes(type_), f"{subject}, {type_}, is too large")


def concrete(array: Any) -> np.ndarray | None:
    """Return the elements of `array` if they are known now.

    They are known under `gradient`, but not under `jit` or `vmap`.
    """
    if isinstance(array, Tagged):
        return concrete(array.array)
    if isinstance(array, Abstract):
        return None if array.holds_sizes else array.content
    if isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()
    return None if array is None else np.asarray(array)


def known_elements(array: Any) -> np.ndarray:
    """Return the elements that decide a result's shape. Code that is being compiled stops here."""
    elements = concrete(array)
    if elements is None:
        raise places.stop("a size depends on the values of a tensor in")
    return elements


def is_constant(array: Any) -> bool:
    """Return whether `array` is plain numbers, on which no transformation is at work."""
    return not isinstance(array, Abstract | Tagged | jax.core.Tracer)
