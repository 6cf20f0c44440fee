"""Loss scaling: a backward pass that starts from a large number, so that `f16` does not underflow.

After an overflow only the backward pass is run again, so no effect or draw happens twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Record, Tensor
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Handler, Operation
from eshkol_lang.effects.forms import handling_form
from eshkol_lang.effects.performing import Clause, Resumes
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, Primitive, Transformed
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures, tagged
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes
from eshkol_lang.transforms.lifting import differentiate
from eshkol_lang.transforms.recording import Run

_LARGEST_SCALE = 2**48  # bf16 hardly ever overflows, so growth needs an end.

LOSS_SCALE = Operation(
    "loss-scale",
    "Scaling",
    [],
    Primitive("loss-scale", lambda: Tensor(np.array(1, dtypes.F32))),
    doc="The scale that the nearest `with-loss-scaling` will try next, or 1, as a tensor.",
    is_in_rows=False,
)


def _tell(k: Frame, resume: Procedure, state: Record) -> Step:
    return resume.enter([Tensor(state.fields["scale"].array)], k)


_TELL = Control("loss-scale", _tell)


def _start(k: Frame, _: Procedure, __: Any, scale: float, interval: int) -> Step:
    counters = {"scale": np.array(scale, dtypes.F32), "good": np.array(0, dtypes.I32)}
    fields = {name: Tensor(array) for name, array in counters.items()}
    return machine.give(Record({**fields, "interval": interval}), k)


def _scaling(*, initial_scale: Any = 65536, growth_interval: int = 2000) -> Handler:
    """`(with-loss-scaling body …)` scales the loss of each `gradient`, and unscales the result.

    The scale starts at `:initial-scale`, 65536 unless given. It is halved until a gradient is
    finite, and doubled after `:growth-interval` good ones in a row, 2000 unless given.
    """
    if type(initial_scale) not in (int, float) or not 1 <= initial_scale <= _LARGEST_SCALE:
        message = f"needs an :initial-scale from 1 to 2^48, got {mention(initial_scale)}"
        raise EshkolError("out-of-range", f"with-loss-scaling {message}")
    if not 1 <= growth_interval < 2**31:
        message = f"needs a :growth-interval from 1 to 2^31 - 1, got {growth_interval}"
        raise EshkolError("out-of-range", f"with-loss-scaling {message}")
    start = Transformed(_start, _TELL, initial_scale, growth_interval)
    return Handler(
        "with-loss-scaling", {LOSS_SCALE: Clause(_TELL, Resumes.IN_TAIL_POSITION)}, start
    )


def _from_host(x: Any) -> Any:
    """Slopes may lie on different devices, and what comes from the host can meet any of them."""
    return x if (known := concrete(x)) is None else known


def _are_finite(slopes: Sequence[Any]) -> Any:
    return jnp.asarray([_from_host(jnp.isfinite(x).all()) for x in slopes]).all()


def _backed_off(pull: Callable[[Any], Any], scale: Any, is_nested: bool) -> tuple[Any, Any]:
    """Return the first scale at which the slopes are finite, or else 1, and those slopes."""

    def overflows(attempt: tuple[Any, Any]) -> Any:
        return (attempt[0] > 1) & ~_are_finite(attempt[1])

    def halved(attempt: tuple[Any, Any]) -> tuple[Any, Any]:
        lower = jnp.maximum(attempt[0] / 2, 1)
        slopes, _ = failures.collect(lambda: pull(lower))  # The first pass has reported them.
        return lower, jax.lax.stop_gradient(slopes) if is_nested else slopes

    attempt = scale, jax.lax.stop_gradient(pull(scale)) if is_nested else pull(scale)
    while (again := concrete(overflows(attempt))) is not None and again:
        attempt = halved(attempt)
    if again is None:
        attempt = jax.lax.while_loop(overflows, halved, attempt)
    # JAX cannot differentiate that loop in reverse, so then it only finds the scale.
    return (attempt[0], pull(attempt[0])) if is_nested else attempt


def _pull_scaled(is_nested: bool, f: Any, inputs: list[Any], scale: Any) -> Any:
    outputs, pull, aux = jax.vjp(f, inputs, has_aux=True)
    used, slopes = _backed_off(
        lambda scale: pull([jnp.full_like(outputs[0], scale)])[0], scale, is_nested
    )
    seed = used.astype(outputs[0].dtype)  # It may have been rounded.
    wide = [jnp.promote_types(x.dtype, dtypes.F32) for x in slopes]
    pairs = zip(slopes, wide, strict=True)
    unscaled = [(x.astype(type_) / seed.astype(type_)).astype(x.dtype) for x, type_ in pairs]
    return (outputs, unscaled, used, _are_finite(slopes)), aux


def _adapted(state: Record, used: Any, is_finite: Any) -> Record:
    """A gradient that is not finite at any scale says nothing about the scale."""
    scale, good = (_from_host(state.fields[name].array) for name in ("scale", "good"))
    good = jnp.where(is_finite & (used == scale), good + 1, 0)
    grows = good >= state.fields["interval"]
    scale = jnp.where(
        grows, jnp.minimum(2 * scale, _LARGEST_SCALE), jnp.where(is_finite, used, scale)
    )
    counters = {"scale": Tensor(scale), "good": Tensor(jnp.where(grows, 0, good))}
    return replace(state, fields={**state.fields, **counters})


def scaled_slopes(run: Run, inputs: Sequence[Any]) -> tuple[Any, Any] | None:
    """Return the outputs of `run` and its slopes, or None if no loss scaling is in force."""
    if (entry := stack.nearest(LOSS_SCALE)) is None or places.is_checking():
        return None
    if current_handler() is not execute:
        message = "a gradient under with-loss-scaling cannot be exported"
        raise EshkolError("unsupported", message, hint="multiply the loss by a fixed scale")
    is_nested = bool(modes.depth() or tagged.owners())
    scale = _from_host(entry.state.value.fields["scale"].array)
    how = partial(_pull_scaled, is_nested)
    outputs, slopes, used, is_finite = differentiate(how, "reverse", run, inputs, scale)
    if not is_nested and _may_adapt(entry):
        entry.state.value = _adapted(entry.state.value, _from_host(used), is_finite)
    return outputs, slopes


def _may_adapt(entry: stack.Entry) -> bool:
    """The lanes of a `vmap` or `pmap` each back off alone, and cannot change the handler."""
    try:
        places.before_write(entry.state, "with-loss-scaling")
    except places.TraceStopped:
        return False
    return True


FORMS = {
    "with-loss-scaling": handling_form("with-loss-scaling", _scaling),
    "loss-scale": LOSS_SCALE,
}
