"""A C library as the reference for `verify`."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_qllm.abi import CTensor, SharedLibrary, described, memory, require_passable

Arrays = Mapping[str, np.ndarray]

_Put = ctypes.CFUNCTYPE(None, ctypes.POINTER(CTensor))


class CLibrary:
    """The library has its own weights. It has `gradients` only if it has a backward pass."""

    is_informal = True

    def __init__(self, path: Path) -> None:
        self.name = f"the C library {path.name}"
        library = SharedLibrary(path)
        self._forward = _Pass(library, "eshkol_forward")
        if library.has("eshkol_backward"):
            backward = _Pass(library, "eshkol_backward")
            self.gradients = lambda inputs, cotangents: backward({**inputs, **cotangents})

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._forward(inputs)


class _Pass:
    def __init__(self, library: SharedLibrary, symbol: str) -> None:
        self._function = library.entry(symbol, ctypes.c_void_p, ctypes.c_size_t, _Put)
        self._title = f"{symbol} in {library.name}"

    def __call__(self, arguments: Arrays) -> Arrays:
        copies = [(name, np.array(array, order="C")) for name, array in arguments.items()]
        for name, array in copies:
            require_passable(array, name)
        results: dict[str, np.ndarray] = {}
        faults: list[EshkolError] = []  # An exception cannot pass through C.

        def put(pointer: ctypes._Pointer[CTensor]) -> None:
            tensor = pointer.contents if pointer else CTensor()
            name = (tensor.name or b"a result without a name").decode(errors="replace")
            try:
                view = tensor.view(name)
                results[name] = view.read(memory(tensor.data, view))
            except EshkolError as error:
                faults.append(error)

        if status := self._function(described(copies), len(copies), _Put(put)):
            raise EshkolError("reference", f"{self._title} returned {status}")
        if faults or not results:
            problem = faults[0].message if faults else "it puts no result"
            raise EshkolError("reference", f"{self._title} is at fault: {problem}")
        return results
