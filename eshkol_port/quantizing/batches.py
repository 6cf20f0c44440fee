"""Calibration data, in any of its forms, as small batches that fit a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.forms import Name
from eshkol_port._arguments import require
from eshkol_port.files.npz import StoredRows, opened_npz
from eshkol_port.model.inputs import Input, as_numbers, prepare

Arrays = Mapping[str, Any]
Data = Arrays | str | os.PathLike[str] | Iterable[Arrays]

_ROWS = 16
_FORMS = "a dict of arrays, the path of an .npz file, or an iterable of dicts"


def check_form(data: Any) -> None:
    is_known = isinstance(data, os.PathLike | Iterable) and not hasattr(data, "shape")
    require(is_known, "the calibration data", _FORMS, data)


def batches(data: Data, inputs: Sequence[Input]) -> Iterator[dict[str, Any]]:
    """Yield checked inputs. The data is read once, and only one batch is held."""
    is_empty = True
    for arrays in _groups(data):
        require(isinstance(arrays, Mapping), "a batch of calibration data", "a dict", arrays)
        is_input = any(each.name == "target" for each in inputs)
        given = {name: x for name, x in arrays.items() if name != "target" or is_input}
        for piece in _pieces(given, inputs):
            batch = prepare(inputs, piece)
            if any(np.size(x) for x in batch.values() if not isinstance(x, list)):
                is_empty = False
                yield batch
    if is_empty:
        raise EshkolError("input", "the calibration data has no examples")


def _groups(data: Data) -> Iterator[Arrays]:
    if isinstance(data, str | os.PathLike):
        with opened_npz(Path(data)) as arrays:
            yield arrays
    else:
        yield from [data] if isinstance(data, Mapping) else data


def _pieces(arrays: Arrays, inputs: Sequence[Input]) -> Iterator[Arrays]:
    rows = _rows_at_once(inputs) if arrays.keys() == {each.name for each in inputs} else None
    if rows:
        arrays = {
            name: x if hasattr(x, "shape") else _as_array(name, x) for name, x in arrays.items()
        }
    counts = {x.shape[:1] for x in arrays.values()} if rows else set()
    if not rows or len(counts) != 1 or () in counts:
        yield {name: x.whole() if isinstance(x, StoredRows) else x for name, x in arrays.items()}
        return
    for start in range(0, counts.pop()[0], rows):
        yield {name: x[start : start + rows] for name, x in arrays.items()}


def _as_array(name: str, value: Any) -> Any:
    array = np.asarray(value, object)
    return array if array.size and isinstance(array.flat[0], str) else as_numbers(name, value)


def _rows_at_once(inputs: Sequence[Input]) -> int | None:
    """Return how many examples make a batch, if every input's first axis counts them."""
    shapes = [(x.pattern and not x.wrappers and x.pattern.shape) or (...,) for x in inputs]
    firsts = [shape[0] for shape in shapes]
    if all(isinstance(first, int) for first in firsts):
        return firsts[0] if len(set(firsts)) == 1 else None  # type: ignore[return-value]
    others = {size.text for shape in shapes for size in shape[1:] if isinstance(size, Name)}
    is_free = (x is None or (isinstance(x, Name) and x.text not in others) for x in firsts)
    return _ROWS if all(is_free) else None
