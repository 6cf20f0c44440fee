"""`jit`: a procedure compiled to XLA, which behaves as it would if interpreted.

A call that cannot be traced is interpreted. So is one whose compiled code fails: that has changed
nothing yet, and the interpreter raises the error where handlers and messages expect it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.errors import UnexpectedTracerError

from eshkol_lang import places
from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Closure, Library, Transformed, as_number
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import current_handler, execute, is_watched
from eshkol_lang.transforms import modes, trees
from eshkol_lang.transforms.survey import Survey

library = Library()

_CACHE_SIZE = 256
_REPEATS = 10  # About as many interpreted calls take as long as compiling does.


@library.define("jit")
def jit(procedure: Procedure) -> Procedure:
    """`procedure`, compiled to XLA for each new set of shapes, or interpreted if it cannot be."""
    return Transformed(_call_compiled, procedure)


@library.define("why-interpreted")
def _why_interpreted(procedure: Procedure, *arguments: Any) -> Any:
    """`#f` if `jit` can compile this call, and else the reason as a string. It runs nothing."""
    places.before_effect("why-interpreted")
    if isinstance(procedure, Transformed) and procedure.act is _call_compiled:
        procedure = procedure.procedure
    _, program = _compiled(procedure, arguments)
    if isinstance(program, _Program):
        return False
    return f"{program.span}: {program.message}" if program.span else program.message


def compiled_when_repeated(procedure: Procedure) -> Procedure:
    """Return `procedure`, compiled once the same call but for tensors' values has come often."""
    return Transformed(_call_when_repeated, procedure)


def _can_compile() -> bool:
    return current_handler() is execute and not places.is_tracing() and not is_watched()


def _call_compiled(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    if _can_compile():
        survey, program = _compiled(procedure, arguments)
        if isinstance(program, _Program) and (result := program.call(survey)) is not _FAILED:
            return machine.give(result, k)
    return procedure.enter(arguments, k)


_sightings: Counter[int] = Counter()


def _call_when_repeated(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    if _can_compile() and not modes.current():
        if len(_sightings) > _CACHE_SIZE**2:
            _sightings.clear()
        _sightings[kind := hash(Survey(procedure, arguments, trace_floats=True).key)] += 1
        if _sightings[kind] > _REPEATS:
            return _call_compiled(k, procedure, arguments)
    return procedure.enter(arguments, k)


_FAILED = object()


_Builder = Callable[[list[Any], list[Any]], Any]
"""Makes a part of a call's result, from its new tensors and numbers and the surveyed objects."""


class _Program:
    """One trace of a procedure, and how to rebuild its result."""

    def __init__(self, survey: Survey) -> None:
        self._survey: Survey | None = survey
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
        arguments = [next(scalars) if survey.is_traced(a) else a for a in survey.arguments]
        try:
            with places.tracing("compiled", staged=True) as trace:
                for tensor, array in zip(survey.tensors, arrays, strict=True):
                    tensor.array = array
                trace.writable.update(survey.tensors)
                result, failure = failures.collect(
                    lambda: machine.call(survey.procedure, *arguments)
                )
                computed = self._take_apart(result, survey)
            pairs = enumerate(zip(survey.tensors, arrays, strict=True))
            written = {i: t.array for i, (t, array) in pairs if t.array is not array}
            return computed, written, failure
        finally:
            for tensor, original in zip(survey.tensors, originals, strict=True):
                tensor.array = original

    def _take_apart(self, result: Any, survey: Survey) -> list[Any]:
        computed: dict[Tensor | Scalar, int] = {}

        def builder(value: Any) -> _Builder:
            if (older := survey.positions.get(id(value))) is not None:
                return lambda _, objects: objects[older]
            if isinstance(value, Tensor | Scalar):
                position = computed.setdefault(value, len(computed))
                return lambda made, _: made[position]
            if node := trees.branch(value):
                make, parts = trees.maker(value), [*map(builder, node[1])]
                return lambda made, objects: make([part(made, objects) for part in parts])
            if isinstance(value, Closure | Transformed | machine.Continuation | places.Place):
                raise places.stop("a new procedure, string or table is the result of")
            return lambda *_: value

        self._build = builder(result)
        self._wrappers = [Tensor if type(value) is Tensor else as_number for value in computed]
        return [value.array for value in computed]

    def call(self, survey: Survey) -> Any:
        self._survey = survey  # JAX traces again for an array of another kind or device.
        try:
            arrays, written, failure = self._function(*survey.inputs())
            failures.report(failure)
        except (EshkolError, UnexpectedTracerError):
            return _FAILED
        finally:
            self._survey = None
        for position in written:
            places.before_write(survey.tensors[position], "an assignment")
        for position, array in written.items():
            survey.tensors[position].array = array
        made = [wrap(array) for wrap, array in zip(self._wrappers, arrays, strict=True)]
        return self._build(made, survey.objects)


_programs: OrderedDict[Hashable, _Program | EshkolError] = OrderedDict()


def _compiled(
    procedure: Procedure, arguments: Sequence[Any]
) -> tuple[Survey, _Program | EshkolError]:
    """Return the call's program, or why it has none. A float is fixed only if it has to be."""
    survey = Survey(procedure, arguments, trace_floats=True)
    program = _program_for(survey)
    if isinstance(program, places.NeedsConstant) and survey.inputs()[1]:
        survey = Survey(procedure, arguments, trace_floats=False)
        program = _program_for(survey)
    return survey, program


def _program_for(survey: Survey) -> _Program | EshkolError:
    if survey.obstacle:
        return EshkolError("untraceable", survey.obstacle)
    program = _programs.get(survey.key)
    if program is None:
        try:
            program = _Program(survey)
        except EshkolError as error:
            program = error.with_traceback(None)
        _programs[survey.key] = program
        if len(_programs) > _CACHE_SIZE:
            _programs.popitem(last=False)
    return program
