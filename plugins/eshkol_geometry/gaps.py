"""The squared Euclidean distance between every two rows, accurately, in the memory of the result.

`|x|² + |y|² - 2 x·y` is one matrix product, but it cancels for rows that are near each other. So
it is used only for those that are not, and the others are subtracted coordinate by coordinate.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.numerics import dot
from eshkol_geometry.space import is_exporting

# The least ratio of a gap to the squared lengths at which the product keeps enough digits.
_TRUSTED = {"float32": 2.0**-5, "float64": 2.0**-14}
_FEW_COORDINATES = 8
_FEW = 2**16
"""Subtracting so many coordinates takes less time than choosing whether to."""


def squared_gaps(x: Array, y: Array) -> Array:
    """Return `[… n m]` from `[… n d]` and `[… m d]`."""
    if is_exporting():
        return _without_branches(x, y)
    count = math.prod(
        jnp.broadcast_shapes((*x.shape[:-1], 1, 1), (*y.shape[:-2], 1, *y.shape[-2:]))
    )
    if x.shape[-1] <= _FEW_COORDINATES or count <= _FEW:
        return _by_difference(x, y)
    is_usual = jnp.abs(y) < jnp.finfo(y.dtype).max ** 0.25  # A wild row must not spoil the rest.
    center = lax.stop_gradient(jnp.mean(jnp.where(is_usual, y, 0), -2, keepdims=True))
    gaps, sizes = _by_product(x - center, y - center)
    is_near = gaps < _TRUSTED[x.dtype.name] * sizes
    most_in_a_row = jnp.max(jnp.sum(is_near, -1, dtype="int32"))
    exact = lax.switch(most_in_a_row, [_nothing, _one_in_each_row, _in_slabs], x, y, is_near)
    return jnp.where(is_near, exact, gaps)


def _without_branches(x: Array, y: Array) -> Array:
    """A file cannot branch, so it takes the product in twice the precision, if there is one."""
    if x.dtype == "float64" or (isinstance(x.shape[-1], int) and x.shape[-1] <= _FEW_COORDINATES):
        return _by_difference(x, y)
    gaps, sizes = _by_product(x.astype("float64"), y.astype("float64"))
    return jnp.where(gaps < 4 * jnp.finfo(gaps.dtype).eps * sizes, 0, gaps).astype(x.dtype)


def _by_product(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the gaps, and the sizes that their rounding is relative to."""
    sizes = dot(x, x) + dot(y, y).mT
    return sizes - jnp.matmul(2 * x, y.mT, precision="highest"), sizes


def _by_difference(x: Array, y: Array) -> Array:
    return jnp.sum(jnp.square(x[..., :, None, :] - y[..., None, :, :]), -1)


def _nothing(x: Array, y: Array, is_near: Array) -> Array:
    return jnp.zeros(is_near.shape, x.dtype)


@jax.checkpoint
def _one_in_each_row(x: Array, y: Array, is_near: Array) -> Array:
    """The usual case, in which each point is near only to itself. The product copies exactly."""
    finite = jnp.where(jnp.isfinite(y), y, 0)
    gap = x - jnp.matmul(is_near.astype(x.dtype), finite, precision="highest")
    return jnp.broadcast_to(dot(gap, gap), is_near.shape)


@jax.checkpoint
def _in_slabs(x: Array, y: Array, is_near: Array) -> Array:
    """Take so few rows at a time that their differences are no larger than the result."""

    @jax.checkpoint
    def gaps_of(row: Array) -> Array:
        return jnp.sum(jnp.square(row[..., None, :] - y), -1)

    rows = jnp.moveaxis(x, -2, 0)
    return jnp.moveaxis(lax.map(gaps_of, rows, batch_size=max(1, len(rows) // x.shape[-1])), 0, -2)
