"""The body of `forward`: a binding for each layer, with the small steps around it folded in."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from eshkol_export_portable.names import Names, identifier
from eshkol_export_portable.terms import Term, leaves, map_leaves
from eshkol_export_portable.translation import Translation
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors.abstract import Abstract

# The ops that count as layers, and what to call the result if no weight lends its name.
_LAYERS = {
    **dict.fromkeys(["linear", "matmul"], "projected"),
    **dict.fromkeys(["max-pool", "avg-pool"], "pooled"),
    **dict.fromkeys(["layer-norm", "rms-norm", "batch-norm", "group-norm"], "normed"),
    "conv": "convolved",
    "gather": "gathered",
    "softmax": "probabilities",
    "attention": "attended",
    "rotary": "rotated",
    "mean": "averaged",
}
# These finish the layer before them, and so share its binding.
_FINISHES = {
    *("+", "*", "/", "clip", "tanh", "relu", "leaky-relu", "elu", "gelu", "sigmoid", "silu"),
    *("softplus", "mish", "hard-sigmoid", "hard-swish"),
}
_MOST_STEPS = 3
_MOST_PATH_PARTS = 4


@dataclass
class _Pending:
    """A result that has no variable yet. It holds `steps` ops, and at most one layer."""

    term: Term
    layer: str | None
    steps: int


class Body:
    """`bindings` are in order, and no name is bound twice."""

    def __init__(self, translation: Translation, names: Names) -> None:
        self.bindings: list[tuple[str, Term]] = []
        self._names = names
        self._pending: dict[Abstract, _Pending] = {}
        self._variables: dict[Abstract, str] = {}
        graph, terms = translation.graph, translation.terms
        uses = Counter(_tensors([*terms.values(), *translation.outputs]))
        output_names = {y: identifier(name, "output") for name, y in graph.outputs.items()}
        for node in graph.nodes:
            for y in filter(uses.__contains__, node.tensors):
                self._add(y, terms[y], _layer_name(node, graph), node.op.name in _FINISHES)
                if uses[y] > 1 or (y in output_names and len(graph.outputs) > 1):
                    self._bind(y, output_names.get(y))
        self.results = [self._filled(term) for term in translation.outputs]

    def _add(self, y: Abstract, term: Term, layer: str | None, is_finish: bool) -> None:
        operands = [x for x in _tensors(term) if x in self._pending]
        layers = [x for x in operands if self._pending[x].layer]
        for x in operands:
            ends_layer = x in layers and not (is_finish and layers == [x])
            if ends_layer or self._pending[x].steps >= _MOST_STEPS:
                self._bind(x)
        folded = [self._pending[x] for x in operands if x in self._pending]
        layer = layer or next((each.layer for each in folded if each.layer), None)
        self._pending[y] = _Pending(self._filled(term), layer, 1 + sum(x.steps for x in folded))

    def _bind(self, x: Abstract, name: str | None = None) -> None:
        pending = self._pending.pop(x)
        self._variables[x] = self._names.fresh(name or pending.layer or "hidden")
        self.bindings.append((self._variables[x], pending.term))

    def _filled(self, term: Term) -> Term:
        def fill(leaf: Term) -> Term:
            if not isinstance(leaf, Abstract):
                return leaf
            return self._variables.get(leaf) or self._pending.pop(leaf).term

        return map_leaves(fill, term)


def _tensors(term: Term) -> list[Abstract]:
    return [leaf for leaf in leaves(term) if isinstance(leaf, Abstract)]


def _layer_name(node: Node, graph: Graph) -> str | None:
    """A layer with the weight `encoder.dense.weight` is `encoder-dense`."""
    if node.op.name not in _LAYERS:
        return None
    paths = [graph.weights[x].name.split(".") for x in node.operands if x in graph.weights]
    parts = [part for part in paths[0] if part != "weight"] if paths else []
    return (
        identifier(" ".join(parts[-_MOST_PATH_PARTS:]), "layer") if parts else _LAYERS[node.op.name]
    )
