"""Slices, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops.indexing import slice_parts
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, fixed, is_given, reads, sizes_of, writes

# Exporters write "to the end" as the greatest integer of 32 or of 64 bits.
_FAR = 2**31 - 1
_END = 2**63 - 1


def _long(indices: Abstract) -> Abstract:
    return ops.cast(indices, dtypes.I64)


reads("Gather")(lambda x, indices, *, axis: ops.gather(x, indices, axis=axis))
reads("GatherElements")(lambda x, indices, *, axis: ops.take_along(x, indices, axis=axis))
reads("GatherND")(lambda x, at, *, batch_dims=0: ops.gather_nd(x, at, batch_axes=batch_dims))
reads("ScatterND")(lambda x, indices, updates: ops.scatter_nd(x, indices, updates))

writes(ops.gather)(lambda out, x, indices, axis: out.node("Gather", x, _long(indices), axis=axis))
writes(ops.take_along)(
    lambda out, x, indices, axis: out.node("GatherElements", x, _long(indices), axis=axis)
)
writes(ops.gather_nd)(
    lambda out, x, indices, batch_axes: out.node(
        "GatherND", x, _long(indices), batch_dims=batch_axes or 0
    )
)
writes(ops.scatter_nd)(
    lambda out, x, indices, updates: out.node("ScatterND", x, _long(indices), updates)
)


@writes(ops.scatter_add)
def _write_scatter_add(out: Emitter, x: Abstract, indices: Abstract, updates: Abstract) -> Any:
    # ScatterND would be shorter, but runtimes may race on an index that repeats.
    column = ops.reshape(_long(indices), [*indices.shape, *[1] * (x.ndim - 1)])
    everywhere = ops.expand(column, updates.shape)
    return out.node("ScatterElements", x, everywhere, updates, axis=0, reduction="add")


@reads("Slice")
def _read_slice(
    x: Abstract, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Abstract:
    firsts, lasts = sizes_of(starts), sizes_of(ends)
    chosen = fixed(axes, "axes") if is_given(axes) else range(len(firsts))
    strides = sizes_of(steps) if is_given(steps) else [1] * len(firsts)
    rules.require(len(firsts) == len(lasts) == len(chosen) == len(strides), "needs equal lists")
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[rules.axis(axis, x.ndim)]
        x = ops.slice_(x, _bounds(start, stop, step, size), axis=axis)
    return x


def _bounds(start: Dim, stop: Dim, step: Dim, size: Dim) -> list[Dim | None]:
    backwards = isinstance(step, int) and step < 0
    if backwards and isinstance(start, int) and start < -1:
        start = sizes.maximum(0, size + start)  # ONNX stops at the first element, Python before it.
    is_open = isinstance(stop, int) and (stop >= _FAR or (backwards and stop <= -_FAR))
    near = (max(-_FAR, min(b, _FAR)) if isinstance(b, int) else b for b in (start, stop))
    first, last = near
    return [first, None if is_open else last, *([] if step == 1 else [step])]


@writes(ops.slice_)
def _write_slice(out: Emitter, x: Abstract, bounds: Sequence[Dim | None], axis: int) -> Any:
    start, stop, step = slice_parts(bounds)
    if start is None or stop is None:
        forwards = step > 0 if isinstance(step, int) else sizes.is_natural(step)
        start = (0 if forwards else -1) if start is None else start
        stop = (_END if forwards else -_END) if stop is None else stop
    return out.node("Slice", x, *(out.sizes([part]) for part in (start, stop, axis, step)))
