"""Which kinds of differentiation are under way. They decide how a loop or a rule is staged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Mode = Literal["forward", "reverse", "unknown", "training"]
"""It is "unknown" while Python code compiles a model, because that code may differentiate it.

"training" goes with "reverse" in a step of `train`. As a mode, it is part of every cache key.
"""

_modes: ContextVar[frozenset[Mode]] = ContextVar("modes", default=frozenset())


def current() -> frozenset[Mode]:
    return _modes.get()


@contextmanager
def differentiating(mode: Mode) -> Iterator[None]:
    token = _modes.set(_modes.get() | {mode})
    try:
        yield
    finally:
        _modes.reset(token)
