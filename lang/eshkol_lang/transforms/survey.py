"""All that a call can reach: its arguments, its free variables, and theirs.

The tensors found become arguments of the compiled code, and results too if it writes them.
Everything else is part of the cache key, so no change to it can be missed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eshkol_lang.data import Pair, Record, Scalar, Tensor, Values
from eshkol_lang.evaluator.machine import Continuation, Procedure
from eshkol_lang.evaluator.procedures import Closure, Transformed
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.library import random
from eshkol_lang.places import Place
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import modes

Parts = tuple[Hashable, Sequence[Any]]

_PARTS: dict[type, Callable[[Any], Parts]] = {
    Tensor: lambda tensor: ((tensor.array.dtype, tensor.array.shape), ()),
    Pair: lambda pair: (None, (pair.car, pair.cdr)),
    Record: lambda record: ((record.name, *record.fields), list(record.fields.values())),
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
        self.positions: dict[int, int] = {}
        self.obstacle: str | None = None
        given = [float if self.is_traced(argument) else argument for argument in arguments]
        key = self._describe([random.generator(), procedure, *given])
        precision = dtypes.in_effect(dtypes.F32), dtypes.in_effect(dtypes.F64)
        self.key = len(arguments), precision, modes.current(), *key
        self.tensors = [each for each in self.objects if type(each) is Tensor]

    def _describe(self, waiting: list[Any]) -> list[Hashable]:
        key: list[Any] = []
        while waiting:
            value = waiting.pop()
            kind = type(value)
            take_apart = _PARTS.get(kind) or (_contents if isinstance(value, Place) else None)
            if take_apart is None:
                if isinstance(value, Scalar | Continuation):
                    self.obstacle = (
                        "it refers to a continuation or to a number being differentiated"
                    )
                key.append((kind, repr(value) if kind in (float, complex) else value))
            elif id(value) in self.positions:
                key.append(self.positions[id(value)])
            else:
                self.positions[id(value)] = len(self.objects)
                self.objects.append(value)
                description, parts = take_apart(value)
                key.append((kind, description))
                waiting += parts
        return key

    def is_traced(self, argument: Any) -> bool:
        if type(argument) is Scalar:
            return dtypes.is_float(argument.array.dtype)
        return self.trace_floats and type(argument) is float

    def inputs(self) -> tuple[list[Any], list[Any]]:
        numbers = [getattr(a, "array", a) for a in self.arguments if self.is_traced(a)]
        return [tensor.array for tensor in self.tensors], numbers
