"""The buffers of `Owned` arguments, which a compiled call may use for its results."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import code_of
from eshkol_lang.transforms import modes, owning, trees
from eshkol_lang.transforms.survey import Survey


def _owned(procedure: Procedure) -> list[int]:
    """Return the positions of the required parameters that are `Owned`."""
    code = code_of(procedure)
    if code is None or code.signature is None:
        return []
    return [position for position, name in enumerate(code.required) if code.signature.owns(name)]


def taken(procedure: Procedure, arguments: Sequence[Any]) -> Sequence[Any]:
    """Make the moves that the call would make, since its trace makes none."""
    if not (owned := _owned(procedure)):
        return arguments
    return [owning.moved(x, procedure.name) if n in owned else x for n, x in enumerate(arguments)]


def positions(survey: Survey) -> list[int]:
    """Return which of the call's variables it owns. A backward pass would need them again."""
    if modes.current():
        return []
    given = (x for n, x in enumerate(survey.arguments) if n in _owned(survey.procedure))
    owned = {leaf for each in given for leaf in trees.walk(each) if isinstance(leaf, Tensor)}
    return [position for position, each in enumerate(survey.variables) if each in owned]


def _holders(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.array)


_SOLE_HOLDER = _holders(Tensor(object()))


@contextmanager
def giving_up(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Tensors may share an array, as a copy does. Then it is a real copy that is given up."""
    if not tensors:
        yield
        return
    for tensor in tensors:
        is_concrete = not isinstance(tensor.array, jax.core.Tracer)
        if places.any_trace() or not is_concrete or _holders(tensor) > _SOLE_HOLDER:
            tensor.array = jnp.copy(tensor.array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield
