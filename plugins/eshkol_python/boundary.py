"""The two crossings: Eshkol into Python's code, and Python into Eshkol's.

Python's code may do anything, so running it is an effect, which no trace records. Nor does it get a
value that has a gradient, which it would drop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import places
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator import machine
from eshkol_lang.tensors import dtypes, failures, tagged
from eshkol_lang.tensors.abstract import concrete, is_constant
from eshkol_lang.transforms import modes

_MOVE_IT = "use Python before or after that code; or make its JAX function an op, in a plugin"

_refusals: ContextVar[list[EshkolError] | None] = ContextVar("refusals", default=None)


@contextmanager
def in_python(subject: str) -> Iterator[None]:
    """Run Python's code, whose exceptions become errors at the form that `subject` describes."""
    try:
        places.before_effect(f"Python's {subject}")
    except places.TraceStopped as stop:
        stop.hint = _MOVE_IT
        raise
    span, refusals = site.span, list[EshkolError]()
    token = _refusals.set(refusals)
    try:
        yield
    except (EshkolError, machine.Escape):
        raise
    except Exception as error:
        if not refusals:
            message = f"{subject} raised {type(error).__name__}: {error}".removesuffix(": ")
            raise EshkolError("python", message, span=span) from error
    finally:
        _refusals.reset(token)
    if refusals:  # Python's code has caught it, and gone on without the gradient.
        raise refusals[0]
    site.span = span


def elements(array: Any) -> np.ndarray:
    """Return a copy of an array's numbers, for Python's code to keep or change."""
    array = tagged.resolved(array)
    known = concrete(array)
    if known is not None and (is_constant(array) or not dtypes.is_inexact(array.dtype)):
        return np.array(known)
    way_out = "use gradient, and pass" if isinstance(array, tagged.Tagged) else "pass"
    refusal = EshkolError(
        "not-differentiable",
        "Python is given a value that is being differentiated, and its gradient would be lost",
        hint=f"{way_out} (stop-gradient x) to do without; or make a JAX function a plugin's op",
    )
    if (refusals := _refusals.get()) is not None:
        refusals.append(refusal)
    raise refusal


def is_transformed(arguments: Any) -> bool:
    """Return whether Python's code calls from inside a transformation of JAX."""
    # Under `jax.jit`, even constants give a tracer.
    arrays = *jax.tree.leaves(arguments), jnp.negative(np.int32(0))
    return any(isinstance(each, jax.core.Tracer) for each in arrays)


def call_transformed(procedure: Any, arguments: Sequence[Any], given: Any) -> tuple[Any, Any]:
    """Return the result of a call on tracers, and the failure that it could not raise.

    `given` are the arguments as Python has them. As in `jit`, the call may change nothing older.
    """
    tracers = [x for x in jax.tree.leaves(given) if isinstance(x, jax.core.Tracer)]
    has_values = bool(tracers) and all(concrete(each) is not None for each in tracers)
    with (
        places.tracing("under a transformation of JAX", staged=not has_values),
        modes.differentiating("reverse" if has_values else "unknown"),
    ):
        return failures.collect(lambda: machine.call(procedure, *arguments))
