"""A traced function as one list of steps, without calls and without dead code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from eshkol_lang.tuning.layouts import Laid

# The derivatives have been taken, so a custom rule has no more to say.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Slot:
    """A variable. It has a value once the step that writes it has been taken."""

    def __init__(self, value: Laid | None = None) -> None:
        self.value: Any = value


class Step(NamedTuple):
    """`scope` has the names that `jax.named_scope` gave it, and the calls around it."""

    equation: JaxprEqn
    reads: list[Slot]
    writes: list[Slot]
    scope: str

    @property
    def name(self) -> str:
        return self.equation.primitive.name


def types_of(equation: JaxprEqn) -> list[Any]:
    """Return those of its operands, and then of its results."""
    return [each.aval for each in (*equation.invars, *equation.outvars)]


def steps_of(
    closed: ClosedJaxpr, arguments: Sequence[Laid | None]
) -> tuple[list[Step], list[Slot]]:
    """Return the steps, and the slots of the results."""
    steps: list[Step] = []
    results = _inline(closed, [*map(Slot, arguments)], steps, "")
    live, needed = set(results), []
    for step in reversed(steps):
        if step.equation.effects or not live.isdisjoint(step.writes):
            live.update(step.reads)
            needed.append(step)
    return needed[::-1], results


def _inline(
    closed: ClosedJaxpr, given: Sequence[Slot], steps: list[Step], outer: str
) -> list[Slot]:
    jaxpr = closed.jaxpr
    slots = dict(zip(jaxpr.invars, given, strict=True))
    slots |= zip(jaxpr.constvars, map(_constant, closed.consts), strict=True)

    def slot_of(variable: Any) -> Slot:
        return _constant(variable.val) if isinstance(variable, Literal) else slots[variable]

    for equation in jaxpr.eqns:
        reads = [*map(slot_of, equation.invars)]
        scope = f"{outer}/{equation.source_info.name_stack}".strip("/")
        if field := _CALLS.get(equation.primitive.name):
            writes = _inline(equation.params[field], reads, steps, scope)
        else:
            writes = [Slot() for _ in equation.outvars]
            steps.append(Step(equation, reads, writes, scope))
        slots.update(zip(equation.outvars, writes, strict=True))
    return [*map(slot_of, jaxpr.outvars)]


def _constant(value: Any) -> Slot:
    return Slot(Laid.of(value) if np.shape(value) else Laid((), (), lambda _: value, is_free=True))
