"""How much of a difference rounding can account for."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_port.model.model import Model
from eshkol_port.verification.runs import Runs

MARGIN = 8
"""Two implementations may be this many times as far apart as one of them is from the truth."""


def coarsest(used: Iterable[dtypes.DType]) -> dtypes.DType:
    """A narrow float holds codes, which must be equal. It excuses no error."""
    floats = (dtypes.carrier(dtype) for dtype in used if dtypes.is_float(dtype))
    return max(floats, key=epsilon, default=dtypes.F64)


def epsilon(dtype: dtypes.DType) -> float:
    return float(jnp.finfo(dtype).eps)


def float_types_of(model: Model) -> set[dtypes.DType]:
    """Return the float types that the model computes in, or else those that it stores."""
    graph = model._graph
    tensors = (
        [t for n in graph.all_nodes() for t in n.tensors] if graph else model._weights.values()
    )
    return {tensor.dtype for tensor in tensors if dtypes.is_float(tensor.dtype)}


class Variants(NamedTuple):
    """An output in float64, and there again with the model's tensors moved by one rounding.

    Casts to a coarser type than the reference has are the port's choice, and not fair rounding.
    """

    exact: np.ndarray
    shaken: list[np.ndarray]
    is_fairly_rounded: bool


class Rounding:
    """Nothing is run until it is asked for. A model that cannot run in float64 has no variants."""

    def __init__(self, runs: Runs, precision: dtypes.DType) -> None:
        self._runs, self._precision = runs, precision

    @cached_property
    def _outputs(self) -> list[dict[str, np.ndarray]]:
        runs = self._runs
        try:
            exact = runs.outputs(runs.point)
            return [exact, *map(runs.outputs, runs.shaken(epsilon(self._precision)))]
        except EshkolError:
            return []

    def variants(self, name: str, shape: tuple[int, ...]) -> Variants | None:
        found = [outputs[name] for outputs in self._outputs]
        if not found or any(each.shape != shape for each in found):
            return None
        own = coarsest(float_types_of(self._runs.model))
        return Variants(found[0], found[1:], epsilon(own) <= epsilon(self._precision))
