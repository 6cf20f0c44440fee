"""Reverse differentiation of Scheme numbers, in Python.

JAX has no exact numbers, and spends far longer on one scalar op than the interpreter does. So a
function is first tried on a tape. That attempt is a trace: when the function needs an array or
has an effect, it stops with nothing changed, and JAX takes over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Scalar, Tensor

Partials = list[tuple[int, Any]]


def _no_array(self: Any, *_: Any) -> Any:
    raise places.stop("a tensor op is used in")


class Taped(Scalar):
    """A number on a tape. Its `value` may be on an older tape, which is how derivatives nest."""

    __slots__ = ("position", "tape", "value")
    array = property(_no_array, _no_array)

    def __init__(self, value: Any, tape: Tape, partials: Partials) -> None:
        self.value, self.tape, self.position = value, tape, len(tape.steps)
        tape.steps.append(partials)


class TapedVector(Tensor):
    """A tensor of rank 1 whose elements are on a tape."""

    __slots__ = ("numbers",)
    array = property(_no_array, _no_array)

    def __init__(self, numbers: Sequence[Any]) -> None:
        self.numbers = numbers
        self.born = places.Clock.now


class Tape:
    """For each number, its partial derivatives with respect to those it was computed from."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.steps: list[Partials] = []

    def holds(self, number: Any) -> bool:
        return type(number) is Taped and number.tape is self

    def slopes(self, result: Any, count: int, add: Callable, multiply: Callable) -> list[Any]:
        """Return the derivatives of `result` with respect to the first `count` numbers."""
        found = {result.position: 1} if self.holds(result) else {}
        for position in range(max(found, default=0), count - 1, -1):
            if (slope := found.pop(position, None)) is not None:
                for source, partial in self.steps[position]:
                    share = multiply(slope, partial)
                    found[source] = add(found[source], share) if source in found else share
        return [found.get(position, 0) for position in range(count)]
