"""Shapes, and the operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.structure import pad_pairs, swap_order
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Dim, Shape
from eshkol_onnx_ops.table import (
    Emitter,
    Unsupported,
    is_given,
    listed,
    reads,
    sizes_of,
    writes,
)
from eshkol_onnx_ops.types import to_code


def _integers(values: Any) -> Abstract:
    return literal(np.array(values, object), dtypes.I64)


def _axes(axes: Any) -> Dim | list[Dim]:
    found = sizes_of(axes)
    return found[0] if len(found) == 1 else found


def _is_single(x: Abstract) -> bool:
    return sizes.product(x.shape) == 1


reads("Shape")(lambda x, *, start=0, end=None: _integers(x.shape[start:end]))
reads("Size")(lambda x: _integers(sizes.product(x.shape)))
reads("Transpose")(lambda x, *, perm=None: ops.permute(x, perm or list(range(x.ndim))[::-1]))
reads("Squeeze")(lambda x, axes=None: ops.squeeze(x, _axes(axes) if is_given(axes) else None))
reads("Unsqueeze")(lambda x, axes: ops.unsqueeze(x, _axes(axes)))
reads("Expand")(lambda x, shape: ops.expand(x, sizes_of(shape)))
reads("Concat")(lambda *xs, axis: ops.concat(xs, axis))
reads("Tile")(lambda x, repeats: ops.tile(x, sizes_of(repeats)))

writes(ops.permute)(lambda out, x, order: out.node("Transpose", x, perm=rules.axes(order, x.ndim)))
writes(ops.transpose)(
    lambda out, x, first, second: ops.permute(x, swap_order(x.ndim, first, second))
)
writes(ops.unsqueeze)(lambda out, x, axis: out.node("Unsqueeze", x, out.sizes(listed(axis))))
writes(ops.expand)(lambda out, x, shape: out.node("Expand", x, out.sizes(shape)))
writes(ops.tile)(lambda out, x, repeats: out.node("Tile", x, out.sizes(repeats)))
writes(ops.concat)(lambda out, tensors, axis: out.node("Concat", *tensors, axis=axis))
writes(ops.stack)(
    lambda out, tensors, axis: ops.concat([ops.unsqueeze(x, axis) for x in tensors], axis)
)
writes(ops.tril)(lambda out, x, diagonal: out.node("Trilu", x, out.sizes(diagonal), upper=0))
writes(ops.triu)(lambda out, x, diagonal: out.node("Trilu", x, out.sizes(diagonal)))
writes(ops.to_integer)(lambda out, x: ops.cast(ops.reshape(x, [1]), dtypes.I64))


@writes(ops.squeeze)
def _write_squeeze(out: Emitter, x: Abstract, axis: int | Sequence[int] | None) -> Any:
    return out.node("Squeeze", x, None if axis is None else out.sizes(listed(axis)))


@reads("Reshape")
def _read_reshape(x: Abstract, shape: Abstract, *, allowzero: int = 0) -> Abstract:
    target = sizes_of(shape)
    if allowzero:
        return ops.reshape(x, target)
    copied = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(target)]
    undecided = any(isinstance(size, sizes.Size) and not sizes.is_natural(size) for size in target)
    return ops.reshape(x, copied, zero_copies=undecided)


@writes(ops.reshape)
def _write_reshape(out: Emitter, x: Abstract, shape: Shape, zero_copies: bool) -> Any:
    # A free size that `x` has on the same axis is ONNX's 0, which saves computing it.
    copying = [
        0 if isinstance(size, sizes.Size) and x.shape[i : i + 1] == (size,) else size
        for i, size in enumerate(shape)
    ]
    if 0 not in shape and all(isinstance(size, int) for size in copying):
        return out.node("Reshape", x, out.sizes(copying))
    return out.node("Reshape", x, out.sizes(shape), allowzero=int(not zero_copies))


@reads("Flatten")
def _read_flatten(x: Abstract, *, axis: int) -> Abstract:
    rules.require(abs(axis) <= x.ndim, f"has no axis {axis} at rank {x.ndim}")
    return ops.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@reads("ConstantOfShape")
def _read_full(shape: Abstract, *, value: np.ndarray | None = None) -> Abstract:
    rules.require(value is None or value.size == 1, "needs a value of one element")
    return ops.full(sizes_of(shape), np.float32(0) if value is None else value.reshape(()))


@writes(ops.full)
def _write_full(out: Emitter, shape: Shape, value: Abstract) -> Any:
    if value.content is None or value.holds_sizes or value.dtype.kind in "VT":
        return out.node("Expand", value, out.sizes(shape))
    return out.node("ConstantOfShape", out.sizes(shape), value=value.content.reshape(1))


@reads("Range")
def _read_range(start: Abstract, limit: Abstract, delta: Abstract) -> Abstract:
    rules.require(all(map(_is_single, (start, limit, delta))), "needs three single numbers")
    if dtypes.is_integer(start.dtype):
        return ops.arange(*(sizes_of(x)[0] for x in (start, limit, delta)), dtype=start.dtype)
    first, last, step = (ops.cast(x, dtypes.F64) for x in (start, limit, delta))
    count = ops.cast(ops.ceiling(ops.divide(ops.subtract(last, first), step)), dtypes.I64)
    turns = ops.arange(0, ops.to_integer(count), dtype=dtypes.accumulator(start.dtype))
    offsets = ops.multiply(turns, ops.cast(delta, turns.dtype))
    return ops.cast(ops.add(ops.cast(start, turns.dtype), offsets), start.dtype)


@writes(ops.arange)
def _write_range(out: Emitter, start: Dim, stop: Dim, step: Dim, dtype: dtypes.DType) -> Any:
    integers = out.node("Range", *map(out.sizes, (start, stop, step)))
    return integers if dtype == dtypes.I64 else out.node("Cast", integers, to=to_code(dtype))


@reads("Split")
def _read_split(
    x: Abstract, split: Any = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> list[Abstract]:
    size = x.shape[rules.axis(axis, x.ndim)]
    rules.require(num_outputs in (None, outputs), "needs as many outputs as its num_outputs")
    if is_given(split):
        lengths = sizes_of(split)
        rules.require(len(lengths) >= outputs, "needs a length for each output")
    else:
        usual = (size + outputs - 1) // outputs
        lengths = [*[usual] * (outputs - 1), size - usual * (outputs - 1)]
    equal = len(set(lengths)) == 1 and sum(lengths) == size
    return ops.split(x, len(lengths) if equal else lengths, axis)


@writes(ops.split)
def _write_split(out: Emitter, x: Abstract, num: int | Shape, axis: int) -> Any:
    lengths = [x.shape[axis] // num] * num if isinstance(num, int) else num
    return out.node("Split", x, out.sizes(lengths), axis=axis, outputs=len(lengths))


@writes(ops.reorder_parts)
def _write_reordered(out: Emitter, x: Abstract, order: Sequence[int], axis: int) -> Any:
    parts = ops.split(x, len(order), axis)
    return ops.concat([parts[each] for each in order], axis)


@reads("Pad")
def _read_pad(
    x: Abstract, pads: Any, value: Any = None, axes: Any = None, *, mode: str
) -> Abstract:
    widths, chosen = sizes_of(pads), sizes_of(axes) if is_given(axes) else list(range(x.ndim))
    rules.require(len(widths) == 2 * len(chosen), "needs two pads for each axis")
    if sizes.has_size(tuple(chosen)):
        at, given = ops.reshape(ops.cast(axes, dtypes.I64), [1, -1]), ops.reshape(pads, [2, -1])
        spread = ops.put_along(_integers([[0] * x.ndim] * 2), ops.tile(at, [2, 1]), given)
        widths, chosen = sizes_of(spread), list(range(x.ndim))
    on_axes = rules.axes(chosen, x.ndim)  # type: ignore[arg-type]
    pairs = {axis: (widths[i], widths[len(chosen) + i]) for i, axis in enumerate(on_axes)}
    if isinstance(value, Abstract):
        value = ops.reshape(value, []) if is_given(value) else None
    if all(width == 0 for width in widths):
        return x
    return ops.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], value or None, mode=mode)


@writes(ops.pad)
def _write_pad(out: Emitter, x: Abstract, widths: Any, value: Abstract | None, mode: str) -> Any:
    out.needs_opset(19 if mode == "wrap" else 1, "padding that wraps")
    befores, afters = zip(*pad_pairs(widths, x.ndim), strict=True)
    return out.node("Pad", x, out.sizes(befores + afters), value, mode=mode)


@reads("Trilu")
def _read_triangle(x: Abstract, k: Abstract | None = None, *, upper: int) -> Abstract:
    rules.require(k is None or _is_single(k), "needs a single number as its k")
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else sizes_of(k)[0])


def _image(x: Abstract, blocksize: int, mode: str) -> Shape:
    if mode not in ("DCR", "CRD"):
        raise Unsupported(f"mode = {mode}")
    rules.require(blocksize > 0, "needs a blocksize of 1 or more")
    rules.require(x.ndim == 4, "needs a tensor [batch channels height width]")
    return x.shape


@reads("DepthToSpace")
def _read_depth_to_space(x: Abstract, *, blocksize: int, mode: str = "DCR") -> Abstract:
    (batch, channels, height, width), k = _image(x, blocksize, mode), blocksize
    depth = channels // (k * k)
    split = (k, k, depth) if mode == "DCR" else (depth, k, k)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = ops.permute(ops.reshape(x, [batch, *split, height, width]), order)
    return ops.reshape(blocks, [batch, depth, height * k, width * k])


@reads("SpaceToDepth")
def _read_space_to_depth(x: Abstract, *, blocksize: int, mode: str = "DCR") -> Abstract:
    (batch, channels, height, width), k = _image(x, blocksize, mode), blocksize
    blocks = ops.reshape(x, [batch, channels, height // k, k, width // k, k])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    shape = [batch, channels * k * k, height // k, width // k]
    return ops.reshape(ops.permute(blocks, order), shape)
