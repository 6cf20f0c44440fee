"""What a model's ops show about the ids and the lengths that it can take."""

from __future__ import annotations

from collections.abc import Iterator

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors.abstract import Abstract

_KEEP_VALUES = {ops.cast, ops.reshape, ops.squeeze, ops.unsqueeze, ops.transpose, ops.expand}


def _lookups(graph: Graph) -> Iterator[tuple[Abstract, int]]:
    """Yield the first form of each tensor of indices, and the size of the axis that it indexes."""
    origins: dict[Abstract, Abstract] = {}
    for node in graph.nodes:
        if node.op in _KEEP_VALUES and node.operands:
            origins[node.tensors[0]] = origins.get(node.operands[0], node.operands[0])
        elif node.op is ops.gather and len(node.operands) == 2 and (size := _extent(node)):
            yield origins.get(node.operands[1], node.operands[1]), size


def _extent(node: Node) -> int | None:
    size = node.operands[0].shape[node.call["axis"]]
    return size if isinstance(size, int) else None


def id_limits(graph: Graph) -> dict[str, int]:
    """Return, for each input that is looked up in a table, the count of that table's rows."""
    names = {value: name for name, value in graph.inputs.items()}
    largest_first = sorted(_lookups(graph), key=lambda each: -each[1])
    return {names[indices]: size for indices, size in largest_first if indices in names}


def length_limits(graph: Graph) -> list[int]:
    """Return the sizes of the tables of which a free size takes the first rows."""
    counts = {node.tensors[0] for node in graph.nodes if node.op is ops.arange and [*node.sizes]}
    slices = (node for node in graph.nodes if node.op is ops.slice_ and [*node.sizes])
    sliced = (_extent(node) for node in slices if node.operands[0] in graph.weights)
    return [
        *(size for indices, size in _lookups(graph) if indices in counts),
        *filter(None, sliced),
    ]
