"""`jit`: a procedure compiled to XLA, which behaves as it would if interpreted.

Each call surveys all that the procedure can reach: its arguments, its free variables, and theirs.
The tensors found become arguments of the compiled code, and results too if it writes them.
Everything else is part of the cache key, so no change to it can be missed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.data import Box, Pair, Record, Scalar, Tensor, Values, Vector
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Closure, Library, as_number
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms.trees import tree_map

library = Library()

_CACHE_SIZE = 256


class Compiled(Procedure):
    def __init__(self, procedure: Procedure) -> None:
        self.procedure = procedure
        self.name = procedure.name

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if current_handler() is execute and not places.is_tracing():
            survey = _Survey(self.procedure, arguments)
            if survey.complete and (program := _program_for(survey)):
                return machine.give(program.call(survey), k)
        return self.procedure.enter(arguments, k)


@library.define("jit")
def _jit(procedure: Procedure) -> Procedure:
    """`procedure`, compiled to XLA for each new set of shapes."""
    return Compiled(procedure)


_PARTS: dict[type, Callable[[Any], tuple[Hashable, Sequence[Any]]]] = {
    Tensor: lambda tensor: ((tensor.array.dtype, tensor.array.shape), ()),
    Pair: lambda pair: (None, (pair.car, pair.cdr)),
    Vector: lambda vector: (len(vector.items), vector.items),
    Record: lambda record: (tuple(record.fields), list(record.fields.values())),
    Values: lambda values: (len(values.items), values.items),
    Box: lambda box: (None, (box.value,)),
    Cell: lambda cell: (cell, () if cell.fixed else (cell.value,)),
    Closure: lambda closure: (closure.code, [get(closure.env) for get in closure.code.captures]),
    Compiled: lambda compiled: (None, (compiled.procedure,)),
}


class _Survey:
    """The objects that a call can reach, and a key that says all about them but tensors' values.

    Inexact numbers that are arguments themselves are traced like tensors.
    """

    def __init__(self, procedure: Procedure, arguments: Sequence[Any]) -> None:
        self.procedure, self.arguments = procedure, arguments
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}
        self.complete = True
        key: list[Hashable] = [
            len(arguments),
            dtypes.in_effect(dtypes.F32),
            dtypes.in_effect(dtypes.F64),
        ]
        waiting: list[Any] = [procedure, *(float if _is_inexact(a) else a for a in arguments)]
        while waiting:
            value = waiting.pop()
            kind: Any = Pair if isinstance(value, Pair) else type(value)
            if kind not in _PARTS:
                self.complete &= not isinstance(value, Scalar | machine.Continuation)
                key.append((kind, value.hex() if kind is float else value))
            elif id(value) in self.positions:
                key.append(self.positions[id(value)])
            else:
                self.positions[id(value)] = len(self.objects)
                self.objects.append(value)
                description, parts = _PARTS[kind](value)
                key.append((kind, description))
                waiting += parts
        self.key = tuple(key)
        self.tensors = [each for each in self.objects if type(each) is Tensor]

    def inputs(self) -> tuple[list[Any], list[Any]]:
        numbers = [a.array if type(a) is Scalar else a for a in self.arguments if _is_inexact(a)]
        return [tensor.array for tensor in self.tensors], numbers


def _is_inexact(value: Any) -> bool:
    return type(value) in (float, Scalar)


@dataclass(frozen=True)
class _Older:
    """In a traced result, the place of an object that the survey found."""

    position: int


@dataclass(frozen=True)
class _Computed:
    """In a traced result, the place of a new tensor or number."""

    position: int
    wrap: Callable[[Any], Any]


class _Program:
    """One trace of a procedure, and how to rebuild its result."""

    def __init__(self, survey: _Survey) -> None:
        self._survey: _Survey | None = survey
        self._function = jax.jit(self._trace)
        try:
            self._function.trace(*survey.inputs())
        finally:
            self._survey = None

    def _trace(self, arrays: list[Any], numbers: list[Any]) -> Any:
        survey = self._survey
        assert survey is not None
        originals = [tensor.array for tensor in survey.tensors]
        scalars = (Scalar(jax.numpy.asarray(n, dtypes.in_effect(dtypes.F64))) for n in numbers)
        arguments = [next(scalars) if _is_inexact(a) else a for a in survey.arguments]
        try:
            with places.tracing("compiled") as trace:
                for tensor, array in zip(survey.tensors, arrays, strict=True):
                    tensor.array = array
                    trace.writable.add(tensor)
                result, failure = failures.collect(
                    lambda: machine.call(survey.procedure, *arguments)
                )
                computed = self._take_apart(result, survey)
            pairs = enumerate(zip(survey.tensors, arrays, strict=True))
            return (
                computed,
                {i: t.array for i, (t, array) in pairs if t.array is not array},
                failure,
            )
        finally:
            for tensor, original in zip(survey.tensors, originals, strict=True):
                tensor.array = original

    def _take_apart(self, result: Any, survey: _Survey) -> list[Any]:
        computed: dict[int, tuple[_Computed, Any]] = {}

        def stand_in(value: Any) -> Any:
            if id(value) in survey.positions:
                return _Older(survey.positions[id(value)])
            if isinstance(value, Tensor | Scalar):
                place = _Computed(len(computed), Tensor if type(value) is Tensor else as_number)
                return computed.setdefault(id(value), (place, value.array))[0]
            if isinstance(value, Closure | Compiled | machine.Continuation | places.Place):
                raise places.stop("a new procedure or table is the result of")
            return value

        self._template = tree_map(stand_in, result, lambda value: id(value) in survey.positions)
        return [array for _, array in computed.values()]

    def call(self, survey: _Survey) -> Any:
        self._survey = survey
        try:
            arrays, written, failure = self._function(*survey.inputs())
        finally:
            self._survey = None
        failures.report(failure)
        for position, array in written.items():
            survey.tensors[position].array = array
        made: dict[int, Any] = {}

        def rebuild(part: Any) -> Any:
            if type(part) is _Computed:
                return made.setdefault(part.position, part.wrap(arrays[part.position]))
            return survey.objects[part.position] if type(part) is _Older else part

        return tree_map(rebuild, self._template)


_programs: OrderedDict[Hashable, _Program | None] = OrderedDict()


def _program_for(survey: _Survey) -> _Program | None:
    """Return the compiled program, or None if this call has to be interpreted."""
    if survey.key not in _programs:
        try:
            _programs[survey.key] = _Program(survey)
        except places.TraceStopped:
            _programs[survey.key] = None
        if len(_programs) > _CACHE_SIZE:
            _programs.popitem(last=False)
    return _programs[survey.key]
