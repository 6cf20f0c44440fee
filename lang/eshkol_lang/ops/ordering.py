"""Sorting. Equal elements keep their order, and NaN counts as the greatest."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length
from eshkol_lang.tensors.sizes import Dim


@op("sort", rule=rules.along_axis, domain="numbers")
def sort(x: Array, axis: int = -1, /, *, descending: bool = False) -> Array:
    """The elements of `x` in order along `axis`."""
    return jnp.take_along_axis(x, jnp.argsort(x, axis, descending=descending), axis)


def _positions(x: Abstract, axis: int, descending: bool) -> TensorType:
    return TensorType(dtypes.in_effect(dtypes.I64), rules.along_axis(x, axis).shape)


@op("argsort", rule=_positions, domain="numbers")
def argsort(x: Array, axis: int = -1, /, *, descending: bool = False) -> Array:
    """The indices that put `x` in order along `axis`. No gradient passes."""
    return jnp.argsort(x, axis, descending=descending).astype(int)


def _greatest(x: Abstract, count: Dim, axis: int, least: bool) -> list[TensorType]:
    axis = rules.axis(axis, x.ndim)
    too_many = sizes.is_natural(count - x.shape[axis] - 1)
    rules.require(not too_many, f"cannot take {count} of {x.shape[axis]} elements")
    shape = rules.natural(rules.replaced(x.shape, axis, count))
    return [TensorType(x.dtype, shape), TensorType(dtypes.in_effect(dtypes.I64), shape)]


@op("top-k", rule=_greatest, domain="numbers")
def top_k(x: Array, count: Length, /, *, axis: int = -1, least: bool = False) -> list[Array]:
    """A list of the `count` greatest or `least` along `axis`, in order, and their indices."""
    if least:
        first = lax.slice_in_dim(jnp.argsort(x, axis), 0, count, axis=axis)
        return [jnp.take_along_axis(x, first, axis), first.astype(int)]
    keys = lax.stop_gradient(jnp.moveaxis(x, axis, -1))
    if dtypes.is_float(x.dtype):  # XLA would order zeros, and NaNs, by their signs.
        keys = jnp.where((keys == 0) | jnp.isnan(keys), jnp.abs(keys), keys)
    first = jnp.moveaxis(lax.top_k(keys, count)[1], -1, axis)
    return [jnp.take_along_axis(x, first, axis), first.astype(int)]
