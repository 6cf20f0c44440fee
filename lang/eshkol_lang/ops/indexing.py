"""Reading elements by position.

A negative index counts from the end. One that is out of range is an error, never clamped.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from eshkol_lang.ops.creation import count
from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Dim


def within(indices: Array, size: int) -> Array:
    """Return `indices` counted from the front, having checked them against `size`."""
    rules.require(size != 0 or 0 in indices.shape, "cannot index an axis of size 0")
    indices = indices.astype(int)
    message = f"index {{}} is out of range for an axis of size {size}"
    failures.require((indices >= -size) & (indices < size), indices, "out-of-range", message)
    return jnp.where(indices < 0, indices + size, indices)


def slice_parts(bounds: Sequence[Dim | None]) -> tuple[Dim | None, Dim | None, Dim]:
    rules.require(len(bounds) in (2, 3), "needs [from to] or [from to step]")
    step = bounds[2] if bounds[2:] and bounds[2] is not None else 1
    rules.require(step != 0, "needs a step other than 0")
    return bounds[0], bounds[1], step


def _slice_length(size: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> Dim:
    if not any(isinstance(part, sizes.Size) for part in (size, start, stop, step)):
        return len(range(*slice(start, stop, step).indices(size)))  # type: ignore[arg-type]
    if start is None and stop is None and step in (1, -1):
        return size
    first = 0 if start is None else _clamped(start, size)
    last = size if stop is None else _clamped(stop, size)
    if first is None or last is None or isinstance(step, sizes.Size) or step < 0:
        return sizes.variable()
    return count(first, last, step)


def _clamped(bound: Dim, size: Dim) -> Dim | None:
    if sizes.is_natural(bound):
        return sizes.minimum(bound, size)
    return sizes.maximum(0, size + bound) if sizes.is_natural(-1 - bound) else None


def _sliced(x: Abstract, bounds: Sequence[Dim | None], axis: int) -> TensorType:
    axis = rules.axis(axis, x.ndim)
    length = _slice_length(x.shape[axis], *slice_parts(bounds))
    return TensorType(x.dtype, rules.replaced(x.shape, axis, length))


@op("slice", rule=_sliced, domain="anything")
def slice_(x: Array, bounds: Sequence[Length | None], /, *, axis: Length = 0) -> Array:
    """The part of `x` along `axis` within `[from to]` or `[from to step]`.

    As in Python, a bound beyond the end stops at the end. `#f` leaves a side open.
    """
    return x[(slice(None),) * (axis % x.ndim) + (slice(*bounds),)]


def _gathered(x: Abstract, indices: Abstract, axis: int) -> TensorType:
    return TensorType(x.dtype, rules.replaced(x.shape, rules.axis(axis, x.ndim), *indices.shape))


@op("gather", rule=_gathered, domain="anything")
def gather(x: Array, indices: Index, /, *, axis: int = 0) -> Array:
    """The slices of `x` at `indices`, whose shape takes the place of `axis`."""
    return jnp.take(x, within(indices, x.shape[axis]), axis, mode="clip")


def taken(x: Abstract, indices: Abstract, axis: int) -> TensorType:
    rules.require(indices.ndim == x.ndim, "needs indices of the tensor's rank")
    for position in set(range(x.ndim)) - {rules.axis(axis, x.ndim)}:
        too_long = sizes.is_natural(indices.shape[position] - x.shape[position] - 1)
        rules.require(not too_long, f"has more indices than elements on axis {position}")
    return TensorType(x.dtype, indices.shape)


@op("take-along", rule=taken, domain="anything")
def take_along(x: Array, indices: Index, /, *, axis: int = -1) -> Array:
    """For each position of `indices`, the element of `x` there, but at that index on `axis`."""
    window = [slice(size) for size in indices.shape]
    window[axis] = slice(None)
    return jnp.take_along_axis(x[tuple(window)], within(indices, x.shape[axis]), axis, "clip")


def addressed(x: Abstract, indices: Abstract, batch_axes: int | None = None) -> TensorType:
    batch_axes = batch_axes or 0
    depth = indices.shape[-1] if indices.ndim > batch_axes >= 0 else None
    if not isinstance(depth, int) or not 0 < depth <= x.ndim - batch_axes:
        raise rules.Mismatch("needs each coordinate, of fixed length, on the indices' last axis")
    for position in range(batch_axes):
        rules.unify(x.shape[position], indices.shape[position], "batch sizes")
    return TensorType(x.dtype, (*indices.shape[:-1], *x.shape[batch_axes + depth :]))


def coordinates(x: Array, indices: Array, batch_axes: int = 0) -> tuple[Array, ...]:
    batch = jnp.indices(indices.shape[:-1], sparse=True)[:batch_axes]
    given = (within(indices[..., i], x.shape[batch_axes + i]) for i in range(indices.shape[-1]))
    return (*batch, *given)


@op("gather-nd", rule=addressed, domain="anything")
def gather_nd(x: Array, indices: Index, /, *, batch_axes: int | None = None) -> Array:
    """The slices of `x` at the coordinates that lie along the last axis of `indices`."""
    return x[coordinates(x, indices, batch_axes or 0)]


def _marked(indices: Abstract, classes: Dim, dtype: dtypes.DType) -> TensorType:
    return TensorType(dtype, rules.natural((*indices.shape, classes)))


@op("one-hot", rule=_marked)
def one_hot(indices: Index, classes: Length, /, *, dtype: dtypes.DType = dtypes.F32) -> Array:
    """For each index, a new last axis of length `classes` with 1 there and 0 elsewhere."""
    return (within(indices, classes)[..., None] == jnp.arange(classes)).astype(dtype)
