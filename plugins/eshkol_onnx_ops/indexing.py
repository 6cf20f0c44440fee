"""Slices, gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.indexing import slice_parts
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, Unsupported, is_given, reads, sizes_of, writes

# Exporters write "to the end" as the greatest integer of 32 or of 64 bits.
_FAR = 2**31 - 1
_END = 2**63 - 1

# Each reduction's name here, and the opset that first had it.
_COMBINATIONS = {
    "none": ("replace", 1),
    "add": ("add", 16),
    "mul": ("multiply", 16),
    "max": ("max", 18),
    "min": ("min", 18),
    "mean": ("mean", 29),
}


def _long(indices: Abstract) -> Abstract:
    return ops.cast(indices, dtypes.I64)


reads("Gather")(lambda x, indices, *, axis: ops.gather(x, indices, axis=axis))
reads("GatherElements")(lambda x, indices, *, axis: ops.take_along(x, indices, axis=axis))
reads("GatherND")(lambda x, at, *, batch_dims=0: ops.gather_nd(x, at, batch_axes=batch_dims))

writes(ops.gather)(lambda out, x, indices, axis: out.node("Gather", x, _long(indices), axis=axis))
writes(ops.take_along)(
    lambda out, x, indices, axis: out.node("GatherElements", x, _long(indices), axis=axis)
)
writes(ops.gather_nd)(
    lambda out, x, indices, batch_axes: out.node(
        "GatherND", x, _long(indices), batch_dims=batch_axes or 0
    )
)


def _combination(reduction: str) -> str:
    if reduction not in _COMBINATIONS:
        raise Unsupported(f"reduction = {reduction}")
    return _COMBINATIONS[reduction][0]


def _reduction(out: Emitter, combine: str) -> str:
    reduction, (_, since) = next(row for row in _COMBINATIONS.items() if row[1][0] == combine)
    out.needs_opset(since, f"a scatter by {combine}")
    return reduction


@reads("ScatterND")
def _read_scatter_nd(
    x: Abstract, indices: Abstract, updates: Abstract, *, reduction: str = "none"
) -> Abstract:
    return ops.scatter_nd(x, indices, updates, combine=_combination(reduction))


@writes(ops.scatter_nd)
def _write_scatter_nd(
    out: Emitter, x: Abstract, indices: Abstract, updates: Abstract, combine: str
) -> Any:
    return out.node("ScatterND", x, _long(indices), updates, reduction=_reduction(out, combine))


@reads("Scatter", "ScatterElements")
def _read_put_along(
    x: Abstract, indices: Abstract, updates: Abstract, *, axis: int, reduction: str = "none"
) -> Abstract:
    return ops.put_along(x, indices, updates, axis=axis, combine=_combination(reduction))


@writes(ops.put_along)
def _write_put_along(
    out: Emitter, x: Abstract, indices: Abstract, updates: Abstract, axis: int, combine: str
) -> Any:
    reduction = _reduction(out, combine)
    return out.node("ScatterElements", x, _long(indices), updates, axis=axis, reduction=reduction)


@writes(ops.scatter_add)
def _write_scatter_add(out: Emitter, x: Abstract, indices: Abstract, updates: Abstract) -> Any:
    # ScatterND would be shorter, but runtimes may race on an index that repeats.
    column = ops.reshape(_long(indices), [*indices.shape, *[1] * (x.ndim - 1)])
    everywhere = ops.expand(column, updates.shape)
    return out.node("ScatterElements", x, everywhere, updates, axis=0, reduction="add")


@reads("Slice")
def read_slice(
    x: Abstract, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Abstract:
    firsts, lasts = sizes_of(starts), sizes_of(ends)
    chosen = sizes_of(axes) if is_given(axes) else range(len(firsts))
    strides = sizes_of(steps) if is_given(steps) else [1] * len(firsts)
    rules.require(len(firsts) == len(lasts) == len(chosen) == len(strides), "needs equal lists")
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = ops.slice_(x, _bounds(start, stop, step, partial(_size, x, axis)), axis=axis)
    return x


def _size(x: Abstract, axis: Dim) -> Dim:
    if isinstance(axis, int):
        return x.shape[rules.axis(axis, x.ndim)]
    return ops.to_integer(ops.gather(literal(np.array(x.shape, object), dtypes.I64), axis))


def _bounds(start: Dim, stop: Dim, step: Dim, size: Callable[[], Dim]) -> list[Dim | None]:
    backwards = isinstance(step, int) and step < 0
    may_start_before = not sizes.is_natural(start + 1) and not sizes.is_natural(step)
    if may_start_before:  # Going backwards, ONNX stops at the first element, and Python before it.
        start = sizes.maximum(start, -size())
    is_open = isinstance(stop, int) and (stop >= _FAR or (backwards and stop <= -_FAR))
    near = (max(-_FAR, min(b, _FAR)) if isinstance(b, int) else b for b in (start, stop))
    first, last = near
    return [first, None if is_open else last, *([] if step == 1 else [step])]


@writes(ops.slice_)
def _write_slice(out: Emitter, x: Abstract, bounds: Sequence[Dim | None], axis: Dim) -> Any:
    start, stop, step = slice_parts(bounds)
    if start is None or stop is None:
        forwards = step > 0 if isinstance(step, int) else sizes.is_natural(step)
        start = (0 if forwards else -1) if start is None else start
        stop = (_END if forwards else -_END) if stop is None else stop
    return out.node("Slice", x, *(out.sizes([part]) for part in (start, stop, axis, step)))
