"""Arrays that carry a handler's note, such as their node on the tape of `reverse-mode`.

Only ops can compute with one, so nothing that depends on it is done behind that handler's back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang.errors import EshkolError

_owners: ContextVar[tuple[Any, ...]] = ContextVar("owners", default=())
_stand_ins: ContextVar[Callable[[Tagged], Any] | None] = ContextVar("stand-ins", default=None)


@dataclass(frozen=True, eq=False, slots=True)
class Tagged:
    """`owner` is the handler's entry. `array` may have the tag of an outer handler."""

    array: Any
    owner: Any
    note: Any

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __jax_array__(self) -> Any:
        if (array := resolved(self)) is self:
            raise EshkolError(
                "unsupported",
                "reverse-mode cannot follow this call, which is not made of tensor ops",
                hint="use gradient, or give the call arguments that have no gradient",
            )
        return jnp.asarray(array)


def owners() -> tuple[Any, ...]:
    """Return the handlers whose tags are in force, outermost first."""
    return _owners.get()


@contextmanager
def owned_by(*handlers: Any) -> Iterator[None]:
    token = _owners.set(handlers)
    try:
        yield
    finally:
        _owners.reset(token)


def resolved(array: Any) -> Any:
    """Return `array`, or what stands for it while it is `closed_over`."""
    if type(array) is not Tagged or array.owner in _owners.get():
        return array
    if (stand_in := _stand_ins.get()) is None:
        raise EshkolError(
            "leaked",
            "this uses a value that was left behind by a reverse-mode that has ended",
            hint="return the value from the differentiated function, and not through a closure",
        )
    return stand_in(array)


def bare(array: Any) -> Any:
    """Return `array` without tags, for a test whose result has no gradient."""
    while type(array := resolved(array)) is Tagged:
        array = array.array
    return array


def closed_over(
    function: Callable[[list[Any]], Any], types: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Return the jaxpr of `function`, and the tagged arrays that it reads, as its last inputs.

    It is traced twice. JAX keeps the trace of a function that it is given, so give it new ones.
    """
    if not _owners.get():
        return jax.make_jaxpr(function)(list(types)), []
    captured: dict[Tagged, None] = {}

    def traced(stand_in: Callable[[Tagged], Any], arrays: list[Any]) -> Any:
        token = _stand_ins.set(stand_in)
        try:
            with owned_by():
                return function(arrays[: len(types)])
        finally:
            _stand_ins.reset(token)

    def find(arrays: list[Any]) -> Any:
        def stand_in(x: Tagged) -> Any:
            captured.setdefault(x)
            # Should JAX keep a part of this trace for the next, using it is an error, and not 0.
            return jnp.broadcast_to(arrays[-1].astype(x.dtype), x.shape)

        return traced(stand_in, arrays)

    def close(arrays: list[Any]) -> Any:
        return traced(dict(zip(captured, arrays[len(types) :], strict=True)).__getitem__, arrays)

    jax.make_jaxpr(find)([*types, jax.ShapeDtypeStruct((), "float32")])
    inputs = [*types, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in captured)]
    return jax.make_jaxpr(close)(inputs), list(captured)
