"""Ops whose results have a size that the elements decide. Code that calls one is interpreted."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array


def _indices(*shape: sizes.Dim) -> TensorType:
    return TensorType(dtypes.in_effect(dtypes.I64), shape)


@op("nonzero", rule=lambda x: _indices(x.ndim, sizes.variable()), domain="anything")
def nonzero(x: Array, /) -> Array:
    """The coordinates of the elements that are not 0 or `#f`: a row for each axis."""
    return jnp.asarray(np.argwhere(known_elements(x)).T)


def _distinct(x: Abstract, axis: int, in_order: bool) -> list[TensorType]:
    axis, count = rules.axis(axis, x.ndim), sizes.variable()
    slices = TensorType(x.dtype, rules.replaced(x.shape, axis, count))
    return [slices, _indices(count), _indices(x.shape[axis]), _indices(count)]


@op("unique", rule=_distinct, domain="anything")
def unique(x: Array, /, *, axis: int = 0, in_order: bool = False) -> list[Any]:
    """A list: the distinct slices along `axis`, their first places, a map back, and counts.

    They are sorted, or `in-order` of their first appearance.
    """
    elements = known_elements(x).astype(dtypes.accumulator(dtypes.carrier(x.dtype)))
    _, first, inverse, counts = np.unique(elements, True, True, True, None if x.ndim == 1 else axis)
    order = np.argsort(first) if in_order else np.arange(len(first))
    found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [jnp.take(x, found[0], axis), *map(jnp.asarray, found)]
