"""The least scale that a weight needs for its layers' biases to fit in 32 bits.

Where a layer's input is rounded, a runtime may count the bias in steps of the two scales' product,
and let it overflow. That happens to a channel whose weights have all but died.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors.abstract import Abstract, concrete
from eshkol_port.quantizing.plan import Plan
from eshkol_port.quantizing.ranges import Range
from eshkol_port.rewriting.views import VIEWS

_MOST_STEPS = 2**30
_KEEP_ELEMENTS = (*VIEWS, ops.slice_, ops.split, ops.cast, ops.expand)


def least_scales(graph: Graph, plan: Plan, ranges: Mapping[str, Range]) -> dict[str, float]:
    """Return one for each weight in `ranges`. A tensor that is added next counts as a bias."""
    makers, users = graph.producers(), graph.users()

    def reach(value: Abstract) -> float:
        while (maker := makers.get(value)) and maker.op in _KEEP_ELEMENTS:
            value = maker.operands[0]
        array = graph.weights[value].array if value in graph.weights else concrete(value)
        magnitudes = np.abs(np.asarray(0 if array is None else array, float))
        return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))

    def largest_bias(path: str) -> float:
        layers = [use.node for use in plan.uses[path] if not use.is_table]
        sums = (n for layer in layers for n in users[layer.values[0]] if n and n.op is ops.add)
        own = filter(None, (layer.call.arguments.get("bias") for layer in layers))
        return max(map(reach, [*own, *(x for node in sums for x in node.operands)]), default=0)

    return {path: largest_bias(path) / float(x.scale) / _MOST_STEPS for path, x in ranges.items()}
