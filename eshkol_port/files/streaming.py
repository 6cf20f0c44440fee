"""The arrays of an `.npz` file, read some rows at a time."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.files.arrays import read_npz

_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, ValueError
_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


class StoredRows:
    """An array that is still in its file. Slices of its rows are cheapest in order."""

    def __init__(self, member: IO[bytes], path: Path) -> None:
        header = _HEADERS[np.lib.format.read_magic(member)](member)
        self.shape, self._is_by_columns, self._dtype = header
        if self._dtype.hasobject:
            raise ValueError("it holds objects")
        self._member, self._path, self._start = member, path, member.tell()
        self._columns: np.ndarray | None = None

    def whole(self) -> np.ndarray:
        return self._read(0, self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_by_columns:  # Each row is spread over the whole member.
            self._columns = self.whole() if self._columns is None else self._columns
            return self._columns[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, skipped: int, shape: tuple[int, ...]) -> np.ndarray:
        try:
            self._member.seek(self._start + skipped * self._dtype.itemsize)
            data = self._member.read(math.prod(shape) * self._dtype.itemsize)
            flat = np.frombuffer(data, self._dtype).astype(self._dtype.newbyteorder("="))
            return flat.reshape(shape, order="F" if self._is_by_columns else "C")
        except _DAMAGE:
            message = f"{self._path} is damaged or cut short"
            raise EshkolError("file", message, hint="save it again") from None


@contextmanager
def opened_npz(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the arrays by name, as `StoredRows` where the file allows."""
    with ExitStack() as stack:
        arrays: dict[str, Any]
        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            arrays = {
                name.removesuffix(".npy"): StoredRows(stack.enter_context(archive.open(name)), path)
                for name in archive.namelist()
            }
        except (*_DAMAGE, OSError, KeyError, RuntimeError):
            arrays = read_npz(path)  # It says what is wrong.
        yield arrays
