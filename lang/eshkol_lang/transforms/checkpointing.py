"""`checkpoint`: values that the backward pass computes again, so that they need not be kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.effects.definitions import Effect, Operation
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.expander import invoke, parts
from eshkol_lang.evaluator.lambdas import expand_function
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Control, Primitive, Transformed
from eshkol_lang.evaluator.scope import Scope, Special
from eshkol_lang.syntax.forms import Group
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes, regions
from eshkol_lang.transforms.regions import RETURN, Region


def _in_order(compute: Callable[[], Any], awaited: Any = False) -> Any:
    """Return the arrays of the JAX code `compute`, run only once the array `awaited` is there.

    On the CPU, XLA drops its barriers before it orders the work. It would do at the start all that
    is to be done again later, and keep the results. A branch that it cannot decide stays whole.
    """
    types = jax.eval_shape(compute)

    def never() -> Any:
        filling = jnp.any(awaited != 0)
        return jax.tree.map(lambda each: jnp.full(each.shape, filling, each.dtype), types)

    return jax.lax.cond(jax.lax.optimization_barrier(jnp.array(True)), compute, never)


def made_again(compute: Callable[[], Any]) -> Any:
    """Return the arrays of the JAX code `compute`, of which a backward pass keeps nothing."""
    forgetful = jax.checkpoint(compute)
    needs_order = places.is_staging() and jax.default_backend() == "cpu"
    return _in_order(forgetful) if needs_order else forgetful()


def after(awaited: Any, x: Any) -> Any:
    """Return the array `x`, such that nothing is computed from it before `awaited`."""
    if jax.default_backend() == "cpu":
        return _in_order(lambda: x, awaited)
    return jax.lax.optimization_barrier((awaited, x))[1]


def _recomputed(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    """What cannot be traced is run as it is, with the same values and gradients."""
    if current_handler() is execute and (modes.current() or places.is_staging()):
        try:
            region = Region(lambda _, k: procedure.enter(arguments, k))
        except places.TraceStopped:
            return procedure.enter(arguments, k)
        if RETURN in region.pattern:
            arrays = as_op("checkpoint", lambda: made_again(lambda: region.arrays()))
            outcome = regions.fill(region.pattern, arrays)
            if not regions.has_failed(outcome):  # Otherwise the code may yet handle its error.
                return machine.give(regions.perform(outcome)[RETURN].items[1], k)
    return procedure.enter(arguments, k)


CHECKPOINTING = Operation(
    "checkpointing",
    "Checkpoint",
    ["thunk"],
    Primitive("checkpointing", lambda thunk: Transformed(_recomputed, thunk)),
    doc="`checkpoint` performs this, and then calls what it gives in place of `thunk`.",
)


def _with_arguments(k: Frame, procedure: Procedure, _: Sequence[Any], *arguments: Any) -> Step:
    return procedure.enter(arguments, k)


def call_checkpointed(k: Frame, procedure: Procedure, arguments: Sequence[Any]) -> Step:
    thunk = Transformed(_with_arguments, procedure, *arguments, same_parameters=False)
    return CHECKPOINTING.enter(
        [thunk], machine.push(k, lambda f, at: machine.apply(f, (), at[PARENT]))
    )


def _checkpointed(value: Any) -> Any:
    return Transformed(call_checkpointed, value) if isinstance(value, Procedure) else value


def _evaluate(k: Frame, thunk: Procedure) -> Step:
    def wrap(value: Any, frame: Frame) -> Step:
        return machine.give(_checkpointed(value), frame[PARENT])

    return call_checkpointed(machine.push(k, wrap), thunk, ())


def _expand(form: Group, scope: Scope) -> Node:
    """`(checkpoint expression)` is its value, which a gradient computes again instead of keeping.

    `(checkpoint f)` does that for each call of the procedure `f`. It performs `Checkpoint`.
    """
    body = parts(form, "(checkpoint expression)", 1)
    thunk = expand_function("checkpoint", Group(()), body, scope, form)
    return invoke(Control("checkpoint", _evaluate), [thunk], form.span)


FORMS = {"checkpoint": Special(_expand, value=Primitive("checkpoint", _checkpointed))}
EFFECT = {"checkpointing": CHECKPOINTING, "Checkpoint": Effect("Checkpoint", [CHECKPOINTING])}
