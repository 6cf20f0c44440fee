"""Each weight's layout and path."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Node, Weight
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.names import word

Path = tuple[str, ...]

# Names that exporters make up for a tensor that they computed ahead of time.
_ANONYMOUS = re.compile(
    r"onnx::.*|\d+|.*_output_\d+|_?(v|val|t|const|constant|transpose|permute)_\d+|.*\.weight_bias",
    re.IGNORECASE,
)
_RESERVED = ("__metadata__",)


def is_anonymous(name: str) -> bool:
    return _ANONYMOUS.fullmatch(name) is not None


def absorb_transposes(graph: Graph) -> None:
    """Store a matrix transposed if that is the only way in which it is read."""
    users, absorbed = graph.users(), set()
    for node in graph.nodes:
        if _transposes_matrix(node) and (stored := node.call["x"]) in graph.weights:
            assert isinstance(node.result, Abstract)
            if users[stored] == [node] and graph.weights[stored].axes is None:
                old = graph.weights.pop(stored)
                graph.weights[node.result] = Weight(old.name, old.array.T, old.role, (1, 0))
                absorbed.add(node)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def _transposes_matrix(node: Node) -> bool:
    if node.op not in (ops.permute, ops.transpose) or node.call["x"].ndim != 2:
        return False
    if node.op is ops.permute:
        return rules.axes(node.call["order"], 2) == (1, 0)
    return node.call["first"] % 2 != node.call["second"] % 2


def choose_paths(graph: Graph) -> dict[Abstract, Path]:
    """Return distinct paths that nest: from each weight's name, or else from where it is used."""
    wanted = {v: _parts(w.name) for v, w in graph.weights.items() if not is_anonymous(w.name)}
    layers: Counter[str] = Counter()
    users = graph.users()
    for node in graph.all_nodes():
        slots = [(p.name, v) for p, v in node.call.tensors() if v in graph.weights]
        if any(value not in wanted for _, value in slots):
            home = _home(node, [wanted[v] for _, v in slots if v in wanted and not users[v][1:]])
            if not home:
                layers[node.op.name] += 1
                home = (f"{_noun(node)}_{layers[node.op.name]}",)
            for slot, value in slots:
                wanted.setdefault(value, (*home, _field(node, slot, graph.weights[value])))
    taken = _Taken()
    order = [*wanted, *(value for value in graph.weights if value not in wanted)]
    return {v: taken.claim(wanted.get(v) or _parts(graph.weights[v].name)) for v in order}


def paths_for(names: Sequence[str]) -> list[str]:
    """Return distinct paths that nest, for names that may be anything and may repeat."""
    taken = _Taken()
    return [".".join(taken.claim(_parts(name))) for name in names]


def _parts(name: str) -> Path:
    parts = re.split(r"[./]", name.removesuffix(":0"))
    return tuple(filter(None, map(word, parts))) or ("weight",)


def _home(node: Node, siblings: Sequence[Path]) -> Path:
    """Return the path of the layer that a node is: that of its own other weight, or its scope."""
    if node.op.fields and siblings and siblings[0][-1] in node.op.fields:
        return siblings[0][:-1]
    return tuple(filter(None, map(word, node.scope)))


def _noun(node: Node) -> str:
    return word(node.op.name.replace("-", "_")) or "layer"


def _field(node: Node, slot: str, weight: Weight) -> str:
    fields = [field for field, parameter in node.op.fields.items() if parameter == slot]
    if fields or weight.role != "trained":
        return fields[0] if fields else "constant"
    return "bias" if node.op is ops.add else "weight"


class _Taken:
    def __init__(self) -> None:
        self.leaves: set[Path] = {_RESERVED}
        self.branches: set[Path] = set()
        self.suffixes: Counter[Path] = Counter()

    def claim(self, wanted: Path) -> Path:
        path: Path = ()
        for part in wanted:
            is_last, free = len(path) + 1 == len(wanted), part
            while (*path, free) in self.leaves or (is_last and (*path, free) in self.branches):
                self.suffixes[(*path, part)] += 1
                free = f"{part}_{self.suffixes[(*path, part)] + 1}"
            path = (*path, free)
            (self.leaves if is_last else self.branches).add(path)
        return path
