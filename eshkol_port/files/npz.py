"""The arrays of an `.npz` file, whole or some rows at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from eshkol_lang import limits
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.files.identify import head_of, impostor

_SAVE_HINT = "save it with numpy.savez(path, name=array, …)"
_CHUNK = 2**24
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, NotImplementedError),
    *(EOFError, OSError, OverflowError, ValueError),
)
_BAD_HEADER = ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError
_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


class StoredRows:
    """An array that is still in its file. Slices of its rows are cheapest in order."""

    def __init__(self, member: IO[bytes], length: int, path: Path) -> None:
        if (read_header := _HEADERS.get(np.lib.format.read_magic(member))) is None:
            raise ValueError("it has named fields")
        with warnings.catch_warnings(action="ignore"):
            self.shape, self._is_by_columns, self._dtype = read_header(member)
        if self._dtype.hasobject:
            raise ValueError("it holds Python objects, which are never unpickled")
        is_plain = self._dtype.itemsize and not (self._dtype.names or self._dtype.shape)
        if not is_plain:
            raise ValueError(f"it has the dtype {self._dtype}")
        self._member, self._path, self._start = member, path, member.tell()
        self._columns: np.ndarray | None = None
        self._check_size(length - self._start)

    def _check_size(self, stored: int) -> None:
        """Bytes left over would hide damage, since the checksum is met only at the end."""
        claim = f"{self._member.name} in {self._path} has the shape {show_shape(self.shape)[:80]}"
        if min(self.shape, default=0) < 0 or self._dtype.itemsize * math.prod(self.shape) != stored:
            message = f"{claim}, which does not fit its {stored:,} bytes"
            raise EshkolError("file", message, hint="it is damaged or cut short: save it again")
        if 0 in self.shape:
            limits.UNPACKED.check(math.prod(filter(None, self.shape)), f"{claim}, but no bytes")

    def whole(self) -> np.ndarray:
        return self._read(0, self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_by_columns:  # Each row is spread over the whole member.
            self._columns = self.whole() if self._columns is None else self._columns
            return self._columns[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, skipped: int, shape: tuple[int, ...]) -> np.ndarray:
        with _reading(self._path):
            data = np.empty(math.prod(shape) * self._dtype.itemsize, np.uint8)
            self._member.seek(self._start + skipped * self._dtype.itemsize)
            for at in range(0, data.size, _CHUNK):
                part = data[at : at + _CHUNK]
                if self._member.readinto(part.data) < part.size:  # type: ignore[attr-defined]
                    raise EOFError
            flat = data != 0 if self._dtype == dtypes.BOOL else np.frombuffer(data, self._dtype)
            flat = flat.astype(self._dtype.newbyteorder("="), copy=False)
            return flat.reshape(shape, order="F" if self._is_by_columns else "C")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        raise EshkolError("file", f"{path} is damaged or cut short", hint="save it again") from None


@contextmanager
def opened_npz(path: Path) -> Iterator[dict[str, StoredRows]]:
    head = head_of(path)
    if head.startswith(b"\x93NUMPY"):
        raise EshkolError("file", f"{path} holds one array, without a name", hint=_SAVE_HINT)
    if not head.startswith(b"PK"):
        error = impostor(path, head)
        message = error.message if error else f"{path} is not an .npz file"
        raise EshkolError("file", message, hint=_SAVE_HINT)
    with ExitStack() as stack:
        with _reading(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            unpacked = sum(each.file_size for each in archive.infolist())
            limits.check_unpacked(path, path.stat().st_size, unpacked)
            arrays: dict[str, StoredRows] = {}
            for each in archive.infolist():
                if (name := each.filename.removesuffix(".npy")) in arrays:
                    raise EshkolError("file", f"{path} holds {name} twice", hint=_SAVE_HINT)
                arrays[name] = _opened(archive, each, path, stack)
        yield arrays


def _opened(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path, stack: ExitStack
) -> StoredRows:
    subject = f"{entry.filename} in {path}"
    # For the other methods, the library unpacks a whole block at once, however large.
    is_plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not is_plain or entry.flag_bits & 1:
        message = f"{subject} is encrypted, or compressed as NumPy never does"
        raise EshkolError("file", message, hint=_SAVE_HINT)
    member = stack.enter_context(archive.open(entry))
    try:
        return StoredRows(member, entry.file_size, path)
    except _BAD_HEADER as error:
        message = f"{subject} is not an array of numbers: {str(error)[:100]}"
        hint = f"pad rows to one length, and {_SAVE_HINT}"
        raise EshkolError("file", message, hint=hint) from None


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with opened_npz(path) as arrays:
        return {name: each.whole() for name, each in arrays.items()}


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` under any names. A type that NumPy lacks becomes float32 or int8."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            array = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
            array = array.astype(dtypes.carrier(array.dtype), copy=False)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
