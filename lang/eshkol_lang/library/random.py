"""Seeded random numbers.

A draw takes a `:key`, or else advances the generator. The generator's state is a tensor, so
compiled code carries it from call to call, and from turn to turn of a loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, boxed
from eshkol_lang.graph.recorder import is_recording
from eshkol_lang.ops import sampling
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes

library = Library()


def key_of(seed: int) -> np.ndarray:
    if not -(2**63) <= seed < 2**64:
        raise EshkolError("out-of-range", f"the seed {seed} does not fit in 64 bits")
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


_generator: ContextVar[Tensor] = ContextVar("generator", default=Tensor(key_of(0)))  # noqa: B039


def generator() -> Tensor:
    return _generator.get()


@contextmanager
def generating(key: Any = None) -> Iterator[Tensor]:
    """Draw from a generator of its own, which starts from `key` or from the seed 0."""
    token = _generator.set(Tensor(key_of(0) if key is None else key))
    try:
        yield generator()
    finally:
        _generator.reset(token)


@library.define("next-key")
def next_key() -> Tensor:
    """A new key from the generator."""
    state = generator()
    if current_handler() is not execute:
        raise places.stop("a random draw is made in", "turn it off: for dropout, pass :training #f")
    places.before_write(state, "a random draw")
    state.array, key = sampling.split_key(state.array, 2)
    return Tensor(key)


@library.define("training?")
def _is_training() -> bool:
    """Whether this is a step of the `train` command, in which a model may use dropout."""
    return "training" in modes.current()


@library.define("random-seed!")
def _seed(seed: int) -> None:
    """Start the generator again from `seed`. A program starts from the seed 0."""
    places.before_write(generator(), "random-seed!")
    generator().array = key_of(seed)


@library.define("random-key")
def _random_key(seed: int) -> Tensor:
    """The key that `seed` names. The same key always gives the same draws."""
    return Tensor(key_of(seed))


@library.define("split-key")
def _split_key(key: Tensor, count: int = 2) -> Any:
    """A list of `count` independent keys."""
    return boxed(sampling.split_key(key, count))


@library.define("random-uniform")
def uniform(shape: Any, *, dtype: Any = dtypes.F32, key: Tensor | None = None) -> Tensor:
    """Draws from 0 up to just before 1."""
    if key is None and is_recording():
        return Tensor(sampling.any_uniform(shape, dtype=dtype))
    return Tensor(sampling.uniform(key or next_key(), shape, dtype))


@library.define("random-normal")
def normal(shape: Any, *, dtype: Any = dtypes.F32, key: Tensor | None = None) -> Tensor:
    """Draws from the standard normal distribution."""
    if key is None and is_recording():
        return Tensor(sampling.any_normal(shape, dtype=dtype))
    return Tensor(sampling.normal(key or next_key(), shape, dtype))


@library.define("random-integers")
def _integers(shape: Any, limit: int, *, key: Tensor | None = None) -> Tensor:
    """Draws from the integers 0 to `limit` - 1, as `i64`."""
    return Tensor(sampling.integers(key or next_key(), shape, limit))


@library.define("random-permutation")
def _permutation(count: int, *, key: Tensor | None = None) -> Tensor:
    """The integers 0 to `count` - 1 in a random order, as `i64`."""
    return Tensor(sampling.permutation(key or next_key(), count))
