"""`import_model`: from a file, an address or a Python object to a `Model`."""

from __future__ import annotations

import gc
import inspect
import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port._arguments import as_path, require
from eshkol_port.files import identify
from eshkol_port.files.fetching import fetch
from eshkol_port.model import folder
from eshkol_port.model.model import Model, StrPath, warn
from eshkol_port.model.port import Original, Port
from eshkol_port.protocols import Fetched
from eshkol_port.registry import Entry
from eshkol_port.verification import python_files


def import_model(
    path: Any,
    *,
    inputs: Any = None,
    format: str | None = None,
    exact: bool = False,
    dequantize: bool = False,
    ops: StrPath | None = None,
) -> Model:
    """Port the model in a file, or a Python object. Its `format` is told unless you name it.

    An object, which `"file.py:name"` may stand for, is traced on sample `inputs`: a dict of arrays
    by name, or a tuple. With `exact`, the port has the mathematics where the original has an
    arithmetic of its own. With `dequantize`, it has floats where the original is quantised, and so
    it can be trained. `ops` is a file of Eshkol that defines operators which the importer lacks.
    The model's `notes` say how it may differ from the original; for an object, so does a warning.
    """
    switches = {"exact": exact, "dequantize": dequantize}
    options: dict[str, Any] = {name: True for name, is_on in switches.items() if is_on}
    options |= {} if ops is None else {"ops": as_path("the file of ops", ops)}
    options |= {} if inputs is None else {"inputs": inputs}
    if not isinstance(path, str | os.PathLike):
        warn([*(model := _of_object(path, format, options)).notes])
        return model
    plugins = registry.installed()
    may_run = format is None or may_hold_code(plugins.find("importer", format))
    if may_run and python_files.is_named_by(path):
        return _of_object(python_files.load(path, "import"), format, options)
    # A fetcher that chooses among a stranger's files must not choose one that runs code.
    importers = [x for x in plugins.all("importer") if not may_hold_code(x)]
    fetched = fetch("the model", path, suffixes=[x for each in importers for x in each.suffixes])
    if folder.is_model_folder(fetched.path):
        return _of_folder(fetched, [*options, *["from"] * bool(format)])
    return _of_file(fetched, format, options)


def may_hold_code(reader: Entry) -> bool:
    """What takes Python objects gets them from its files by unpickling, or the like."""
    return reader.accepts is not None


def _of_object(thing: Any, format: str | None, options: dict[str, Any]) -> Model:
    """The importer runs under the caller's x64 setting, on which a JAX function depends."""
    plugins = registry.installed()
    taker = plugins.find("importer", format) if format else plugins.for_object("importer", thing)
    wanted = f"one that the format {format} takes" if format else "a path, a module or a function"
    require(taker and taker.accepts and taker.accepts(thing), "the model", wanted, thing)
    assert taker
    return Model(_read(taker, thing, options))


def _of_file(fetched: Fetched, format: str | None, options: dict[str, Any]) -> Model:
    path = fetched.path
    importer = identify.importer_for(path, registry.installed(), format)
    with jax.enable_x64(True):
        port = _read(importer, path, options)
    # Only the folder is resolved: in a hub's cache, the file is a link to a nameless blob.
    original = replace(
        port.provenance.original or Original(importer.name),
        path=path.parent.resolve() / path.name,
        sha256=identify.sha256(path),
        options=tuple(name for name, value in options.items() if value is True),
    )
    port = replace(port, provenance=replace(port.provenance, original=original))
    return Model(_as_fetched(port, fetched))


def _of_folder(fetched: Fetched, options: list[str]) -> Model:
    if options:
        message = f"{fetched.path} is a port already, so --{options[0]} does not apply to it"
        raise EshkolError("usage", message)
    return Model(_as_fetched(folder.read_folder(fetched.path), fetched), fetched.path)


def _as_fetched(port: Port, fetched: Fetched) -> Port:
    provenance = replace(port.provenance, metadata={**port.provenance.metadata, **fetched.metadata})
    return replace(port, provenance=provenance, notes=(*fetched.notes, *port.notes))


def _read(importer: Entry, source: Any, options: dict[str, Any]) -> Port:
    read = importer.load()
    if unknown := options.keys() - inspect.signature(read).parameters.keys():
        raise EshkolError("usage", f"the format {importer.name} has no option --{listing(unknown)}")
    port = read(source, **options)
    port = replace(port, weights=(weights := dict(port.weights)))
    with jax.enable_x64(True):
        _store_in_order(weights)
    return port


def _store_in_order(weights: dict[str, Any]) -> None:
    """Transposed weights are copied one by one, so that each frees what it was a view of."""
    paths = [
        p for p, x in weights.items() if isinstance(x, np.ndarray) and not x.flags.c_contiguous
    ]
    if paths:
        gc.collect()  # The importer's graph holds them too.
    for path in filter(lambda path: dtypes.is_float(weights[path].dtype), paths):
        weights[path] = jax.device_put(weights[path]).block_until_ready()
