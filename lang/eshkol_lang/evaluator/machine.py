"""The machine: a trampoline over an explicit, immutable continuation.

A step is `(function, argument, k)`, and calling `function(argument, k)` gives the next step. The
continuation `k` is a linked list of frames. Python's stack never grows, which gives proper tail
calls and deep recursion. Frames never change, so a continuation can be resumed any number of
times, or copied up to a handler's frame.

Python code that calls back into Eshkol, such as a JAX transformation, starts a run of its own.
That is a barrier: a continuation may escape through it, but not re-enter it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from jax.errors import UnexpectedTracerError

from eshkol_lang import limits
from eshkol_lang.data import Values
from eshkol_lang.effects import stack
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.places import TraceStopped, is_tracing
from eshkol_lang.syntax.writer import mention

# Frames are plain tuples because one is made for every call that is not in tail position.
Frame = tuple
RESUME, PARENT, DEPTH, SPAN, ENV, DATA = range(6)
Step = tuple[Any, Any, Frame]
Resume = Callable[[Any, Frame], Step]

MAX_DEPTH = 1_000_000
CALLERS_SHOWN = 6

_OR_NESTING = "; if the source itself nests deeply, raise --limit nesting=N"


class Procedure:
    __slots__ = ()
    name: str

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        raise NotImplementedError

    def __str__(self) -> str:
        return "#<procedure>"


def push(k: Frame, resume: Resume, data: Any = None) -> Frame:
    """Return `k` with a frame on top, so that the next value goes to `resume(value, frame)`."""
    return resume, k, k[DEPTH] + 1, None, None, data


def give(value: Any, k: Frame) -> Step:
    return k[RESUME], value, k


def pass_on(value: Any, frame: Frame) -> Step:
    """Resume a frame that only marks a place in the continuation."""
    return give(value, frame[PARENT])


def apply(procedure: Any, arguments: Sequence[Any], k: Frame) -> Step:
    if not isinstance(procedure, Procedure):
        hint = "write a list as [a b] or '(a b)" if isinstance(procedure, int | float) else None
        raise EshkolError("not-a-procedure", f"{mention(procedure)} cannot be called", hint=hint)
    return procedure.enter(arguments, k)


def enter_under(thunk: Procedure, k: Frame) -> Step:
    """Call `thunk` in a step of its own, so that even an error on entering it sees all of `k`."""
    return lambda _, k: thunk.enter((), k), None, k


def call(procedure: Any, *arguments: Any) -> Any:
    """Call an Eshkol procedure from Python and return its result."""
    return run(lambda k: apply(procedure, arguments, k))


@dataclass(eq=False)
class _Barrier:
    running: bool = True


_running: ContextVar[_Barrier | None] = ContextVar("running", default=None)


def running() -> object:
    """Return what stands for the innermost run."""
    return _running.get()


@dataclass
class Escape(Exception):
    """Carries a value across Python code to a continuation of an enclosing run."""

    target: Frame
    value: Any


@dataclass
class _Unhandled(Exception):
    error: EshkolError


def run(start: Callable[[Frame], Step]) -> Any:
    """Step from `start(k)` until a value reaches `k`."""
    barrier, steps = _Barrier(), limits.steps.get()
    outer, handlers = _running.set(barrier), stack.top.get()
    function: Any = lambda _, k: start(k)  # noqa: E731
    argument: Any = None
    k: Frame = (lambda value, base: (None, value, base), None, 0, None, None, barrier)
    try:
        while True:
            try:
                while steps and function is not None:
                    steps.spend(1)
                    function, argument, k = function(argument, k)
                while function is not None:
                    function, argument, k = function(argument, k)
                return argument
            except limits.Exceeded as excess:
                excess.span = excess.span or site.span
                raise
            except TraceStopped as stop:
                stop.span = stop.span or site.span
                if is_tracing():  # No handler inside a trace may see it.
                    raise
                function, argument = _signal, stop
            except EshkolError as error:
                if function is k[RESUME] and k[SPAN]:  # That call has returned.
                    k = k[PARENT]
                function, argument = _signal, error
            except RecursionError:
                function, argument = _signal, too_deep(_OR_NESTING)
            except UnexpectedTracerError:
                function, argument = _signal, _leaked()
            except Escape as escape:
                if k[PARENT] is None and function is _leave_run:
                    raise
                function, argument = _rethrow, escape
    except _Unhandled as unhandled:
        raise unhandled.error from None
    finally:
        barrier.running = False
        _running.reset(outer)
        stack.top.set(handlers)


def too_deep(alternative: str = "") -> EshkolError:
    return EshkolError(
        "recursion",
        "this recursion is too deep, and may never end",
        hint="check its base case, or make the recursive call a tail call" + alternative,
    )


def _leaked() -> EshkolError:
    return EshkolError(
        "leaked",
        "this uses a value that was left behind by a differentiation that has ended",
        hint="return the value from the differentiated function, and not through a closure",
    )


def frames(k: Frame | None) -> Iterator[Frame]:
    while k is not None:
        yield k
        k = k[PARENT]


@dataclass(frozen=True)
class Wind:
    """The data of a `dynamic-wind` frame."""

    before: Procedure
    after: Procedure


@dataclass(eq=False)
class Mark:
    """The data of a frame that a continuation leads to, by which a copy of it is known."""

    is_copied: bool = False


class Continuation(Procedure):
    __slots__ = ("k",)
    name = "continuation"

    def __init__(self, k: Frame) -> None:
        layer = stack.top.get()
        may_be_copied = layer and layer.may_copy and not isinstance(k[DATA], Mark)
        self.k = push(k, pass_on, Mark()) if may_be_copied else k

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        return throw(arguments[0] if len(arguments) == 1 else Values(tuple(arguments)), self.k, k)


_Turn = tuple[Frame, bool]
"""A frame of a `dynamic-wind` or a handler, and whether control enters it."""


def _turn(frame: Frame, *, enters: bool) -> list[_Turn]:
    return [(frame, enters)] if isinstance(frame[DATA], Wind | stack.Layer) else []


def throw(value: Any, target: Frame, k: Frame) -> Step:
    """Leave the `dynamic-wind`s and handlers of `k`, enter those of `target`, and give `value`."""
    if isinstance(mark := target[DATA], Mark) and mark.is_copied:
        target = next((frame for frame in frames(k) if frame[DATA] is mark), target)
    leaving: list[_Turn] = []
    entering: list[_Turn] = []
    here, there = k, target
    while here is not there and (here[DEPTH] or there[DEPTH]):
        if here[DEPTH] >= there[DEPTH]:
            leaving += _turn(here, enters=False)
            here = here[PARENT]
        else:
            entering += _turn(there, enters=True)
            there = there[PARENT]
    if here is there:
        return _wind([*leaving, *reversed(entering)], (target[RESUME], value, target))
    if not there[DATA].running:
        raise EshkolError(
            "continuation",
            "this continuation belongs to a transformed function that has already returned",
            hint="a continuation can leave gradient, jit or vmap, but cannot go back in",
        )
    return _wind(leaving, (_leave_run, Escape(target, value), here))


def _wind(turns: Sequence[_Turn], last: Step, start: int = 0) -> Step:
    for position in range(start, len(turns)):
        frame, enters = turns[position]
        if isinstance(data := frame[DATA], Wind):
            rest = push(frame[PARENT], lambda *_, at=position: _wind(turns, last, at + 1))
            return (data.before if enters else data.after).enter((), rest)
        stack.top.set(data if enters else data.parent)
    return last


def _leave_run(exception: Exception, base: Frame) -> Step:
    raise exception


def _rethrow(escape: Escape, k: Frame) -> Step:
    return throw(escape.value, escape.target, k)


@dataclass(frozen=True)
class Catch:
    """The data of a `with-exception-handler` frame."""

    handler: Procedure


@dataclass(frozen=True)
class Handling:
    """While a handler runs, the search for the next one goes on from `outside` its frame."""

    outside: Frame


class Raised(EshkolError):
    """A value other than an error object that a program raised."""

    def __init__(self, payload: Any) -> None:
        super().__init__("raised", f"nothing handles the raised value {mention(payload)}")
        self.payload = payload


def _signal(error: EshkolError, k: Frame) -> Step:
    return signal(error, k, continuable=False)


def signal(error: EshkolError, k: Frame, *, continuable: bool) -> Step:
    """Call the nearest exception handler in `k`, or else end this run with `error`."""
    error.span = error.span or site.span
    frame = k
    while not isinstance(frame[DATA], Catch | _Barrier):
        frame = frame[DATA].outside if isinstance(frame[DATA], Handling) else frame[PARENT]
    if isinstance(frame[DATA], Catch):
        resume = pass_on if continuable else lambda _, k: (_signal, error, k)
        condition = error.payload if isinstance(error, Raised) else error
        return frame[DATA].handler.enter((condition,), push(k, resume, Handling(frame[PARENT])))
    error.callers += _callers(k, error.span)[: max(0, CALLERS_SHOWN - len(error.callers))]
    leaving = [turn for each in frames(k) for turn in _turn(each, enters=False)]
    return _wind(leaving, (_leave_run, _Unhandled(error), frame))


def _callers(k: Frame, origin: Span | None) -> list[str]:
    """Describe the calls that wait for a value, innermost first. Tail calls leave no trace."""
    waiting = k[PARENT] if k[SPAN] is origin else k
    spans = (frame[SPAN] for frame in frames(waiting) if frame[SPAN])
    return [
        called_from(span) + (f" ({count:,} times)" if count > 1 else "")
        for span, count in ((s, sum(1 for _ in run)) for s, run in islice(groupby(spans), 20))
    ]


def called_from(span: Span) -> str:
    line = span.text.partition("\n")[0]
    brief = line if line == span.text and len(line) <= 60 else line[:59] + "…"
    return f"called from {span}: {brief}"
