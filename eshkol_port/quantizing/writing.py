"""A model's changed graph as a new model, which the outside knows by the same names."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from eshkol_lang.graph.graph import Graph
from eshkol_port.model.model import Model
from eshkol_port.model.port import Original, Outside, Port
from eshkol_port.porting.pipeline import port_graph


def write_port(graph: Graph, model: Model, encoded: Collection[str]) -> tuple[Port, dict[str, str]]:
    """Return the port, and the path that it has for each of the graph's weights.

    It names no original, since it is not meant to match one. The `encoded` weights go by their
    paths and keep our axes, so that an export decodes each straight from its initializer.
    """
    old = model._provenance
    port = port_graph(graph, "quantized", Original(""), old.metadata)
    new = port.provenance
    sources = {path: new.outside(path) for path in port.weights}
    weights = {
        path: _through(source, old.outside(source.name))
        for path, source in sources.items()
        if source.name not in encoded
    }
    provenance = replace(
        new,
        original=None,
        sizes={inside: old.sizes.get(name, name) for inside, name in new.sizes.items()},
        weights={path: each for path, each in weights.items() if each != Outside(path)},
        trained_steps=old.trained_steps,
        largest_sizes={
            inside: old.largest_sizes[name]
            for inside, name in new.sizes.items()
            if name in old.largest_sizes
        },
    )
    return replace(port, provenance=provenance), {x.name: path for path, x in sources.items()}


def _through(last: Outside, first: Outside) -> Outside:
    if not (first.axes and last.axes):
        return Outside(first.name, first.axes or last.axes)
    axes = tuple(first.axes[axis] for axis in last.axes)
    return Outside(first.name, None if list(axes) == sorted(axes) else axes)
