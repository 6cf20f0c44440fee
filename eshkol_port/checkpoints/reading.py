"""A checkpoint: a safetensors file, the shards that an index lists, or another model folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_port.files import arrays, identify
from eshkol_port.files.companions import companion
from eshkol_port.files.fetching import fetch
from eshkol_port.model import folder
from eshkol_port.model.model import load

_FILE, _INDEX = ".safetensors", ".safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """`title` names it without a path. If it `is_port`, its tensors lie as a port's do."""

    title: str
    tensors: Mapping[str, np.ndarray]
    metadata: dict[str, str]
    is_port: bool = False
    notes: tuple[str, ...] = ()


def read_checkpoint(place: Any) -> Checkpoint:
    fetched = fetch("the checkpoint", place, suffixes=[_FILE, _INDEX])
    path = fetched.path
    title = place if fetched.metadata else path.absolute().name
    home = path.parent if path.name == folder.WEIGHTS_FILE else path
    if folder.is_model_folder(home):
        weights = {name: np.asarray(x) for name, x in load(home)._merged()._weights.items()}
        return Checkpoint(title, weights, {}, True, fetched.notes)
    path = _only_checkpoint(path) if path.is_dir() else path
    tensors, metadata = _sharded(path) if path.suffix.lower() == ".json" else _whole(path)
    return Checkpoint(title, tensors, metadata, False, fetched.notes)


def shards_of(index: Path) -> dict[str, str]:
    """Return the file that holds each tensor."""
    identify.head_of(index)
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else "it has no weight_map"
        hint = f"name a {_FILE} file, or the {_INDEX} file beside its shards"
        message = f"{index} is not an index of shards: {cause}"
        raise EshkolError("file", message, hint=hint) from None
    for file in shards.values():
        if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
            message = f"{index} names the shard {file!r}, which is not a file beside it"
            raise EshkolError("file", message)
    return shards


def _only_checkpoint(home: Path) -> Path:
    found = sorted(home.glob(f"*{_INDEX}")) or sorted(home.glob(f"*{_FILE}"))
    if len(found) != 1:
        names = listing(path.name for path in found)
        message = f"{home} must hold one checkpoint, and holds {names}"
        raise EshkolError("file", message, hint=f"name a {_FILE} file")
    return found[0]


def _whole(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    known = identify.impostor(path, identify.head_of(path), [_FILE])
    try:
        return arrays.read_safetensors(path), arrays.read_metadata(path)
    except EshkolError as error:
        if known and identify.FROM_PYTORCH in (known.hint or ""):
            error.hint = "save its tensors with safetensors.torch.save_model, and name that file"
        raise


def _sharded(index: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    shards = shards_of(index)
    tensors: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for file in dict.fromkeys(shards.values()):
        held, said = _whole(companion(index, file, "a shard"))
        listed = [name for name in shards if shards[name] == file]
        if absent := [name for name in listed if name not in held]:
            message = f"{index} puts {listing(absent, 3)} in {file}, which has no such tensor"
            raise EshkolError("file", message, hint="download or save the checkpoint again")
        tensors |= {name: held[name] for name in listed}
        metadata |= said
    return tensors, metadata
