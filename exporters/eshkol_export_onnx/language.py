"""The module `onnx/export`: Eshkol procedures as ONNX files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eshkol_export_onnx import exporter
from eshkol_lang import places
from eshkol_lang.data import Record
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library.standard import BuiltinModule
from eshkol_port.files import output
from eshkol_port.plugin import Export
from eshkol_port.procedures.exporting import export_of

library = Library()


@dataclass(frozen=True, eq=False)
class Draft:
    """An ONNX graph or model that has not been written yet."""

    export: Export
    producer: str = exporter.PRODUCER

    def __str__(self) -> str:
        return "#<onnx>"


def _draft(procedure: Procedure, samples: Sequence[Any], opset: int | None = None) -> Draft:
    places.before_effect("exporting")
    return Draft(export_of(procedure, samples, opset))


@library.define("to-onnx-graph")
def _to_graph(traced: Record) -> Draft:
    """The ONNX graph of what `trace` recorded, with its sizes free where they can be."""
    if not isinstance(traced.fields.get("procedure"), Procedure):
        raise EshkolError("wrong-type", "to-onnx-graph needs the result of (trace f sample …)")
    return _draft(traced.fields["procedure"], list(traced.fields["inputs"]))


@library.define("make-onnx-model")
def _make_model(
    graph: Draft, *, opset_version: int | None = None, producer_name: str = exporter.PRODUCER
) -> Draft:
    """The ONNX model of `graph`."""
    return Draft(replace(graph.export, opset=opset_version), producer_name)


def _save(model: Draft, path: str) -> None:
    """Write the ONNX `model` to `path`, in place of any file there."""
    places.before_effect("save-onnx")
    with output.new_file(Path(path), force=True) as draft:
        exporter.write(model.export, draft, model.producer)


def _export(f: Procedure, path: str, *samples: Any, opset: int | None = None) -> None:
    """Write `f`, for arguments like `samples`, to the ONNX file `path`, in place of any there."""
    _save(_draft(f, samples, opset), path)


library["save-onnx"] = Restricted("files", Primitive("save-onnx", _save))
library["export-onnx"] = Restricted("files", Primitive("export-onnx", _export))
module = BuiltinModule(values=library)
