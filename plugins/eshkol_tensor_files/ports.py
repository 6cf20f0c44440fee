"""Importers and exporters for the files that hold only weights."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.tensors import dtypes
from eshkol_port.files import arrays
from eshkol_port.plugin import Export, Port
from eshkol_port.porting.skeleton import port_weights
from eshkol_tensor_files import codecs

Decoded = TypeVar("Decoded")


def read_eskm(path: Path) -> Port:
    return port_weights(_decoded(path, lambda data: codecs.decode_eskm(data, "surrogateescape")))


def read_eskt(path: Path) -> Port:
    return port_weights([("tensor", _decoded(path, codecs.decode_eskt))])


def read_safetensors(path: Path) -> Port:
    return port_weights([*arrays.read_safetensors(path).items()], arrays.read_metadata(path))


def _decoded(path: Path, decode: Callable[[bytes], Decoded]) -> Decoded:
    try:
        return decode(path.read_bytes())
    except EshkolError as error:
        raise EshkolError(
            "file", f"{path}: {error.message}", hint="save or copy it again"
        ) from None


def write_eskm(export: Export, path: Path) -> None:
    export.refuse_opset("ESKM")
    path.write_bytes(codecs.encode_eskm(_in_float64(export)))


def write_eskt(export: Export, path: Path) -> None:
    export.refuse_opset("ESKT")
    if len(export.weights) != 1:
        message = (
            f"ESKT holds one tensor, and the model has {counted(len(export.weights), 'weight')}"
        )
        raise EshkolError("output", message, hint="write .eskm")
    path.write_bytes(codecs.encode_eskt(_in_float64(export)[0][1]))


def _in_float64(export: Export) -> list[codecs.Entry]:
    entries = export.in_order()
    for name, array in entries:
        is_wide = dtypes.is_integer(array.dtype) and (abs(array.astype(float)) >= 2**53).any()
        if is_wide or dtypes.is_complex(array.dtype):
            message = f"the format has only float64, which cannot hold the weight {name}"
            raise EshkolError("output", message, hint="write .safetensors")
    return [(name, array.astype(np.float64)) for name, array in entries]
