"""Ops that rearrange elements without computing on them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import jax.numpy as jnp
from jax import lax

from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length
from eshkol_lang.tensors.sizes import Dim, Shape, show_shape


def _reshaped(x: Abstract | Array, shape: Sequence[Dim], zero_copies: bool) -> TensorType:
    target = list(shape)
    for position, size in enumerate(shape):
        if zero_copies and size == 0:
            target[position] = x.shape[rules.axis(position, x.ndim)]
        elif isinstance(size, sizes.Size) and (zero_copies or not sizes.is_natural(size)):
            target[position] = sizes.variable()  # It may turn out to be 0 or -1.
    total, known = sizes.product(x.shape), sizes.product(s for s in target if s != -1)
    objection = f"cannot turn {show_shape(x.shape)} into {show_shape(shape)}"
    rules.require(target.count(-1) < 2, objection, "only one size may be -1")
    if -1 in target:
        rules.require(known != 0, objection, "beside a size of 0, -1 could be anything")
        target[target.index(-1)] = total // known
    rules.require(not sizes.differ(total, sizes.product(target)), objection)
    if -1 not in shape:
        rules.assume(total, sizes.product(target))
    return TensorType(x.dtype, rules.natural(target))


@op("reshape", rule=_reshaped, domain="anything")
def reshape(x: Array, shape: Sequence[Length], /, *, zero_copies: bool = False) -> Array:
    """The elements of `x`, in order, in another shape. One size may be -1, for "the rest".

    With `zero-copies`, a 0 stands for the size that `x` has on that axis.
    """
    return jnp.reshape(
        x, [x.shape[i] if zero_copies and n == 0 else n for i, n in enumerate(shape)]
    )


def _permuted(x: Abstract, order: Sequence[int]) -> TensorType:
    rules.require(len(order) == x.ndim, f"needs each of {x.ndim} axes, got {show_shape(order)}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in rules.axes(order, x.ndim)))


@op("permute", rule=_permuted, domain="anything")
def permute(x: Array, order: Sequence[int], /) -> Array:
    """`x` with its axes reordered: axis `i` of the result is axis `order[i]` of `x`."""
    return jnp.transpose(x, order)


def swap_order(rank: int, first: int, second: int) -> list[int]:
    order = list(range(rank))
    first, second = rules.axis(first, rank), rules.axis(second, rank)
    order[first], order[second] = second, first
    return order


def _transposed(x: Abstract, first: int, second: int) -> TensorType:
    return _permuted(x, swap_order(x.ndim, first, second))


@op("transpose", rule=_transposed, domain="anything")
def transpose(x: Array, first: int = -2, second: int = -1, /) -> Array:
    """`x` with two axes swapped."""
    return jnp.swapaxes(x, first, second)


def _squeezed(x: Abstract, axis: int | Sequence[int] | None) -> TensorType:
    if axis is None:
        fixed = all(isinstance(size, int) for size in x.shape)
        rules.require(fixed, "cannot tell whether a free size is 1", "name the axes to remove")
        axis = [position for position, size in enumerate(x.shape) if size == 1]
    removed = rules.axes(axis, x.ndim)
    for position in removed:
        rules.require(not sizes.differ(x.shape[position], 1), f"needs size 1 on axis {position}")
    return TensorType(x.dtype, tuple(s for i, s in enumerate(x.shape) if i not in removed))


@op("squeeze", rule=_squeezed, domain="anything")
def squeeze(x: Array, axis: Length | Sequence[Length] | None = None, /) -> Array:
    """`x` without the given axes of size 1, or without all such axes."""
    return jnp.squeeze(x, axis)


def _unsqueezed(x: Abstract, axis: int | Sequence[int]) -> TensorType:
    rank = x.ndim + (1 if isinstance(axis, int) else len(axis))
    added, kept = rules.axes(axis, rank), iter(x.shape)
    return TensorType(x.dtype, tuple(1 if i in added else next(kept) for i in range(rank)))


@op("unsqueeze", rule=_unsqueezed, domain="anything")
def unsqueeze(x: Array, axis: Length | Sequence[Length], /) -> Array:
    """`x` with new axes of size 1, at the given positions of the result."""
    return jnp.expand_dims(x, axis)


def _expanded(x: Abstract, shape: Shape) -> TensorType:
    return TensorType(x.dtype, rules.broadcast(x.shape, rules.natural(shape)))


@op("expand", rule=_expanded, domain="anything")
def expand(x: Array, shape: Sequence[Length], /) -> Array:
    """`x` broadcast against `shape`. Where `shape` has a 1, `x` keeps its size."""
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, tuple(shape)))


def _tiled(x: Abstract, repeats: Shape) -> TensorType:
    rules.require(len(repeats) == x.ndim, f"needs a count for each of {x.ndim} axes")
    counts = rules.natural(repeats)
    return TensorType(x.dtype, tuple(s * n for s, n in zip(x.shape, counts, strict=True)))


@op("tile", rule=_tiled, domain="anything")
def tile(x: Array, repeats: Sequence[Length], /) -> Array:
    """Copies of `x`, `repeats[i]` of them along axis `i`."""
    return jnp.tile(x, repeats)


def _flipped(x: Abstract, axis: int | Sequence[int] | None) -> TensorType:
    rules.axes(axis, x.ndim)
    return type_of(x)


@op("flip", rule=_flipped, domain="anything")
def flip(x: Array, axis: int | Sequence[int] | None = None, /) -> Array:
    """`x` reversed along one axis, a list of axes, or all."""
    return jnp.flip(x, axis)


def _joined(tensors: Sequence[Abstract], axis: int) -> TensorType:
    rules.require(tensors, "needs at least one tensor")
    axis = rules.axis(axis, tensors[0].ndim)
    shape = rules.same_shape(tensors, except_at=axis)
    length = sum(tensor.shape[axis] for tensor in tensors)
    return TensorType(tensors[0].dtype, rules.replaced(shape, axis, length))


@op("concat", rule=_joined, domain="anything")
def concat(tensors: Sequence[Array], axis: int = 0, /) -> Array:
    """Join tensors end to end along `axis`."""
    return jnp.concatenate(tensors, axis)


def _parts(x: Abstract, num: int | Shape, axis: int) -> list[TensorType]:
    axis = rules.axis(axis, x.ndim)
    if isinstance(num, int):
        rules.require(0 < num < 2**24, f"cannot make {num} parts")
        num = (x.shape[axis] // num,) * num
    rules.require(
        not sizes.differ(sum(num), x.shape[axis]),
        f"cannot cut {x.shape[axis]} into {show_shape(num)}",
    )
    return [TensorType(x.dtype, rules.replaced(x.shape, axis, n)) for n in rules.natural(num)]


@op("split", rule=_parts, domain="anything")
def split(x: Array, /, num: int | Sequence[Length], axis: int = 0) -> list[Array]:
    """A list of the parts of `x` along `axis`: `num` equal ones, or one of each listed length."""
    return jnp.split(x, num if isinstance(num, int) else list(accumulate(num))[:-1], axis)


def _reordered(x: Abstract, order: Sequence[int], axis: int) -> TensorType:
    rules.require(
        order and sorted(order) == [*range(len(order))],
        f"needs an order that lists each part once, got {show_shape(order)}",
    )
    _parts(x, len(order), axis)
    return type_of(x)


@op("reorder-parts", rule=_reordered, domain="anything")
def reorder_parts(x: Array, /, order: Sequence[int], axis: int = 0) -> Array:
    """`x` cut into equal parts along `axis`, and joined again: part `i` is then `order[i]`."""
    parts = jnp.split(x, len(order), axis)
    return jnp.concatenate([parts[each] for each in order], axis)


def pad_pairs(widths: int | Sequence[Sequence[Dim]], rank: int) -> Sequence[Sequence[Dim]]:
    pairs = [(widths, widths)] * rank if isinstance(widths, int) else widths
    rules.require(
        len(pairs) == rank and all(len(pair) == 2 for pair in pairs),
        f"needs a [before after] for each of {rank} axes",
    )
    return pairs


def _padded(
    x: Abstract, widths: int | Sequence[Shape], value: Abstract | None, mode: str
) -> TensorType:
    rules.require(value is None or value.ndim == 0, "pads with a single value")
    pairs = pad_pairs(widths, x.ndim)
    shape = rules.natural(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return TensorType(x.dtype, shape)


@op("pad", rule=_padded, domain="anything")
def pad(
    x: Array,
    widths: int | Sequence[Sequence[Length]],
    value: Array | None = None,
    /,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """`x` with a border: one width all round, or `[before after]` for each axis.

    A negative width crops, before anything is added. A constant border holds `value`, or 0.
    """
    pairs = [(widths, widths)] * x.ndim if isinstance(widths, int) else widths
    fill = jnp.zeros((), x.dtype) if value is None else value
    if mode == "constant":
        return lax.pad(x, fill, [(before, after, 0) for before, after in pairs])
    cropped = lax.pad(x, fill, [(min(before, 0), min(after, 0), 0) for before, after in pairs])
    return jnp.pad(cropped, [(max(before, 0), max(after, 0)) for before, after in pairs], mode)


def _matrices(x: Abstract, diagonal: Dim) -> TensorType:
    rules.require(x.ndim >= 2, "needs a matrix, or a batch of them")
    is_far = isinstance(diagonal, int) and abs(diagonal) >= 2**63
    rules.require(not is_far, "needs a diagonal that fits in 64 bits")
    return type_of(x)


@op("tril", rule=_matrices, domain="anything")
def tril(x: Array, diagonal: Length = 0, /) -> Array:
    """`x` with zeros above a diagonal: the main one, or the one `diagonal` steps to its right."""
    return jnp.tril(x, diagonal)


@op("triu", rule=_matrices, domain="anything")
def triu(x: Array, diagonal: Length = 0, /) -> Array:
    """`x` with zeros below a diagonal: the main one, or the one `diagonal` steps to its right."""
    return jnp.triu(x, diagonal)
