"""Scheme numbers that carry their derivatives in Python.

JAX has no exact numbers, and spends far longer on one scalar op than the interpreter does. So a
function is first differentiated on a tape. That attempt is a trace: when the function needs an
array or has an effect, it stops with nothing changed, and JAX takes over.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.tensors.op import Op

PURPOSE = "differentiated on a tape"

_levels = itertools.count()


def _no_array(self: Any, *_: Any) -> Any:
    raise places.stop("a tensor op is used in")


class Taped(Scalar):
    """A number on a tape. Its `value` may be on an older tape, which is how derivatives nest."""

    __slots__ = ("mark", "tape", "value")
    array = property(_no_array, _no_array)

    def __init__(self, value: Any, tape: Tape, mark: Any) -> None:
        self.value, self.tape, self.mark = value, tape, mark


class TapedTensor(Tensor):
    """A tensor whose elements, row by row, are numbers on a tape."""

    __slots__ = ("dtype", "numbers", "shape")
    array = property(_no_array, _no_array)

    def __init__(self, numbers: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> None:
        self.numbers, self.shape, self.dtype = numbers, shape, dtype
        self.born = places.Clock.now


class Tape:
    """One differentiation. It decides what the `mark` of its numbers means."""

    def __init__(self) -> None:
        self.level = next(_levels)

    def holds(self, number: Any) -> bool:
        return type(number) is Taped and number.tape is self

    def value_of(self, number: Any) -> Any:
        return number.value if self.holds(number) else number

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        """Return the result of `op` on numbers, of which some are this tape's and none newer."""
        raise NotImplementedError
