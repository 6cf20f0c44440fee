"""What a model is, in plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from eshkol_lang.places import TraceStopped
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.containers import full_type
from eshkol_port.model.model import Model


def summarize(model: Model) -> dict[str, Any]:
    """If the source cannot run with its sizes left free, `unknown` says why.

    Outputs and ops are None then. A fault in the source is raised.
    """
    try:
        graph, unknown = model._record(), None
    except TraceStopped as stop:
        graph, unknown = None, stop.message + (f", at {stop.span}" if stop.span else "")
    provenance = model._provenance
    unread, original = graph.unread_weights() if graph else [], provenance.original
    return {
        "original": original and vars(original) | {"path": original.path and str(original.path)},
        "trained_steps": provenance.trained_steps,
        "inputs": {each.name: each.type for each in model._program.inputs},
        "outputs": graph and {name: str(full_type(value)) for name, value in graph.outputs.items()},
        "ops": graph and dict(Counter(node.op.name for node in graph.all_nodes()).most_common()),
        "unknown": unknown,
        "weights": {
            path: {
                "dtype": dtypes.name_of(array.dtype),
                "shape": array.shape,
                "role": model._roles[path],
                "read": path not in unread,
            }
            for path, array in sorted(model._weights.items())
        },
    }
