"""`quantize`: the steps from a model to its quantised copy."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.narrowing import MODULE
from eshkol_lang.ops.quantization import qdq_conv, qdq_linear
from eshkol_lang.tensors import dtypes
from eshkol_port._arguments import require
from eshkol_port.model.model import Model, require_model
from eshkol_port.model.port import Port
from eshkol_port.quantizing.batches import Data, check_form
from eshkol_port.quantizing.calibration import choose_ranges, unrounded, watch
from eshkol_port.quantizing.encoding import encode_graph
from eshkol_port.quantizing.notes import Note
from eshkol_port.quantizing.plan import Plan, make_plan
from eshkol_port.quantizing.ranges import METHODS, Range
from eshkol_port.quantizing.writing import write_port


def quantize(
    model: Model,
    calibration_data: Data | None = None,
    *,
    dtype: Any = "int8",
    method: str = "minmax",
    per_channel: bool = True,
    exclude: str | Iterable[str] = (),
) -> Model:
    """Return `model` with its matrices, kernels and embedding tables stored in 8 bits.

    With `calibration_data`, the activations that enter those layers are rounded too, over ranges
    that `method` finds: "minmax", "percentile" or "mse". The data is a dict of arrays named as the
    inputs, the path of an .npz file, or an iterable of dicts, which is read once. `exclude` has
    globs of the paths of weights to leave alone. Whatever else stays in floats gets a warning.
    """
    require_model(model)
    require(_is_int8(dtype), "the dtype", "int8", dtype)
    require(method in tuple(METHODS), "the method", f"one of {listing(METHODS)}", method)
    require(isinstance(per_channel, bool), "per_channel", "True or False", per_channel)
    is_several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    globs: list[Any] = list(exclude) if is_several else [exclude]
    require(all(isinstance(x, str) for x in globs), "exclude", "globs of paths", exclude)
    if calibration_data is not None:
        check_form(calibration_data)
    with jax.enable_x64(True):
        draft = _draft(model, globs, per_channel, {})
        notes = list(draft.notes)
        if calibration_data is not None:
            seen = watch(Model(draft.port), draft.watched, calibration_data)
            ranges, remarks = choose_ranges(seen, method)
            if missed := [path for path in draft.layers if path not in seen]:
                reason = "enter a branch, a loop, or a product other than linear and conv"
                remarks.append(unrounded(reason, missed))
            notes += remarks
            draft = _draft(model, globs, per_channel, ranges) if ranges else draft
        elif method != "minmax":
            notes.append(f"{method} is for activations, so without data it changed nothing")
    for text in notes:
        warnings.warn(text, Note, stacklevel=2)
    return Model(replace(draft.port, notes=tuple(notes)))


def _is_int8(dtype: Any) -> bool:
    try:
        # To NumPy, "i8" is eight bytes.
        return dtype in ("int8", "i8") if isinstance(dtype, str) else np.dtype(dtype) == dtypes.I8
    except (TypeError, ValueError):
        return False


@dataclass(frozen=True)
class _Draft:
    """`layers` are the weights that meet an activation, by their paths in the model of floats.

    Where that activation can be rounded, `watched` has the path of the weight's scale in `port`.
    """

    port: Port
    layers: Sequence[str]
    watched: Mapping[str, str]
    notes: Sequence[str]


def _draft(
    model: Model, exclude: Sequence[str], per_channel: bool, ranges: Mapping[str, Range]
) -> _Draft:
    graph, curved = model._record(), model._constraints._declared
    plan = make_plan(graph, exclude, curved)
    if not plan.uses:
        raise _nothing_to_do(graph, plan, exclude)
    scales = encode_graph(graph, plan, ranges, per_channel=per_channel)
    roundable = _scales_of_layers(graph, graph.nodes) - _scales_of_layers(graph, _nested(graph))
    port, paths = write_port(graph, model, plan.uses)
    notes = list(plan.notes)
    if curved:
        notes.append(f"the new source declares no manifold for {listing(curved, 6)}")
    return _Draft(
        port,
        [path for path, uses in plan.uses.items() if not all(use.is_table for use in uses)],
        {path: paths[scale] for path, scale in scales.items() if scale in roundable},
        notes,
    )


def _nested(graph: Graph) -> list[Node]:
    return [node for each in graph.graphs() if each is not graph for node in each.nodes]


def _scales_of_layers(graph: Graph, nodes: Iterable[Node]) -> set[str]:
    scales = (node.call["scale"] for node in nodes if node.op in (qdq_linear, qdq_conv))
    return {graph.weights[scale].name for scale in scales if scale in graph.weights}


def _nothing_to_do(graph: Graph, plan: Plan, exclude: Sequence[str]) -> EshkolError:
    if any(op.module == MODULE for op in graph.ops()):
        hint = "quantise the model of floats that it came from"
        return EshkolError("unsupported", "the model is quantised already", hint=hint)
    message = "no weight of a linear, matmul, conv or embedding is left to quantise"
    reasons = [*plan.notes, *([f"excluded: {listing(exclude)}"] if exclude else [])]
    return EshkolError("unsupported", "\n  ".join([message, *reasons]))
