"""Which numbers among a call's arguments become variables of its compiled code.

A float argument does. So does an integer argument, or a number in a record, once it has been seen
to change: otherwise a step counter would have each step compiled anew.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from eshkol_lang.data import Record, Scalar
from eshkol_lang.tensors import dtypes

_CHANGES_TOLERATED = 2


def _map_numbers(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Record):
        return replace(value, fields={n: _map_numbers(change, v) for n, v in value.fields.items()})
    return change(value) if type(value) in (int, float) else value


def _variable(number: Any) -> Any:
    dtype = dtypes.in_effect(dtypes.F64 if type(number) is float else dtypes.I64)
    is_wide = type(number) is int and abs(number) >= np.iinfo(dtype).max // 2
    return number if is_wide else Scalar(np.asarray(number, dtype))


def with_floats_loose(arguments: Sequence[Any]) -> list[Any]:
    return [_variable(each) if type(each) is float else each for each in arguments]


@dataclass
class History:
    """The numbers for which one procedure was compiled last, and how often each has changed.

    `operations` are those that its traces have performed.
    """

    operations: set[Any] = field(default_factory=set)
    numbers: list[Any] = field(default_factory=list)
    changes: Counter[int] = field(default_factory=Counter)
    loose: set[int] = field(default_factory=set)

    def note(self, arguments: Sequence[Any]) -> None:
        before, self.numbers = self.numbers, []
        for argument in arguments:
            _map_numbers(self.numbers.append, argument)
        if len(before) == len(self.numbers):
            self.changes.update(n for n, old in enumerate(before) if old != self.numbers[n])
            self.loose = {n for n, changes in self.changes.items() if changes >= _CHANGES_TOLERATED}

    def loosened(self, arguments: Sequence[Any]) -> list[Any]:
        positions = count()

        def loosen(number: Any) -> Any:
            return _variable(number) if next(positions) in self.loose else number

        return with_floats_loose([_map_numbers(loosen, argument) for argument in arguments])
