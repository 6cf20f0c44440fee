"""`jit`: a procedure compiled to XLA, which behaves as it would if interpreted.

A call that cannot be traced is interpreted. So is one whose compiled code fails: that has changed
nothing yet, and the interpreter raises the error where handlers and messages expect it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from jax.errors import UnexpectedTracerError

from eshkol_lang import places
from eshkol_lang.data import Record, Scalar, Tensor, Values
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Operation
from eshkol_lang.effects.stack import Entry
from eshkol_lang.effects.tensor_ops import TENSOR_OP
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.branching import Ratio
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Closure, Library, Transformed, as_number, code_of
from eshkol_lang.library import devices
from eshkol_lang.tensors import failures, tagged
from eshkol_lang.tensors.op import current_handler, execute, is_about_devices, is_observed
from eshkol_lang.transforms import donating, handled, modes, trees
from eshkol_lang.transforms.loosening import History, with_floats_loose
from eshkol_lang.transforms.survey import Survey
from eshkol_lang.tuning.compiling import Compiled

library = Library()

_CACHE_SIZE = 256
_REPEATS = 10  # About as many interpreted calls take as long as compiling does.


@library.define("jit")
def jit(procedure: Procedure) -> Procedure:
    """`procedure`, compiled to XLA for each new set of shapes, or interpreted if it cannot be."""
    return Transformed(call_compiled, procedure)


@library.define("why-interpreted")
def _why_interpreted(procedure: Procedure, *arguments: Any) -> Any:
    """`#f` if `jit` can trace this call, and else the reason as a string. It runs nothing."""
    places.before_effect("why-interpreted")
    if isinstance(procedure, Transformed) and procedure.act is call_compiled:
        procedure = procedure.procedure
    program = _prepared(procedure, arguments).program
    if isinstance(program, _Program):
        return False
    return f"{program.span}: {program.message}" if program.span else program.message


def compiled_when_repeated(procedure: Procedure) -> Procedure:
    """Return `procedure`, compiled once the same call but for tensors' values has come often."""
    return Transformed(_call_when_repeated, procedure)


def _can_compile() -> bool:
    is_watched = is_observed() or tagged.owners()
    return current_handler() is execute and not places.is_tracing() and not is_watched


