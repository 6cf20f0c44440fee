"""Mutable places, and the rule that a trace changes nothing outside itself.

A trace runs a function once to record its ops. A write to something older than the trace, or any
input or output, would happen once instead of on each call. So it stops the trace first.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from eshkol_lang.errors import EshkolError


class Clock:
    """Ticks when a trace starts, so that a place's birth shows which traces it predates."""

    now = 0


class Place:
    """Something that a program can change. A subclass sets `born` to `Clock.now`."""

    __slots__ = ()
    born: int


class TraceStopped(EshkolError):
    """The traced code did something that a trace cannot record. It has not happened yet."""


@dataclass(frozen=True)
class Trace:
    purpose: str
    start: int
    writable: set[int] = field(default_factory=set)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(purpose: str) -> Iterator[Trace]:
    """Guard older places while a function is traced. `purpose` ends "code that is …"."""
    Clock.now += 1
    trace = Trace(purpose, Clock.now)
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)


def is_tracing() -> bool:
    return _trace.get() is not None


def before_write(place: Place, action: str) -> None:
    """Stop the trace if `place` is older than it."""
    trace = _trace.get()
    if trace and place.born < trace.start and id(place) not in trace.writable:
        raise stop(f"{action} changes something made outside")


def before_effect(action: str) -> None:
    """Stop the trace, if there is one: `action` reaches outside the program."""
    if _trace.get():
        raise stop(f"{action} has an effect outside")


def stop(reason: str) -> TraceStopped:
    """Return the error that ends the current trace. `reason` leads up to "code that is …"."""
    trace = _trace.get()
    return TraceStopped(
        "untraceable",
        f"{reason} code that is {trace.purpose if trace else 'traced by JAX'}",
        hint="such code must be a pure function of its tensors: move this form out of it",
    )
