"""Seeded random numbers.

A draw takes a `:key`, or else advances the generator. The generator's state is a tensor, so
compiled code carries it from call to call, and from turn to turn of a loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Handler, Operation
from eshkol_lang.effects.performing import Clause, Resumes
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.branching import Truth
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, boxed
from eshkol_lang.ops import sampling
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes

library = Library()

RANDOM = ("Random",)


def key_of(seed: int) -> np.ndarray:
    if not -(2**63) <= seed < 2**64:
        raise EshkolError("out-of-range", f"the seed {seed} does not fit in 64 bits")
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


_SHARED = Tensor(key_of(0))

DRAW = Operation("next-key", "Random")
"""Nothing handles this. It marks the handler whose state is a generator, and tells of a draw."""

GENERATES = {DRAW: Clause(Procedure(), Resumes.NEVER)}
_GENERATING = Handler("generator", GENERATES)


def generator() -> Tensor:
    """It is the one at the place of an operation, also for a clause of an outer handler."""
    held = (entry.state.value for entry in stack.everything() if DRAW in entry.handler.clauses)
    state = next(held, _SHARED)
    is_plain = isinstance(state.array, jax.Array) and not isinstance(state.array, jax.core.Tracer)
    if is_plain and state.array.committed:  # Or one draw would tie all later ones to its devices.
        state.array = np.asarray(state.array)
    return state


def using(state: Tensor) -> AbstractContextManager[None]:
    return stack.using(stack.Entry(stack.top.get(), _GENERATING, state))


@contextmanager
def generating(key: Any = None) -> Iterator[Tensor]:
    """Draw from a generator of its own, which starts from `key` or from the seed 0."""
    with using(state := Tensor(key_of(0) if key is None else key)):
        yield state


@library.define("next-key", row=RANDOM)
def next_key() -> Tensor:
    """A new key from the generator."""
    state = generator()
    if places.is_checking():
        stack.nearest(DRAW)
        return Tensor(Abstract(state.array.dtype, state.array.shape))
    if current_handler() is not execute:
        raise places.stop("a random draw is made in", "turn it off: for dropout, pass :training #f")
    places.before_write(state, "a random draw")
    state.array, key = sampling.split_key(state.array, 2)
    return Tensor(key)


@library.define("training?")
def _is_training() -> Any:
    """Whether this is a step of the `train` command, in which a model may use dropout."""
    if places.is_checking():
        return Truth(Abstract(dtypes.BOOL, ()))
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


@library.define("random-integers", row=RANDOM)
def _integers(shape: Any, limit: int, *, key: Tensor | None = None) -> Tensor:
    """Draws from the integers 0 to `limit` - 1, as `i64`."""
    return Tensor(sampling.integers(key or next_key(), shape, limit))


@library.define("random-permutation", row=RANDOM)
def _permutation(count: int, *, key: Tensor | None = None) -> Tensor:
    """The integers 0 to `count` - 1 in a random order, as `i64`."""
    return Tensor(sampling.permutation(key or next_key(), count))