def call_compiled(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    if _can_compile():
        arguments = donating.taken(procedure, arguments)
        survey, program, _, entries = _prepared(procedure, arguments)
        if isinstance(program, _Program) and (result := program.call(survey)) is not _FAILED:
            return machine.give(handled.unpacked(result, entries), k)
    return procedure.enter(arguments, k)


_sightings: Counter[int] = Counter()


def _call_when_repeated(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    if _can_compile() and not modes.current():
        if len(_sightings) > _CACHE_SIZE**2:
            _sightings.clear()
        _sightings[kind := hash(Survey(procedure, with_floats_loose(arguments)).key)] += 1
        if _sightings[kind] > _REPEATS:
            return call_compiled(k, procedure, arguments)
    return procedure.enter(arguments, k)


_FAILED = object()

_Builder = Callable[[list[Any], list[Any]], Any]
"""Makes a part of a call's result, from its new tensors and numbers and the surveyed objects."""


class _Program:
    """One trace of a procedure, and how to rebuild its result."""

    def __init__(self, survey: Survey) -> None:
        self._survey: Survey | None = survey
        self._donated = donating.positions(survey)
        self._function = Compiled(self._trace, donate=[0] if self._donated else [])
        try:
            self._function.plain.trace(*self._parted([each.array for each in survey.variables]))
        finally:
            self._survey = None

    def _parted(self, arrays: list[Any]) -> tuple[dict[int, Any], list[Any]]:
        donated = {position: arrays[position] for position in self._donated}
        return donated, [
            None if n in donated else x for n, x in enumerate(arrays)
        ] if donated else arrays

    def _trace(self, donated: dict[int, Any], kept: list[Any]) -> Any:
        survey = self._survey
        assert survey is not None
        arrays = [donated.get(position, array) for position, array in enumerate(kept)]
        originals = [variable.array for variable in survey.variables]
        try:
            with places.tracing("compiled", staged=True) as trace, handled.without_handlers():
                for variable, array in zip(survey.variables, arrays, strict=True):
                    variable.array = array
                trace.writable.update(v for v in survey.variables if isinstance(v, Tensor))
                result, failure = failures.collect(
                    lambda: machine.call(survey.procedure, *survey.arguments)
                )
                computed = self._take_apart(result, survey)
            pairs = enumerate(zip(survey.variables, arrays, strict=True))
            written = {i: v.array for i, (v, array) in pairs if v.array is not array}
            return computed, written, failure
        finally:
            for variable, original in zip(survey.variables, originals, strict=True):
                variable.array = original

    def _take_apart(self, result: Any, survey: Survey) -> list[Any]:
        computed: dict[Tensor | Scalar, int] = {}
        containers: set[places.Place] = set()

        def builder(value: Any) -> _Builder:
            older = survey.positions.get(id(value))
            if older is not None and not isinstance(value, Scalar | Record | Values):
                return lambda _, objects: objects[older]
            if isinstance(value, Ratio):
                raise places.needs_constant("an exact fraction is the result of")
            if isinstance(value, Tensor | Scalar):
                position = computed.setdefault(value, len(computed))
                return lambda made, _: made[position]
            is_place = isinstance(value, places.Place)
            if (node := trees.branch(value)) and not (is_place and value in containers):
                containers.update([value] if is_place else [])
                make, parts = trees.maker(value), [*map(builder, node[1])]
                return lambda made, objects: make([part(made, objects) for part in parts])
            if is_place or isinstance(value, Closure | Transformed | machine.Continuation):
                raise places.stop("a new procedure, table or shared list is the result of")
            return lambda *_: value

        self._build = builder(result)
        self._wrappers = [Tensor if type(value) is Tensor else as_number for value in computed]
        return [value.array for value in computed]

    def call(self, survey: Survey) -> Any:
        self._survey = survey  # JAX traces again for an array of another kind or device.
        variables: list[Any] = survey.variables
        try:
            with (
                donating.giving_up([variables[position] for position in self._donated]),
                devices.placed([variable.array for variable in variables]) as given,
            ):
                arrays, written, failure = self._function(*self._parted(given))
            failures.report(failure)
        except ValueError as error:
            if not is_about_devices(error):
                raise
            return _FAILED
        except (EshkolError, UnexpectedTracerError):
            if self._donated:  # The arguments are gone, so the call cannot be made again.
                raise
            return _FAILED
        finally:
            self._survey = None
        for position in written:
            places.before_write(variables[position], "an assignment")
        for position, array in written.items():
            variables[position].array = array
        made = [wrap(array) for wrap, array in zip(self._wrappers, arrays, strict=True)]
        return self._build(made, survey.objects)


class _Attempt(NamedTuple):
    """A call's program, or why it has none. Its trace performed `operations`."""

    survey: Survey
    program: _Program | EshkolError
    operations: set[Operation]
    entries: Sequence[Entry] = ()


_programs: OrderedDict[Hashable, tuple[_Program | EshkolError, set[Operation]]] = OrderedDict()
_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def _prepared(procedure: Procedure, arguments: Sequence[Any]) -> _Attempt:
    """A call is compiled with only the handlers that it needs, so others may change at no cost."""
    history = _histories.setdefault(code_of(procedure) or procedure, History())
    while True:
        entries = handled.handlers_of({TENSOR_OP, *history.operations})
        attempt = _compiled(*handled.packed(procedure, arguments, entries), history)
        if set(handled.handlers_of(attempt.operations)) <= set(entries):
            return attempt._replace(entries=entries)
        history.operations |= attempt.operations


def _compiled(procedure: Procedure, arguments: Sequence[Any], history: History) -> _Attempt:
    """A number is fixed only if it has to be."""
    if history.loose:
        attempt = _attempt(Survey(procedure, history.loosened(arguments)))
        if isinstance(attempt.program, _Program):
            return attempt
    survey = Survey(procedure, with_floats_loose(arguments))
    if survey.key not in _programs:
        history.note(arguments)
    if isinstance((attempt := _attempt(survey)).program, places.NeedsConstant):
        return _attempt(Survey(procedure, arguments))
    return attempt


def _attempt(survey: Survey) -> _Attempt:
    if survey.reaches_continuation:
        return _Attempt(survey, EshkolError("untraceable", "it refers to a continuation"), set())
    if (known := _programs.get(survey.key)) is None:
        operations: set[Operation] = set()
        try:
            with stack.listening(operations.add):
                known = _Program(survey), operations
        except EshkolError as error:
            known = error.with_traceback(None), operations
        _programs[survey.key] = known
        if len(_programs) > _CACHE_SIZE:
            _programs.popitem(last=False)
    return _Attempt(survey, *known)
