"""What is known of a model's weights, apart from any checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port.checkpoints.likeness import Order
from eshkol_port.files import identify
from eshkol_port.model.model import Model
from eshkol_port.porting.paths import made_up


class Evidence:
    """`weights` have any adapters merged.

    The source made those that are `new`. The original had no name for the `anonymous`: its exporter
    computed them, most often by transposing.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.weights = {path: np.asarray(x) for path, x in model._merged()._weights.items()}
        self.new = {each.path for each in model._program.declarations if each.init is not None}
        self._outside = model._provenance.outside
        nameless = made_up({self._outside(p).name: x.ndim for p, x in self.weights.items()})
        self.anonymous = {path for path in self.weights if self._outside(path).name in nameless}

    def names(self, path: str) -> list[str]:
        return [path] if path in self.anonymous else [self._outside(path).name, path]

    def recorded_order(self, path: str) -> Order | None:
        """Return the order of axes in which the original held a weight under its own name."""
        if self._model._provenance.original is None or path in self.new | self.anonymous:
            return None
        axes = self._outside(path).axes or range(self.weights[path].ndim)
        return tuple(map(int, np.argsort(axes)))

    def kind(self, path: str) -> Any:
        """Weights of one kind came here in one way, and are read in one way."""
        origin = path in self.new, path in self.anonymous, self._outside(path).axes
        return origin, self.weights[path].ndim, self._readers.get(path, path)

    def is_tied(self, path: str) -> bool:
        """Return whether it is a table of embeddings that is also read as a matrix."""
        readers = self._readers.get(path, frozenset())
        return ops.gather in readers and len(readers) > 1

    def is_layer_matrix(self, path: str) -> bool:
        return self._readers.get(path) == {(ops.matmul, 1)}

    def is_setting(self, path: str) -> bool:
        """Return whether it is a mask or an index, and neither numbers nor their codes."""
        dtype = self.weights[path].dtype
        return not dtypes.is_float(dtype) and (dtype.itemsize > 1 or dtype == dtypes.BOOL)

    def is_constant(self, path: str) -> bool:
        return self._model._plain_roles[path] == "constant"

    def values(self, path: str) -> Iterator[np.ndarray]:
        """Yield a weight as it is, and then, which is slow, as it was when it was imported."""
        yield self.weights[path]
        if (before := self.imported(path)) is not None:
            yield before

    def imported(self, path: str) -> np.ndarray | None:
        before = None if path in self.new else self._imported.get(path)
        fits = before is not None and before.shape == self.weights[path].shape
        return np.asarray(before) if fits else None

    @cached_property
    def _imported(self) -> Mapping[str, Any]:
        """A folder names its own original. So an importer that may unpickle it is not asked."""
        original = self._model._provenance.original
        if original is None or original.path is None or not original.path.is_file():
            return {}
        try:
            importer = registry.installed().find("importer", original.format)
            if importer.accepts or identify.sha256(original.path) != original.sha256:
                return {}
            read = importer.load()
            taken = inspect.signature(read).parameters.keys() & original.options
            with jax.enable_x64(True):
                port = read(original.path, **dict.fromkeys(taken, True))
        except (EshkolError, OSError):
            return {}
        now = port.provenance.original or original
        return port.weights if now.data_sha256 == original.data_sha256 else {}

    @cached_property
    def _readers(self) -> dict[str, frozenset[Any]]:
        """The ops that read each weight, past any cast. A product is one, with a bias or not."""
        if (graph := self._model._graph) is None:
            return {}
        users = graph.users()

        def readers(value: Any) -> Iterator[Any]:
            for node in filter(None, users[value]):
                if node.op is ops.cast:
                    yield from readers(node.result)
                elif node.op in (ops.linear, ops.matmul):
                    yield ops.matmul, node.operands.index(value)
                else:
                    yield node.op

        return {w.name: frozenset(readers(x)) for x, w in graph.weights.items() if users[x]}
