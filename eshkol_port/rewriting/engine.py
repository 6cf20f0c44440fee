"""One walk through a graph, in which each node may be replaced by something simpler.

A rule looks back from a node at what made its operands, and builds a replacement by calling ops.
Those calls come back here and are simplified in turn, so one walk is enough.
"""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.extents import UnknownSize, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.graph.recorder import call_key, unchanged
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract, concrete, type_of
from eshkol_lang.tensors.op import Call, Op, handling
from eshkol_port.rewriting.patterns import Match, Pattern

Rule = Callable[[Node, "Rewriter"], Any]
MatchRule = Callable[[Match, "Rewriter"], Any]


class Rules:
    """A table of rules. An importer may keep one of its own, for its framework's idioms."""

    def __init__(self) -> None:
        self.by_op: defaultdict[Op, list[Rule]] = defaultdict(list)

    def rewrites(self, *ops: Op) -> Callable[[Rule], Rule]:
        """Add a rule for nodes of `ops`. What it returns replaces a result of the same type."""

        def add(rule: Rule) -> Rule:
            for op in ops:
                self.by_op[op].append(rule)
            return rule

        return add

    def rewrites_matches(self, pattern: Pattern) -> Callable[[MatchRule], MatchRule]:
        """Add a rule for what `pattern` matches, if nothing else reads a value inside it."""

        def add(rule: MatchRule) -> MatchRule:
            @self.rewrites(*pattern.roots)
            def first_match(node: Node, known: Rewriter) -> Any:
                matches = pattern.matches(node.tensors[0], known.producers, Match())
                results = (rule(match, known) for match in matches if known.encloses(match.nodes))
                return next(filter(None, results), None)

            return rule

        return add


_COMMON = Rules()
rewrites, rewrites_matches = _COMMON.rewrites, _COMMON.rewrites_matches


def rewrite(graph: Graph, table: Rules = _COMMON) -> None:
    Rewriter(graph, table, ChainMap()).run()


class Rewriter:
    """The handler of the ops that rules call, and what rules know of the graph so far."""

    def __init__(
        self, graph: Graph, table: Rules, replacements: ChainMap[Abstract, Abstract]
    ) -> None:
        self._table = table
        self.graph, self.weights, self._replacements = graph, graph.weights, replacements
        self.producers: dict[Value, Node] = {}
        self.ops = {node.op for node in graph.nodes}
        self.notes: dict[Hashable, Any] = {}
        self._nodes: list[Node] = []
        self._results: dict[Hashable, Any] = {}
        self._readers: Counter[Value] = Counter()
        self._scope: tuple[str, ...] = ()
        self._weight_scopes: dict[Abstract, tuple[str, ...]] = {}

    def maker(self, value: Abstract, *ops: Op) -> Node | None:
        """Return the node that makes `value`, if its op is one of `ops`."""
        node = self.producers.get(value)
        return node if node and node.op in ops else None

    def elements(self, value: Abstract) -> np.ndarray | None:
        """Return those of a literal, or of a weight that does not train."""
        stored = self.weights.get(value)
        return np.asarray(stored.array) if stored and stored.role == "constant" else concrete(value)

    def is_private(self, value: Abstract, readers: int = 1) -> bool:
        return self._readers[value] <= readers

    def encloses(self, nodes: Iterable[Node]) -> bool:
        """Return whether only `nodes` read the results of all but the first of them."""
        root, *inner = dict.fromkeys(nodes)
        reads = Counter(operand for node in (root, *inner) for operand in node.operands)
        return all(self.is_private(x, reads[x]) for node in inner for x in node.tensors)

    def run(self) -> None:
        graph, users = self.graph, self.graph.users()
        made = graph.producers()
        self._readers.update({x: len(readers) for x, readers in users.items() if x not in made})
        with handling(self):
            for node in graph.nodes:
                self._visit(node, users)
        graph.outputs = {name: self._replacements.get(x, x) for name, x in graph.outputs.items()}
        graph.nodes = self._nodes
        _remove_dead_nodes(graph)

    def _visit(self, node: Node, users: Mapping[Value, list[Node | None]]) -> None:
        operands = [self._replacements.get(x, x) for x in node.operands]
        for subgraph in node.subgraphs:
            Rewriter(subgraph, self._table, self._replacements.new_child()).run()
        for weight in filter(self.weights.__contains__, operands if node.scope else ()):
            self._weight_scopes.setdefault(weight, node.scope)
        self._scope, result = node.scope, None
        if operands != [x for _, x in node.call.tensors()]:
            node.call = node.call.map_tensors(lambda _, x: self._replacements.get(x, x))
            if _is_plain(node) and any(x.content is not None for x in operands):
                result = unchanged(node.call, infer(node.call))
        if result is None or not _is_alike(result, node.result):
            result = self._add(node)
        for old, new in zip(node.values, _listed(result), strict=True):
            if isinstance(old, Abstract):
                self._replacements[old] = new
                self._count(new, len(users[old]))
        for operand in operands:
            self._count(operand, -1)

    def __call__(self, call: Call) -> Any:
        call = abstracted(call)
        result = infer(call)
        # The scope is what will name an anonymous weight.
        stored = (self._weight_scopes[x] for _, x in call.tensors() if x in self._weight_scopes)
        return unchanged(call, result) or self._add(Node(call, result, next(stored, self._scope)))

    def _add(self, node: Node) -> Any:
        if not _is_plain(node):
            self._nodes.append(node)
            return node.result
        key = call_key(node.call)
        if key in self._results and _is_alike(self._results[key], node.result):
            return self._results[key]
        self._nodes.append(node)
        self.producers.update(dict.fromkeys(node.values, node))
        self._results[key] = node.result  # A rule that comes back to this call ends there.
        for rule in self._table.by_op[node.op]:
            with suppress(EshkolError, rules.Mismatch):
                better = rule(node, self)
                if better is not node.result and _is_alike(better, node.result):
                    self._results[key] = better
                    break
        return self._results[key]

    def _count(self, value: Abstract, change: int) -> None:
        """A node is a reader of its operands only while something reads its result."""
        waiting = [(value, change)]
        while waiting:
            value, change = waiting.pop()
            node = self.producers.get(value)
            was_read = node and any(map(self._readers.__getitem__, node.values))
            self._readers[value] += change
            if node and was_read != any(map(self._readers.__getitem__, node.values)):
                waiting += [(operand, -1 if was_read else 1) for operand in node.operands]


def _is_plain(node: Node) -> bool:
    """Rules see only ops on tensors whose axes are fixed, and which give the same at each call."""
    return (
        all(type(x) is Abstract for x in (*node.values, *node.operands))
        and not (node.op.is_random or node.subgraphs)
        and not sizes.has_size(node.call.arguments.get("axis"))
    )


def _listed(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def _is_alike(new: Any, old: Any) -> bool:
    return new is not None and [*map(type_of, _listed(new))] == [*map(type_of, _listed(old))]


def _remove_dead_nodes(graph: Graph) -> None:
    """Keep a node for its shape alone only if no node that is needed anyway has the size."""
    everything, live = graph.nodes, set[Value](graph.outputs.values())
    for node in reversed(everything):
        if isinstance(node.result, sizes.Size) or not live.isdisjoint(node.values):
            live.update(node.values, node.operands)
    graph.nodes = [node for node in everything if not live.isdisjoint(node.values)]
    try:
        graph.remove_dead_nodes()
    except UnknownSize:
        graph.nodes = everything
        graph.remove_dead_nodes()
