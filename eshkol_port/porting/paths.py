"""Each weight's path: from its name, or its scope, or else from its role and its place."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.recurrent import gru, lstm, rnn
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.layers import label_layers, list_title
from eshkol_port.porting.names import common_start, word
from eshkol_port.porting.steps import Path, Run, Step, Wiring, nodes_in

# Names that exporters make up for a tensor that they computed ahead of time.
_ANONYMOUS = re.compile(
    r"onnx::.*|\d+|.*_output_\d+|_?(v|val|t|const|constant|transpose|permute)_\d+|.*\.weight_bias",
    re.IGNORECASE,
)
_FEWEST_SERIALS = 8
_RECURRENT = rnn, gru, lstm
_RESERVED = ("__metadata__",)


def is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.fullmatch(name))


def made_up(ranks: Mapping[str, int]) -> set[str]:
    """Return which of the tensors' names say nothing.

    Besides those of exporters, that is serial numbers, which tensors of any rank get alike.
    """
    serials = defaultdict(list)
    for name in ranks:
        if numbered := re.fullmatch(r"([^./\d]*)\d+", name):
            serials[numbered[1]].append(name)
    found = set(filter(is_anonymous, ranks))
    for names in serials.values():
        is_serial = len(names) >= _FEWEST_SERIALS and len({ranks[name] for name in names}) > 1
        found.update(names if is_serial else ())
    return found


def anonymous_weights(graph: Graph) -> set[Abstract]:
    names = made_up({weight.name: value.ndim for value, weight in graph.weights.items()})
    return {value for value, weight in graph.weights.items() if weight.name in names}


def given_paths(graph: Graph) -> dict[Abstract, Path]:
    """Return distinct paths that nest, for the weights that have a name or are read in a scope."""
    anonymous = anonymous_weights(graph)
    wanted = {x: _parts(weight.name) for x, weight in graph.weights.items() if x not in anonymous}
    users, levels = graph.users(), _levels(graph)
    for node in graph.all_nodes():
        slots = _slots(node, graph)
        fewest = min((len(users[x]) for x in slots), default=0)  # One with more readers is tied.
        siblings = [wanted[x] for x in slots if x in wanted and len(users[x]) == fewest]
        if home := _home(node, siblings):
            for value, field in slots.items():
                wanted.setdefault(value, (*home, *levels.get(node, ()), field))
    homes = [(*_scope(x), *levels.get(x, ())) for x in graph.nodes if x.op in _RECURRENT]
    stacks = {home[:-1] for home in homes if home and home[-1].isdigit()}
    wanted |= {x: _in_level(path) for x, path in wanted.items() if path[:-1] in stacks}
    taken = _Taken()
    return {value: taken.claim(path) for value, path in wanted.items()}


def _levels(graph: Graph) -> dict[Node, Path]:
    """Number the recurrent layers that share a scope: one PyTorch module holds a whole stack."""
    stacks = defaultdict(list)
    for node in graph.nodes:
        if node.op in _RECURRENT and node.scope:
            stacks[node.scope].append(node)
    return {
        node: (str(level),)
        for nodes in stacks.values()
        for level, node in enumerate(nodes)
        if len({each.call["recurrence"] for each in nodes}) == len(nodes) > 1
    }


def _in_level(path: Path) -> Path:
    """`weight_hh_l1_reverse` becomes `1.weight_hh_reverse`."""
    parts = re.fullmatch(r"(\w+_[ih]h)_l(\d+)(_reverse|)", path[-1])
    return (*path[:-1], parts[2], parts[1] + parts[3]) if parts else path


def complete_paths(steps: Sequence[Step], wiring: Wiring, paths: dict[Abstract, Path]) -> None:
    """Give a path to each weight that has none, such that the blocks of a run make a list."""
    graph = wiring.graph
    namer = _Namer(wiring, paths)
    namer.name(steps, wiring.weights(steps), ())
    for value in [value for value in graph.weights if value not in paths]:
        paths[value] = namer.taken.claim(_parts(graph.weights[value].name))


class _Namer:
    def __init__(self, wiring: Wiring, paths: dict[Abstract, Path]) -> None:
        self.wiring, self.graph, self.paths = wiring, wiring.graph, paths
        self.taken = _Taken(paths.values())
        self.anonymous = anonymous_weights(self.graph)

    def name(self, steps: Sequence[Step], weights: Sequence[Abstract], home: Path) -> None:
        runs = [step for step in steps if isinstance(step, Run)]
        for run in runs:
            self._name_items(run, (*home, list_title(run, runs)))
        if not (left := {weight for weight in weights if weight not in self.paths}):
            return
        stems = self._stems(left) if home else {}
        nodes = Graph(nodes=list(nodes_in(steps))).all_nodes()
        readers = [node for node in nodes if not left.isdisjoint(_slots(node, self.graph))]
        for node, label in label_layers(readers, steps, left).items():
            for value, field in _slots(node, self.graph).items():
                if value in left and value not in self.paths:
                    path = stems.get(value, (*label, field))
                    self.paths[value] = self.taken.claim((*home, *path))

    def _name_items(self, run: Run, wanted: Path) -> None:
        private = [self.wiring.private_weights([block]) for block in run.blocks]
        known = [[self.paths[x][:-1] for x in own if x in self.paths] for own in private]
        homes = [*map(common_start, known)]
        if any(private) and not all(known):
            title = self.taken.branch(wanted)
            homes = [(*title, str(position)) for position in range(len(homes))]
        for block, weights, home in zip(run.blocks, private, homes, strict=True):
            self.name(block.steps, weights, home)

    def _stems(self, weights: Collection[Abstract]) -> dict[Abstract, Path]:
        """In a list, `w3` and `b3` become `w` and `b`."""
        names = {x: self.graph.weights[x].name for x in weights if x not in self.anonymous}
        stems = {x: re.sub(r"\d+_?", "", name, count=1).strip("_") for x, name in names.items()}
        telling = {stem for stem in stems.values() if re.fullmatch(r"[A-Za-z_]+\d?", stem)}
        return {x: (stem,) for x, stem in stems.items()} if len(telling) == len(weights) else {}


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
    return _scope(node)


def _scope(node: Node) -> Path:
    return tuple(filter(None, map(word, node.scope)))


def _slots(node: Node, graph: Graph) -> dict[Abstract, str]:
    """Return the weights that a node reads, each with the field that it would be."""
    fields = {parameter: field for field, parameter in reversed(dict(node.op.fields).items())}
    usual = "bias" if node.op is ops.add else "weight"
    return {
        x: fields.get(slot.name, usual if graph.weights[x].role == "trained" else "constant")
        for slot, x in node.call.tensors()
        if x in graph.weights
    }


class _Taken:
    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.leaves: set[Path] = {_RESERVED, *paths}
        self.branches = {path[:length] for path in self.leaves for length in range(len(path))}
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

    def branch(self, wanted: Path) -> Path:
        """Return a path under which nothing lies yet."""
        self.leaves.remove(path := self.claim(wanted))
        self.branches.add(path)
        return path
