"""All that a call can reach: its arguments, its free variables, and theirs.

The tensors found become arguments of the compiled code, and results too if it writes them.
Everything else is part of the cache key, so no change to it can be missed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from eshkol_lang.data import Pair, Record, Scalar, Tensor, Values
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
    """`key` says all about the `objects` but tensors' values, unless there is an `obstacle`.

    With `trace_floats`, floats that are arguments themselves are treated as tensors are.
    """

    def __init__(self, procedure: Procedure, arguments: Sequence[Any], trace_floats: bool) -> None:
        self.procedure, self.arguments, self.trace_floats = procedure, arguments, trace_floats
        self.objects: list[Any] = []
        self.tensors: list[Tensor] = []
        self.positions: dict[int, int] = {}
        self.obstacle: str | None = None
        given = [float if self.is_traced(argument) else argument for argument in arguments]
        key = self._describe([random.generator(), procedure, *given])
        precision = dtypes.in_effect(dtypes.F32), dtypes.in_effect(dtypes.F64)
        self.key = len(arguments), precision, modes.current(), *key

    def _describe(self, waiting: list[Any]) -> list[Any]:
        key: list[Any] = []
        objects, positions = self.objects, self.positions
        for value in waiting:  # It grows as parts are found.
            kind = type(value)
            if id(value) in positions:
                key.append(positions[id(value)])
            elif kind is Tensor:
                positions[id(value)] = len(objects)
                objects.append(value)
                self.tensors.append(value)
                key.append((value.array.dtype, value.array.shape))
            elif kind in _PARTS or isinstance(value, Place):
                positions[id(value)] = len(objects)
                objects.append(value)
                description, parts = _PARTS.get(kind, _contents)(value)
                key.append((kind, description))
                waiting += parts
            else:
                if isinstance(value, Scalar | Continuation):
                    self.obstacle = "it refers to a continuation or to a traced number"
                key.append((kind, repr(value) if kind in (float, complex) else value))
        return key

    def is_traced(self, argument: Any) -> bool:
        if type(argument) is Scalar:
            return dtypes.is_float(argument.array.dtype)
        return self.trace_floats and type(argument) is float

    def inputs(self) -> tuple[list[Any], list[Any]]:
        numbers = [getattr(a, "array", a) for a in self.arguments if self.is_traced(a)]
        return [tensor.array for tensor in self.tensors], numbers
