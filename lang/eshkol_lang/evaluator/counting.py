"""How many turns a loop can take, read from a test that compares a counter with a limit.

The count makes a compiled loop a `scan`, which has a gradient. The `scan` checks that it sufficed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.nodes import Node, inside, is_call_of, last, reads, tails
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Cell, Local

_COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_AGAINST_ZERO = {"zero?": operator.eq, "positive?": operator.gt, "negative?": operator.lt}


@dataclass(frozen=True)
class Counter:
    """The parameter at `position` moves by `step`, until it and `limit` satisfy `exits`."""

    position: int
    step: int
    limit: Node
    exits: Callable[[Any, Any], bool]

    def turns(self, start: Any, limit: Any) -> int | None:
        """Return how often the body is entered, counting the time that it leaves."""
        if type(start) is not int or type(limit) is not int:
            return None
        reached = max(0, -((start - limit) // self.step))
        candidates = 0, reached, reached + 1
        return next((n + 1 for n in candidates if self.exits(start + n * self.step, limit)), None)


def counters(function: nodes.Function, name: Local | Cell) -> list[Counter]:
    calls = [node for node in inside(function.body) if is_call_of(node, name)]
    parameters = list(function.parameters)
    in_tail = [node for node in tails(function.body) if is_call_of(node, name)]
    if len(in_tail) < len(calls) or any(len(call.operands) != len(parameters) for call in calls):
        return []
    steps = {
        parameter: {_step(call.operands[position], parameter) for call in calls}
        for position, parameter in enumerate(parameters)
    }
    changing = {p for p in parameters if steps[p] != {0}} | _bound_in(function.body)
    return [
        Counter(parameters.index(read.variable), step, limit, exits)
        for test, exits_if in _exit_tests(function.body, name)
        for read, limit, exits in _comparisons(test, exits_if)
        if isinstance(read, nodes.Read)
        and read.variable in parameters
        and not read.variable.assigned
        for step in steps[read.variable]
        if step and len(steps[read.variable]) == 1 and _is_steady(limit, changing)
    ]


def _builtin_call(node: Node) -> tuple[str | None, Sequence[Node]]:
    match node:
        case nodes.Apply(nodes.Constant(Primitive() as primitive), operands):
            return primitive.name, operands
    return None, ()


def _step(argument: Node, parameter: Local) -> int | None:
    match _builtin_call(argument):
        case ("+", [x, nodes.Constant(int(n))]) | ("+", [nodes.Constant(int(n)), x]):
            return n if reads(x, parameter) else None
        case ("-", [x, nodes.Constant(int(n))]):
            return -n if reads(x, parameter) else None
    return 0 if reads(argument, parameter) else None


def _bound_in(body: Node) -> set[Local]:
    found: set[Local] = set()
    for node in inside(body):
        found.update(node.variables if isinstance(node, nodes.Block) else ())
        found.update(dict(node.bindings) if isinstance(node, nodes.Let) else ())
    return found


def _is_steady(limit: Node, changing: set[Local]) -> bool:
    if isinstance(limit, nodes.Read):
        return isinstance(limit.variable, Cell) or not (
            limit.variable in changing or limit.variable.assigned
        )
    name, operands = _builtin_call(limit)
    if name is None or name.endswith("!"):
        return isinstance(limit, nodes.Constant)
    return all(_is_steady(operand, changing) for operand in operands)


def _exit_tests(body: Node, name: Local | Cell) -> Iterator[tuple[Node, bool]]:
    """Yield the tests that every further turn must pass, each with the verdict that leaves."""
    while isinstance(body := last(body), nodes.If):
        then_goes_on, otherwise_goes_on = (
            any(is_call_of(tail, name) for tail in tails(side))
            for side in (body.then, body.otherwise)
        )
        if then_goes_on == otherwise_goes_on:
            return
        yield body.test, otherwise_goes_on
        body = body.then if then_goes_on else body.otherwise


def _comparisons(test: Node, exits_if: bool) -> Iterator[tuple[Node, Node, Callable]]:
    """Yield each comparison that alone can give `test` the verdict, both ways round."""
    match test:
        case nodes.If(first, rest, nodes.Constant(False)) if not exits_if:  # and
            yield from (found for part in (first, rest) for found in _comparisons(part, False))
        case nodes.Let([(value, first)], nodes.If(tested, _, rest)) if exits_if:  # or
            if reads(tested, value) and reads(test.body.then, value):  # type: ignore[union-attr]
                yield from (found for part in (first, rest) for found in _comparisons(part, True))
    match _builtin_call(test):
        case ("not", [inner]):
            yield from _comparisons(inner, not exits_if)
        case (str(name), [x]) if name in _AGAINST_ZERO:
            yield x, nodes.Constant(0), lambda i, n: _AGAINST_ZERO[name](i, n) == exits_if
        case (str(name), [left, right]) if name in _COMPARISONS:
            yield left, right, lambda i, n: _COMPARISONS[name](i, n) == exits_if
            yield right, left, lambda i, n: _COMPARISONS[name](n, i) == exits_if
