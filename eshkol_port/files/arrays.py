"""Named arrays in safetensors files."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType, is_possible
from eshkol_port.files import aligned, packing
from eshkol_port.files.identify import head_of, impostor

_METADATA = "__metadata__"
_PACKED = "eshkol.packed"
_FLOAT8 = {
    "F8_E4M3": dtypes.F8,
    "F8_E4M3FNUZ": dtypes.BY_NAME["f8e4m3fnuz"],
    "F8_E5M2": dtypes.BY_NAME["f8e5m2"],
    "F8_E5M2FNUZ": dtypes.BY_NAME["f8e5m2fnuz"],
    "F8_E8M0": dtypes.E8M0,
}
_LACKING = dtypes.BY_NAME["c128"], dtypes.STRING


def bytes_of(array: Any) -> memoryview:
    """Return the elements in order, without a copy if they lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The library checks the header. Its own reading would hold each tensor twice."""
    types, arrays = read_types(path), {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        origin = file.tell()
    for name, each in types.items():
        start, end = header[name]["data_offsets"]
        data = aligned.read(path, origin + start, end - start)
        arrays[name] = packing.from_bytes(data, each.dtype, each.shape)  # type: ignore[arg-type]
    return arrays


def _packed_types(file: Any, path: Path) -> dict[str, Any]:
    """Return the true types of the tensors that are stored as vectors of bytes."""
    try:
        found = {
            name: TensorType(dtypes.BY_NAME[dtype], tuple(map(operator.index, shape)))
            for name, (dtype, shape) in json.loads(
                (file.metadata() or {}).get(_PACKED, "{}")
            ).items()
        }
        if all(_is_packed_as(file.get_slice(name), each) for name, each in found.items()):
            return found
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise EshkolError("file", f"{path} is damaged: its metadata {_PACKED} does not fit its tensors")


def _is_packed_as(stored: Any, claimed: Any) -> bool:
    if not packing.is_packed(claimed.dtype) or min(claimed.shape, default=0) < 0:
        return False
    count = packing.byte_count(claimed.dtype, claimed.shape)
    return stored.get_dtype() == "U8" and stored.get_shape() == [count]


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
        return {key: text for key, text in (file.metadata() or {}).items() if key != _PACKED}


def read_types(path: Path) -> dict[str, TensorType]:
    """Return the type of each tensor in a safetensors file, without reading the tensors."""
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        found = {name: (x.get_dtype().lower(), tuple(x.get_shape())) for name, x in slices.items()}
        packed = _packed_types(file, path)
    known = dtypes.BY_NAME | {code.lower(): dtype for code, dtype in _FLOAT8.items()}
    for name, (dtype, _) in found.items():
        if dtype not in known:
            raise EshkolError("unsupported", f"{name} in {path} has the unsupported dtype {dtype}")
    types = {name: TensorType(known[code], shape) for name, (code, shape) in found.items()} | packed
    for name, each in types.items():
        if not is_possible(each):
            raise EshkolError("file", f"{path} is damaged: {name} is said to be {str(each)[:80]}")
    return types


def write_safetensors(
    path: Path, arrays: Mapping[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Elements of under 8 bits are packed in bytes, and the metadata gives their true type."""
    if _METADATA in arrays:
        message = f"a weight is named {_METADATA}, which safetensors keeps for itself"
        raise EshkolError("weights", message, hint="rename it where it was defined")
    if odd := [name for name in arrays if _as_utf8(name) != name]:
        message = f"the name {odd[0]!r} is not UTF-8, which safetensors needs"
        raise EshkolError("weights", message, hint="write .eskm")
    # The library writes an array's memory as it lies, which scrambles a transposed view.
    in_order = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name, array in in_order.items():
        if array.dtype in _LACKING:
            message = f"{name} is {dtypes.name_of(array.dtype)}, which safetensors cannot hold"
            raise EshkolError("unsupported", message)
    metadata = metadata and {_as_utf8(key): _as_utf8(text) for key, text in metadata.items()}
    if packed := {name: x for name, x in in_order.items() if packing.is_packed(x.dtype)}:
        in_order |= {name: packing.to_bytes(x) for name, x in packed.items()}
        types = {name: [dtypes.name_of(x.dtype), x.shape] for name, x in packed.items()}
        metadata = {**(metadata or {}), _PACKED: json.dumps(types)}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(in_order, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # The library makes files that only their owner can read.


def _as_utf8(text: str) -> str:
    """A file's name, for one, may hold bytes that are no characters."""
    return text.encode(errors="replace").decode()
