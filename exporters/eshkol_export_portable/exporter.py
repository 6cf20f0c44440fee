"""The folder of a portable export: `model.esk` and `weights.eskm`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_export_portable.source import FIRST_LINE, portable_source
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.graph.graph import Graph
from eshkol_lang.interpreter import Interpreter, read_file
from eshkol_port import registry
from eshkol_port.plugin import Export
from eshkol_tensor_files.codecs import encode_eskm

SOURCE_FILE, WEIGHTS_FILE = "model.esk", "weights.eskm"

# `model-load` gives the empty list for a failure, so the file must hold something.
_NO_WEIGHTS = {"unused": np.zeros(1)}


class PortableExporter:
    description = "a portable export"

    def recognises(self, folder: Path) -> bool:
        try:
            is_ours = (folder / SOURCE_FILE).read_bytes().startswith(FIRST_LINE.encode())
        except OSError:
            return False
        return is_ours and (folder / WEIGHTS_FILE).is_file()

    def write(self, export: Export, folder: Path) -> None:
        export.refuse_opset(self.description)
        text, weights = portable_source(export.record())
        (folder / SOURCE_FILE).write_text(text, encoding="ascii", newline="\n")
        (folder / WEIGHTS_FILE).write_bytes(encode_eskm([*(weights or _NO_WEIGHTS).items()]))

    def reference(self, export: Export, folder: Path) -> Exported:
        return Exported(export.record(), folder)


class Exported:
    """The export, interpreted. Its results get the dtypes and ranks that the graph has."""

    name = "the portable source"

    def __init__(self, graph: Graph, folder: Path) -> None:
        self._graph = graph
        interpreter = Interpreter(registry.installed(), allow=["files"])
        self._module = interpreter.load(read_file(folder / SOURCE_FILE))
        self._weights = self._call("load-weights", str(folder / WEIGHTS_FILE))

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = (np.atleast_1d(inputs[name]).astype(np.float64) for name in self._graph.inputs)
        result = self._call("forward", self._weights, *map(Tensor, arrays))
        results = [result] if isinstance(result, Tensor) else result
        return {
            name: np.asarray(tensor.array if y.ndim else tensor.array[0]).astype(y.dtype)
            for (name, y), tensor in zip(self._graph.outputs.items(), results, strict=True)
        }

    def _call(self, name: str, *arguments: object) -> Any:
        cell = self._module.own[name]
        assert isinstance(cell, Cell)
        try:
            return machine.call(cell.value, *arguments)
        except EshkolError as error:
            raise EshkolError("reference", f"{self.name} fails: {error.message}") from None
