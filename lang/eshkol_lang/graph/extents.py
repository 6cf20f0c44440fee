"""How to compute a free size at run time: from the shapes of the tensors that exist so far."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim, Factor, Formula, Monomial, Size, predates

Value = Abstract | Size
"""What a node computes: a tensor, or a size that it read out of one."""


@dataclass(frozen=True)
class Extent:
    """The size of `value` on `axis`, or with no axis, `value` itself."""

    value: Value
    axis: int | None


@dataclass(frozen=True)
class Arithmetic:
    """`operator` is "+", "-", "*", "floor-quotient", "min" or "max"."""

    operator: str
    operands: tuple[Recipe, ...]


Recipe = int | Extent | Arithmetic


class UnknownSize(LookupError):
    """No tensor so far has the size, and no formula gives it."""


def sizes_in(argument: Any) -> Iterator[Size]:
    if isinstance(argument, Size):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from sizes_in(item)
    elif isinstance(argument, Abstract) and argument.holds_sizes:
        yield from sizes_in(tuple(argument.content.flat))  # type: ignore[union-attr]


class Extents:
    """The first place where each free size can be read.

    In a subgraph, a size that is older than its mark `since` is a value from outside.
    """

    def __init__(self, values: Iterable[Value], since: int = 0) -> None:
        self._known: dict[Size, Extent] = {}
        self._since = since
        self.learn(values)
        self._given = set(self._known)

    def learn(self, values: Iterable[Value]) -> None:
        for value in values:
            for axis, size in (
                [(None, value)] if isinstance(value, Size) else enumerate(value.shape)
            ):
                if isinstance(size, Size) and not self._can_be_computed_outside(size):
                    self._known.setdefault(size, Extent(value, axis))

    def _can_be_computed_outside(self, size: Size) -> bool:
        return predates(size, self._since) and "broadcast(" not in repr(size)

    def extended(self, values: Iterable[Value]) -> Extents:
        """Return a copy that also knows `values`."""
        inner = copy.copy(self)
        inner._known = dict(self._known)
        inner.learn(values)
        return inner

    def recipe(self, size: Dim) -> Recipe:
        """Return plain arithmetic on the inputs' sizes if that will do, and else read a shape."""
        if isinstance(size, int):
            return size
        factors = {_as_size(factor) for monomial in size.terms for factor in monomial}
        if size in self._known and (size.factor or not factors <= self._given):
            return self._known[size]
        added = [self._term(m, count) for m, count in size.terms.items() if count > 0]
        taken = [self._term(m, -count) for m, count in size.terms.items() if count < 0]
        total = _joined("+", added) if added else 0
        return Arithmetic("-", (total, *taken)) if taken else total

    def _term(self, monomial: Monomial, count: int) -> Recipe:
        factors = [self._factor(factor) for factor in monomial]
        return _joined("*", factors if count == 1 and factors else [count, *factors])

    def _factor(self, factor: Factor) -> Recipe:
        if (size := _as_size(factor)) in self._known:
            return self._known[size]
        if not isinstance(factor, Formula) or factor.operator == "broadcast":
            if predates(size, self._since):
                return Extent(size, None)
            raise UnknownSize(factor)
        return Arithmetic(factor.operator, tuple(map(self.recipe, factor.operands)))

    def sources(self, sizes: Iterable[Size]) -> list[Value]:
        """Return the values that the recipes of `sizes` read."""
        found, waiting = [], [self.recipe(size) for size in sizes]
        while waiting:
            recipe = waiting.pop(0)
            if isinstance(recipe, Extent):
                found.append(recipe.value)
            elif isinstance(recipe, Arithmetic):
                waiting += recipe.operands
        return found


def _as_size(factor: Factor) -> Size:
    return Size({(factor,): 1})


def _joined(operator: str, operands: list[Recipe]) -> Recipe:
    return Arithmetic(operator, tuple(operands)) if operands[1:] else operands[0]
