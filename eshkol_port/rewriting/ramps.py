"""Integer tensors that are a linear function of their elements' positions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.indexing import slice_parts
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Dim
from eshkol_port.rewriting.broadcasts import uniform
from eshkol_port.rewriting.engine import Rewriter
from eshkol_port.rewriting.views import RESHAPES

_DEEPEST = 12
_LARGEST = 2**31
"""Beyond this, arithmetic might wrap."""


@dataclass(frozen=True)
class Ramp:
    """Integers that are `first`, plus for each axis its step times the position on it."""

    first: Dim
    steps: tuple[Dim, ...]

    def at_rank(self, rank: int) -> Ramp:
        return Ramp(self.first, (0,) * (rank - len(self.steps)) + self.steps)

    def __add__(self, other: Ramp) -> Ramp:
        return Ramp(self.first + other.first, tuple(map(operator.add, self.steps, other.steps)))

    def __mul__(self, factor: Dim) -> Ramp:
        return Ramp(self.first * factor, tuple(step * factor for step in self.steps))

    def __sub__(self, other: Ramp) -> Ramp:
        return self + other * -1

    def is_natural(self) -> bool:
        return all(map(sizes.is_natural, (self.first, *self.steps)))


def ramp(value: Abstract, known: Rewriter, depth: int = 0) -> Ramp | None:
    if value.dtype != dtypes.I64 or depth > _DEEPEST:
        return None
    if (key := (Ramp, value)) not in known.notes:
        if found := _ramp(value, known, depth):
            steps = zip(found.steps, value.shape, strict=True)
            found = Ramp(found.first, tuple(step * (size != 1) for step, size in steps))
        known.notes[key] = found
    return known.notes[key]


def _ramp(value: Abstract, known: Rewriter, depth: int) -> Ramp | None:
    number = uniform(value, known)
    if (content := (number or value).content) is not None:
        if content.dtype != object:
            found = _fitted(content)
            return found and found.at_rank(value.ndim)
        return Ramp(content.item(), (0,) * value.ndim) if number else None
    node = known.producers.get(value)
    if node is None or node.op not in _RAMPS:
        return None
    operands = [ramp(x, known, depth + 1) for x in node.operands]
    is_broadcast = node.op in (ops.add, ops.subtract, ops.multiply, ops.expand)
    if None in operands or (is_broadcast and not is_aligned(node)):
        return None
    return _RAMPS[node.op](node, *operands)


def is_aligned(node: Node) -> bool:
    """An operand with a free size of its own may turn out to be broadcast along that axis."""
    whole = node.tensors[0].shape[::-1]
    pairs = (pair for x in node.operands for pair in zip(x.shape[::-1], whole, strict=False))
    return all(size in (1, total) for size, total in pairs)


def _fitted(content: np.ndarray) -> Ramp | None:
    if not content.size or abs(content.astype(float)).max() > _LARGEST:
        return None
    first = int(content.flat[0])
    seconds = (content.take(min(size - 1, 1), axis) for axis, size in enumerate(content.shape))
    steps = tuple(int(second.flat[0]) - first for second in seconds)
    grid = first + sum(map(operator.mul, steps, np.indices(content.shape, sparse=True)))
    return Ramp(first, steps) if np.all(content == grid) else None


def _rank(node: Node) -> int:
    return node.tensors[0].ndim


def _product(node: Node, a: Ramp, b: Ramp) -> Ramp | None:
    a, b = (b, a) if any(b.steps) else (a, b)
    return None if any(b.steps) else a.at_rank(_rank(node)) * b.first


def _reshaped(node: Node, x: Ramp) -> Ramp | None:
    kept = [(n, step) for n, step in zip(node.call["x"].shape, x.steps, strict=True) if n != 1]
    shape = node.tensors[0].shape
    if [n for n, _ in kept] != [n for n in shape if n != 1]:
        return None
    return Ramp(x.first, tuple(0 if n == 1 else kept.pop(0)[1] for n in shape))


def _sliced(node: Node, x: Ramp) -> Ramp | None:
    start, _, step = slice_parts(node.call["bounds"])
    is_plain = step == 1 and sizes.is_natural(start or 0)
    return Ramp(x.first + (start or 0) * x.steps[node.call["axis"]], x.steps) if is_plain else None


def _joined(node: Node, *parts: Ramp) -> Ramp | None:
    """Two ramps are one if the second goes on from the first."""
    axis, before = node.call["axis"], node.operands[0]
    if len(parts) != 2:
        return None
    step = parts[1].steps[axis]
    steps = rules.replaced(parts[1].steps, axis % before.ndim, step * (before.shape[axis] != 1))
    start = Ramp(parts[1].first - before.shape[axis] * step, steps)
    return Ramp(start.first, parts[1].steps) if parts[0] == start else None


_RAMPS: dict[Op, Callable[..., Ramp | None]] = {
    ops.arange: lambda node: Ramp(node.call["start"], (node.call["step"],)),
    ops.add: lambda node, a, b: a.at_rank(_rank(node)) + b.at_rank(_rank(node)),
    ops.subtract: lambda node, a, b: a.at_rank(_rank(node)) - b.at_rank(_rank(node)),
    ops.multiply: _product,
    ops.expand: lambda node, x: x.at_rank(_rank(node)),
    ops.slice_: _sliced,
    ops.concat: _joined,
    **dict.fromkeys(RESHAPES, _reshaped),
}
