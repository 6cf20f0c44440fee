"""Chains of reshapes and permutations, in their shortest spelling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import attention, merge_heads, split_heads
from eshkol_lang.ops.structure import swap_order
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Dim, Shape, Size, exact_quotient
from eshkol_port.rewriting.engine import Rewriter, rewrites

RESHAPES = (ops.reshape, ops.squeeze, ops.unsqueeze)
VIEWS = (*RESHAPES, ops.permute, ops.transpose, split_heads, merge_heads)
_LONGEST_CHAIN = 6

Run = tuple[Dim, Dim]
"""A count of elements, and how far apart they lie in the source."""
Step = tuple[Any, ...]
"""An op, and its settings in order."""


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie in another: nested `runs`, the outermost first."""

    shape: Shape
    runs: tuple[Run, ...]

    @staticmethod
    def of(shape: Shape, runs: Sequence[Run] | None = None) -> View:
        merged: list[Run] = []
        for count, stride in [(sizes.product(shape), 1)] if runs is None else runs:
            if merged and merged[-1][1] == count * stride:
                merged[-1] = merged[-1][0] * count, stride
            elif count != 1:
                merged.append((count, stride))
        return View(tuple(shape), tuple(merged))

    def by_axis(self) -> list[list[Run]]:
        waiting = list(reversed(self.runs))
        found: list[list[Run]] = []
        for size in self.shape:
            found.append([])
            while size != 1:
                rules.require(waiting, "has too few elements")
                count, stride = waiting.pop()
                if (rest := exact_quotient(size, count)) is None:
                    inner = exact_quotient(count, size)
                    if inner is None:
                        raise rules.Mismatch("cuts a run unevenly")
                    waiting.append((inner, stride))
                    count, stride, rest = size, stride * inner, 1
                found[-1].append((count, stride))
                size = rest
        return found

    def reshaped(self, shape: Sequence[Dim]) -> View:
        is_whole = sizes.product(shape) == sizes.product(self.shape) != 0
        rules.require(is_whole, "may have another number of elements")
        return View(tuple(shape), self.runs)

    def permuted(self, order: Sequence[int]) -> View:
        axes = self.by_axis()
        runs = [run for axis in order for run in axes[axis]]
        return View.of(tuple(self.shape[axis] for axis in order), runs)

    def after(self, op: Op, *settings: Any) -> View:
        """A reshape's setting is the shape that it gives."""
        shape, rank = self.shape, len(self.shape)
        if op in RESHAPES:
            return self.reshaped(*settings)
        if op is ops.permute:
            return self.permuted(rules.axes(settings[0], rank))
        if op is ops.transpose:
            return self.permuted(swap_order(rank, *settings))
        if op is split_heads:
            parts = self.reshaped((*shape[:-1], settings[0], shape[-1] // settings[0]))
            return parts.after(ops.transpose, -3, -2)
        joined = (*shape[:-3], shape[-2], shape[-3] * shape[-1])
        return self.after(ops.transpose, -3, -2).reshaped(joined)


def _step(node: Node) -> Step:
    if node.op in RESHAPES:
        return node.op, node.tensors[0].shape
    return node.op, *list(node.call.arguments.values())[1:]


def _view(source: Abstract, steps: Sequence[Step]) -> View | None:
    view = View.of(source.shape)
    with suppress(rules.Mismatch):
        for step in steps:
            view = view.after(*step)
        return view
    return None


def _reordering(order: Sequence[int]) -> Step:
    moved = [axis for axis, source in enumerate(order) if source != axis]
    if moved == [len(order) - 2, len(order) - 1]:
        return ops.transpose, -2, -1
    return (ops.transpose, *moved) if len(moved) == 2 else (ops.permute, order)


def _sorted_axes(view: View) -> list[int] | None:
    """Return the view's axes as they lie in the source. Those of size 1 keep their places."""
    with suppress(rules.Mismatch):
        axes = view.by_axis()
        outer = {runs[0][0] * runs[0][1]: axis for axis, runs in enumerate(axes) if len(runs) == 1}
        found, span = [], sizes.product(view.shape)
        while span in outer:
            found.append(outer.pop(span))
            span = axes[found[-1]][0][1]
        if span == 1 and len(found) == sum(map(bool, axes)):
            return [found.pop(0) if runs else axis for axis, runs in enumerate(axes)]
    return None


def _spellings(x: Abstract, view: View, attends: bool) -> Iterator[list[Step]]:
    """Yield the steps that might make `view` of `x`, the best first."""
    shape, swap = view.shape, (ops.transpose, 0, 1)
    has_heads = attends and dtypes.is_float(x.dtype) and sorted((x.ndim, len(shape))) == [3, 4]
    heads = shape[1] if has_heads and x.ndim == 3 else x.shape[1] if has_heads else None
    if isinstance(heads, int) and heads > 1:
        yield [(split_heads, heads) if x.ndim == 3 else (merge_heads,)]
    yield [(ops.reshape, shape)]
    axes = _sorted_axes(view)
    stored = tuple(shape[axis] for axis in axes or ())
    reordering = _reordering([axes.index(axis) for axis in range(len(axes))]) if axes else ()
    if axes and stored == x.shape:
        yield [reordering]
    if isinstance(heads, int) and heads > 1:
        yield [swap, (split_heads, heads)] if x.ndim == 3 else [(merge_heads,), swap]
    if axes:
        yield [(ops.reshape, stored), reordering]


def _ones_added(short: Shape, long: Shape) -> list[int] | None:
    """Return the axes of `long` without which it is `short`, if those all have size 1."""
    added, rest = list[int](), list(short)
    for axis, size in reversed(list(enumerate(long))):
        if rest[-1:] == [size]:
            rest.pop()
        elif size == 1:
            added.insert(0, axis)
        else:
            return None
    return None if rest else added


def is_computable(shape: Sequence[Dim]) -> bool:
    """Return whether source can spell the sizes without a tensor that has them."""
    return not any(isinstance(size, Size) and "broadcast(" in repr(size) for size in shape)


def _reshape(x: Abstract, shape: Shape) -> Abstract:
    for op, axes in [
        (ops.unsqueeze, _ones_added(x.shape, shape)),
        (ops.squeeze, _ones_added(shape, x.shape)),
    ]:
        if axes is not None:
            return op(x, axes[0] if len(axes) == 1 else axes)
    rules.require(is_computable(shape), "needs sizes that can be computed")
    # One size that would take arithmetic is left to be worked out, if none of the others can be 0.
    free = [size for size in shape if isinstance(size, Size)]
    is_implied = len(free) == 1 and not isinstance(free[0].factor, sizes.Variable)
    return ops.reshape(x, [-1 if is_implied and size in free else size for size in shape])


def _reordered(node: Node) -> Abstract:
    x, *settings = node.call.arguments.values()
    order = swap_order(x.ndim, *settings) if settings[1:] else rules.axes(settings[0], x.ndim)
    op, *shortest = _reordering(order)
    return op(x, *shortest)


@rewrites(*VIEWS)
def _shortest(node: Node, known: Rewriter) -> Abstract | None:
    chain = [node]
    while len(chain) < _LONGEST_CHAIN and (link := known.maker(chain[0].call["x"], *VIEWS)):
        chain.insert(0, link)
    for start, first in enumerate(chain):
        x, length = first.call["x"], len(chain) - start
        if (view := _view(x, [*map(_step, chain[start:])])) is None:
            continue
        if length == 1 and node.op in (ops.permute, ops.transpose):  # It may move only ones.
            return _reordered(node)
        for steps in _spellings(x, view, not known.ops.isdisjoint((ops.softmax, attention))):
            if (len(steps) == 1 or len(steps) < length) and _view(x, steps) == view:
                for op, *settings in steps:
                    x = _reshape(x, *settings) if op is ops.reshape else op(x, *settings)
                return x
    return None
