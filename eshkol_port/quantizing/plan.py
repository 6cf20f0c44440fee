"""Which weights of a graph become codes, along which axis, and why the others do not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import listing
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_port.model.globs import matching
from eshkol_port.porting.weights import transposes_matrix

# The parameters that take a weight, each with the axis of its output channels.
_CHANNELS: dict[Op, dict[str, int]] = {
    ops.gather: {"x": 0},
    ops.linear: {"weight": -1},
    ops.matmul: {"b": -1, "a": -2},
    ops.conv: {"weight": 0},
    ops.conv_transpose: {"weight": 1},
}


@dataclass(frozen=True)
class Use:
    """A layer that reads a weight. `axis` is the stored weight's axis of output channels."""

    node: Node
    parameter: str
    axis: int
    is_transposed: bool

    @property
    def is_table(self) -> bool:
        return self.node.op is ops.gather

    @property
    def has_op_on_codes(self) -> bool:
        if self.node.op is ops.matmul:
            return self.parameter == "b" and self.node.call["b"].ndim == 2
        return self.node.op is not ops.conv_transpose


@dataclass(frozen=True)
class Plan:
    """`uses` are by path, and the first use of a weight decides its axis."""

    uses: Mapping[str, Sequence[Use]]
    notes: Sequence[str]


def make_plan(graph: Graph, exclude: Sequence[str], curved: Collection[str]) -> Plan:
    """`curved` are the paths of the weights that lie on a manifold."""
    excluded = set(matching(exclude, [x.name for x in graph.weights.values()], "weights"))
    found = _uses(graph)
    uses, left = {}, defaultdict(list)
    readers = defaultdict[Value, set[str]](set)
    for node in graph.all_nodes():
        for _, operand in node.call.tensors():
            readers[operand].add(node.op.name)
    for value, weight in graph.weights.items():
        is_matrix = sum(size != 1 for size in value.shape) > 1 and 0 not in value.shape
        is_candidate = dtypes.is_float(value.dtype) and (value in found or is_matrix)
        if weight.name in excluded or not is_candidate or not readers[value]:
            continue
        if value not in found:
            reason = f"what is read only by {listing(sorted(readers[value]))}"
        elif dtypes.is_narrow(value.dtype):
            reason = "what has 8 bits or fewer already"
        elif weight.name in curved:
            reason = "what lies on a manifold"
        elif not _fits_float32(weight.array):
            reason = "what holds NaN, infinity or numbers too large for float32"
        else:
            uses[weight.name] = sorted(found[value], key=lambda use: not use.is_table)
            continue
        left[reason].append(weight.name)
    return Plan(uses, [f"left in floats {why}: {listing(paths, 6)}" for why, paths in left.items()])


def _fits_float32(array: np.ndarray) -> bool:
    with np.errstate(over="ignore"):  # The sum of two must fit as well.
        return bool(np.isfinite(2 * np.asarray(array, np.float32)).all())


def _uses(graph: Graph) -> dict[Abstract, list[Use]]:
    nodes, found = graph.all_nodes(), defaultdict(list)
    transposed = {node.values[0]: node.call["x"] for node in nodes if transposes_matrix(node)}
    for node in nodes:
        for parameter, axis in _slots(node):
            given = node.call[parameter]
            if (stored := transposed.get(given, given)) in graph.weights:
                axis = axis if stored is given else 1 - axis
                found[stored].append(Use(node, parameter, axis, stored is not given))
                break
    return dict(found)


def _slots(node: Node) -> Iterator[tuple[str, int]]:
    for parameter, axis in _CHANNELS.get(node.op, {}).items():
        weight = node.call[parameter]
        if type(weight) is not Abstract or weight.ndim < 2 or 0 in weight.shape:
            continue
        if node.op is not ops.gather or (weight.ndim == 2 and node.call["axis"] in (0, -2)):
            yield parameter, axis % weight.ndim
