"""Patterns over a graph, written as the expressions that they match."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op

_COMMUTATIVE = {ops.add, ops.multiply}


@dataclass(frozen=True)
class Match:
    """The tensors and nodes that a pattern's names stand for, and every node that it covers."""

    names: Mapping[str, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return self.names[name]


class Pattern:
    """In a pattern a number matches a scalar literal that is that number, rounded to its dtype."""

    @property
    def roots(self) -> set[Op]:
        """The ops whose results it may match."""
        raise NotImplementedError

    def matches(
        self, value: Abstract, producers: Mapping[Value, Node], so_far: Match
    ) -> Iterator[Match]:
        raise NotImplementedError

    def __add__(self, other: Pattern | float) -> Pattern:
        return Made(ops.add, self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Made(ops.subtract, self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Made(ops.multiply, self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Made(ops.divide, self, other)

    def __rtruediv__(self, other: float) -> Pattern:
        return Made(ops.divide, other, self)

    def __pow__(self, other: float) -> Pattern:
        return Made(ops.power, self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)


@dataclass(frozen=True)
class Named(Pattern):
    """Any tensor, and the same one wherever the name comes again."""

    name: str

    def matches(
        self, value: Abstract, producers: Mapping[Value, Node], so_far: Match
    ) -> Iterator[Match]:
        if so_far.names.get(self.name, value) is value:
            yield Match({**so_far.names, self.name: value}, so_far.nodes)


@dataclass(frozen=True)
class Near(Pattern):
    number: float

    def matches(
        self, value: Abstract, producers: Mapping[Value, Node], so_far: Match
    ) -> Iterator[Match]:
        found = scalar(value)
        exact = float(self.number).is_integer()
        if found is not None:
            rounding = 0 if exact else float(jnp.finfo(value.dtype).eps) * abs(self.number)
            if abs(found - self.number) <= rounding:
                yield so_far


@dataclass(frozen=True)
class Either(Pattern):
    first: Pattern
    second: Pattern

    @property
    def roots(self) -> set[Op]:
        return self.first.roots | self.second.roots

    def matches(
        self, value: Abstract, producers: Mapping[Value, Node], so_far: Match
    ) -> Iterator[Match]:
        yield from self.first.matches(value, producers, so_far)
        yield from self.second.matches(value, producers, so_far)


class Made(Pattern):
    """The result of `op` on exactly these tensors. The match knows its node as `name`."""

    def __init__(self, op: Op, *operands: Pattern | float, name: str = "") -> None:
        self.op, self.name = op, name
        self.operands = [each if isinstance(each, Pattern) else Near(each) for each in operands]

    @property
    def roots(self) -> set[Op]:
        return {self.op}

    def matches(
        self, value: Abstract, producers: Mapping[Value, Node], so_far: Match
    ) -> Iterator[Match]:
        node = producers.get(value)
        if node is None or node.op is not self.op or len(node.operands) != len(self.operands):
            return
        if self.name and so_far.names.get(self.name, node) is not node:
            return
        start = Match({**so_far.names, self.name: node}, (*so_far.nodes, node))
        for operands in [node.operands, node.operands[::-1]][: 1 + (self.op in _COMMUTATIVE)]:
            matches = [start]
            for pattern, operand in zip(self.operands, operands, strict=True):
                matches = [more for m in matches for more in pattern.matches(operand, producers, m)]
            yield from matches


def scalar(value: Abstract) -> float | None:
    """Return the number that `value` is, if it is a float literal of one element."""
    if value.content is None or value.content.size != 1 or not dtypes.is_float(value.dtype):
        return None
    return dtypes.shortest(value.content.ravel()[0])
