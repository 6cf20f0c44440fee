"""Handlers outside a compiled call. They are part of its key, and their states its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Values
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Handler, Operation
from eshkol_lang.effects.stack import Entry
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Transformed
from eshkol_lang.library import random


def handlers_of(operations: Collection[Operation]) -> list[Entry]:
    """Return those that take any of `operations`, outermost first."""
    found = (e for e in stack.visible() if not e.handler.clauses.keys().isdisjoint(operations))
    return [*found][::-1]


@contextmanager
def without_handlers() -> Iterator[None]:
    """A trace may use only what is in its key."""
    generator = random.generator()
    with stack.using(None), random.using(generator):
        yield


def packed(
    procedure: Procedure, arguments: Sequence[Any], entries: Sequence[Entry]
) -> tuple[Procedure, Sequence[Any]]:
    """Return a call that brings its handlers along, and gives their states after its result."""
    if not entries:
        return procedure, arguments
    handlers = (entry.handler for entry in entries)
    whole = Transformed(_call_under, procedure, *handlers)
    return whole, [*arguments, *(entry.state.value for entry in entries)]


def _call_under(k: Frame, procedure: Procedure, given: Sequence[Any], *handlers: Handler) -> Step:
    count, generator, entries = len(given) - len(handlers), random.generator(), list[Entry]()
    for handler, state in zip(handlers, given[count:], strict=True):
        entries.append(Entry(entries[-1] if entries else None, handler, state))
    with stack.using(entries[-1]), random.using(generator):
        result = machine.call(procedure, *given[:count])
    return machine.give(Values((result, *(entry.state.value for entry in entries))), k)


def unpacked(result: Any, entries: Sequence[Entry]) -> Any:
    """Store the states that a `packed` call gave, and return its own result."""
    for entry, state in zip(entries, result.items[1:] if entries else (), strict=True):
        if state is not entry.state.value:
            places.before_write(entry.state, f"the handler {entry.handler.name}")
            entry.state.value = state
    return result.items[0] if entries else result
