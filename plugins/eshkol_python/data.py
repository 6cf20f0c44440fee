"""The data in objects that are not converted unasked: subclasses, iterables and others' arrays."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from eshkol_lang.data import Record, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.library.scheme.tables import HashTable
from eshkol_lang.tensors import dtypes
from eshkol_python.values import DTYPES, from_python


def as_data(thing: Any) -> Any:
    """Return `thing` as an Eshkol value, with every mapping, iterable and array taken apart."""
    if isinstance(thing, bool | bytes | jax.Array | np.generic) or inspect.isclass(thing):
        return from_python(thing)
    if isinstance(thing, str):
        return str.__str__(thing)  # An enumeration's own `str` is its name.
    if isinstance(thing, int | float):
        return int(thing) if isinstance(thing, int) else float(thing)
    if is_of_pytorch(thing):
        return from_python(pytorch_elements(thing.detach()))
    if isinstance(thing, Mapping):
        pairs = [(as_data(key), as_data(each)) for key, each in thing.items()]
        is_named = all(isinstance(key, str) for key, _ in pairs)
        return Record(dict(pairs)) if is_named else HashTable(pairs)
    if np.ma.is_masked(thing):
        raise EshkolError("wrong-type", "a tensor has no mask", hint="call its method filled")
    if hasattr(thing, "__array__"):
        array = np.asarray(thing)
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return from_python(array) if array.dtype in DTYPES else as_data(array.tolist())
    return make_list([*map(as_data, thing)]) if isinstance(thing, Iterable) else from_python(thing)


def is_of_pytorch(thing: Any) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].Tensor)


def pytorch_elements(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        message = "this tensor of PyTorch requires a gradient, which Eshkol cannot give it"
        raise EshkolError("not-differentiable", message, hint="pass tensor.detach()")
    if tensor.dtype is torch.bfloat16:  # PyTorch knows no such dtype in NumPy.
        return tensor.float().numpy(force=True).astype(dtypes.BY_NAME["bf16"])
    return tensor.numpy(force=True)
