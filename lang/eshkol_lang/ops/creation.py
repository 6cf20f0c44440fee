"""Tensors made from sizes, and sizes read from tensors."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Dim, Shape


def _filled(shape: Shape, value: Abstract) -> TensorType:
    rules.require(value.ndim == 0, "fills with a single value")
    return TensorType(value.dtype, rules.natural(shape))


@op("full", rule=_filled, domain="anything")
def full(shape: Sequence[Length], value: Array, /) -> Array:
    """A tensor of `shape` in which every element is `value`."""
    return jnp.full(shape, value)


def count(start: Dim, stop: Dim, step: Dim) -> Dim:
    """Return how many integers lie from `start` up to, or down to, `stop`."""
    if isinstance(step, sizes.Size):
        return sizes.variable()
    rules.require(step != 0, "needs a step other than 0")
    distance = stop - start if step > 0 else start - stop
    return sizes.maximum(0, (distance + abs(step) - 1) // abs(step))


def _counted(start: Dim, stop: Dim, step: Dim, dtype: dtypes.DType) -> TensorType:
    rules.require(dtype != dtypes.BOOL, "cannot count in booleans")
    return TensorType(dtype, rules.natural([count(start, stop, step)]))


@op("arange", rule=_counted)
def arange(
    start: Length, stop: Length, step: Length = 1, /, *, dtype: dtypes.DType = dtypes.F32
) -> Array:
    """The integers from `start` to just before `stop`."""
    return jnp.arange(start, stop, step).astype(dtype)


def _size(x: Abstract) -> Dim:
    rules.require(all(size == 1 for size in x.shape), "needs a tensor of one element")
    return sizes.variable(signed=True)


@op("tensor->integer", rule=_size)
def to_integer(x: Index, /) -> int:
    """The one element of `x`, as an exact integer that can be a size.

    Code in which it depends on an input's values is interpreted and not compiled.
    """
    return known_elements(x).item()
