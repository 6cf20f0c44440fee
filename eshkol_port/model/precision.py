"""Whether a model can run with JAX's 64-bit types turned off."""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

_MAY_GROW = {ops.add, ops.subtract, ops.multiply, ops.power, ops.square, ops.product, ops.matmul}


def need_for_64_bits(graph: Graph) -> str | None:
    """Return why 32 bits would change the results, or None if they would not.

    Indices, sizes and masks are safe. What is not: any float64, an integer that 32 bits cannot
    hold, and an integer result that is arithmetic on the inputs.
    """
    operands = [tensor for node in graph.all_nodes() for _, tensor in node.call.tensors()]
    values = [*graph.inputs.values(), *operands, *graph.outputs.values()]
    if any(value.dtype == dtypes.F64 and value.content is None for value in values):
        return "it computes in float64"
    stored = (graph.weights[v].array if v in graph.weights else v.content for v in values)
    if any(map(_too_wide, stored)):
        return "it holds integers beyond 32 bits"
    data = set(graph.inputs.values())
    grown: set[Abstract] = set()
    for node in graph.nodes:
        indices = {tensor for parameter, tensor in node.call.tensors() if parameter.kind == "index"}
        sources = set(node.operands) - indices
        for result in filter(_is_wide, node.tensors):
            data |= (
                {result} if sources & data and node.op not in (ops.argmax, ops.argmin) else set()
            )
            if result in data and (Graph(nodes=[node]).ops() & _MAY_GROW or sources & grown):
                grown.add(result)
    names = [name for name, value in graph.outputs.items() if value in grown]
    return f"its output {names[0]} is 64-bit integer arithmetic" if names else None


def _is_wide(value: Abstract) -> bool:
    return dtypes.is_integer(value.dtype) and value.dtype.itemsize == 8


def _too_wide(array: Any) -> bool:
    if array is None or not _is_wide(array):
        return False
    if (elements := np.asarray(array)).dtype == object:
        return False
    return bool((elements.astype(f"{elements.dtype.kind}4") != elements).any())
