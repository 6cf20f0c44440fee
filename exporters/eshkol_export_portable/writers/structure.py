"""Ops that move elements, or make them from sizes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from eshkol_export_portable.terms import (
    ZERO,
    Lacking,
    Term,
    as_number,
    permuted,
    reshaped,
    stored_shape,
)
from eshkol_export_portable.writers.table import writes
from eshkol_lang import ops
from eshkol_lang.ops.indexing import slice_parts
from eshkol_lang.ops.structure import pad_pairs, swap_order
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Dim, Shape


@writes(ops.reshape, ops.squeeze, ops.unsqueeze)
def _reshape(result: Abstract, x: Abstract, **_: Any) -> Term:
    return reshaped(x, x.shape, result.shape)


@writes(ops.permute)
def _permute(_: Abstract, x: Abstract, order: Sequence[int]) -> Term:
    return permuted(x, rules.axes(order, x.ndim))


@writes(ops.transpose)
def _transpose(_: Abstract, x: Abstract, first: int, second: int) -> Term:
    return permuted(x, swap_order(x.ndim, first, second))


@writes(ops.expand)
def _expand(_: Abstract, x: Abstract, shape: Shape) -> Term:
    return "stretch", x, stored_shape(shape)


@writes(ops.tile)
def _tile(result: Abstract, x: Abstract, repeats: Shape) -> Term:
    apart = [size for each in x.shape for size in (1, each)]
    copies = [size for count in repeats for size in (count, 1)]
    return "reshape", ("stretch", ("reshape", x, apart), copies), list(result.shape)


@writes(ops.concat)
def _concat(result: Abstract, tensors: Sequence[Abstract], axis: int) -> Term:
    parts = [x for x in tensors if 0 not in x.shape]
    return ("concatenate", axis % result.ndim, *parts) if parts[1:] else parts[0]


@writes(ops.stack)
def _stack(result: Abstract, tensors: Sequence[Abstract], axis: int) -> Term:
    shape = rules.replaced(result.shape, axis % result.ndim, 1)
    parts = [reshaped(x, x.shape, shape) for x in tensors]
    return ("concatenate", axis % result.ndim, *parts) if parts[1:] else parts[0]


@writes(ops.split)
def _split(results: list[Abstract], x: Abstract, num: Any, axis: int) -> Term:
    lengths = [part.shape[axis] for part in results]
    starts = accumulate(lengths, initial=0)
    return [("part", x, axis % x.ndim, *each) for each in zip(starts, lengths, strict=False)]


@writes(ops.reorder_parts)
def _reorder_parts(_: Abstract, x: Abstract, order: Sequence[int], axis: int) -> Term:
    length = x.shape[axis] // len(order)
    parts = [("part", x, axis % x.ndim, each * length, length) for each in order]
    return ("concatenate", axis % x.ndim, *parts) if parts[1:] else parts[0]


def _every(x: Term, axis: int, start: Dim, count: Dim, step: Dim) -> Term:
    if step == 1:
        return "part", x, axis, start, count
    return "gather", x, axis, ("progression", start, count, step)


@writes(ops.slice_)
def _slice(result: Abstract, x: Abstract, bounds: Sequence[Dim | None], axis: int) -> Term:
    (start, stop, step), size = slice_parts(bounds), x.shape[axis]
    if isinstance(size, int) and not sizes.has_size(tuple(bounds)):
        start = slice(start, stop, step).indices(size)[0]
    elif start is None:
        start = 0 if sizes.is_natural(step) else size - 1
    elif not sizes.is_natural(start):
        start = sizes.maximum(0, size + start)
    return _every(x, axis % x.ndim, start, result.shape[axis], step)


@writes(ops.flip)
def _flip(_: Abstract, x: Abstract, axis: Any) -> Term:
    term: Term = x
    for each in rules.axes(axis, x.ndim):
        term = _every(term, each, x.shape[each] - 1, x.shape[each], -1)
    return term


@writes(ops.gather)
def _gather(result: Abstract, x: Abstract, indices: Abstract, axis: int) -> Term:
    shape = rules.replaced(x.shape, axis % x.ndim, *stored_shape(indices.shape))
    return reshaped(("gather", x, axis % x.ndim, indices), shape, result.shape)


@writes(ops.one_hot)
def _one_hot(result: Abstract, indices: Abstract, classes: Dim, **_: Any) -> Term:
    shape = [*stored_shape(indices.shape), classes]
    return reshaped(("gather", ("eye", classes), 0, indices), shape, result.shape)


def _number(x: Abstract) -> Term:
    return ("vref", x, 0) if (number := as_number(x)) is None else number


@writes(ops.pad)
def _pad(_: Abstract, x: Abstract, widths: Any, value: Abstract | None, mode: str) -> Term:
    pairs = [list(pair) for pair in pad_pairs(widths, x.ndim)]
    if not all(sizes.is_natural(width) for pair in pairs for width in pair):
        raise Lacking("pad by a width that may be negative")
    if mode == "constant":
        return "padded", x, pairs, 0.0 if value is None else _number(value)
    term: Term = x
    for axis, (size, pair) in enumerate(zip(x.shape, pairs, strict=True)):
        if pair == [0, 0]:
            continue
        if sizes.has_size((size, *pair)):
            raise Lacking(f"pad in the mode {mode} along a free size")
        term = "gather", term, axis, literal(np.pad(np.arange(size), pair, mode))  # type: ignore[call-overload,arg-type]
    return term


@writes(ops.tril)
def _tril(_: Abstract, x: Abstract, diagonal: Dim) -> Term:
    return "choose", ("lower-triangle", *x.shape[-2:], diagonal), x, ZERO


@writes(ops.triu)
def _triu(_: Abstract, x: Abstract, diagonal: Dim) -> Term:
    return "choose", ("lower-triangle", *x.shape[-2:], diagonal - 1), ZERO, x


@writes(ops.full)
def _full(_: Abstract, shape: Shape, value: Abstract) -> Term:
    return "make-tensor", stored_shape(shape), _number(value)


@writes(ops.arange)
def _arange(result: Abstract, start: Dim, stop: Dim, step: Dim, **_: Any) -> Term:
    count = result.shape[0]
    return ("arange", count) if (start, step) == (0, 1) else ("progression", start, count, step)
