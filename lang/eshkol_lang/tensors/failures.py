"""Errors that depend on a tensor's values, such as an index out of range.

Compiled code cannot raise. It returns the code of its first failure beside its result, and
whoever sees that code as a number raises the error.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.tensors.abstract import concrete

Result = TypeVar("Result")


class Failure(NamedTuple):
    """`code` is 0 if nothing failed. `witness` is the first offending element."""

    code: jax.Array
    witness: jax.Array


_codes: dict[tuple[str, str, Span | None], int] = {}
_pending: ContextVar[list[Failure] | None] = ContextVar("pending", default=None)


def require(valid: jax.Array, values: jax.Array, code: str, message: str) -> None:
    """Fail unless all of `valid` holds. `{}` in `message` is the first invalid of `values`."""
    if 0 not in valid.shape:
        number = _codes.setdefault((code, message, site.span), len(_codes) + 1)
        report(_first_invalid(valid, values, number))


def defer(error: EshkolError) -> None:
    """Report `error` if the code being traced is run. The caller must be `collect`ing."""
    number = _codes.setdefault((error.code, error.message, error.span), len(_codes) + 1)
    pending = _pending.get()
    assert pending is not None
    pending.append(Failure(jnp.asarray(number, "int32"), jnp.asarray(0, int)))


@jax.jit
def _first_invalid(valid: jax.Array, values: jax.Array, code: int) -> Failure:
    return _first(Failure(jnp.where(valid, 0, code), jnp.broadcast_to(values, valid.shape)))


def _first(failures: Failure) -> Failure:
    position = jnp.argmax(failures.code.ravel() != 0)
    code, witness = (array.ravel()[position] for array in failures)
    return Failure(code.astype("int32"), witness.astype(int))


def report(failure: Failure | None) -> None:
    """Raise `failure` if its value is known, and otherwise pass it to the enclosing trace."""
    if failure is None or failure.code.size == 0:
        return
    if failure.code.ndim:  # one for each lane of a vmap
        failure = _first(failure)
    number = concrete(failure.code)
    if number is None:
        if (pending := _pending.get()) is not None:
            pending.append(failure)
    elif number:
        code, message, span = list(_codes)[int(number) - 1]
        raise EshkolError(code, message.replace("{}", str(concrete(failure.witness))), span=span)


def collect(run: Callable[[], Result]) -> tuple[Result, Failure | None]:
    """Return the result of `run`, and the first of the failures that it could not raise."""
    pending: list[Failure] = []
    token = _pending.set(pending)
    try:
        result = run()
    finally:
        _pending.reset(token)
    if len(pending) < 2:
        return result, pending[0] if pending else None
    return result, _first(Failure(*map(jnp.stack, zip(*pending, strict=True))))
