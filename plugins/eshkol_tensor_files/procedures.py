"""Saving and loading from Eshkol. A failure raises nothing: it gives `#f` or the empty list."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang import places
from eshkol_lang.data import NIL, List, MutableString, Pair, Symbol, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library.elements import elements_of
from eshkol_lang.tensors import dtypes
from eshkol_port.files.output import new_file
from eshkol_port.plugin import BuiltinModule
from eshkol_tensor_files import codecs

_library = Library()
_FAILURES = (EshkolError, OSError, ValueError)


def _save(name: str, path: str, encode: Callable[[], bytes]) -> bool:
    places.before_effect(name)
    try:
        target, data = Path(path).resolve(), encode()
        # The rename would put a file in the place of a device, and make a missing folder.
        if not target.parent.is_dir() or (target.exists() and not target.is_file()):
            return False
        with new_file(target, force=True) as draft:
            draft.write_bytes(data)
    except places.TraceStopped:
        raise
    except _FAILURES:
        return False
    return True


def _load(name: str, path: str, decode: Callable[[bytes], Any]) -> Any:
    places.before_effect(name)
    try:
        return decode(Path(path).read_bytes()) if Path(path).is_file() else NIL
    except _FAILURES:
        return NIL


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor) or dtypes.is_complex(value.array.dtype):
        raise ValueError("not a tensor of real numbers")
    return elements_of(value)


def _entry(pair: Any) -> codecs.Entry:
    if not isinstance(pair, Pair) or not isinstance(pair.car, str | MutableString | Symbol):
        raise ValueError("not a named tensor")
    return pair.car.name if isinstance(pair.car, Symbol) else str(pair.car), _array(pair.cdr)


def _entries(entries: Any) -> list[codecs.Entry]:
    if not isinstance(entries, List):
        raise ValueError("not a list")
    return list(map(_entry, entries))


@_library.define("model-save")
def _model_save(path: str, entries: Any) -> bool:
    """Whether a list of `(name . tensor)` pairs was written to `path`, as ESKM."""
    return _save("model-save", path, lambda: codecs.encode_eskm(_entries(entries)))


@_library.define("model-load")
def _model_load(path: str) -> Any:
    """The list of the `(name . tensor)` pairs in an ESKM file, or the empty list."""

    def decode(data: bytes) -> Any:
        return make_list(Pair(name, Tensor(array)) for name, array in codecs.decode_eskm(data))

    return _load("model-load", path, decode)


@_library.define("tensor-save")
def _tensor_save(path: str, tensor: Any) -> bool:
    """Whether `tensor` was written to `path`, as ESKT."""
    return _save("tensor-save", path, lambda: codecs.encode_eskt(_array(tensor)))


@_library.define("tensor-load")
def _tensor_load(path: str) -> Any:
    """The tensor in an ESKT file, or in an ESKM file that holds just one; or the empty list."""

    def decode(data: bytes) -> Any:
        if not data.startswith(codecs.ESKM):
            return Tensor(codecs.decode_eskt(data))
        entries = codecs.decode_eskm(data)
        return Tensor(entries[0][1]) if len(entries) == 1 else NIL

    return _load("tensor-load", path, decode)


module = BuiltinModule(values={name: Restricted("files", each) for name, each in _library.items()})
