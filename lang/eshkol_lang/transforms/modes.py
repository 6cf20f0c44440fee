"""Which kinds of differentiation are under way. They decide how a loop or a rule is staged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal

Mode = Literal["forward", "reverse", "unknown", "training"]
"""It is "unknown" while Python code compiles a model, because that code may differentiate it.

"training" goes with "reverse" in a step of `train`. As a mode, it is part of every cache key.
"""

_modes: ContextVar[tuple[Mode, ...]] = ContextVar("modes", default=())


def current() -> frozenset[Mode]:
    return frozenset(_modes.get())


def nested() -> tuple[Mode, ...]:
    return _modes.get()


def depth() -> int:
    return len(_modes.get())


def differentiating(mode: Mode) -> AbstractContextManager[None]:
    return _being((*_modes.get(), mode))


def suspended() -> AbstractContextManager[None]:
    """For code through which no gradient will be taken."""
    return _being(tuple(mode for mode in _modes.get() if mode == "training"))


@contextmanager
def _being(modes: tuple[Mode, ...]) -> Iterator[None]:
    token = _modes.set(modes)
    try:
        yield
    finally:
        _modes.reset(token)
