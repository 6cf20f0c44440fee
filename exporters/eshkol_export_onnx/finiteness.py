"""Which tensors cannot hold an infinity, short of overflow. Attention on those needs no guard."""

from __future__ import annotations

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

_STAY_FINITE = {
    *(ops.add, ops.subtract, ops.multiply, ops.negate, ops.absolute, ops.minimum, ops.maximum),
    *(ops.reshape, ops.permute, ops.transpose, ops.squeeze, ops.unsqueeze, ops.expand, ops.tile),
    *(ops.concat, ops.slice_, ops.gather, ops.where, ops.full, ops.tril, ops.triu, ops.arange),
    *(ops.cast, ops.sigmoid, ops.tanh, ops.linear),
}


def finite_values(graph: Graph) -> set[Abstract]:
    found = {x for x, weight in graph.weights.items() if weight.role == "trained"}

    def is_finite(x: Abstract) -> bool:
        if x in found or not dtypes.is_float(x.dtype):
            return True
        stored = graph.weights[x].array if x in graph.weights else x.content
        return stored is not None and bool(np.isfinite(np.asarray(stored, float)).all())

    for node in graph.nodes:
        if node.op in _STAY_FINITE and all(map(is_finite, node.operands)):
            found.update(node.tensors)
    return found | set(filter(is_finite, graph.weights.keys() - found))
