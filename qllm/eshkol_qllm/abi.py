"""The structs of `eshkol_qllm.h`, and the shared libraries that are built on them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import type_of
from eshkol_qllm.tensors import DTYPES, MAX_DIMS, NUMBERS, View, row_major, sparse

_VERSION = 1
_Sizes = ctypes.c_size_t * MAX_DIMS


class CTensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("is_sparse", ctypes.c_int),
        ("dims", ctypes.c_size_t),
        ("shape", _Sizes),
        ("strides", _Sizes),
        ("capacity", ctypes.c_size_t),
    )

    def view(self, name: str) -> View:
        if self.is_sparse:
            raise sparse(name)
        if self.dtype not in DTYPES or self.dims > MAX_DIMS:
            found = f"{name} has the dtype number {self.dtype} and {self.dims} dimensions"
            raise EshkolError("tensor", found, hint="describe it with eshkol_dense or eshkol_view")
        shape, strides = (tuple(each[: self.dims]) for each in (self.shape, self.strides))
        return View(name, DTYPES[self.dtype], shape, strides, self.capacity)


def require_passable(array: Any, name: str) -> None:
    if array.dtype not in NUMBERS or len(array.shape) > MAX_DIMS:
        message = f"{name} cannot go to C: it is {type_of(array)}"
        raise EshkolError("unsupported", message)


def described(named: Sequence[tuple[str, np.ndarray]]) -> ctypes.Array[CTensor]:
    """Return structs for contiguous arrays, which the caller must keep alive."""
    structs = (CTensor * len(named))()
    for struct, (name, array) in zip(structs, named, strict=True):
        struct.name, struct.data = name.encode(), array.ctypes.data
        struct.dtype, struct.dims, struct.capacity = NUMBERS[array.dtype], array.ndim, array.size
        struct.shape, struct.strides = _Sizes(*array.shape), _Sizes(*row_major(array.shape))
    return structs


def memory(address: int | None, view: View) -> Any:
    """Return the bytes that `view` reaches from `address`."""
    if not address and view.reach:
        raise EshkolError("tensor", f"{view.name} has no data: its pointer is null")
    return (ctypes.c_char * view.reach_in_bytes).from_address(address or 0)


class SharedLibrary:
    """A `file` without a folder is looked for in `folders`, and then where the system looks."""

    def __init__(self, file: str | os.PathLike[str], folders: Sequence[Path] = (Path(),)) -> None:
        self.name = os.fspath(file)
        found = next(filter(os.path.isfile, (folder / file for folder in folders)), None)
        try:
            self._handle = ctypes.CDLL(str(found.absolute()) if found else self.name)
        except (OSError, ValueError) as error:
            places = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
            hint = (
                "build it for this machine, with cc -shared -fPIC"
                if found
                else f"put it in {places}"
            )
            raise EshkolError("library", f"cannot load {self.name}: {error}", hint=hint) from None

    def has(self, symbol: str) -> bool:
        return "\0" not in symbol and hasattr(self._handle, symbol)

    def function(self, symbol: str, result: Any, *parameters: Any) -> Any:
        if not self.has(symbol):
            hint = 'define it without static, and in C++ within extern "C"'
            raise EshkolError("library", f"{self.name} has no symbol {symbol}", hint=hint)
        return ctypes.CFUNCTYPE(result, *parameters)((symbol, self._handle))

    def entry(self, symbol: str, *parameters: Any) -> Any:
        """Return a function of the header's. C cannot tell its signature, so the library must."""
        function = self.function(symbol, ctypes.c_int, *parameters)
        mark = "eshkol_abi_version"
        if not self.has(mark) or ctypes.c_int.in_dll(self._handle, mark).value != _VERSION:
            raise EshkolError(
                "library",
                f"{self.name} was not built on this version of eshkol_qllm.h",
                hint=f"give {symbol} the header's signature, and write ESHKOL_LIBRARY; in one file",
            )
        return function
