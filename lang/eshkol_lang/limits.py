"""How much a file may ask for. Each limit lies well above what real models need."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from eshkol_lang.errors import EshkolError, Span, counted, site

_PLAIN_RATIO = 100
"""Real data seldom packs tighter than this."""
_FRAMES_PER_LEVEL = 8

_chosen: ContextVar[Mapping[str, int] | None] = ContextVar("limits", default=None)
steps: ContextVar[Budget | None] = ContextVar("steps", default=None)
forms: ContextVar[Budget | None] = ContextVar("forms", default=None)


class Exceeded(EshkolError):
    """No handler in Eshkol sees this error, so source cannot carry on past a limit."""


@dataclass(frozen=True)
class Limit:
    name: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        return (_chosen.get() or {}).get(self.name, self.default)

    def check(self, amount: int, problem: str, span: Span | None = None) -> None:
        if amount > self.value:
            raise self.exceeded(problem, span)

    def exceeded(self, problem: str, span: Span | None = None) -> Exceeded:
        message = f"{problem}; the limit is {counted(self.value, self.unit)}"
        hint = f"if that is meant, raise it with --limit {self.name}=N"
        return Exceeded("limit", message, span=span, hint=hint)


NODES = Limit("nodes", 200_000, "node")
NESTING = Limit("nesting", 120, "level")
TENSOR = Limit("tensor", 2**33, "byte")
UNPACKED = Limit("unpacked", 2**28, "byte")
MACROS = Limit("macros", 500_000, "form")
STEPS = Limit("steps", 1_000_000, "step")
BY_NAME = {each.name: each for each in (NODES, NESTING, TENSOR, UNPACKED, MACROS, STEPS)}


def most_unpacked(stored: int) -> int:
    """Return how many bytes may come of `stored` bytes that are compressed, sparse or repeated."""
    return max(UNPACKED.value, _PLAIN_RATIO * stored)


def check_unpacked(subject: object, stored: int, unpacked: int) -> None:
    if unpacked > most_unpacked(stored):
        problem = f"{subject} is too large: {stored:,} bytes would unpack to {unpacked:,} or more"
        raise UNPACKED.exceeded(problem)


class Budget:
    """What is left of a limit. Once it is spent, all further spending is refused too."""

    __slots__ = ("_limit", "_problem", "left")

    def __init__(self, limit: Limit, problem: str) -> None:
        self._limit, self._problem, self.left = limit, problem, limit.value

    def spend(self, amount: int, span: Span | None = None) -> None:
        self.left -= amount
        if self.left < 0:
            raise self._limit.exceeded(self._problem, span or site.span)


@contextmanager
def counting_steps() -> Iterator[None]:
    """Bound the work of a model's source. A program, which is the user's own, has no such bound."""
    problem = "the model's source takes too many steps, and may never end"
    token = steps.set(steps.get() or Budget(STEPS, problem))
    try:
        yield
    finally:
        steps.reset(token)


def spend_steps(count: int) -> None:
    if budget := steps.get():
        budget.spend(count)


def for_macros() -> Budget:
    """Return what the macros of one top-level form may match and make."""
    return Budget(MACROS, "this macro expands too far, and may never end")


def spend_forms(count: int, span: Span | None) -> None:
    for budget in filter(None, (forms.get(), steps.get())):
        budget.spend(count, span)


@contextmanager
def chosen(values: Mapping[str, int]) -> Iterator[None]:
    token, frames = _chosen.set({**(_chosen.get() or {}), **values}), sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, min(_FRAMES_PER_LEVEL * NESTING.value, 2**20)))
    try:
        yield
    finally:
        sys.setrecursionlimit(frames)
        _chosen.reset(token)
