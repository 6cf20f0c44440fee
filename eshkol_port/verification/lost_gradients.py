"""Finding the line at which a gradient is cut, or stops being finite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, compute
from eshkol_port.verification.report import Fault, fault_at
from eshkol_port.verification.runs import Key, Runs, parted
from eshkol_port.verification.trace import Step, Trace, ancestors, nearest_weight


def where_lost(runs: Runs, failing: set[Key], are_finite: bool) -> Iterator[Fault]:
    """The guilty `stop-gradient` is the one that has just the failing tensors behind it."""
    trace = Trace(runs.model, parted(runs.given)[1])
    used, behind = ancestors(filter(None, trace.outputs.values())), _sources(trace, set(runs.keys))
    steps = [step for step in trace.steps if step in used and behind[step] & failing]

    def likeness(step: Step) -> float:
        return len(behind[step] & failing) / len(behind[step] | failing)

    steep = (each for each in steps if _has_infinite_slope(each, behind))
    if not are_finite and (step := next(steep, None)):
        cause = f"{step.name} has no finite slope at an element; make its operand safe first"
        yield _fault(step, "The gradient stops being finite here", cause)
    elif stops := [step for step in steps if step.call and step.call.op is ops.stop_gradient]:
        cause = "stop-gradient hides a dependence that the values have"
        yield _fault(max(reversed(stops), key=likeness), "The gradient is cut here", cause)


def _sources(trace: Trace, keys: set[Key]) -> dict[Step, frozenset[Key]]:
    found: dict[Step, frozenset[Key]] = {}
    for step in trace.steps:
        found |= {x: frozenset(keys & {x.key}) for x in step.operands if x.key}
        found[step] = frozenset().union(*(found[x] for x in step.operands))
    return found


def _has_infinite_slope(step: Step, behind: dict[Step, frozenset[Key]]) -> bool:
    call = step.call
    if not call or call.op.is_foreign or not dtypes.is_float(step.array.dtype):
        return False
    varied = {id(x.array) for x in step.operands if behind[x] and dtypes.is_float(x.array.dtype)}

    def result(arguments: dict[str, Any]) -> Any:
        return compute(Call(call.op, call.arguments | arguments))

    value, pull = jax.vjp(result, {n: x for n, x in call.arguments.items() if id(x) in varied})
    slopes = pull(jax.tree.map(jnp.ones_like, value))
    return not all(jnp.isfinite(each).all() for each in jax.tree.leaves(slopes))


def _fault(step: Step, summary: str, cause: str) -> Fault:
    assert step.span
    return fault_at(step.span, "gradient", summary, cause=cause, near=nearest_weight(step))
