"""Arithmetic on positions, with which exporters spell masks and plain indexing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.indexing import slice_parts
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Dim, Shape
from eshkol_port.rewriting.broadcasts import is_all, uniform, widened
from eshkol_port.rewriting.engine import Rewriter, rewrites
from eshkol_port.rewriting.ramps import Ramp, is_aligned, ramp
from eshkol_port.rewriting.views import RESHAPES, is_computable


def _counting(count: Dim) -> Abstract:
    rules.require(is_computable([count]), "needs a size that can be computed")
    return ops.arange(0, count, dtype=dtypes.I64)


@rewrites(ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal)
def _comparison(node: Node, known: Rewriter) -> Abstract | None:
    """It may always hold, or never, or below a diagonal."""
    shape, (a, b) = node.tensors[0].shape, (ramp(x, known) for x in node.operands)
    if not (a and b and is_aligned(node)):
        return None
    gap = a.at_rank(len(shape)) - b.at_rank(len(shape))
    if node.op is ops.equal:
        verdict = None if any(gap.steps) else sizes.compare(operator.eq, gap.first, 0)
        return None if verdict is None else widened(literal(verdict), shape)
    gap = gap * -1 if node.op in (ops.less, ops.less_equal) else gap
    gap = Ramp(gap.first - (node.op in (ops.less, ops.greater)), gap.steps)  # The test is gap ≥ 0.
    opposite = Ramp(-gap.first - 1, (gap * -1).steps)
    for margin, holds in [(gap, True), (opposite, False)]:
        if margin.is_natural():
            return widened(literal(holds), shape)
        if margin == Ramp(margin.first, (1, -1)).at_rank(len(shape)):
            below = ops.tril(ops.full(shape[-2:], True), margin.first)
            return widened(below if holds else ops.logical_not(below), shape)
    return None


@rewrites(ops.equal)
def _outside_a_triangle(node: Node, known: Rewriter) -> Abstract | None:
    a, b = node.operands
    triangle = known.maker(a, ops.tril, ops.triu)
    if not (triangle and is_all(triangle.call["x"], 1, known) and is_all(b, 0, known)):
        return None
    return ops.logical_not(triangle.op(ops.full(a.shape, True), triangle.call["diagonal"]))


@rewrites(ops.slice_)
def _part_of_a_count(node: Node, known: Rewriter) -> Abstract | None:
    shape, found = node.tensors[0].shape, ramp(node.tensors[0], known)
    is_count = found == Ramp(0, (1,)).at_rank(len(shape))
    return widened(_counting(shape[-1]), shape) if is_count else None


def _picked(x: Abstract, coordinates: Sequence[Ramp | None], shape: Shape) -> Abstract | None:
    """Return `x` at coordinates of `shape`, if each counts from 0 along an axis of its own."""
    counts: list[Dim] = [1] * len(shape)
    last = -1
    for position, each in enumerate(coordinates):
        moving = [axis for axis, step in enumerate(each.steps) if step] if each else []
        if not each or each.first != 0 or moving[1:] or set(each.steps) - {0, 1}:
            return None
        if moving:
            rules.require(moving[0] > last, "needs its axes in order")
            last = moving[0]
            counts[last] = shape[last]
        x = ops.gather(x, _counting(shape[last] if moving else 1), axis=position)
    rest = x.shape[len(coordinates) :]
    return widened(ops.reshape(x, [*counts, *rest]), (*shape, *rest))


@rewrites(ops.gather_nd)
def _by_coordinates(node: Node, known: Rewriter) -> Abstract | None:
    x, indices = node.operands
    if node.call["batch_axes"]:
        return None
    if indices.shape[-1] == 1:
        return ops.gather(x, ops.squeeze(indices, -1))
    joined = known.maker(indices, ops.concat)
    if not joined or len(joined.operands) != indices.shape[-1] or joined.operands[0].shape[-1] != 1:
        return None
    ramps = [ramp(part, known) for part in joined.operands]
    coordinates = [each and Ramp(each.first, each.steps[:-1]) for each in ramps]
    return _picked(x, coordinates, indices.shape[:-1])


@rewrites(ops.gather)
def _by_positions(node: Node, known: Rewriter) -> Any:
    x, indices = node.operands
    axis, found = rules.axis(node.call["axis"], x.ndim), ramp(indices, known)
    if found == Ramp(0, (int(indices.shape != (1,)),)):
        (count,), size = indices.shape, x.shape[axis]
        others = sizes.other_bounds(count, size)
        return x if count == size else others and ops.slice_(x, [0, others], axis=axis)
    flattened = known.maker(x, ops.reshape)
    if not (found and flattened and axis == 0 and sizes.product(x.shape[1:]) == 1):
        return None
    # Each row is read, so a column beyond its row's end would at last be out of range too.
    matrix = flattened.call["x"]
    if (
        matrix.ndim != 2
        or found.steps[:1] != matrix.shape[1:]
        or indices.shape[0] != matrix.shape[0]
    ):
        return None
    rows = Ramp(0, (1, *[0] * (indices.ndim - 1)))
    picked = _picked(matrix, [rows, found - rows * matrix.shape[1]], indices.shape)
    return picked and ops.reshape(picked, node.tensors[0].shape)


def diagonal(mask: Abstract, known: Rewriter) -> Dim | None:
    """Return `d` if the mask holds just where the column is at most the row plus `d`."""
    node = known.producers.get(mask)
    if mask.ndim < 2 or set(mask.shape[:-2]) - {1} or 1 in mask.shape[-2:]:
        return None
    if node is None:
        return None if (content := known.elements(mask)) is None else stored_diagonal(content)
    x = node.operands[0] if node.operands else mask
    if node.op is ops.tril and (ones := uniform(x, known)) and ones.content == 1:
        return node.call["diagonal"]
    if node.op is ops.logical_not and (above := known.maker(x, ops.triu)):
        ones = uniform(above.call["x"], known)
        return above.call["diagonal"] - 1 if ones and ones.content == 1 else None
    if node.op is ops.slice_:
        start, _, step = slice_parts(node.call["bounds"])
        return diagonal(x, known) if (start or 0, step) == (0, 1) else None
    is_same = node.op in (ops.cast, *RESHAPES) and x.shape[-2:] == mask.shape[-2:]
    return diagonal(x, known) if is_same else None


def stored_diagonal(content: np.ndarray) -> int | None:
    rows, columns = content.shape[-2:]
    matrix = content.reshape(rows, columns)
    offset = int(np.count_nonzero(matrix[:1])) - 1
    return offset if np.array_equal(matrix, np.tri(rows, columns, offset)) else None
