"""Mutable places, and the rule that a trace changes nothing outside itself.

A trace runs a function once to record its ops. A write to something older than the trace, or any
input or output, would happen once instead of on each call. So it stops the trace first, unless the
trace keeps a journal and makes the write one of its results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang.errors import EshkolError


class Clock:
    """Ticks when a trace starts, so that a place's birth shows which traces it predates."""

    now = 0


class Place:
    """Something that a program can change. A subclass sets `born` to `Clock.now`."""

    __slots__ = ()
    born: int

    def contents(self) -> Sequence[Any]:
        """Return a copy of all that the place holds: Eshkol values, or hashable Python ones."""
        raise NotImplementedError

    def restore(self, contents: Sequence[Any]) -> None:
        """Make the place hold what `contents` gave."""
        raise NotImplementedError


class TraceStopped(EshkolError):
    """The traced code did something that a trace cannot record. It has not happened yet."""


class NeedsConstant(TraceStopped):
    """The traced code used a traced number where it must have a plain one."""


Journal = dict[Place, Sequence[Any]]
"""The older places that were written, and what they held before."""


@dataclass
class Trace:
    """`purpose` ends "code that is …". A trace without one only watches, and stops nothing.

    A `staged` trace builds a program for JAX. Places are `pinned` once it has copied them,
    because a write would then reach only one of the two.
    """

    purpose: str | None
    start: int
    parent: Trace | None
    staged: bool
    journal: Journal | None
    writable: set[Place] = field(default_factory=set)
    pinned: set[Place] = field(default_factory=set)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)

inspector: ContextVar[Any] = ContextVar("inspector", default=None)
"""The `Checker` while code is checked. It hears of each write, and lets no effect happen."""

MOVE, MERGE = "a move", "an assignment on some path"


@contextmanager
def tracing(
    purpose: str | None, *, staged: bool = False, journal: Journal | None = None
) -> Iterator[Trace]:
    """Guard older places while a function is traced."""
    Clock.now += 1
    trace = Trace(purpose, Clock.now, _trace.get(), staged, journal)
    token = _trace.set(trace)
    try:
        yield trace
        if trace.parent:
            trace.parent.pinned |= trace.pinned
    finally:
        _trace.reset(token)


@contextmanager
def untraced() -> Iterator[None]:
    """Run something that is no part of the traced function, such as loading a library."""
    tokens = _trace.set(None), inspector.set(None)
    try:
        yield
    finally:
        _trace.reset(tokens[0])
        inspector.reset(tokens[1])


def _traces() -> Iterator[Trace]:
    trace = _trace.get()
    while trace:
        yield trace
        trace = trace.parent


def any_trace() -> bool:
    return _trace.get() is not None


def is_tracing(purpose: str | None = None) -> bool:
    return any(trace.purpose and purpose in (None, trace.purpose) for trace in _traces())


def is_traced_since(born: int) -> bool:
    """Return whether a trace that can be stopped has started after the time `born`."""
    return any(trace.purpose and born < trace.start for trace in _traces())


def is_checking() -> bool:
    return inspector.get() is not None


def is_staging() -> bool:
    return any(trace.staged for trace in _traces())


def pin(place: Place) -> None:
    if trace := _trace.get():
        trace.pinned.add(place)


def before_write(place: Place, action: str) -> None:
    """Stop the trace if `place` is older than it, or else note the write."""
    trace = _trace.get()
    if trace and (checker := inspector.get()):
        checker.written(place, action)
    while trace:
        if place in trace.pinned:
            hint = "a branch, a loop, a checkpoint, vmap or a custom rule copied it: change a copy"
            raise stop(f"{action} changes something that was copied in", hint)
        if place.born < trace.start and trace.journal is not None:
            if place not in trace.journal:
                trace.journal[place] = place.contents()
        elif place.born < trace.start and place not in trace.writable:
            raise stop(f"{action} changes something made outside")
        trace = trace.parent


def before_effect(action: str) -> None:
    """Stop the trace, if there is one: `action` reaches outside the program."""
    if checker := inspector.get():
        raise checker.withheld(action)
    if _trace.get() and is_tracing():
        raise stop(f"{action} has an effect outside")


def needs_constant(reason: str = "a size or a setting is a variable of") -> TraceStopped:
    error = stop(reason)
    return NeedsConstant(error.code, error.message, hint="make it a constant, or a float")


def stop(reason: str, hint: str | None = None) -> TraceStopped:
    """Return the error that ends the current trace. `reason` leads up to "code that is …"."""
    purposes = ["checked"] if is_checking() else [t.purpose for t in _traces() if t.purpose]
    return TraceStopped(
        "untraceable",
        f"{reason} code that is {purposes[-1] if purposes else 'differentiated'}",
        hint=hint or "such code must be a pure function of its tensors: move this form out of it",
    )
