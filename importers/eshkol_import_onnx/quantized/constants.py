"""The values in a graph that follow from its weights and literals alone."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from eshkol_lang.graph.graph import Graph, Node, Weight
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import execute

_SUFFIX = re.compile(r"_(quantized|(DQ_)?Q\d|Bnb4)$")


def float_name(name: str) -> str:
    """Return what a weight was called before a quantiser renamed it."""
    return _SUFFIX.sub("", name) or name


class Constants:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.producers: dict[Abstract, Node] = {}
        self._derived: set[Abstract] = set()

    def learn(self, node: Node) -> None:
        """Nodes must come in the order in which they run."""
        self.producers.update(dict.fromkeys(node.tensors, node))
        is_plain = not (node.subgraphs or node.op.is_random or any(True for _ in node.sizes))
        if is_plain and type(node.result) is Abstract and all(map(self.has, node.operands)):
            self._derived.add(node.result)

    def has(self, value: Abstract | None) -> bool:
        """An operand that is left out counts as constant."""
        if value is None or value in self._derived or value in self._graph.weights:
            return True
        return value.content is not None and not value.holds_sizes

    def array(self, value: Abstract) -> np.ndarray:
        if value in self._graph.weights:
            return np.asarray(self._graph.weights[value].array)
        if value.content is not None:
            return value.content
        call = self.producers[value].call
        return np.asarray(execute(call.map_tensors(lambda _, operand: self.array(operand))))

    def sources(self, value: Abstract) -> Iterator[Weight]:
        """Yield the weights that a constant is made of."""
        if value in self._graph.weights:
            yield self._graph.weights[value]
        elif value in self._derived:
            for operand in self.producers[value].operands:
                yield from self.sources(operand)

    def store(self, name: str, array: np.ndarray, role: str) -> Abstract:
        value = Abstract(array.dtype, type_of(array).shape)
        self._graph.weights[value] = Weight(name, array, role)
        return value


def drop_replaced(graph: Graph, were_read: set[Abstract]) -> None:
    """Forget the nodes and weights that nothing reads now, and keep the weights' names distinct."""
    for each in graph.graphs():
        each.remove_dead_nodes()
    read, taken = read_weights(graph), set()
    for value, weight in list(graph.weights.items()):
        if value in were_read - read:
            del graph.weights[value]
            continue
        stem, count = weight.name, 1
        while weight.name in taken:
            weight.name = f"{stem}_{(count := count + 1)}"
        taken.add(weight.name)


def read_weights(graph: Graph) -> set[Abstract]:
    users = graph.users()
    return {value for value in graph.weights if users[value]}
