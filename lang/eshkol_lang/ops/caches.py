"""Caches of keys and values, in which each example of a batch has a position of its own."""

from __future__ import annotations

import jax.numpy as jnp

from eshkol_lang.tensors import failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Dim

_MODULE = "eshkol/attention"


def _updated(
    cache: Abstract,
    update: Abstract,
    at: Abstract,
    axis: int = -2,
    size: Dim | None = None,
    circular: bool = False,
) -> TensorType:
    axis = rules.axis(axis, cache.ndim)
    rules.require(axis > 0, "needs the batch on axis 0 and the positions on another")
    shape = rules.same_shape([cache, update], except_at=axis)
    rules.stretches_to(at, shape[:1], "positions")
    size = shape[axis] if size is None else size
    too_long = sizes.is_natural(update.shape[axis] - size - 1)
    rules.require(not too_long, f"cannot put {update.shape[axis]} positions in {size}")
    return TensorType(cache.dtype, rules.replaced(shape, axis, size))


def _positions(at: Array, count: int, last: int | None, batch: int) -> Array:
    """Return `[batch count]` positions from `at` on, which must be from 0 to `last`."""
    starts = jnp.broadcast_to(at.astype(int), (batch,))
    valid = starts >= 0 if last is None else (starts >= 0) & (starts <= last)
    message = f"the cache has no room for {count} positions from {{}} on"
    failures.require(valid, starts, "out-of-range", message)
    return starts[:, None] + jnp.arange(count)


def _written(cache: Array, update: Array, positions: Array, axis: int) -> Array:
    rows = jnp.moveaxis(cache, axis, 1).at[jnp.arange(len(cache))[:, None], positions]
    return jnp.moveaxis(rows.set(jnp.moveaxis(update, axis, 1)), 1, axis)


@op("write-cache", rule=_updated, domain="anything", module=_MODULE)
def write_cache(
    cache: Array, update: Array, at: Index, /, *, axis: int = -2, circular: bool = False
) -> Array:
    """`cache` with `update` written along `axis`, from each example's position in `at` on.

    The batch is axis 0. Running past the end is an error, unless the cache is `circular`.
    """
    count, size = update.shape[axis], cache.shape[axis]
    positions = _positions(at, count, None if circular else size - count, len(cache))
    return _written(cache, update, positions % max(size, 1), axis)


@op("extend-cache", rule=_updated, domain="anything", module=_MODULE)
def extend_cache(cache: Array, update: Array, at: Index, /, *, size: Length) -> Array:
    """Each example's first `at` positions of `cache`, then `update`, then zeros up to `size`.

    Both are `[batch … positions width]`. It is `concat` for examples of unequal lengths.
    """
    held, count = cache.shape[-2], update.shape[-2]
    positions = _positions(at, count, min(held, size - count), len(cache))
    is_kept = jnp.arange(held)[:, None] < at.reshape(-1, *[1] * (cache.ndim - 1))
    kept = jnp.where(is_kept, cache, jnp.zeros((), cache.dtype))[..., :size, :]
    room = [*[(0, 0)] * (cache.ndim - 2), (0, size - kept.shape[-2]), (0, 0)]
    return _written(jnp.pad(kept, room), update, positions, -2)
