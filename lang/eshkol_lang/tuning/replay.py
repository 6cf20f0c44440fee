"""A traced function, replayed with the rules.

This comes after differentiation, and so it arranges the backward pass as it does the forward.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_lang.tuning import copies
from eshkol_lang.tuning.layouts import Laid
from eshkol_lang.tuning.rules import ELEMENTWISE, RULES
from eshkol_lang.tuning.steps import Slot, Step, types_of

_KERNELS = "dot_general", "conv_general_dilated", "reduce_max"
"""These are no part of a fused loop, and so read their operands from memory."""

_VIEWS = "transpose", "reshape", "squeeze", "broadcast_in_dim", "slice"


def replay(steps: Sequence[Step], results: Sequence[Slot]) -> list[Array]:
    groups: dict[Slot | None, list[Step]]
    groups = {group[0].writes[0]: group for group in copies.siblings(steps)}
    shared, returned = _shared_operands(steps), set(results)
    for step in steps:
        first = step.writes[0] if step.writes else None
        scope = "+".join(each.scope for each in groups.get(first, [step]) if each.scope)
        with step.equation.ctx.manager, jax.named_scope(scope) if scope else nullcontext():
            if first in groups:
                copies.multiply_together(groups[first])
            elif not (first and first.value):
                _take(step)
        if first in shared:
            first.value = _stored(first.value)
        if first in returned:  # Its other readers then follow the order that it must have.
            first.value = Laid.of(first.value.plain())
    return [slot.value.plain() for slot in results]


def _take(step: Step) -> None:
    primitive, operands = step.equation.primitive, [slot.value for slot in step.reads]
    if step.name in RULES and (value := RULES[step.name](step.equation, *operands)):
        step.writes[0].value = value
        return
    settings = primitive.get_bind_params(step.equation.params)
    made = primitive.bind(*(x.plain() for x in operands), **settings)
    for slot, array in zip(
        step.writes, made if primitive.multiple_results else [made], strict=True
    ):
        slot.value = Laid.of(array)


def _shared_operands(steps: Sequence[Step]) -> set[Slot]:
    """Return the elementwise results that a kernel reads, and that others read too."""
    readers = Counter(slot for step in steps for slot in step.reads)
    stored, shared = set[Slot](), set[Slot]()
    for step in reversed(steps):
        if step.name in _KERNELS:
            stored.update(step.reads)
        elif step.name in _VIEWS and step.writes[0] in stored:
            stored.add(step.reads[0])
            readers[step.reads[0]] += readers[step.writes[0]] - 1
        elif step.name in ELEMENTWISE and (slot := step.writes[0]) in stored and readers[slot] > 1:
            shared.update([slot] if types_of(step.equation)[-1].dtype == "float32" else [])
    return shared


def _stored(x: Laid) -> Laid:
    """XLA computes a cheap value anew for each reader, and so keeps all that it comes from.

    It never repeats a division, and it drops this one once the loops have been fused.
    """
    array = x.in_order(x.order)
    return Laid.of(array / lax.optimization_barrier(jnp.ones_like(array)), x.order)
