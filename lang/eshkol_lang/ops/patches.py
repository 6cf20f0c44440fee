"""More pools, and the ops that put windows back. Settings are those of `max-pool`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops.convolution import pool_window, pooled, reaching, slide
from eshkol_lang.ops.windows import Padding, PerAxis, Window
from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Dim, Shape


def _cells(
    window: Window, spatial: Sequence[int], ceil: bool = False, column_major: bool = False
) -> Array:
    """Return the flat position of each cell of each window, `[cells …windows]`. Padding is -1."""
    counts: Any = [window.positions(axis, size, ceil) for axis, size in enumerate(spatial)]
    counters = jnp.indices((*window.kernel, *counts), int, sparse=True)
    flat, exists = jnp.asarray(0), jnp.asarray(True)
    for axis, (before, _) in enumerate(window.padding(spatial)):
        at = counters[axis] * window.dilation[axis] - before
        at = at + counters[len(spatial) + axis] * window.stride[axis]
        flat = flat + at * math.prod(spatial[:axis] if column_major else spatial[axis + 1 :])
        exists = exists & (at >= 0) & (at < spatial[axis])
    return jnp.where(exists, flat, -1).reshape(-1, *counts)


def _located(x: Abstract, column_major: bool, **geometry: Any) -> TensorType:
    return TensorType(dtypes.in_effect(dtypes.I64), pooled(x, **geometry).shape)


@op("argmax-pool", rule=_located, module="eshkol/vision")
def argmax_pool(
    x: Array,
    size: PerAxis,
    /,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    column_major: bool = False,
) -> Array:
    """Where `max-pool` finds each window's first greatest element, as an index into all of `x`.

    With `column-major`, the first spatial axis counts fastest. No gradient passes.
    """
    window, spatial = pool_window(x, size, stride, padding, dilation), x.shape[2:]
    cells, area = _cells(window, spatial, ceil), math.prod(spatial)
    values = jnp.where(cells >= 0, x.reshape(*x.shape[:2], area)[:, :, cells], -jnp.inf)
    is_best = (values == values.max(2, keepdims=True)) | jnp.isnan(values)
    winners = jnp.argmax(is_best & (cells >= 0), 2, keepdims=True)
    found = jnp.take_along_axis(_cells(window, spatial, ceil, column_major)[None, None], winners, 2)
    planes = jnp.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial))
    return planes * area + found[:, :, 0]


def _unpooled(x: Abstract, indices: Abstract, shape: Shape) -> TensorType:
    rules.same_shape([x, indices])
    return TensorType(x.dtype, rules.natural(shape))


@op("max-unpool", rule=_unpooled, domain="numbers", module="eshkol/vision")
def max_unpool(x: Array, indices: Index, shape: Sequence[Length], /) -> Array:
    """Zeros of `shape`, with `x` put back at the `indices` that `argmax-pool` gave.

    Of several elements with one index, the last is kept.
    """
    total, indices = math.prod(shape), indices.ravel().astype(int)
    message = f"index {{}} is out of range for {total} elements"
    failures.require((indices >= 0) & (indices < total), indices, "out-of-range", message)
    sources = jnp.zeros(total, int).at[indices].max(jnp.arange(1, x.size + 1))
    return jnp.pad(x.ravel(), (1, 0))[sources].reshape(shape)


def _normed(x: Abstract, size: PerAxis | None, p: float, **geometry: Any) -> TensorType:
    rules.require(p > 0, "needs a positive :p")
    if size is not None:
        return pooled(x, size=size, **geometry)
    rules.require(x.ndim > 2, "needs a tensor [batch channels …] with a spatial axis")
    is_plain = geometry == {"stride": None, "padding": 0, "dilation": 1, "ceil": False}
    rules.require(is_plain, "needs a size for its window")
    return TensorType(x.dtype, (*x.shape[:2], *[1] * (x.ndim - 2)))


def _power(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


@op("lp-pool", rule=_normed, module="eshkol/vision")
def lp_pool(
    x: Array,
    size: PerAxis | None = None,
    /,
    *,
    p: float = 2.0,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
) -> Array:
    """The `p`-norm of each window, or without a `size` of each channel. Its gradient at 0 is 0."""
    powers = _power(jnp.abs(x.astype(dtypes.accumulator(x.dtype))), p)
    if size is None:
        total = powers.sum(tuple(range(2, x.ndim)), keepdims=True)
    else:
        window = pool_window(x, size, stride, padding, dilation)
        total = slide(powers, 0.0, lax.add, window, reaching(window, x.shape[2:], ceil))
    return _power(total, 1 / p).astype(x.dtype)


def _folded(x: Abstract, shape: Shape, size: Any, **geometry: Any) -> TensorType:
    rules.require(x.ndim == 3, "needs a tensor [batch channels*cells windows]")
    rules.require(len(size) == len(shape), "needs a patch size for each axis of the image")
    is_fixed = all(isinstance(each, int) for each in size)
    window = Window.over(len(shape), size if is_fixed else 1, **geometry)
    channels: Dim = x.shape[1] // sizes.product(size)
    if is_fixed:
        count = sizes.product(window.positions(*each) for each in enumerate(shape))
        rules.unify(x.shape[2], count, "numbers of patches and of places for them")
        fits = not sizes.differ(channels * sizes.product(size), x.shape[1])
        rules.require(fits, f"cannot cut {x.shape[1]} into patches of {sizes.show_shape(size)}")
    return TensorType(x.dtype, rules.natural((x.shape[0], channels, *shape)))


@op("fold-patches", rule=_folded, domain="numbers", module="eshkol/vision")
def fold_patches(
    x: Array,
    shape: Sequence[Length],
    size: Sequence[Length],
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Array:
    """Images of the spatial `shape`, made by adding up the patches of `size` in the columns of `x`.

    `x` is `[batch channels*cells patches]`.
    """
    cells = _cells(Window.over(len(shape), size, stride, padding, dilation), shape).ravel()
    planes = len(x), x.shape[1] // math.prod(size)
    # The padding, at -1, collects in a last cell that is dropped.
    total = jnp.zeros((*planes, math.prod(shape) + 1), dtypes.accumulator(x.dtype))
    total = total.at[..., cells].add(x.reshape(*planes, len(cells)).astype(total.dtype))
    return total[..., :-1].reshape(*planes, *shape).astype(x.dtype)
