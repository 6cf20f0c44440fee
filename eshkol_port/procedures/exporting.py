"""A procedure written by hand, recorded for an exporter.

A tensor argument is an input. A record or list of tensors is weights, named by their paths.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang import places
from eshkol_lang.data import List, Record, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import code_of
from eshkol_lang.graph.control import as_one_value
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.graph.recorder import recording
from eshkol_lang.signatures.patterns import TensorPattern
from eshkol_lang.syntax.forms import Name
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import is_capped
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of
from eshkol_lang.transforms.points import is_numeric
from eshkol_port.model.export import Export
from eshkol_port.model.port import Provenance
from eshkol_port.procedures.models import model_of

Axes = dict[str, list[int | str]]
"""For each input and axis, its fixed size or the name of a free one."""


def export_of(procedure: Procedure, samples: Sequence[Any], opset: int | None) -> Export:
    """Return what an exporter needs of `procedure`, for arguments like `samples`."""
    if model := model_of(procedure):
        return model._as_export(opset)
    call = _Call.of(procedure, samples)
    graph = call.record_freely()
    weights = {weight.name: weight.array for weight in graph.weights.values()}
    return Export(weights, Provenance(), lambda: graph, opset)


@dataclass
class _Call:
    procedure: Procedure
    samples: dict[str, Any]
    patterns: dict[str, TensorPattern]

    @staticmethod
    def of(procedure: Procedure, samples: Sequence[Any]) -> _Call:
        code = code_of(procedure)
        required = code.required if code else ()
        patterns = code.signature.tensors() if code and code.signature else {}
        if len(required) > 1 and len(samples) == 1 and isinstance(samples[0], List):
            samples = list(samples[0])
        samples = [
            *samples,
            *(_sample(name, patterns.get(name)) for name in required[len(samples) :]),
        ]
        names = [*required, *(f"input_{n}" for n in range(len(required), len(samples)))]
        return _Call(procedure, dict(zip(names, samples, strict=True)), patterns)

    def record_freely(self) -> Graph:
        """Keep the sizes that the signature names free, and any other that the code allows."""
        axes: Axes = {}
        undeclared: dict[tuple[int, int], list[str]] = {}
        for name, sample in self.samples.items():
            if isinstance(sample, Tensor):
                axes[name] = list(shape := sample.array.shape)
                pattern = self.patterns.get(name)
                extents = pattern.extents(len(shape)) if pattern else [None] * len(shape)
                for axis, (extent, size) in enumerate(zip(extents, shape, strict=False)):
                    if isinstance(extent, Name):
                        axes[name][axis] = extent.text
                    elif extent is None:
                        undeclared.setdefault((axis, size), []).append(name)
        graph = self._record(axes)
        for (axis, _), names in undeclared.items():
            freer = {name: list(shape) for name, shape in axes.items()}
            for name in names:
                freer[name][axis] = f"{names[0]}_{axis}"
            try:
                attempt = self._record(freer)
            except EshkolError:
                continue
            if _constraints(attempt) <= _constraints(graph):
                axes, graph = freer, attempt
        return graph

    def _record(self, axes: Axes) -> Graph:
        graph, free = Graph(), dict[str, sizes.Size]()
        for name, shape in axes.items():
            dims = (
                free.setdefault(n, sizes.variable(n)) if isinstance(n, str) else n for n in shape
            )
            graph.inputs[name] = Abstract(self.samples[name].array.dtype, tuple(dims))
        with places.tracing("exported"), recording(graph) as recorder:
            arguments = [
                Tensor(graph.inputs[name]) if name in axes else _as_weights(sample, name, graph)
                for name, sample in self.samples.items()
            ]
            result = machine.call(self.procedure, *arguments)
            leaves = trees.named_leaves(result, "" if isinstance(result, Record) else "output")
            arrays = {name: array_of(leaf) for name, leaf in leaves if is_numeric(leaf)}
            values = recorder.checked([as_one_value(array) for array in arrays.values()])
        if not arrays:
            raise EshkolError("model", f"there is no tensor to export in {mention(result)}")
        taken = {*graph.inputs, *(weight.name for weight in graph.weights.values())}
        names = (f"output.{name}" if name in taken else name for name in arrays)
        graph.outputs = dict(zip(names, values, strict=True))
        graph.remove_dead_nodes()
        return graph


def _sample(name: str, pattern: TensorPattern | None) -> Tensor:
    if not pattern or not pattern.dtype or pattern.shape is None or ... in pattern.shape:
        hint = "pass a sample of it, or annotate it, as in [x : (Tensor f32 [batch 10])]"
        raise EshkolError("arity", f"exporting needs the dtype and shape of {name}", hint=hint)
    shape = [extent if isinstance(extent, int) else 1 for extent in pattern.shape]
    return Tensor(np.broadcast_to(np.zeros((), pattern.dtype), shape))


def _as_weights(tree: Any, name: str, graph: Graph) -> Any:
    def stored(path: str, tensor: Tensor) -> Tensor:
        abstract = Abstract(tensor.array.dtype, tensor.array.shape)
        graph.weights[abstract] = Weight(path, tensor.array, "trained")
        return Tensor(abstract)

    tensors = [
        stored(path, x) for path, x in trees.named_leaves(tree, name) if isinstance(x, Tensor)
    ]
    return trees.refill(tree, lambda leaf: isinstance(leaf, Tensor), tensors)


def _constraints(graph: Graph) -> set[str]:
    """Return what the ops require of the free sizes, other than that they stay within a table."""
    return {
        str(pair) for pair in graph.equations if not (is_capped(*pair) or is_capped(*pair[::-1]))
    }
