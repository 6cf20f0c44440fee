"""Convolution and pooling over `[batch channels …]`, with any number of spatial axes.

A size, stride or dilation is one number or one for each axis. A padding is one number, one for
each axis, `[before after]` for each axis, or `'same-upper` or `'same-lower`: these keep
`ceil(size / stride)` positions and put an odd cell last or first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written, unrolled
from eshkol_lang.ops.windows import Padding, PerAxis, Window, per_axis
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op, runs_on
from eshkol_lang.tensors.parameters import Array
from eshkol_lang.tensors.sizes import Dim

FIELDS = {"weight": "weight", "bias": "bias"}


def kernel_window(
    x: Any, weight: Any, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Window:
    rules.require(weight.ndim == x.ndim, "needs a weight of the input's rank")
    rules.require(all(isinstance(size, int) for size in weight.shape[2:]), "needs a fixed kernel")
    return Window.over(x.ndim - 2, weight.shape[2:], stride, padding, dilation)


def _check_channels(bias: Abstract | None, outputs: Dim, first: Dim, groups: int) -> None:
    rules.require(groups > 0 and first % groups == 0, f"cannot put {first} in {groups} groups")
    if bias is not None:
        rules.require(bias.shape == (outputs,), f"needs a bias of shape [{outputs}]")


def biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolved(
    x: Abstract, weight: Abstract, bias: Abstract | None, groups: int, **geometry: Any
) -> TensorType:
    window = kernel_window(x, weight, **geometry)
    _check_channels(bias, weight.shape[0], weight.shape[0], groups)
    rules.unify(x.shape[1], weight.shape[1] * groups, "numbers of input channels")
    spatial = (window.positions(axis, size) for axis, size in enumerate(x.shape[2:]))
    return TensorType(x.dtype, (x.shape[0], weight.shape[0], *spatial))


@op("conv", rule=convolved, fields=FIELDS)
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Correlate `x` with `weight`, which is `[out in/groups …]`, and add `bias`."""
    window = kernel_window(x, weight, stride, padding, dilation)
    if groups == 1 and runs_on("cpu") and unrolled.is_faster(x, weight, window):
        return biased(unrolled.convolve(x, weight, window), bias)
    y = lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding(x.shape[2:]),
        rhs_dilation=window.dilation,
        feature_group_count=groups,
    )
    return biased(y, bias)


def _crops(window: Window, output_padding: PerAxis) -> list[tuple[int, int]]:
    """Return what a transposed convolution cuts from each end of its full result."""
    if window.pads is None:
        raise rules.Mismatch("needs its padding in numbers")
    extra = per_axis(output_padding, len(window.pads), "output padding", least=0)
    return [(a, b - more) for (a, b), more in zip(window.pads, extra, strict=True)]


def _spread(
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None,
    groups: int,
    output_padding: PerAxis,
    **geometry: Any,
) -> TensorType:
    window = kernel_window(x, weight, **geometry)
    _check_channels(bias, weight.shape[1] * groups, weight.shape[0], groups)
    rules.unify(x.shape[1], weight.shape[0], "numbers of input channels")
    spatial = (
        (x.shape[2 + axis] - 1) * window.stride[axis] + window.reach(axis) - sum(crop)
        for axis, crop in enumerate(_crops(window, output_padding))
    )
    return TensorType(x.dtype, rules.natural((x.shape[0], weight.shape[1] * groups, *spatial)))


@op("conv-transpose", rule=_spread, fields=FIELDS)
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of `conv`. `weight` is `[in out/groups …]`.

    `output-padding` extends the far side of each axis.
    """
    window = kernel_window(x, weight, stride, padding, dilation)
    inputs, outputs, *kernel = weight.shape
    swapped = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    flipped = jnp.flip(swapped.reshape(groups * outputs, -1, *kernel), range(2, x.ndim))
    pads = [
        (window.reach(axis) - 1 - before, window.reach(axis) - 1 - after)
        for axis, (before, after) in enumerate(_crops(window, output_padding))
    ]
    y = lax.conv_general_dilated(
        x, flipped, [1] * len(kernel), pads, window.stride, window.dilation, None, groups
    )
    return biased(y, bias)


def pool_window(
    x: Any, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, **_: Any
) -> Window:
    return Window.over(x.ndim - 2, size, size if stride is None else stride, padding, dilation)


def pooled(x: Abstract, ceil: bool, **geometry: Any) -> TensorType:
    window = pool_window(x, **geometry)
    spatial = (window.positions(axis, size, ceil) for axis, size in enumerate(x.shape[2:]))
    return TensorType(x.dtype, (*x.shape[:2], *spatial))


def reaching(window: Window, spatial: tuple[int, ...], ceil: bool) -> list[tuple[int, int]]:
    """Return the padding, with the far side ending where the last window does."""
    return [
        (before, window.overhang(axis, spatial[axis], ceil) - before)
        for axis, (before, _) in enumerate(window.padding(spatial))
    ]


def slide(
    x: Array, start: Any, combine: Callable, window: Window, pads: list[tuple[int, int]]
) -> Array:
    return lax.reduce_window(
        x,
        start,
        combine,
        (1, 1, *window.kernel),
        (1, 1, *window.stride),
        [(0, 0), (0, 0), *((before, max(after, 0)) for before, after in pads)],
        window_dilation=(1, 1, *window.dilation),
    )


@op("max-pool", rule=pooled)
def max_pool(
    x: Array,
    size: PerAxis,
    /,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
) -> Array:
    """The greatest element in each window. The stride defaults to the window's size.

    With `ceil`, a last window that only partly fits is kept.
    """
    window = pool_window(x, size, stride, padding, dilation)
    pads = reaching(window, x.shape[2:], ceil)
    if set(window.dilation) == {1}:
        return slide(x, -math.inf, lax.max, window, pads)
    # JAX cannot transpose a dilated maximum, so take the windows' cells one slice at a time.
    for axis, (before, after) in enumerate(pads):
        widths = [(before, after, 0) if i == 2 + axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, jnp.array(-math.inf, x.dtype), widths)
        span, step = x.shape[2 + axis] - window.reach(axis) + 1, window.stride[axis]
        starts = range(0, window.reach(axis), window.dilation[axis])
        x = jnp.stack([lax.slice_in_dim(x, i, i + span, step, 2 + axis) for i in starts]).max(0)
    return x


@op("avg-pool", rule=pooled)
def avg_pool(
    x: Array,
    size: PerAxis,
    /,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    count_padding: bool = False,
) -> Array:
    """The mean of each window, laid out as for `max-pool`. Padding counts only if asked."""
    window = pool_window(x, size, stride, padding, dilation)
    pads = reaching(window, x.shape[2:], ceil)
    wide = x.astype(dtypes.accumulator(x.dtype))
    cells, uncounted = jnp.ones((1, 1, *x.shape[2:]), wide.dtype), pads
    if count_padding:
        declared = window.padding(x.shape[2:])
        cells = jnp.pad(cells, [(0, 0), (0, 0), *declared], constant_values=1)
        uncounted = [(0, far - after) for (_, far), (_, after) in zip(pads, declared, strict=True)]
    total = slide(wide, 0.0, lax.add, window, pads)
    return as_written.divide(total, slide(cells, 0.0, lax.add, window, uncounted)).astype(x.dtype)
