"""Products, convolutions, pools and norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from eshkol_export_portable.terms import ONE, ZERO, Term, permuted, reshaped, with_last
from eshkol_export_portable.writers.table import WRITERS, writes
from eshkol_lang import ops
from eshkol_lang.ops.convolution import kernel_window, pool_window
from eshkol_lang.ops.windows import Window
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim


@writes(ops.matmul)
def _matmul(result: Abstract, a: Abstract, b: Abstract) -> Term:
    if b.ndim == 1:
        return reshaped(("project", a, ("column", b)), [*a.shape[:-1], 1], result.shape)
    if b.ndim == 2:
        return "matmul" if a.ndim == 2 else "project", a, b
    if a.ndim == 1:
        return "reshape", ("matrix-product", ("as-rows", a, 1), b), list(result.shape)
    return "matrix-product", a, b


@writes(ops.linear)
def _linear(result: Abstract, x: Abstract, weight: Abstract, bias: Abstract | None) -> Term:
    return _matmul(result, x, weight) if bias is None else ("linear", x, weight, bias)


def _overhangs(window: Window, x: Abstract, result: Abstract) -> list[Dim]:
    """Return by how much the windows together are longer than each spatial axis."""
    return [
        (count - 1) * window.stride[axis] + window.reach(axis) - size
        for axis, (size, count) in enumerate(zip(x.shape[2:], result.shape[2:], strict=True))
    ]


def _padding(window: Window, x: Abstract, result: Abstract) -> list[list[Dim]]:
    if window.pads is not None:
        return [list(pair) for pair in window.pads]
    totals = [sizes.maximum(0, overhang) for overhang in _overhangs(window, x, result)]
    halves = [[total // 2, total - total // 2] for total in totals]
    return halves if window.same == "same-upper" else [pair[::-1] for pair in halves]


def _dilation(window: Window) -> list[Term]:
    """It is an optional last argument."""
    return [] if set(window.dilation) == {1} else [list(window.dilation)]


@writes(ops.conv)
def _conv(
    result: Abstract,
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None,
    groups: int,
    **geometry: Any,
) -> Term:
    window = kernel_window(x, weight, **geometry)
    padding = _padding(window, x, result)
    return "conv", x, weight, bias or ZERO, list(window.stride), padding, *_dilation(window)


def _pool(
    name: str,
    result: Abstract,
    x: Abstract,
    ceil: bool,
    count_padding: bool = False,
    **geometry: Any,
) -> Term:
    window = pool_window(x, **geometry)
    padding = _padding(window, x, result)
    # With `ceil`, the last window may reach beyond the padding, or the padding beyond it.
    if ceil:
        ends = zip(padding, _overhangs(window, x, result), strict=True)
        reached = [[before, sizes.maximum(0, overhang - before)] for (before, _), overhang in ends]
    else:
        reached = padding
    term: Term = x
    if count_padding and any(width != 0 for pair in padding for width in pair):
        pairs = [*zip(padding, reached, strict=True)]
        counted = [[before, sizes.minimum(after, end)] for (before, after), (_, end) in pairs]
        term = "padded", x, counted, 0.0
        reached = [[0, sizes.maximum(0, end - after)] for (_, after), (_, end) in pairs]
    return name, term, list(window.kernel), list(window.stride), reached, *_dilation(window)


WRITERS |= {op: partial(_pool, op.name) for op in (ops.max_pool, ops.avg_pool)}


def _normalized(
    name: str, x: Abstract, weight: Abstract | None, eps: float, axis: int | Sequence[int]
) -> Term:
    axes = rules.axes(axis, x.ndim)
    order = with_last(axes, x.ndim)
    term = permuted((name, permuted(x, order), len(axes), float(eps)), np.argsort(order).tolist())
    return term if weight is None else ("tensor-mul", term, weight)


@writes(ops.layer_norm)
def _layer_norm(
    _: Abstract,
    x: Abstract,
    weight: Abstract | None,
    bias: Abstract | None,
    eps: float,
    axis: int | Sequence[int],
) -> Term:
    is_last = rules.axes(axis, x.ndim) == (x.ndim - 1,)
    if is_last and weight and bias and weight.shape == bias.shape == x.shape[-1:]:
        return "layer-norm", x, weight, bias, float(eps)
    term = _normalized("standardize", x, weight, eps, axis)
    return term if bias is None else ("tensor-add", term, bias)


@writes(ops.rms_norm)
def _rms_norm(_: Abstract, **arguments: Any) -> Term:
    return _normalized("rms-normalize", **arguments)


@writes(ops.batch_norm)
def _batch_norm(
    _: Abstract,
    x: Abstract,
    weight: Abstract | None,
    bias: Abstract | None,
    mean: Abstract,
    variance: Abstract,
    eps: float,
) -> Term:
    return "running-norm", x, weight or ONE, bias or ZERO, mean, variance, float(eps)


@writes(ops.group_norm)
def _group_norm(
    _: Abstract,
    x: Abstract,
    weight: Abstract | None,
    bias: Abstract | None,
    groups: int,
    eps: float,
) -> Term:
    return "group-norm", x, weight or ONE, bias or ZERO, groups, float(eps)
