"""`import_model`: from a file, an address or a Python object to a `Model`."""

from __future__ import annotations

import gc
import inspect
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port._arguments import as_path
from eshkol_port.files import identify
from eshkol_port.files.fetching import fetch
from eshkol_port.model.model import Model, StrPath
from eshkol_port.model.port import Original


def import_model(
    path: StrPath,
    *,
    format: str | None = None,
    exact: bool = False,
    dequantize: bool = False,
    ops: StrPath | None = None,
) -> Model:
    """Port the model in a file. Its `format` is told from its content unless you name it.

    With `exact`, the port has the mathematics where the original has an arithmetic of its own.
    With `dequantize`, it has floats where the original is quantised, and so it can be trained.
    `ops` is a file of Eshkol that defines operators which the importer lacks.
    """
    importers = registry.installed().all("importer")
    fetched = fetch("the model", path, suffixes=[x for each in importers for x in each.suffixes])
    path = fetched.path
    importer = identify.importer_for(path, registry.installed(), format)
    switches, read = {"exact": exact, "dequantize": dequantize}, importer.load()
    turned_on = tuple(name for name, is_on in switches.items() if is_on)
    options: dict[str, Any] = dict.fromkeys(turned_on, True)
    options |= {} if ops is None else {"ops": as_path("the file of ops", ops)}
    if unknown := options.keys() - inspect.signature(read).parameters.keys():
        raise EshkolError("usage", f"the format {importer.name} has no option --{listing(unknown)}")
    with jax.enable_x64(True):
        port = read(path, **options)
        port = replace(port, weights=(weights := dict(port.weights)))
        _store_in_order(weights)
    # Only the folder is resolved: in a hub's cache, the file is a link to a nameless blob.
    original = replace(
        port.provenance.original or Original(importer.name),
        path=path.parent.resolve() / path.name,
        sha256=identify.sha256(path),
        options=turned_on,
    )
    metadata = {**port.provenance.metadata, **fetched.metadata}
    provenance = replace(port.provenance, original=original, metadata=metadata)
    return Model(replace(port, provenance=provenance, notes=(*fetched.notes, *port.notes)))


def _store_in_order(weights: dict[str, Any]) -> None:
    """Transposed weights are copied one by one, so that each frees what it was a view of."""
    paths = [
        p for p, x in weights.items() if isinstance(x, np.ndarray) and not x.flags.c_contiguous
    ]
    if paths:
        gc.collect()  # The importer's graph holds them too.
    for path in filter(lambda path: dtypes.is_float(weights[path].dtype), paths):
        weights[path] = jax.device_put(weights[path]).block_until_ready()
