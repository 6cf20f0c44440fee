"""How much a file may ask for. Each limit lies well above what real models need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from eshkol_lang.errors import EshkolError, Span

_PLAIN_RATIO = 100
"""Real data seldom packs tighter than this."""

_chosen: ContextVar[Mapping[str, int] | None] = ContextVar("limits", default=None)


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
        message = f"{problem}; the limit is {self.value:,} {self.unit}"
        hint = f"if that is meant, raise it with --limit {self.name}=N"
        return Exceeded("limit", message, span=span, hint=hint)


NODES = Limit("nodes", 200_000, "nodes")
NESTING = Limit("nesting", 120, "levels")
TENSOR = Limit("tensor", 2**33, "bytes")
UNPACKED = Limit("unpacked", 2**28, "bytes")
MACROS = Limit("macros", 500_000, "forms")
STEPS = Limit("steps", 2_000_000, "steps")
BY_NAME = {each.name: each for each in (NODES, NESTING, TENSOR, UNPACKED, MACROS, STEPS)}


def most_unpacked(stored: int) -> int:
    """Return how many bytes may come of `stored` bytes that are compressed, sparse or repeated."""
    return max(UNPACKED.value, _PLAIN_RATIO * stored)


def check_unpacked(subject: object, stored: int, unpacked: int) -> None:
    if unpacked > most_unpacked(stored):
        problem = f"{subject} is too large: {stored:,} bytes would unpack to {unpacked:,} or more"
        raise UNPACKED.exceeded(problem)


@contextmanager
def chosen(values: Mapping[str, int]) -> Iterator[None]:
    token = _chosen.set({**(_chosen.get() or {}), **values})
    try:
        yield
    finally:
        _chosen.reset(token)
