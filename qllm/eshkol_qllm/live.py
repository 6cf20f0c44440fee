"""Tensors that live in a C library loaded into this process."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Mapping
from ctypes import POINTER, byref, c_size_t, c_void_p
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port import Model
from eshkol_port._arguments import require
from eshkol_port.model.model import require_model
from eshkol_qllm.abi import CTensor, SharedLibrary, memory
from eshkol_qllm.config import read_config
from eshkol_qllm.porting import port
from eshkol_qllm.tensors import MAX_DIMS, View, row_major

_free = ctypes.CDLL("ucrtbase" if os.name == "nt" else None).free


class TensorLibrary:
    """Reads and writes a `qllm_tensor_t*`, given as an address or as a pointer of ctypes or cffi.

    qLLM's accessors tell neither a dtype nor strides. So a tensor is contiguous float32, unless the
    library also has `eshkol_describe`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        library = SharedLibrary(path)
        self._name = library.name
        self._shape = library.function("qllm_tensor_get_shape", None, c_void_p, c_void_p, c_void_p)
        self._size = library.function("qllm_tensor_get_size", c_size_t, c_void_p)
        self._to_read = library.function("qllm_tensor_get_data_const", c_void_p, c_void_p)
        self._to_write = library.function("qllm_tensor_get_data", c_void_p, c_void_p)
        self._describe = library.has("eshkol_describe") and library.entry(
            "eshkol_describe", c_void_p, c_void_p
        )

    def read(self, pointer: Any, name: str = "the tensor") -> np.ndarray:
        """Return a copy of the tensor's elements."""
        view = self._view(pointer := _address(pointer, name), name)
        return view.read(memory(self._to_read(pointer), view))

    def write(self, pointer: Any, array: Any, name: str = "the tensor") -> None:
        """Set the tensor's elements. Floats become float16 as they do in the C, by truncation."""
        self._write_all({name: _address(pointer, name)}, {name: np.asarray(array)})

    def import_model(
        self, config: Mapping[str, Any], pointers: Mapping[str, Any], *, exact: bool = False
    ) -> Model:
        """Port the qLLM whose tensors `pointers` names."""
        pointers = self._distinct(pointers)
        types = {name: self._view(pointer, name).type for name, pointer in pointers.items()}

        def load() -> dict[str, np.ndarray]:
            return {name: self.read(pointer, name) for name, pointer in pointers.items()}

        settled = read_config(config, self._name)
        return Model(port(replace(settled, exact=exact or settled.exact), types, load, self._name))

    def write_model(self, model: Model, pointers: Mapping[str, Any]) -> None:
        """Put the model's weights into the tensors that `pointers` names: all of them, or none."""
        require_model(model)
        pointers = self._distinct(pointers)
        weights = model._as_export().outside_weights()
        if odd := sorted(weights.keys() ^ pointers.keys()):
            message = f"there must be a pointer for each weight and no other, unlike {listing(odd)}"
            raise EshkolError("weights", message)
        self._write_all(pointers, weights)

    def _distinct(self, pointers: Mapping[str, Any]) -> dict[str, int]:
        """Two weights in one memory would train apart, and then overwrite each other."""
        require(isinstance(pointers, Mapping), "the pointers", "a dict by name", pointers)
        addresses = {name: _address(pointer, name) for name, pointer in pointers.items()}
        owners: dict[int, str] = {}
        for name, address in addresses.items():
            if (data := self._to_read(address)) and owners.setdefault(data, name) != name:
                message = f"{owners[data]} and {name} share their memory"
                raise EshkolError("tensor", message, hint="copy one; or for the output, tie it")
        return addresses

    def _write_all(self, pointers: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        changes = []
        for name, pointer in pointers.items():
            view = self._view(pointer, name)
            target = view.over(memory(self._to_write(pointer), view))
            changes.append((target, view.fitted(arrays[name])))
        for target, elements in changes:
            target[...] = elements

    def _view(self, pointer: Any, name: str) -> View:
        if self._describe:
            if status := self._describe(pointer, byref(description := CTensor())):
                raise EshkolError("tensor", f"eshkol_describe returned {status} for {name}")
            return description.view(name)
        dims, sizes = c_size_t(), POINTER(c_size_t)()
        self._shape(pointer, byref(dims), byref(sizes))
        shape = tuple(sizes[: min(dims.value, MAX_DIMS + 1)]) if sizes else ()
        _free(sizes)
        if (size := self._size(pointer)) != math.prod(shape):
            raise EshkolError(
                "tensor", f"{name} has {size:,} elements, which its shape contradicts"
            )
        return View(name, dtypes.F32, shape, row_major(shape), size)


def _address(pointer: Any, name: str) -> int:
    if type(pointer).__module__ == "_cffi_backend":
        pointer = int(import_module("cffi").FFI().cast("uintptr_t", pointer))
    elif isinstance(pointer, c_void_p | ctypes._Pointer):
        pointer = ctypes.cast(pointer, c_void_p).value
    if not isinstance(pointer, int | np.integer) or pointer <= 0:
        raise EshkolError("tensor", f"{name} must be a pointer that is not null, got {pointer!r}")
    return int(pointer)
