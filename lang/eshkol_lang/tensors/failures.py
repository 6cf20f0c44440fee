"""Errors that depend on a tensor's values, such as an index out of range.

Compiled code cannot raise. It returns the code of its first failure beside its result, and
whoever sees that code as a number raises the error.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import concrete

Result = TypeVar("Result")


class Failure(NamedTuple):
    """`code` is 0 if nothing failed. `witness` is the first offending element."""

    code: jax.Array
    witness: jax.Array


_codes: dict[tuple[type, str, str, Span | None], int] = {}
_errors: list[Callable[[Any], EshkolError]] = []
"""For each code, what makes its error from the witness."""

_pending: ContextVar[tuple[list[Failure], ...]] = ContextVar("pending", default=())


def _code_for(error: EshkolError, make: Callable[[Any], EshkolError]) -> int:
    if (key := (type(error), error.code, error.message, error.span)) not in _codes:
        _errors.append(make)
        _codes[key] = len(_errors)
    return _codes[key]


def require(valid: jax.Array, values: jax.Array, code: str, message: str) -> None:
    """Fail unless all of `valid` holds. `{}` in `message` is the first invalid of `values`."""
    if 0 not in valid.shape:
        span = site.span

        def make(witness: Any) -> EshkolError:
            return EshkolError(code, message.replace("{}", str(witness)), span=span)

        report(_first_invalid(valid, values, _code_for(make("{}"), make)))


def defer(error: EshkolError) -> None:
    """Report `error` if the code being traced is run. The caller must be `collect`ing."""
    callers = list(error.callers)

    def again(_: Any) -> EshkolError:
        error.callers = list(callers)
        return error.with_traceback(None)

    number = _code_for(error, again)
    _pending.get()[-1].append(Failure(jnp.asarray(number, "int32"), jnp.asarray(0, int)))


def none_so_far() -> jax.Array:
    """Return whether the code being traced has come this far without a failure."""
    codes = [failure.code for pending in _pending.get() for failure in pending]
    return ~jnp.any(jnp.asarray(codes, "int32") != 0)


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
        if _pending.get():
            _pending.get()[-1].append(failure)
    elif number:
        raise _errors[int(number) - 1](concrete(failure.witness))


def collect(run: Callable[[], Result]) -> tuple[Result, Failure | None]:
    """Return the result of `run`, and the first of the failures that it could not raise."""
    pending: list[Failure] = []
    token = _pending.set((*_pending.get(), pending))
    try:
        result = run()
    finally:
        _pending.reset(token)
    if len(pending) < 2:
        return result, pending[0] if pending else None
    return result, _first(Failure(*map(jnp.stack, zip(*pending, strict=True))))


def poisoned(outputs: Result, is_valid: Any) -> Result:
    """Return what stands for an error where none can be raised: NaN, or an extreme integer."""

    def spoiled(x: Any) -> Any:
        if dtypes.is_inexact(x.dtype):  # A factor, unlike a selection, spoils the gradients too.
            return x * jnp.where(is_valid, 1, jnp.nan).astype(x.dtype)
        if dtypes.is_integer(x.dtype):
            limits = jnp.iinfo(x.dtype)
            return jnp.where(is_valid, x, jnp.asarray(limits.min or limits.max, x.dtype))
        return x

    return jax.tree.map(spoiled, outputs)
