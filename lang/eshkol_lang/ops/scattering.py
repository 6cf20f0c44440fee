"""Writing elements by position. Indices are read as `gather` reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written
from eshkol_lang.ops.indexing import addressed, coordinates, taken, within
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index

Combination = Literal["replace", "add", "multiply", "max", "min", "mean"]


def _combined(x: Array, at: Sequence[Array], updates: Array, how: Combination) -> Array:
    place = x.at[tuple(at)]
    if how == "replace":
        return place.set(updates)
    if how == "multiply" and dtypes.is_float(x.dtype):
        return _multiplied(x, at, updates)
    if how != "mean":
        return getattr(place, how)(updates)
    wide = dtypes.accumulator(x.dtype) if dtypes.is_float(x.dtype) else int
    totals = x.astype(wide).at[tuple(at)].add(updates.astype(wide))
    counts = jnp.ones(x.shape, wide).at[tuple(at)].add(1)
    means = as_written.divide(totals, counts) if dtypes.is_float(x.dtype) else totals // counts
    return jnp.where(counts == 1, x, means.astype(x.dtype))


def _multiplied(x: Array, at: Sequence[Array], updates: Array) -> Array:
    """JAX has a gradient only if no position repeats, so each one's factors are joined first."""
    if 0 in updates.shape:
        return x
    leading, rest = x.shape[: len(at)], math.prod(x.shape[len(at) :])
    rows = jnp.ravel_multi_index(jnp.broadcast_arrays(*at), leading, "clip").ravel()
    order = jnp.argsort(rows)
    rows = rows[order, None]

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], jnp.where(earlier[0] == later[0], earlier[1], 1) * later[1]

    _, products = lax.associative_scan(join, (rows, updates.reshape(-1, rest)[order]))
    is_last = jnp.append(rows[1:, 0] != rows[:-1, 0], True)
    targets = jnp.where(is_last, rows[:, 0], math.prod(leading) + jnp.arange(len(rows)))
    flat = x.reshape(-1, rest).at[targets].multiply(products, mode="drop", unique_indices=True)
    return flat.reshape(x.shape)


def _updated(x: Abstract, read: TensorType, updates: Abstract, combine: str) -> TensorType:
    rules.same_shape([Abstract(x.dtype, read.shape), updates])
    is_unfit = x.dtype == dtypes.STRING or (x.dtype == dtypes.BOOL and combine == "mean")
    rules.require(combine == "replace" or not is_unfit, f"cannot {combine} these elements")
    return type_of(x)


def _scattered(x: Abstract, indices: Abstract, updates: Abstract, combine: str) -> TensorType:
    return _updated(x, addressed(x, indices), updates, combine)


@op("scatter-nd", rule=_scattered, domain="anything")
def scatter_nd(
    x: Array, indices: Index, updates: Array, /, *, combine: Combination = "replace"
) -> Array:
    """`x` with `updates` in place of what `gather-nd` would read, or combined with that.

    Coordinates may repeat unless they `replace`. A `mean` counts the old element once.
    """
    return _combined(x, coordinates(x, indices), updates, combine)


def _put(x: Abstract, indices: Abstract, updates: Abstract, axis: int, combine: str) -> TensorType:
    return _updated(x, taken(x, indices, axis), updates, combine)


@op("put-along", rule=_put, domain="anything")
def put_along(
    x: Array, indices: Index, updates: Array, /, *, axis: int = -1, combine: Combination = "replace"
) -> Array:
    """`x` with `updates` in place of what `take-along` would read, or combined with that."""
    at = list(jnp.indices(indices.shape, sparse=True))
    at[axis] = within(indices, x.shape[axis])
    return _combined(x, at, updates, combine)


def _accumulated(x: Abstract, indices: Abstract, updates: Abstract) -> TensorType:
    rules.require(indices.ndim == 1 and x.ndim, "needs a vector of indices into a tensor's rows")
    return _updated(x, TensorType(x.dtype, (*indices.shape, *x.shape[1:])), updates, "add")


@op("scatter-add", rule=_accumulated, domain="numbers")
def scatter_add(x: Array, indices: Index, updates: Array, /) -> Array:
    """`x` with each row of `updates` added to the row that `indices` names. They may repeat."""
    return x.at[within(indices, x.shape[0])].add(updates)
