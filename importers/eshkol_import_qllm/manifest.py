"""A JSON or TOML file that says where raw dumps of C tensors lie."""

from __future__ import annotations

import json
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_lang.interpreter import read_file
from eshkol_lang.limits import NESTING, check_unpacked
from eshkol_lang.tensors.abstract import least_bytes
from eshkol_port.files.companions import companion
from eshkol_qllm.tensors import View, dtype_named, row_major, sparse

_FIELDS = "file", "dtype", "shape", "strides", "offset", "type"


@dataclass(frozen=True)
class Dump:
    """`offset` counts the bytes before the view's first element."""

    view: View
    folder: Path
    location: str
    offset: int

    def read(self) -> np.ndarray:
        with (self.folder / self.location).open("rb") as file:
            file.seek(self.offset if self.view.reach else 0)
            return self.view.read(file.read(self.view.reach_in_bytes))


def read_manifest(path: Path) -> tuple[Any, list[Dump]]:
    """Return the configuration, or None, and the dumps, of which nothing has been read yet."""
    try:
        document = _parse(path)
        if not isinstance(document, dict) or not isinstance(document.get("tensors"), dict):
            hint = "a manifest has the table tensors, and for a model the table config"
            raise EshkolError("manifest", "it lists no tensors", hint=hint)
        _require_known(document, ("config", "tensors"), "a manifest")
        named = list(_entries(document["tensors"], ()))
        _without_repeats(named)
        dumps = [_dump(name, entry, path) for name, entry in named]
        files = {(each.folder / each.location).resolve() for each in dumps}
        read = sum(max(least_bytes(x.view), x.view.reach_in_bytes) for x in dumps if x.view.reach)
        check_unpacked("its list of tensors", sum(file.stat().st_size for file in files), read)
        return document.get("config"), dumps
    except EshkolError as error:
        error.message = error.message if str(path) in error.message else f"{path}: {error.message}"
        raise


def _parse(path: Path) -> Any:
    text = read_file(path).text
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        return (
            json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
        )
    except (ValueError, RecursionError) as error:
        raise EshkolError(
            "manifest", f"it is not {'JSON' if is_json else 'TOML'}: {error}"
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise EshkolError("manifest", f"{repeated[0]} is given twice", hint="remove one")
    return dict(pairs)


def _require_known(table: dict[str, Any], known: tuple[str, ...], subject: str) -> None:
    if unknown := [key for key in table if key not in known]:
        hint = did_you_mean(unknown[0], known) or f"it can have {listing(known)}"
        raise EshkolError("manifest", f"{subject} has no field {unknown[0]}", hint=hint)


def _entries(table: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """In TOML, a dotted name that is not quoted is tables within tables."""
    if isinstance(table, dict) and (
        not path or (table and all(isinstance(x, dict) for x in table.values()))
    ):
        NESTING.check(len(path), "its tables nest too deeply")
        for key, inner in table.items():
            yield from _entries(inner, (*path, key))
    else:
        yield ".".join(path), table


def _dump(name: str, entry: Any, manifest: Path) -> Dump:
    def refuse(objection: str, hint: str | None = None) -> EshkolError:
        return EshkolError("manifest", f"{name} {objection}", hint=hint)

    if not isinstance(entry, dict):
        raise refuse("must be a table, with a file, a dtype and a shape")
    _require_known(entry, _FIELDS, name)
    if (kind := str(entry.get("type", "dense")).lower()) != "dense":
        raise sparse(name) if "sparse" in kind else refuse(f"has the unknown type {kind}")
    if missing := [key for key in _FIELDS[:3] if key not in entry]:
        raise refuse(f"lacks its {missing[0]}")
    for key in ("shape", "strides", "offset"):
        wanted = "a whole number" if key == "offset" else "a list of whole numbers"
        numbers = [entry.get(key, 0)] if key == "offset" else entry.get(key, [])
        if not isinstance(numbers, list) or any(type(n) is not int or n < 0 for n in numbers):
            raise refuse(f"needs {wanted}, 0 or more, as its {key}; got {repr(entry[key])[:40]}")
    location, offset = str(entry["file"]), entry.get("offset", 0)
    file = companion(manifest, location, name)
    dtype, shape = dtype_named(entry["dtype"], name), tuple(entry["shape"])
    room = max(0, file.stat().st_size - offset)
    strides = tuple(entry["strides"]) if "strides" in entry else row_major(shape[:64])
    view = View(name, dtype, shape, strides, room // dtype.itemsize)
    if "offset" not in entry and strides == row_major(shape) and room != view.reach_in_bytes:
        raise refuse(
            f"has {view.reach_in_bytes:,} bytes as {view.type}, but {location} has {room:,}",
            "check its dtype and shape; if it is only a part of the file, give its offset",
        )
    return Dump(view, manifest.parent, location, offset)
