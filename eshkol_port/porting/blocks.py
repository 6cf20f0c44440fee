"""Cutting a graph into the blocks that become functions, going by the original's scopes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from eshkol_lang.graph.extents import Extents, UnknownSize, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.names import common_start

_SMALLEST_BLOCK = 3
Scope = tuple[str, ...]
Needs = Mapping[Node | None, list[Value]]


@dataclass(frozen=True, eq=False)
class Block:
    """Nodes with weights of their own, and one result. Its main input comes first."""

    scope: Scope
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    result: Abstract

    @property
    def values(self) -> list[Value]:
        return [self.result]


def find_blocks(graph: Graph, depth: int) -> list[Node | Block]:
    """Return the graph's steps in order. A block is a scope down to its `depth`-th number."""
    needs = graph.needs()
    order: dict[Value, int] = dict.fromkeys(graph.inputs.values(), -1)
    order |= {value: i for i, node in enumerate(graph.nodes) for value in node.values}
    last_use = {value: i for i, node in enumerate([*graph.nodes, None]) for value in needs[node]}
    weighted = _weighted(graph.nodes, graph, needs)
    keys = _block_scopes(graph.nodes, depth)
    steps: list[Node | Block] = []
    for scope, members in groupby(graph.nodes, keys.__getitem__):
        run = list(members)
        end = order[run[-1].values[0]]
        escaping = {v for node in run for v in node.values if last_use.get(v, -1) > end}
        shared = _shared_preparation(run, escaping, graph, needs)
        body = [node for node in run if node not in shared]
        results = [value for node in body for value in node.values if value in escaping]
        if scope and len(body) >= _SMALLEST_BLOCK and results == [body[-1].result]:
            inputs = sorted(
                _inputs(body, graph, needs), key=lambda v: (v not in weighted, -order[v])
            )
            if type(results[0]) is Abstract:
                steps += [*(n for n in run if n in shared), Block(scope, body, inputs, results[0])]
                continue
        steps += run
    return steps


def _block_scopes(nodes: Sequence[Node], depth: int) -> dict[Node, Scope]:
    """Return each node's block. One without a scope belongs to the block on both sides of it."""
    common = len(common_start(node.scope for node in nodes if node.scope))
    found: dict[Node, Scope] = dict.fromkeys(nodes, ())
    previous: Scope = ()
    between: list[Node] = []
    for node in nodes:
        if not node.scope:
            between.append(node)
            continue
        numbered = [position for position, part in enumerate(node.scope) if part.isdigit()]
        length = numbered[:depth][-1] + 1 if numbered else common + 1
        current = found[node] = node.scope[:length] if len(node.scope) >= length else ()
        found.update(dict.fromkeys(between if current == previous else (), current))
        previous, between = current, []
    return found


def _weighted(nodes: Sequence[Node], graph: Graph, needs: Needs) -> set[Value]:
    """Return the values that depend on a weight that one of `nodes` reads."""
    found: set[Value] = set()
    for node in nodes:
        if any(value in graph.weights or value in found for value in needs[node]):
            found.update(node.values)
    return found


def _shared_preparation(
    run: Sequence[Node],
    escaping: set[Value],
    graph: Graph,
    needs: Needs,
) -> set[Node]:
    """Return the nodes that use no weight and prepare something for later blocks too.

    A mask is made once, inside whichever layer comes first. With no weights at all, it is all.
    """
    wanted, shared = escaping - _weighted(run, graph, needs), set()
    for node in reversed(run):
        if not wanted.isdisjoint(node.values):
            shared.add(node)
            wanted.update(needs[node])
    return shared


def _inputs(body: Sequence[Node], graph: Graph, needs: Needs) -> list[Value]:
    """Return what the block reads. A tensor comes in for its shape only if no other has it."""
    inside = {value for node in body for value in node.values}

    def outside(values: Sequence[Value]) -> list[Value]:
        stored = (v for v in values if v not in inside and v not in graph.weights)
        return [v for v in dict.fromkeys(stored) if getattr(v, "content", None) is None]

    operands = outside([operand for node in body for operand in node.operands])
    extents = Extents(operands)
    try:
        for node in body:
            extents.sources(node.sizes)
            extents.learn(node.values)
    except UnknownSize:
        return outside([value for node in body for value in needs[node]])
    return operands
