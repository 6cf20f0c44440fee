"""Running a body under a handler, and performing an operation.

A clause that resumes only in tail position runs where the operation was performed, which costs
little and works across barriers. Any other gets a copy of the frames up to its handler.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from eshkol_lang import places
from eshkol_lang.data import Record, Values
from eshkol_lang.effects import stack
from eshkol_lang.effects.stack import Entry, Mask
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import (
    DATA,
    DEPTH,
    PARENT,
    RESUME,
    SPAN,
    Frame,
    Handling,
    Mark,
    Procedure,
    Step,
    push,
)
from eshkol_lang.evaluator.procedures import Primitive, wrong_count
from eshkol_lang.transforms import tape

if TYPE_CHECKING:
    from eshkol_lang.effects.definitions import Handler, Operation


class Resumes(Enum):
    NEVER = auto()
    IN_TAIL_POSITION = auto()
    FREELY = auto()


class Clause(NamedTuple):
    """`procedure` takes what resumes, the handler's state, and the operation's arguments."""

    procedure: Procedure
    resumes: Resumes


def install(handler: Handler, body: Procedure, k: Frame) -> Step:
    """Return the first step of the thunk `body` under `handler`."""
    return _install(_flattened(handler), body, k)


def _flattened(handler: Handler) -> list[Handler]:
    return [*(each for part in handler.parts for each in _flattened(part)), handler]


def _install(handlers: Sequence[Handler], body: Procedure, k: Frame) -> Step:
    if not handlers:
        return machine.enter_under(body, k)
    handler, *inner = handlers
    if handler.intercept and places.is_tracing(tape.PURPOSE):  # A tape's arithmetic is no op.
        raise places.stop("JAX is needed in")

    def started(state: Any, frame: Frame) -> Step:
        entry = Entry(stack.top.get(), handler, state, frame[PARENT], machine.running())
        stack.top.set(entry)
        return _install(inner, body, push(entry.outside, _finished, entry))

    return handler.start.enter((), push(k, started)) if handler.start else started(None, (None, k))


def _finished(value: Any, frame: Frame) -> Step:
    entry = frame[DATA]
    stack.top.set(entry.parent)
    if entry.handler.finish is None:
        return machine.give(value, frame[PARENT])
    return entry.handler.finish.enter((entry.state.value, value), frame[PARENT])


def perform(operation: Operation, arguments: Sequence[Any], k: Frame) -> Step:
    if entry := stack.nearest(operation):
        return handle(entry, operation, arguments, k)
    if operation.default:
        return operation.default.enter(arguments, k)
    subject = "" if operation.name == operation.effect else f"{operation.name}, of "
    raise EshkolError(
        "unhandled-effect",
        f"nothing handles {subject}the effect {operation.effect}",
        hint="run this inside (with-handler handler …)",
    )


def handle(entry: Entry, operation: Operation, arguments: Sequence[Any], k: Frame) -> Step:
    procedure, resumes = entry.handler.clauses[operation]
    is_near = entry.run is machine.running()
    if resumes is Resumes.NEVER or (resumes is Resumes.FREELY and is_near):
        resume = Resumption(k, entry) if resumes is Resumes.FREELY else None

        def arrived(given: Values, frame: Frame) -> Step:
            return procedure.enter((resume, *given.items), frame[PARENT])

        return _leave(entry, arrived, Values((entry.state.value, *arguments)), k)
    stack.top.set(mask := Mask(stack.top.get(), entry))
    below = push(k, machine.pass_on, Handling(entry.outside)) if is_near else k
    frame = push(below, _clause_ended, mask)
    in_place = _IN_TAIL if resumes is Resumes.IN_TAIL_POSITION else _AcrossBarrier(operation, frame)
    return procedure.enter((in_place, entry.state.value, *arguments), frame)


def _leave(entry: Entry, arrived: machine.Resume, value: Any, k: Frame) -> Step:
    if places.is_traced_since(entry.born):
        raise places.stop(
            f"the handler {entry.handler.name} does not resume, and so leaves",
            "put the handler inside that code",
        )
    return machine.throw(value, push(entry.outside, arrived), k)


_RESUMED = "resumed value"


def _resumed(*given: Any) -> Record:
    """It is a record so that both sides of a traced branch may give one."""
    if len(given) > 2:
        raise wrong_count("resume", 0, 2, len(given))
    return Record(dict(zip(("value", "state"), given, strict=False)), _RESUMED, is_typed=True)


_IN_TAIL = Primitive("resume", _resumed)


def _clause_ended(result: Any, frame: Frame) -> Step:
    entry = frame[DATA].entry
    if not (isinstance(result, Record) and result.name == _RESUMED):
        return _leave(entry, machine.pass_on, result, frame)
    stack.top.set(frame[DATA].parent)
    if (state := result.fields.get("state", entry.state.value)) is not entry.state.value:
        places.before_write(entry.state, f"the handler {entry.handler.name}")
        entry.state.value = state
    return machine.give(result.fields.get("value"), frame[PARENT])


class _AcrossBarrier(Procedure):
    name = "resume"

    def __init__(self, operation: Operation, frame: Frame) -> None:
        self.operation, self.frame = operation, frame

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if k is self.frame:
            return machine.give(_resumed(*arguments), k)
        message = (
            f"{self.operation.name} was performed in transformed code, so a handler outside"
            " can only resume it once, in tail position"
        )
        hint = "put the handler inside gradient, vmap or the like, or keep what it needs in :state"
        # A compiled call can still be interpreted, and then there may be no barrier.
        kind = places.TraceStopped if places.is_tracing() else EshkolError
        raise kind("continuation", message, hint=hint)


class _Saved(NamedTuple):
    """Stands for the data of a frame that refers to the continuation or to the stack."""

    kind: type
    handler: Any = None
    state: Any = None
    position: int = -1


class Resumption(machine.Continuation):
    """The frames from an operation up to and including its handler's, outermost first.

    It keeps nothing of what lay below them, or a long run of resumptions would never be freed.
    """

    __slots__ = ("_frames",)
    name = "resume"

    def __init__(self, k: Frame, entry: Entry) -> None:
        first = entry.outside[DEPTH] + 1

        def saved(data: Any) -> Any:
            if isinstance(data, Entry):
                return _Saved(Entry, data.handler, data.state.value)
            if isinstance(data, Mask):
                return _Saved(Mask, position=data.entry.outside[DEPTH] + 1 - first)
            if isinstance(data, Handling):
                return _Saved(Handling, position=max(-1, data.outside[DEPTH] - first))
            if isinstance(data, Mark):
                data.is_copied = True
            return data

        self._frames = []
        while k[DEPTH] >= first:
            self._frames.append((k[RESUME], k[SPAN:DATA], saved(k[DATA])))
            k = k[PARENT]
        self._frames.reverse()

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        given = _resumed(*arguments).fields
        copies: list[Frame] = []
        layer, last = stack.top.get(), k
        for resume, middle, data in self._frames:
            if type(data) is _Saved and data.kind is Handling:
                data = Handling(copies[data.position] if data.position >= 0 else k)
            elif type(data) is _Saved and data.kind is Mask:
                data = layer = Mask(layer, copies[data.position][DATA])
            elif type(data) is _Saved:
                state = data.state if copies else given.get("state", data.state)
                data = layer = Entry(layer, data.handler, state, last, machine.running())
            copies.append(last := (resume, last, last[DEPTH] + 1, *middle, data))
        return machine.throw(given.get("value"), last, k)
