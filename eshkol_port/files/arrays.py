"""Named arrays in `.npz` and safetensors files. Nothing is ever unpickled."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType
from eshkol_port.files.identify import head_of, impostor

_SAVE_HINT = "save it with numpy.savez(path, name=array, …)"
_METADATA = "__metadata__"


def read_npz(path: Path) -> dict[str, np.ndarray]:
    head = head_of(path)
    if head.startswith(b"\x93NUMPY"):
        raise EshkolError("file", f"{path} holds one array, without a name", hint=_SAVE_HINT)
    if not head.startswith(b"PK"):
        error = impostor(path, head)
        message = error.message if error else f"{path} is not an .npz file"
        raise EshkolError("file", message, hint=_SAVE_HINT)
    name = None
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                native = array.dtype.newbyteorder("=")
                arrays[name.removesuffix(".npy")] = array.astype(native, copy=False)
            return arrays
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise EshkolError("file", f"{path} is damaged or cut short", hint="save it again") from None
    except (ValueError, MemoryError, RuntimeError) as error:
        raise EshkolError(
            "file",
            f"{name} in {path} is not an array of numbers: {error}",
            hint=f"pad rows to one length, and {_SAVE_HINT}",
        ) from None


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` under any names. The format has no bfloat16, so that becomes float32."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            array = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    head = head_of(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        if head[8:9] != b"{" and (known := impostor(path, head)):
            raise known from None
        raise EshkolError("file", f"{path} is damaged or cut short: {error}") from None


def read_metadata(path: Path) -> dict[str, str]:
    """Return what a safetensors file says of itself, without reading its tensors."""
    with _opened(path) as file:
        return dict(file.metadata() or {})


def read_types(path: Path) -> dict[str, TensorType]:
    """Return the type of each tensor in a safetensors file, without reading the tensors."""
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        found = {name: (x.get_dtype().lower(), tuple(x.get_shape())) for name, x in slices.items()}
    for name, (dtype, _) in found.items():
        if dtype not in dtypes.BY_NAME:
            raise EshkolError("unsupported", f"{name} in {path} has the unsupported dtype {dtype}")
    return {
        name: TensorType(dtypes.BY_NAME[dtype], shape) for name, (dtype, shape) in found.items()
    }


def write_safetensors(
    path: Path, arrays: Mapping[str, Any], metadata: dict[str, str] | None = None
) -> None:
    if _METADATA in arrays:
        message = f"a weight is named {_METADATA}, which safetensors keeps for itself"
        raise EshkolError("weights", message, hint="rename it where it was defined")
    if odd := [name for name in arrays if name.encode(errors="replace").decode() != name]:
        message = f"the name {odd[0]!r} is not UTF-8, which safetensors needs"
        raise EshkolError("weights", message, hint="write .eskm")
    # The library writes an array's memory as it lies, which scrambles a transposed view.
    in_order = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(in_order, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # The library makes files that only their owner can read.
