"""From an importer's graph to a port. Each pass keeps the graph's values."""

from __future__ import annotations

from collections.abc import Mapping

from eshkol_lang.graph.graph import Graph
from eshkol_lang.syntax.layout import lay_out
from eshkol_lang.tensors.op import XLA
from eshkol_lang.tensors.sizes import Size, Variable
from eshkol_port import registry
from eshkol_port.model.port import SOURCE_FILE, Original, Outside, Port, Provenance
from eshkol_port.porting.blocks import find_blocks
from eshkol_port.porting.composites import recognise_composites
from eshkol_port.porting.functions import Surroundings
from eshkol_port.porting.guards import guard_angles, guard_branches
from eshkol_port.porting.module import ModuleWriter
from eshkol_port.porting.names import Namespace, kebab, word
from eshkol_port.porting.weights import absorb_transposes, choose_paths

_BLOCK_DEPTHS = (1, 2)


def port_graph(graph: Graph, title: str, original: Original, metadata: Mapping[str, str]) -> Port:
    """Return `graph` as source and weights. The graph is changed on the way."""
    graph.remove_dead_nodes()
    absorb_transposes(graph)
    for each in graph.graphs():
        recognise_composites(each)
        guard_branches(each)
        guard_angles(each)
    paths = choose_paths(graph)
    namespace, fields = Namespace(op.name for op in graph.ops() if op.module != XLA), Namespace()
    inputs = {namespace.claim(outside, "input"): outside for outside in graph.inputs}
    sizes = {
        size: namespace.claim(outside, "size") for size, outside in _named_sizes(graph).items()
    }
    outputs = {fields.claim(outside, "output"): outside for outside in graph.outputs}
    around = Surroundings(graph, paths, sizes)
    title = Namespace(around.reserved).claim(kebab(title), "model", "-")
    drafts = (
        lay_out(
            ModuleWriter(graph, around, inputs, outputs).write(title, find_blocks(graph, depth))
        )
        for depth in _BLOCK_DEPTHS
    )
    source = min(drafts, key=lambda text: text.count("\n")) + "\n"
    weights = {".".join(paths[value]): weight for value, weight in graph.weights.items()}
    modules = registry.installed().all("module")
    provenance = Provenance(
        original,
        plugins=tuple(sorted({e.plugin for e in modules if e.name in around.modules})),
        inputs=inputs,
        outputs=outputs,
        sizes={sizes[size]: outside for size, outside in _named_sizes(graph).items()},
        weights={
            path: Outside(weight.name, weight.axes)
            for path, weight in weights.items()
            if weight.name != path or weight.axes
        },
        metadata=metadata,
    )
    return Port(
        {SOURCE_FILE: source}, {p: weight.array for p, weight in weights.items()}, provenance
    )


def _named_sizes(graph: Graph) -> dict[Size, str]:
    free = (
        size for value in graph.inputs.values() for size in value.shape if isinstance(size, Size)
    )
    return {
        size: size.factor.name
        for size in free
        if isinstance(size.factor, Variable) and word(size.factor.name)
    }
