"""The module `onnx/import`: ONNX files as Eshkol procedures."""

from __future__ import annotations

from pathlib import Path

from eshkol_lang import places
from eshkol_lang.data import Record
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library.standard import BuiltinModule
from eshkol_port.model.importing import import_model
from eshkol_port.model.model import Model
from eshkol_port.procedures.models import as_procedure

library = Library()


def _load(path: str) -> Record:
    """The model in an ONNX file, as a record of its `graph` and of its Eshkol `source`."""
    places.before_effect("reading an ONNX file")
    model = import_model(Path(path), format="onnx")
    return Record({"graph": model, "source": model.source})


@library.define("from-onnx-graph")
def _from_graph(graph: Model) -> Procedure:
    """The `graph` of what `load-onnx` gave, as a procedure of its inputs."""
    return as_procedure(graph)


def _import(path: str) -> Procedure:
    """The model in an ONNX file, as a procedure of its inputs. Several outputs come as a record."""
    return as_procedure(_load(path).fields["graph"])


library["load-onnx"] = Restricted("files", Primitive("load-onnx", _load))
library["import-onnx"] = Restricted("files", Primitive("import-onnx", _import))
module = BuiltinModule(values=library)
