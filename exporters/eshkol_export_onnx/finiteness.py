"""Which tensors hold no infinity. Attention with such a bias needs no guard against NaN."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

_ROUNDING = 1.001
_STAY_FINITE = {
    *(ops.add, ops.subtract, ops.multiply, ops.negate, ops.absolute, ops.minimum, ops.maximum),
    *(ops.reshape, ops.permute, ops.transpose, ops.squeeze, ops.unsqueeze, ops.expand, ops.tile),
    *(ops.concat, ops.slice_, ops.gather, ops.where, ops.full, ops.tril, ops.triu, ops.arange),
    *(ops.cast, ops.sigmoid, ops.tanh),
}


def finite_values(graph: Graph) -> set[Abstract]:
    """A mask of the lowest float is finite, but the sum of two such is not."""
    peaks = {x: 1.0 for x, weight in graph.weights.items() if weight.role == "trained"}

    def peak(x: Abstract) -> float:
        if x not in peaks:
            stored = graph.weights[x].array if x in graph.weights else x.content
            peaks[x] = math.inf if stored is None else abs(np.asarray(stored, float)).max(initial=0)
        return peaks[x]

    for node in graph.nodes:
        if node.op in _STAY_FINITE:
            floats = [peak(x) for x in node.operands if dtypes.is_float(x.dtype)]
            is_sum = node.op in (ops.add, ops.subtract)
            peaks |= dict.fromkeys(node.tensors, sum(floats) if is_sum else max(floats, default=1))
    made = (x for x in (*peaks, *graph.weights) if dtypes.is_float(x.dtype))
    return {x for x in made if peak(x) <= float(jnp.finfo(x.dtype).max) * _ROUNDING}
