"""Tensors of strings. They are NumPy arrays, which nothing traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import concrete

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def each(function: Callable[..., Any], dtype: dtypes.DType, *arrays: Any) -> np.ndarray:
    """Return what `function` gives for each position of arrays that broadcast."""
    known = np.broadcast_arrays(*map(_known, arrays))
    results = list(map(function, *(array.ravel().tolist() for array in known)))
    return np.array(results, dtype).reshape(known[0].shape)


def _known(array: Any) -> np.ndarray:
    if (elements := concrete(array)) is None:
        raise places.stop("a string depends on the values of a tensor in")
    return elements


def places_in(table: np.ndarray, texts: np.ndarray) -> np.ndarray:
    return each(
        {text: place for place, text in enumerate(table.tolist())}.get, np.dtype("int32"), texts
    )


def at_places(table: np.ndarray, positions: Any) -> np.ndarray:
    return np.asarray(table[_known(positions)], dtypes.STRING)


def converted(x: Any, dtype: dtypes.DType) -> np.ndarray:
    """Return numbers as strings, or strings as numbers. A float gets 8 digits."""
    if x.dtype == dtype:
        return x
    if dtype == dtypes.STRING:
        return each(_spelled if dtypes.is_float(x.dtype) else lambda n: str(int(n)), dtype, x)
    read = float if dtypes.is_float(dtype) else _whole

    def number(text: str) -> Any:
        try:
            return np.array(read(text), dtype)
        except (ValueError, OverflowError):
            message = f"cannot read {text!r} as {dtypes.name_of(dtype)}"
            raise EshkolError("invalid-value", message) from None

    with np.errstate(over="ignore"):
        return each(number, dtype, x)


def _spelled(number: float) -> str:
    return _SPECIAL.get(text := f"{number:.8g}", text)


def _whole(text: str) -> int:
    return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
