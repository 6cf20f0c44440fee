"""All that a call can reach: its arguments, its free variables, and theirs.

The tensors found become arguments of the compiled code, and results too if it writes them.
Everything else is part of the cache key, so no change to it can be missed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from eshkol_lang.data import Moved, Pair, Record, Scalar, Tensor, Values
from eshkol_lang.evaluator.machine import Continuation, Procedure
from eshkol_lang.evaluator.procedures import Closure, Transformed
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.library import random
from eshkol_lang.places import Place
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import modes

Parts = tuple[Hashable, Iterable[Any]]

_PARTS: dict[type, Callable[[Any], Parts]] = {
    Pair: lambda pair: (None, (pair.car, pair.cdr)),
    Record: lambda record: ((record.name, record.is_typed, *record.fields), record.fields.values()),
    Values: lambda values: (len(values.items), values.items),
    Cell: lambda cell: (cell, () if cell.fixed else (cell.value,)),
    Closure: lambda closure: (closure.code, [get(closure.env) for get in closure.code.captures]),
    Transformed: lambda it: ((it.act, len(it.settings)), (it.procedure, *it.settings)),
}


def _contents(place: Place) -> Parts:
    contents = place.contents()
    return len(contents), contents


class Survey:
    """`key` says all about the `objects` but the values of the `variables`: the tensors, and the
    numbers that are traced. A call that `reaches_continuation` has no such key.
    """

    def __init__(self, procedure: Procedure, arguments: Sequence[Any]) -> None:
        self.procedure, self.arguments = procedure, arguments
        self.objects: list[Any] = []
        self.variables: list[Tensor | Scalar] = []
        self.positions: dict[int, int] = {}
        self.reaches_continuation = False
        key = self._describe([random.generator(), procedure, *arguments])
        precision = dtypes.in_effect(dtypes.F32), dtypes.in_effect(dtypes.F64)
        self.key = len(arguments), precision, modes.current(), modes.depth(), *key

    def _describe(self, waiting: list[Any]) -> list[Any]:
        key: list[Any] = []
        objects, positions = self.objects, self.positions
        for value in waiting:  # It grows as parts are found.
            kind = type(value)
            if id(value) in positions:
                key.append(positions[id(value)])
            elif kind is Tensor and type(value.array) is Moved:
                key.append(Moved)
            elif kind is Tensor or kind is Scalar:
                positions[id(value)] = len(objects)
                objects.append(value)
                self.variables.append(value)
                key.append((kind, value.array.dtype, value.array.shape))
            elif kind in _PARTS or isinstance(value, Place):
                positions[id(value)] = len(objects)
                objects.append(value)
                description, parts = _PARTS.get(kind, _contents)(value)
                key.append((kind, description))
                waiting += parts
            else:
                self.reaches_continuation |= isinstance(value, Continuation)
                key.append((kind, repr(value) if kind in (float, complex) else value))
        return key
