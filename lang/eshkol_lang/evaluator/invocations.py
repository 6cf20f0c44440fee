"""Which of the user's functions is running, for those who watch. Tail calls leave no trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eshkol_lang.errors import Span, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step

if TYPE_CHECKING:
    from eshkol_lang.evaluator.procedures import Lambda


@dataclass(frozen=True, eq=False)
class Invocation:
    """A call, made at `span`, of a function that a module defines. A recursion is one call."""

    name: str
    code: Lambda | None = None
    arguments: Sequence[Any] = ()
    span: Span | None = None
    caller: Invocation | None = None

    def chain(self) -> list[Invocation]:
        """Return the calls that are open, from the outermost to this one."""
        return [*self.caller.chain(), self] if self.caller else [self]

    def holds(self, span: Span | None) -> bool:
        return bool(span and self.code and self.code.span and self.code.span.encloses(span))


@contextmanager
def watching(root: Invocation) -> Iterator[None]:
    """Keep track of the calls that are made within `root`."""
    outer, site.invocation = site.invocation, root
    try:
        yield
    finally:
        site.invocation = outer


def current() -> Invocation | None:
    """The code's place decides, since a callback or an escape leaves another call on top."""
    if site.invocation is None:
        return None
    owners = (each for each in reversed(site.invocation.chain()) if each.holds(site.span))
    return next(owners, site.invocation)


def opened(code: Lambda, arguments: Sequence[Any], k: Frame) -> Frame:
    """Return the continuation in which the body of a module's function runs."""
    caller = current()
    is_users = code.span is not None and not code.span.source.library
    if not (caller and is_users) or any(each.code is code for each in site.invocation.chain()):
        return k
    frame = machine.push(k, _closed, (site.invocation, site.span))
    site.invocation = Invocation(code.name, code, arguments, site.span, caller)
    return frame


def _closed(value: Any, frame: Frame) -> Step:
    if site.invocation:  # A continuation may come back here when no one watches any more.
        site.invocation, site.span = frame[DATA]
    return machine.give(value, frame[PARENT])
