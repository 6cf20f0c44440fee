"""From a Flax module or a JAX function to a port."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_import_jax import attention, idioms, layouts, weights
from eshkol_import_jax.tracing import Trace, freest_trace
from eshkol_import_jax.translation import Translation
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import recording
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_port.model.port import Original, Port
from eshkol_port.porting.free_axes import Axis, Samples, Traced, port_freely
from eshkol_port.porting.names import kebab
from eshkol_port.porting.pipeline import DISTINCT_WEIGHTS, port_graph
from eshkol_port.rewriting import rewrite
from eshkol_references.jax_models import JaxModel, open_model
from eshkol_references.samples import named_samples


def import_object(thing: Any, *, inputs: Any = None) -> Port:
    if isinstance(thing, Path):
        hint = "name the object in Python, as FILE.py:NAME"
        raise EshkolError("usage", f"the format jax reads no file, such as {thing}", hint=hint)
    model = open_model(thing, "import")
    given = named_samples(inputs, model.name, model.like, model.skipped).items()
    samples = {name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for name, x in given}
    return port_freely(thing, samples, partial(_port, model, samples))


def _port(model: JaxModel, samples: Samples, groups: list[list[Axis]]) -> Traced:
    trace, reasons = freest_trace(model, samples, groups)
    with jax.enable_x64(True):
        graph, outside, notes = _graph(model, trace)
        rewrite(graph)
        for table in (idioms.RULES, attention.RULES, layouts.RULES):
            rewrite(graph, table)
        title = kebab(model.title) or "model"
        port = port_graph(graph, title, Original("jax"), {DISTINCT_WEIGHTS: "yes"})
    provenance = replace(
        port.provenance, weights=weights.provenance(port, outside), largest_sizes=trace.limits
    )
    return Traced(replace(port, provenance=provenance, notes=notes), trace.free, reasons)


def _graph(model: JaxModel, trace: Trace) -> tuple[Graph, dict[str, str], tuple[str, ...]]:
    """Return the graph, the original's name for each of its weights, and notes."""
    graph = Graph(inputs={name: Abstract(x.dtype, x.shape) for name, x in trace.inputs.items()})
    stored, outside = weights.store(model, trace.leaves, graph)
    translation = Translation(trace.symbols, graph, model.name)
    with recording(graph) as recorder:
        given = [_within_limits(x, trace) for x in graph.inputs.values()]
        results = translation.run(trace.jaxpr, [*stored, *given])
        graph.outputs = dict(zip(trace.outputs, recorder.checked(results), strict=True))
    weights.forget_unused_constants(graph)
    notes = list(translation.notes)
    if written := sorted(model.written):
        notes.append(f"the module assigns to {listing(written)}, but the port never changes that")
    return graph, outside, tuple(notes)


def _within_limits(x: Abstract, trace: Trace) -> Abstract:
    """The trace may have taken a branch that holds only within them."""
    for size in dict.fromkeys(x.shape):
        if most := trace.limits.get(str(size)):
            is_within = ops.less_equal(literal(np.array(size, object), dtypes.I64), most)
            x = ops.ensure(x, is_within, f"{size} is over {most}")
    return x
