"""Which stored tensors are one weight, and how each is laid out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node, Weight
from eshkol_lang.ops.inference import abstracted
from eshkol_lang.ops.structure import swap_order
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.paths import anonymous_weights

_FEWEST_DISTINCT = 8
_CONVOLUTIONS = ops.conv, ops.conv_transpose


def tie_transposed_copies(graph: Graph) -> None:
    """A tied weight is stored twice if one reader wants it transposed. The named one stays."""
    anonymous = anonymous_weights(graph)
    users, kept = graph.users(), defaultdict[Hashable, list[Abstract]](list)

    def claim(value: Abstract) -> tuple[bool, bool]:
        is_table = any(node and node.op is ops.gather for node in users[value])
        return value in anonymous, not is_table

    matrices = (x for x in graph.weights if x.ndim == 2 and dtypes.is_float(x.dtype) and users[x])
    for value in sorted(matrices, key=claim):
        weight = graph.weights[value]
        array = np.asarray(weight.array)
        twins = (x for x in kept[_mark(array.T)] if _is_transpose(weight, graph.weights[x]))
        if twin := next(twins, None):
            del graph.weights[value]
            graph.nodes.insert(0, Node(abstracted(ops.transpose.bind(twin)), value))
        else:
            kept[_mark(array)].append(value)


def tie_copies_of_one_module(graph: Graph) -> None:
    """An exporter may compute a module's weight anew for each of its calls, and store each copy."""
    users, anonymous = graph.users(), anonymous_weights(graph)
    first: dict[Hashable, tuple[Abstract, Node]] = {}
    for value, weight in list(graph.weights.items()):
        reader = next(iter(users[value]), None)
        if value not in anonymous or value.ndim != 2 or not (reader and reader.scope):
            continue
        twin, other = first.setdefault(_mark(np.asarray(weight.array)), (value, reader))
        is_copy = twin is not value and np.array_equal(weight.array, graph.weights[twin].array)
        if is_copy and _is_learned(weight.array) and _is_one_module(other, reader, graph, users):
            del graph.weights[value]
            graph.nodes.insert(0, Node(ops.reshape.bind(twin, value.shape), value))


def _is_one_module(
    first: Node, second: Node, graph: Graph, users: Mapping[Value, Sequence[Node | None]]
) -> bool:
    """TorchScript calls the second call of `fc` `fc_1`. So may a user, but not with one bias."""

    def biases(product: Node) -> set[Abstract]:
        sums = (node for node in users[product.values[0]] if node and node.op is ops.add)
        return {x for node in sums for x in node.operands if x in graph.weights}

    is_numbered = first.scope == tuple(re.sub(r"_\d+$", "", part) for part in second.scope)
    return first.scope == second.scope or (is_numbered and bool(biases(first) & biases(second)))


def _is_learned(matrix: np.ndarray) -> bool:
    """Learned numbers do not agree by chance, but zeros and identity matrices do."""
    is_float = dtypes.is_float(matrix.dtype)
    return is_float and len(np.unique(np.asarray(matrix[:64, :64]))) >= _FEWEST_DISTINCT


def _mark(matrix: np.ndarray) -> Hashable:
    return matrix.dtype, matrix.shape, matrix[:4, :4].tobytes()


def _is_transpose(weight: Weight, other: Weight) -> bool:
    array = np.asarray(weight.array)
    is_tied = weight.role == other.role and np.array_equal(array.T, other.array)
    return is_tied and _is_learned(array) and not np.array_equal(array, other.array)


def absorb_transposes(graph: Graph) -> None:
    """Store a matrix, or a convolution's kernel, permuted if it is read in no other way."""
    users, absorbed = graph.users(), set()
    for node in graph.nodes:
        order = (1, 0) if transposes_matrix(node) else _as_kernel(node, users)
        if order and (stored := node.call["x"]) in graph.weights:
            assert isinstance(node.result, Abstract)
            if users[stored] == [node] and graph.weights[stored].axes is None:
                old = graph.weights.pop(stored)
                graph.weights[node.result] = Weight(
                    old.name, old.array.transpose(order), old.role, order
                )
                absorbed.add(node)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def _as_kernel(node: Node, users: Mapping[Value, Sequence[Node | None]]) -> tuple[int, ...] | None:
    """Return the order in which `node` puts axes, if that is for convolutions to take a kernel."""
    if node.op not in (ops.permute, ops.transpose):
        return None
    x, *settings = node.call.arguments.values()
    readers = users[node.tensors[0]]
    if not all(
        each and each.op in _CONVOLUTIONS and each.call["weight"] is node.result for each in readers
    ):
        return None
    return tuple(swap_order(x.ndim, *settings) if settings[1:] else rules.axes(settings[0], x.ndim))


def transposes_matrix(node: Node) -> bool:
    if node.op not in (ops.permute, ops.transpose) or node.call["x"].ndim != 2:
        return False
    if node.op is ops.permute:
        return rules.axes(node.call["order"], 2) == (1, 0)
    return node.call["first"] % 2 != node.call["second"] % 2


def count_out_positions(graph: Graph) -> None:
    """Replace each table of 0, 1, 2 … that an exporter computed ahead of time by `arange`."""
    anonymous = anonymous_weights(graph)
    for value, weight in list(graph.weights.items()):
        is_folded = value in anonymous or re.fullmatch(r"arange(_\d+)?", weight.name)
        if is_folded and value.dtype == dtypes.I64 and value.ndim:
            count = weight.array.shape[-1]
            if np.array_equal(weight.array.ravel(), np.arange(count)):
                del graph.weights[value]
                row = Abstract(value.dtype, (count,))
                counting = Node(ops.arange.bind(0, count, dtype=dtypes.I64), row)
                graph.nodes[:0] = [counting, Node(ops.reshape.bind(row, value.shape), value)]
