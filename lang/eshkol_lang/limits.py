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

    def __init__(self, limit: Limit, problem: str, span: Span | None = None) -> None:
        message = f"{problem}; the limit is {counted(limit.value, limit.unit)}"
        hint = f"if that is meant, raise it with --limit {limit.name}=N"
        super().__init__("limit", message, span=span, hint=hint)
        self.limit = limit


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
            raise Exceeded(self, problem, span)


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
        raise Exceeded(UNPACKED, problem)


class Budget:
    """What is left of a limit. Once it is spent, all further spending is refused too."""

    __slots__ = ("_limit", "_problem", "left")

    def __init__(self, limit: Limit, problem: str) -> None:
        self._limit, self._problem, self.left = limit, problem, limit.value

    def spend(self, amount: int, span: Span | None = None) -> None:
        self.left -= amount
        if self.left < 0:
            raise Exceeded(self._limit, self._problem, span or site.span)


@contextmanager
def counting_steps(*, afresh: bool = False) -> Iterator[None]:
    """Bound the work of a model's source. A program, which is the user's own, has no such bound."""
    budget = Budget(STEPS, "the model's source takes too many steps, and may never end")
    token = steps.set(budget if afresh else steps.get() or budget)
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
    """Python's own limit on recursion belongs to all threads, so it is never lowered again."""
    token = _chosen.set({**(_chosen.get() or {}), **values})
    frames = min(_FRAMES_PER_LEVEL * NESTING.value, 2**20)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), frames))
    try:
        yield
    finally:
        _chosen.reset(token)
