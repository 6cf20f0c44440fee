"""A call in checked code: what becomes of its errors, of unknown arguments, and of recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from eshkol_lang import places
from eshkol_lang.checking.paths import DeadEnd, Recurred
from eshkol_lang.checking.values import join, unknown_in
from eshkol_lang.data import Moved, Tensor, Unknown
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, PARENT, Catch, Frame, Procedure, Step, push
from eshkol_lang.evaluator.procedures import (
    Closure,
    Control,
    Lambda,
    OpProcedure,
    Primitive,
    Transformed,
    code_of,
)
from eshkol_lang.transforms import checkpointing, differentiation, rules, staging

if TYPE_CHECKING:
    from eshkol_lang.checking.checker import Checker

# These only hold their arguments, or look no deeper than the pairs of a list.
_CARRIERS = {"list", "vector", "values", "void", "resume", "field access"}
_RECORDS = {"record", "record-with"}
_SHALLOW = {
    "car",
    "cdr",
    "cons",
    "length",
    "null?",
    "pair?",
    "list-ref",
    "reverse",
    "append",
    "let",
    "element",
}
# These call their procedures as they are, and not under a handler.
_ITERATORS = {
    "map",
    "for-each",
    "fold",
    "fold-map",
    "filter",
    "tree-map",
    "scan",
    "apply",
    "fixpoint",
}

_PASS_THROUGH = staging.call_compiled, checkpointing.call_checkpointed, rules.call_with_rule
_SAME_TYPES = {
    "reverse-mode": differentiation.shaped_library["gradient"],
    "value-and-reverse-mode": differentiation.library["value-and-gradient"],
}

_UNDECIDED_TURNS = 3  # The first is exact, and each other covers those before it.
_EXACT_TURNS, _EXACT_STEPS = 64, 10_000


class Withheld(EshkolError):
    """Input or output, which does not happen."""


@dataclass(frozen=True)
class _Loop:
    """A procedure that is running: its last arguments, and how it has come to them."""

    closure: Closure
    arguments: Sequence[Any]
    depth: int
    first_step: float
    turns: int = 0
    undecided: int = 0


@dataclass(eq=False)
class Activation:
    """The data of a call's frame. It is `guarded` if the program itself would handle its errors.

    A built-in procedure has a `taint` if it met something unknown, which it may have mistaken.
    """

    procedure: Any = None
    arguments: Sequence[Any] = ()
    span: Span | None = None
    parent: Activation | None = None
    is_guarded: bool = False
    running: Mapping[Lambda, _Loop] = field(default_factory=dict)
    taint: Unknown | None = None
    is_trusted: bool = True


class _Act(Procedure):
    def __init__(self, act: Callable[[Sequence[Any], Frame], Step]) -> None:
        self.name, self.enter = "check", act  # type: ignore[assignment, method-assign]


class Calls:
    """`current` is the innermost call, for code that a barrier parts from its frame."""

    def __init__(self, checker: Checker) -> None:
        self.checker, self.current = checker, Activation()
        self.entered: set[Lambda] = set()

    def at(self, span: Span | None) -> Procedure:
        return _Act(lambda given, k: self.call(given[0], given[1:], k, span))

    def _enclosing(self, k: Frame) -> tuple[Activation, bool]:
        is_guarded = False
        for frame in machine.frames(k):
            if isinstance(frame[DATA], Activation):
                return frame[DATA], is_guarded or frame[DATA].is_guarded
            is_guarded |= isinstance(frame[DATA], Catch) and type(frame[DATA].handler) is not _Act
        return self.current, is_guarded or self.current.is_guarded

    @contextmanager
    def beyond(self, k: Frame | None) -> Iterator[None]:
        """Let another run go on from `k`, or begin anew."""
        before = self.current
        outer, is_guarded = self._enclosing(k) if k else (Activation(), False)
        self.current = Activation(None, (), outer.span, outer, is_guarded, outer.running)
        try:
            yield
        finally:
            self.current = before

    def call(self, procedure: Any, arguments: Sequence[Any], k: Frame, span: Span | None) -> Step:
        self.checker.step()
        if isinstance(procedure, Unknown):
            return machine.give(self.checker.blocked_by(procedure), k)
        outer, is_guarded = self._enclosing(k)
        procedure = self._stand_in(procedure)
        own = Activation(procedure, arguments, span, outer, is_guarded, outer.running)
        if type(procedure) is Closure and procedure.code in self.checker.codes:
            arguments = self._recurring(own, procedure, arguments)
            arguments = self.checker.trials.filled(procedure.code, arguments)
        elif not self._only_passes_on(procedure, arguments):
            own.is_trusted, own.taint = False, self._unknown_among(procedure, arguments)
        if own.taint and isinstance(procedure, Primitive | Control):
            return machine.give(self._skipped(own), k)
        self.current, frame = own, push(k, self._returned, own)
        guarded = push(
            frame, machine.pass_on, Catch(_Act(lambda xs, k: self._failed(xs[0], frame, k)))
        )
        return lambda _, k: self._enter(procedure, arguments, k), None, guarded

    def _enter(self, procedure: Any, arguments: Sequence[Any], k: Frame) -> Step:
        for each in arguments:
            Moved.refuse(each.array if type(each) is Tensor else None)
        if isinstance(procedure, Primitive | Control) and procedure.name == "exit":
            raise DeadEnd
        return machine.apply(procedure, arguments, k)

    def _stand_in(self, procedure: Any) -> Any:
        is_library = type(procedure) is Closure and procedure.code not in self.checker.codes
        return _SAME_TYPES.get(procedure.name, procedure) if is_library else procedure

    def _only_passes_on(self, procedure: Any, arguments: Sequence[Any]) -> bool:
        if isinstance(procedure, Primitive):
            if procedure.name in _RECORDS:
                return not (arguments and isinstance(arguments[0], Unknown))
            return procedure.takes_unknown or procedure.name in _CARRIERS
        if isinstance(procedure, Transformed):
            return procedure.act in _PASS_THROUGH and self._only_passes_on(
                procedure.procedure, arguments
            )
        if isinstance(procedure, Control):
            is_known = not any(isinstance(each, Unknown) for each in arguments)
            return (is_known and procedure.name in _CONTROLS) or procedure.name == "perform"
        return not isinstance(procedure, Closure) or procedure.code in self.checker.codes

    def _unknown_among(self, procedure: Any, arguments: Sequence[Any]) -> Unknown | None:
        spoiled = self.checker.paths.spoiled
        if not (isinstance(procedure, Primitive) and procedure.name in _SHALLOW):
            return unknown_in(arguments, spoiled)
        looked_at = arguments[1:] if procedure.name == "cons" else arguments
        found = (
            x if isinstance(x, Unknown) else Unknown() if id(x) in spoiled else None
            for x in looked_at
        )
        return next(filter(None, found), None)

    def _recurring(self, own: Activation, closure: Closure, given: Sequence[Any]) -> Sequence[Any]:
        """A loop that is undecided or long goes on with what covers its arguments."""
        paths, steps = self.checker.paths, self.checker.steps
        loop = _Loop(closure, given, paths.depth, steps)
        if (last := own.running.get(closure.code)) and last.closure is closure:
            is_undecided = last.depth < paths.depth
            if is_undecided and last.undecided >= _UNDECIDED_TURNS:
                raise Recurred
            is_long = last.turns > _EXACT_TURNS or steps - last.first_step > _EXACT_STEPS
            if (last.undecided or is_long) and len(given) == len(last.arguments):
                given = [*map(partial(join, in_turn=True), last.arguments, given)]
            paths.turns += is_undecided
            turns, undecided = last.turns + 1, last.undecided + is_undecided
            loop = _Loop(closure, given, paths.depth, last.first_step, turns, undecided)
        own.running = {**own.running, closure.code: loop}
        return given

    def body_of(self, code: Lambda) -> Any:
        """Return what runs the function's body."""
        return SimpleNamespace(around=partial(self._around, code))

    def _around(self, code: Lambda, body: Callable[[Frame], Step], k: Frame) -> Step:
        """If a built-in procedure has called the function, it learns of what is unknown."""
        self.entered.add(code)
        caller, _ = self._enclosing(k)
        if caller.is_trusted:
            return body(k)

        def returned(value: Any, frame: Frame) -> Step:
            self.current, site.span = caller, _shown(caller.span) or site.span
            caller.taint = caller.taint or unknown_in([value], self.checker.paths.spoiled)
            return machine.give(value, frame[PARENT])

        self.checker.step()
        return body(push(k, returned))

    def _returned(self, value: Any, frame: Frame) -> Step:
        own = frame[DATA]
        self.current = own.parent
        self.checker.equations.settle()
        return machine.give(self._skipped(own) if own.taint else value, frame[PARENT])

    def _skipped(self, own: Activation) -> Unknown:
        """Account for what a built-in procedure would have done."""
        procedure, checker = own.procedure, self.checker
        assert own.taint is not None
        site.span = _shown(own.span) or site.span
        code = code_of(procedure)
        row = code.signature.row if code and code.signature else None
        for effect in row.effects if row else getattr(procedure, "row", ()):
            checker.perform(effect)
        if procedure.name.endswith("!") and own.arguments:
            if isinstance(place := own.arguments[0], places.Place) and type(place) is not Tensor:
                checker.paths.spoiled[id(place)] = place
            elif type(place) is Tensor:
                checker.written(place, procedure.name)
        if procedure.name in _ITERATORS:
            for each in own.arguments:
                if isinstance(each, Closure) and each.code not in self.entered:
                    checker.try_blindly(each)
        has_tensors = isinstance(procedure, OpProcedure) or Tensor in map(type, own.arguments)
        is_output = isinstance(own.taint.cause, Withheld) and own.taint.cause.span is site.span
        return checker.blocked_by(own.taint) if has_tensors and not is_output else own.taint

    def _failed(self, condition: Any, frame: Frame, k: Frame) -> Step:
        own = frame[DATA]
        error = condition if isinstance(condition, EshkolError) else machine.Raised(condition)
        if isinstance(error, Withheld) or own.taint:
            own.taint = own.taint or Unknown(error)
            return machine.throw(None, frame, k)
        if own.is_guarded and not self.checker.is_beyond_check(error):
            return machine.signal(error, k, continuable=True)
        error.span = error.span or site.span
        error.callers += _callers(own, error.span)
        return machine.throw(self.checker.judge(error), frame, k)


_CONTROLS = {
    *("with-handler", "call/cc", "call-with-current-continuation", "call-with-values", "%receive"),
    *("dynamic-wind", "with-exception-handler", "checkpoint", "%parameterize", "define"),
}


def _shown(span: Span | None) -> Span | None:
    return None if span is None or span.source.library else span


def _callers(own: Activation | None, origin: Span | None) -> list[str]:
    spans: dict[Span, None] = {}
    while own and len(spans) < machine.CALLERS_SHOWN:
        if (span := _shown(own.span)) and origin and not span.encloses(origin):
            spans.setdefault(span)
        own = own.parent
    return [machine.called_from(span) for span in spans]
