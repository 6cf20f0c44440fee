"""From an importer's graph to a port. Each pass keeps the graph's values."""

from __future__ import annotations

from collections.abc import Mapping

from eshkol_lang.graph.graph import Graph
from eshkol_lang.syntax.layout import lay_out
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port import registry
from eshkol_port.model.port import SOURCE_FILE, Original, Outside, Port, Provenance
from eshkol_port.porting.module import ModuleWriter
from eshkol_port.porting.parts import cut_parts
from eshkol_port.porting.paths import complete_paths, given_paths
from eshkol_port.porting.repeats import fold_repeats
from eshkol_port.porting.steps import Block, Path, Wiring
from eshkol_port.porting.weights import (
    absorb_transposes,
    count_out_positions,
    tie_copies_of_one_module,
    tie_transposed_copies,
)
from eshkol_port.rewriting import rewrite
from eshkol_port.rewriting.guards import guard_angles, guard_branches

DISTINCT_WEIGHTS = "eshkol_port.distinct_weights"
"""A key of metadata. No stored tensor of such a model is an exporter's copy of another."""


def port_graph(graph: Graph, title: str, original: Original, metadata: Mapping[str, str]) -> Port:
    """Return `graph` as source and weights. The graph is changed on the way."""
    _simplify(graph, may_hold_copies=DISTINCT_WEIGHTS not in metadata)
    wiring, paths = Wiring(graph), given_paths(graph)
    writer = ModuleWriter(_outline(wiring, paths), wiring, paths)
    source = lay_out(writer.write(title)) + "\n"
    weights = {".".join(paths[value]): weight for value, weight in graph.weights.items()}
    modules = registry.installed().all("module")
    provenance = Provenance(
        original,
        plugins=tuple(sorted({e.plugin for e in modules if e.name in writer.modules})),
        inputs=writer.interface.inputs,
        outputs=writer.interface.outputs,
        sizes=writer.interface.sizes,
        weights={
            path: Outside(weight.name, weight.axes)
            for path, weight in weights.items()
            if weight.name != path or weight.axes
        },
        metadata={key: text for key, text in metadata.items() if key != DISTINCT_WEIGHTS},
    )
    return Port(
        {SOURCE_FILE: source}, {p: weight.array for p, weight in weights.items()}, provenance
    )


def _simplify(graph: Graph, *, may_hold_copies: bool) -> None:
    graph.remove_dead_nodes()
    unread = set(graph.unread_weights())
    count_out_positions(graph)
    if may_hold_copies:
        tie_copies_of_one_module(graph)
        tie_transposed_copies(graph)
    absorb_transposes(graph)
    rewrite(graph)
    for each in graph.graphs():
        guard_branches(each)
        guard_angles(each)
    users = graph.users()
    for value, weight in list(graph.weights.items()):
        if weight.role == "constant" and not users[value] and weight.name not in unread:
            del graph.weights[value]  # It was a mask that an op now makes for itself.


def _outline(wiring: Wiring, paths: dict[Abstract, Path]) -> Block:
    """Return the whole graph as a block of blocks, having given each weight a path."""
    graph = wiring.graph
    steps = fold_repeats(wiring.nodes, wiring.outputs, wiring, paths)
    complete_paths(steps, wiring, paths)
    result, *extras = wiring.outputs or graph.outputs.values()
    weights = list(graph.weights)
    body = Block(steps, [*graph.inputs.values()], result, extras, weights, owns=set(weights))  # type: ignore[arg-type]
    cut_parts(body, wiring, paths)
    return body
