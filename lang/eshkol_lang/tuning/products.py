"""Products in the one form that XLA's fast CPU kernel takes.

That is `[batch rows inner]` times `[batch inner columns]` or `[batch columns inner]`. The kernel
reads the left factor where it lies, and repacks the right one at each call. Either factor can be
made the left, so the choice is the one that moves the fewest elements.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn

from eshkol_lang.tuning.layouts import Laid, Order, are_alike
from eshkol_lang.tuning.steps import types_of

_COPY = 2
"""What transposing an element costs, if repacking one costs 1."""


class _Factor(NamedTuple):
    """`outer` are its axes that the product keeps, and `kept` what they are in the product."""

    value: Laid
    batch: Order
    inner: Order
    outer: Order
    kept: Order

    def count(self, axes: Order) -> int:
        return math.prod(self.value.shape[axis] for axis in axes)

    def order(self, is_inner_last: bool) -> Order:
        return self.batch + (self.outer + self.inner if is_inner_last else self.inner + self.outer)

    def cost(self, is_inner_last: bool) -> int:
        return 0 if self.value.lies_in(self.order(is_inner_last)) else _COPY * self.value.size

    @property
    def has_inner_last(self) -> bool:
        """A copy that keeps the last axis in its place is the cheaper."""
        long = [axis for axis in self.value.order if self.value.shape[axis] > 1]
        return not set(long[-1:]).isdisjoint(self.inner)

    def matrices(self, is_inner_last: bool) -> Array:
        groups = (self.outer, self.inner) if is_inner_last else (self.inner, self.outer)
        shape = [*(self.value.shape[axis] for axis in self.batch), *map(self.count, groups)]
        return lax.reshape(self.value.in_order(self.order(is_inner_last)), shape)


def _factors(lhs: Laid, rhs: Laid, dimensions: Any) -> tuple[_Factor, _Factor]:
    inners, batches = dimensions
    larger = int(rhs.size > lhs.size)
    pairs = sorted(
        zip(*inners, strict=True), key=lambda x: (lhs, rhs)[larger].order.index(x[larger])
    )
    factors, start = [], len(batches[0])
    for side, value in enumerate((lhs, rhs)):
        batch, inner = tuple(batches[side]), tuple(pair[side] for pair in pairs)
        others = [axis for axis in range(len(value.shape)) if axis not in batch + inner]
        outer = value.sorted(others)
        kept = tuple(start + others.index(axis) for axis in outer)
        factors.append(_Factor(value, batch, inner, outer, kept))
        start += len(others)
    return factors[0], factors[1]


def is_tunable(equation: JaxprEqn) -> bool:
    """XLA has kernels of its own for vectors, and for other dtypes."""
    types = types_of(equation)
    (inner, _), (batch, _) = equation.params["dimension_numbers"]
    depth, count = (math.prod(types[0].shape[axis] for axis in axes) for axes in (inner, batch))
    are_matrices = depth > 1 and all(each.size > count * depth > 0 for each in types[:2])
    return are_matrices and all(each.dtype == "float32" for each in types)


def product(lhs: Laid, rhs: Laid, dimension_numbers: Any, **options: Any) -> Laid:
    """Return `dot_general`. It is arranged once it is known in which order it is wanted."""
    a, b = _factors(lhs, rhs, dimension_numbers)
    shape = [lhs.shape[axis] for axis in a.batch]
    shape += [each.value.shape[axis] for each in (a, b) for axis in sorted(each.outer)]
    batch, made = tuple(range(len(a.batch))), list[Laid]()

    def cost(left: _Factor, right: _Factor, wanted: Order) -> int:
        is_ready = are_alike(shape, batch + left.kept + right.kept, wanted)
        moved = left.cost(True) + right.cost(right.has_inner_last) + right.value.size
        return moved + (0 if is_ready else _COPY * math.prod(shape))

    def multiplied(left: _Factor, right: _Factor) -> Laid:
        # The barriers keep XLA from folding transpositions back into the product.
        x, y = map(
            lax.optimization_barrier, (left.matrices(True), right.matrices(right.has_inner_last))
        )
        inner = (len(batch) + 1,), (len(batch) + right.has_inner_last,)
        result = lax.optimization_barrier(lax.dot_general(x, y, (inner, (batch, batch)), **options))
        order = batch + left.kept + right.kept
        return Laid.of(lax.reshape(result, [shape[axis] for axis in order]), order)

    def cheaper(wanted: Order) -> tuple[_Factor, _Factor]:
        return min((a, b), (b, a), key=lambda pair: cost(pair[0], pair[1], wanted))

    def make(wanted: Order) -> Array:
        if not made:
            made.append(multiplied(*cheaper(wanted)))
        return made[0].in_order(wanted)

    left, right = cheaper(batch + a.kept + b.kept)
    return Laid(shape, batch + left.kept + right.kept, make, is_free=False)
