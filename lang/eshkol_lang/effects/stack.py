"""The handlers that are in force.

Each is also a frame of the continuation. This list is for what frames cannot do: it reaches across
barriers, and an operation finds its handler without walking the calls between.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from eshkol_lang.data import Box

if TYPE_CHECKING:
    from eshkol_lang.effects.definitions import Handler, Operation


class Layer:
    """These tell of all the handlers up to here: `intercept` is set if any takes tensor ops, and
    is then called for each, and `may_copy` says whether any can copy the continuation.
    """

    __slots__ = ("depth", "intercept", "may_copy", "parent")

    def __init__(self, parent: Layer | None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.intercept: Callable[[Any], Any] | None = parent.intercept if parent else None
        self.may_copy: bool = parent.may_copy if parent else False


class Entry(Layer):
    """A handler at work. Its result goes to the continuation `outside`, which is part of `run`.

    One that Python code has put in force has neither, and can only resume.
    """

    __slots__ = ("born", "handler", "outside", "run", "state")

    def __init__(
        self,
        parent: Layer | None,
        handler: Handler,
        state: Any,
        outside: Any = None,
        run: Any = None,
    ) -> None:
        super().__init__(parent)
        self.handler, self.state, self.outside, self.run = handler, Box(state), outside, run
        self.born = self.state.born if run else -1
        self.intercept = handler.intercept or self.intercept
        self.may_copy |= handler.may_copy


class Mask(Layer):
    """While a clause of `entry` runs in the place of its operation, only outer handlers count."""

    __slots__ = ("entry",)

    def __init__(self, parent: Layer | None, entry: Entry) -> None:
        super().__init__(parent)
        self.entry = entry


top: ContextVar[Layer | None] = ContextVar("handlers", default=None)

_listener: ContextVar[Callable[[Operation], None] | None] = ContextVar("listener", default=None)


def visible() -> Iterator[Entry]:
    """Yield the handlers that an operation can reach, innermost first."""
    layer = top.get()
    while layer:
        if isinstance(layer, Entry):
            yield layer
        layer = layer.entry.parent if isinstance(layer, Mask) else layer.parent


def everything() -> Iterator[Entry]:
    """Yield the hidden handlers too."""
    layer = top.get()
    while layer:
        if isinstance(layer, Entry):
            yield layer
        layer = layer.parent


def nearest(operation: Operation, but: Container[Entry] = ()) -> Entry | None:
    if listener := _listener.get():
        listener(operation)
    return next((e for e in visible() if operation in e.handler.clauses and e not in but), None)


@contextmanager
def listening(listener: Callable[[Operation], None] | None) -> Iterator[None]:
    """Tell `listener` of each operation that is performed, whether or not anything handles it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def using(layer: Layer | None) -> Iterator[None]:
    token = top.set(layer)
    try:
        yield
    finally:
        top.reset(token)
