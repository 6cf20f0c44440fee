"""The graph: calls of ops on abstract tensors, in an order in which they can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang.errors import Span
from eshkol_lang.evaluator.invocations import Invocation
from eshkol_lang.graph.extents import Extents, Value, sizes_in
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Call, Op
from eshkol_lang.tensors.sizes import Dim, Size


@dataclass(eq=False)
class Node:
    """`scope` is the path of the original's module that made the call."""

    call: Call
    result: Abstract | list[Abstract] | Size
    scope: tuple[str, ...] = ()
    span: Span | None = None
    invocation: Invocation | None = None

    @property
    def op(self) -> Op:
        return self.call.op

    @property
    def values(self) -> list[Value]:
        return list(self.result) if isinstance(self.result, list) else [self.result]

    @property
    def tensors(self) -> list[Abstract]:
        return [value for value in self.values if isinstance(value, Abstract)]

    @property
    def operands(self) -> list[Abstract]:
        """The tensors that it reads, also from within its subgraphs."""
        captured = (x for x in self._captured() if isinstance(x, Abstract))
        return [*(tensor for _, tensor in self.call.tensors()), *captured]

    @property
    def subgraphs(self) -> list[Graph]:
        return [each for each in self.call.arguments.values() if isinstance(each, Graph)]

    def _captured(self) -> tuple[Value, ...]:
        return tuple(value for graph in self.subgraphs for value in graph.captured())

    @property
    def sizes(self) -> Iterator[Size]:
        """The free sizes among the call's settings and in its literals."""
        return sizes_in((*self.call.arguments.values(), *self._captured()))


@dataclass(eq=False)
class Weight:
    """A stored tensor. `axes` is the permutation that was applied to the original's."""

    name: str
    array: Any
    role: str
    axes: tuple[int, ...] | None = None


@dataclass
class Graph:
    """A tensor is an input, a weight, a literal, or a node's result.

    `equations` are pairs of sizes that must turn out equal when the graph runs. A subgraph shares
    the weights of the graph around it, and the sizes that are older than its mark `since`.
    """

    inputs: dict[str, Abstract] = field(default_factory=dict)
    weights: dict[Abstract, Weight] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Abstract] = field(default_factory=dict)
    equations: list[tuple[Dim, Dim]] = field(default_factory=list)
    since: int = 0

    def graphs(self) -> Iterator[Graph]:
        """Yield every subgraph, however deep, and last this graph."""
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.graphs()
        yield self

    def all_nodes(self) -> list[Node]:
        return [node for graph in self.graphs() for node in graph.nodes]

    def ops(self) -> set[Op]:
        return {node.op for node in self.all_nodes()}

    def captured(self) -> list[Value]:
        """Return what a subgraph reads of the graphs around it."""
        own = {*self.inputs.values(), *self.producers()}
        read = dict.fromkeys(value for values in self.needs().values() for value in values)
        return [x for x in read if x not in own and getattr(x, "content", None) is None]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.values}

    def users(self) -> defaultdict[Value, list[Node | None]]:
        """Return the nodes that read each tensor's elements. None stands for being an output."""
        found: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in node.operands:
                found[operand].append(node)
        for value in self.outputs.values():
            found[value].append(None)
        return found

    def unread_weights(self) -> list[str]:
        users = self.users()
        return [weight.name for value, weight in self.weights.items() if not users[value]]

    def needs(self) -> dict[Node | None, list[Value]]:
        """Return what each node reads, for its elements or for a size. None is the outputs."""
        extents = Extents(self.inputs.values(), self.since)
        found: dict[Node | None, list[Value]] = {}
        for node in self.nodes:
            found[node] = [*node.operands, *extents.sources(node.sizes)]
            extents.learn(node.values)
        outputs = tuple(self.outputs.values())
        found[None] = [*outputs, *extents.sources(sizes_in(outputs))]
        return found

    def remove_dead_nodes(self) -> None:
        needs = self.needs()
        live = set(needs[None])
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.values):
                live.update(needs[node])
        self.nodes = [node for node in self.nodes if not live.isdisjoint(node.values)]
