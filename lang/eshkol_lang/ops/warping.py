"""Reading an image at places that are computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from eshkol_lang.ops.convolution import FIELDS, biased, convolved, kernel_window
from eshkol_lang.ops.interpolation import Border, Mode, clamped, terms
from eshkol_lang.ops.windows import Padding, PerAxis
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length, Operand
from eshkol_lang.tensors.sizes import Shape


def _sampled(x: Abstract, grid: Abstract, **_: Any) -> TensorType:
    rules.require(x.ndim == grid.ndim > 2, "needs an image and a grid of one rank, 3 or more")
    rules.require(dtypes.is_float(grid.dtype), "needs a grid of floats")
    rules.require(0 not in x.shape[2:], "cannot sample an empty image")
    rules.unify(grid.shape[-1], x.ndim - 2, "numbers of coordinates and of spatial axes")
    batch = rules.unify(x.shape[0], grid.shape[0], "batch sizes")
    return TensorType(x.dtype, (batch, x.shape[1], *grid.shape[1:-1]))


def _reflected(cells: Array, size: int, repeats_edge: bool) -> Array:
    period = max(2 * (size - 1 + repeats_edge), 1)
    cells = cells % period
    return jnp.where(cells < size, cells, period - repeats_edge - cells)


@op("grid-sample", rule=_sampled, domain="numbers", module="eshkol/vision")
def grid_sample(
    x: Array,
    grid: Operand,
    /,
    *,
    mode: Mode = "linear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Array:
    """`x`, which is `[batch channels …]`, at the places in `grid`, which is `[batch … axes]`.

    A place lists the last axis first, and runs from -1 to 1 between the image's outer edges, or
    with `align-corners` between the centres of its outer cells. `padding` says what lies beyond.
    """
    grid = grid.astype(dtypes.accumulator(grid.dtype))
    places = [
        (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
        for at, size in zip(jnp.unstack(grid, axis=-1)[::-1], x.shape[2:], strict=True)
    ]
    borders: dict[str, Border] = {
        "border": clamped,
        "reflection": partial(_reflected, repeats_edge=not align_corners),
    }
    is_exact = dtypes.is_float(x.dtype) or mode == "nearest"
    cells = jnp.moveaxis(x, 1, -1).astype(dtypes.accumulator(x.dtype) if is_exact else float)
    images = jnp.arange(len(x)).reshape(-1, *[1] * len(places))
    y: Any = sum(terms(cells, images, places, mode, borders.get(padding)))
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


def _transformed(theta: Abstract, shape: Shape, align_corners: bool) -> TensorType:
    rank = len(shape)
    rules.require(theta.ndim == 3 and rank, f"needs matrices [batch {rank} {rank + 1}]")
    rules.unify(theta.shape[1], rank, "numbers of rows and of axes")
    rules.unify(theta.shape[2] - 1, rank, "numbers of columns before the shift and of axes")
    return TensorType(theta.dtype, rules.natural((theta.shape[0], *shape, rank)))


@op("affine-grid", rule=_transformed, module="eshkol/vision")
def affine_grid(theta: Array, shape: Sequence[Length], /, *, align_corners: bool = False) -> Array:
    """The grid for `grid-sample` that maps an image of `shape` by each matrix of `theta`.

    For two axes, `theta` is `[batch 2 3]` and multiplies `[x y 1]`. With `align-corners`, the one
    cell of an axis of size 1 is at 1.
    """
    lines = [np.linspace(1, -1, n) * (1 if align_corners else 1 - 1 / max(n, 1)) for n in shape]
    wide = dtypes.accumulator(theta.dtype)
    places = jnp.meshgrid(*(jnp.asarray(line[::-1], wide) for line in lines), indexing="ij")
    points = jnp.stack([*places[::-1], jnp.ones(shape, wide)], -1)
    return jnp.einsum("...j,bij->b...i", points, theta.astype(wide)).astype(theta.dtype)


def _deformed(
    x: Abstract,
    weight: Abstract,
    offsets: Abstract,
    mask: Abstract | None,
    offset_groups: int,
    **settings: Any,
) -> TensorType:
    result = convolved(x, weight, **settings)
    channels = weight.shape[1] * settings["groups"]
    divides = offset_groups > 0 and (not isinstance(channels, int) or channels % offset_groups == 0)
    rules.require(divides, f"cannot put {channels} channels in {offset_groups} offset groups")
    taps = offset_groups * math.prod(weight.shape[2:])
    for tensor, count in ((offsets, taps * (x.ndim - 2)), (mask, taps)):
        if tensor is not None:
            rules.same_shape([tensor, Abstract(x.dtype, rules.replaced(result.shape, 1, count))])
    return result


@op("deform-conv", rule=_deformed, fields=FIELDS, module="eshkol/vision")
def deform_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    /,
    *,
    offsets: Array,
    mask: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_groups: int = 1,
) -> Array:
    """`conv`, with each cell of each window moved by its `offsets` and scaled by its `mask`.

    Both are laid out as the result is. The mask has a channel for each offset group and cell of
    the kernel, and the offsets have one for each spatial axis of each of those.
    """
    window = kernel_window(x, weight, stride, padding, dilation)
    (batch, channels, *spatial), out = x.shape, offsets.shape[2:]
    wide, rank, images = dtypes.accumulator(x.dtype), len(spatial), batch * offset_groups
    moves = offsets.astype(wide).reshape(images, *window.kernel, rank, *out)
    counters = np.indices((*window.kernel, *out), sparse=True)
    places = [
        jnp.take(moves, axis, 1 + rank)
        + (counters[axis] * window.dilation[axis] - before).astype(wide)
        + (counters[rank + axis] * window.stride[axis]).astype(wide)
        for axis, (before, _) in enumerate(window.padding(spatial))
    ]
    cells = jnp.moveaxis(x.astype(wide).reshape(images, channels // offset_groups, *spatial), 1, -1)
    read: Any = sum(terms(cells, jnp.arange(images).reshape(-1, *[1, 1] * rank), places, "linear"))
    if mask is not None:
        read = read * mask.reshape(*read.shape[:-1], 1)
    kernels = weight.astype(wide).reshape(
        groups, len(weight) // groups, math.prod(weight.shape[1:])
    )
    columns = jnp.moveaxis(read, -1, 1).reshape(batch, groups, kernels.shape[-1], math.prod(out))
    return biased((kernels @ columns).reshape(batch, len(weight), *out), bias).astype(x.dtype)
