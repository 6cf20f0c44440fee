"""Effects, their operations, and handlers, as values.

They never change. They are places so that `jit` can see the procedures in them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang.effects import performing
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import wrong_count
from eshkol_lang.places import Clock, Place


@dataclass(eq=False)
class Operation(Procedure, Place):
    """Calling it performs it. `default` is for when nothing handles it.

    The last of its `parameters` may have `fallbacks`. Without any list of them it takes anything.
    One that the language performs unasked is not `in_rows`.
    """

    name: str
    effect: str
    parameters: Sequence[str] | None = None
    default: Procedure | None = None
    fallbacks: tuple[Any, ...] = ()
    doc: str = ""
    intercept: Callable[[Any], Any] | None = None
    is_in_rows: bool = True
    born: int = field(default_factory=lambda: Clock.now)

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if self.parameters is not None and (lacking := len(self.parameters) - len(arguments)):
            most = len(self.parameters)
            if not 0 < lacking <= len(self.fallbacks):
                raise wrong_count(self.name, most - len(self.fallbacks), most, len(arguments))
            arguments = [*arguments, *self.fallbacks[-lacking:]]
        return performing.perform(self, arguments, k)

    def takes(self, least: int, most: float = math.inf) -> bool:
        return self.parameters is None or least <= len(self.parameters) <= most

    def contents(self) -> Sequence[Any]:
        return self.enter, self.default  # The bound method tells it from others of its name.


@dataclass(eq=False)
class Effect(Place):
    """Rows, and the clauses that pass an effect to another handler, know it by its name."""

    name: str
    operations: Sequence[Operation]
    born: int = field(default_factory=lambda: Clock.now)

    def __str__(self) -> str:
        return f"#<effect {self.name}>"

    def contents(self) -> Sequence[Any]:
        return self.name, *self.operations


@dataclass(eq=False)
class Handler(Place):
    """`start` gives the first state, and `finish` takes the last and the body's value.

    Its `parts` are handlers that go around it, the first outermost.
    """

    name: str
    clauses: Mapping[Operation, performing.Clause]
    start: Procedure | None = None
    finish: Procedure | None = None
    parts: Sequence[Handler] = ()
    born: int = field(default_factory=lambda: Clock.now)

    def __post_init__(self) -> None:
        self.intercept = next((each.intercept for each in self.clauses if each.intercept), None)
        self.may_copy = any(c.resumes is performing.Resumes.FREELY for c in self.clauses.values())

    def __str__(self) -> str:
        return f"#<handler {self.name}>"

    def effects(self) -> set[str]:
        return {each.effect for each in self.clauses}.union(*(p.effects() for p in self.parts))

    def contents(self) -> Sequence[Any]:
        clauses = (part for key, clause in self.clauses.items() for part in (key, *clause))
        return *clauses, self.start, self.finish, *self.parts
