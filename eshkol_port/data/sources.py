"""Where examples come from: dicts of arrays, a file, or a folder of files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.syntax.forms import Name
from eshkol_port._arguments import require
from eshkol_port.data import records
from eshkol_port.data.columns import Layout
from eshkol_port.data.table import TARGET, Table, is_text, refusal
from eshkol_port.files.arrays import read_safetensors
from eshkol_port.files.identify import head_of
from eshkol_port.files.npz import read_npz
from eshkol_port.model.inputs import Input, as_numbers, converted

Data = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | os.PathLike[str]
Shard = Callable[[], Table]

_SPREADSHEETS = ".xlsx", ".ods"


def shards_of(data: Data, layout: Layout) -> list[Shard]:
    """Return what reads each part of `data`. No more than one has to fit in memory."""
    for each in layout.inputs:
        _require_batch_first(each)
    if isinstance(data, Mapping):
        return [partial(_of_arrays, data, layout)]
    if not isinstance(data, str | os.PathLike):
        parts = data if isinstance(data, list | tuple) else []
        are_arrays = parts and all(isinstance(each, Mapping) for each in parts)
        require(are_arrays, "the data", "a dict of arrays, a list of those, or a path", data)
        return [partial(_of_arrays, x, layout, f"part {n}") for n, x in enumerate(parts)]
    if not (path := Path(data)).is_dir():
        return [partial(_READERS.get(_suffix(path), _of_unknown), path, layout)]
    files = [x for x in sorted(path.iterdir()) if _suffix(x) in _READERS and x.name[0] not in ".~"]
    kinds = sorted(set(map(_suffix, files)))
    if len(kinds) != 1:
        found = f"files of several kinds: {listing(kinds)}" if kinds else "no file of data"
        raise refusal(f"{path} holds {found}", f"a folder has one kind of {listing(_READERS)}")
    return [partial(_READERS[kinds[0]], file, layout) for file in files]


def _suffix(path: Path) -> str:
    is_packed = path.suffix.lower() in records.UNPACKERS
    return (path.with_suffix("") if is_packed else path).suffix.lower()


def _of_arrays(data: Mapping[str, Any], layout: Layout, source: str = "") -> Table:
    is_input = any(each.name == TARGET for each in layout.inputs)
    given = {name: array for name, array in data.items() if name != TARGET or is_input}
    if layout.needs_target and TARGET not in data and not layout.roles.ids:
        message = f"{source or 'the training data'} has no array named {TARGET}"
        raise refusal(message, f"the arrays given: {listing(data)}")
    try:
        arrays = {name: np.asarray(x) for name, x in converted(layout.inputs, given).items()}
    except EshkolError as error:
        error.message += f", in {source}" if source else ""
        raise
    columns = {name: x for name, x in arrays.items() if x.ndim}
    if TARGET in data:
        is_names = isinstance(target := data[TARGET], np.ndarray) and is_text(target)
        columns[TARGET] = target if is_names else np.asarray(as_numbers(TARGET, target))
    counts = {name: len(x) if x.ndim else 0 for name, x in columns.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        found = listing(f"{name} has {count}" for name, count in counts.items())
        subject = f"each array in {source}" if source else "each array"
        raise refusal(f"{subject} needs one row for each example, but {found}")
    return Table(columns, {name: x for name, x in arrays.items() if not x.ndim}, source)


def _of_npz(path: Path, layout: Layout) -> Table:
    return _of_arrays(read_npz(path), layout, str(path))


def _of_unknown(path: Path, layout: Layout) -> Table:
    if path.suffix.lower() in _SPREADSHEETS or not head_of(path).startswith((b"PK", b"\x93NUMPY")):
        raise refusal(f"{path} is no kind of file to train on", f"the kinds: {listing(_READERS)}")
    return _of_npz(path, layout)


def _of_text(path: Path, layout: Layout) -> Table:
    if not layout.tokenizer:
        raise refusal(f"{path} holds text", "name the model's tokenizer with --tokenizer")
    if not len(windows := layout.tokenizer.windows(records.read_text(path))):
        raise refusal(f"{path} holds fewer than two tokens")
    return Table({str(layout.roles.ids): windows}, source=str(path))


def _of_csv(path: Path, layout: Layout) -> Table:
    is_sure = layout.needs_target or bool(layout.targets or layout.texts)
    return layout.table(records.read_csv(path, layout.expected_names(), is_sure=is_sure))


def _of_json_lines(path: Path, layout: Layout) -> Table:
    return layout.table(records.read_json_lines(path))


_READERS: dict[str, Callable[[Path, Layout], Table]] = {
    ".npz": _of_npz,
    ".safetensors": lambda path, layout: _of_arrays(read_safetensors(path), layout, str(path)),
    **dict.fromkeys([".csv", ".tsv"], _of_csv),
    **dict.fromkeys([".jsonl", ".ndjson"], _of_json_lines),
    ".txt": _of_text,
}


def _require_batch_first(given: Input) -> None:
    if given.wrappers:
        message = f"training takes examples as rows of arrays, which the input {given} is not"
        raise refusal(message, "in model.esk, make forward take a tensor there")
    shape = (given.pattern and given.pattern.shape) or ()
    named = [isinstance(size, Name) and "batch" in size.text.lower() for size in shape]
    if any(named[1:]) and not named[0]:
        raise refusal(
            f"training takes examples along the first axis, but the input {given} has them later",
            "in model.esk, make the batch its first axis and transpose it in forward",
        )
