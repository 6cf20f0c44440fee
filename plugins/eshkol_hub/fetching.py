"""The fetcher of `hf://`: which file an address means, and which others go with it."""

from __future__ import annotations

import mmap
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from eshkol_hub import addresses
from eshkol_hub.snapshot import Snapshot, snapshot_of
from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port.checkpoints.reading import shards_of
from eshkol_port.model.folder import MODEL_FILES
from eshkol_port.model.port import SOURCE_FILE
from eshkol_port.plugin import Fetched

_INDEX = ".safetensors.index.json"
_WEIGHTS = ".safetensors", _INDEX
_PLAIN = "model.onnx", "onnx/model.onnx", "model.safetensors", f"model{_INDEX}"
# ONNX names a tensor's file in a pair of strings, the first of which is "location".
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def fetch(address: str, /, *, suffixes: Collection[str]) -> Fetched:
    snapshot = snapshot_of(addresses.parse(address))
    repository, named = snapshot.address.repository, snapshot.address.file
    file = named if named in snapshot.files else _chosen(snapshot, named, tuple(suffixes))
    assert file
    notes = [] if file == named else [f"chose {file} in {repository}"]
    if snapshot.outage:
        notes.append(f"{snapshot.outage.message}; using the cached commit {snapshot.commit[:7]}")
    metadata = {
        addresses.REPOSITORY_KEY: repository,
        addresses.FILE_KEY: file,
        addresses.COMMIT_KEY: snapshot.commit,
    }
    return Fetched(_with_companions(snapshot, file), metadata, tuple(notes))


def _chosen(snapshot: Snapshot, folder: str | None, suffixes: tuple[str, ...]) -> str:
    start = f"{folder}/" if folder else ""
    files = [file.removeprefix(start) for file in snapshot.files if file.startswith(start)]
    if set(MODEL_FILES) <= set(files):
        return start + SOURCE_FILE
    # Weights alone are a candidate only for a reader that wants nothing else.
    wanted = tuple(each for each in suffixes if each not in _WEIGHTS) or suffixes
    candidates = [file for file in files if file.lower().endswith(wanted)]
    candidates = [file for file in candidates if file.endswith(_INDEX)] or candidates
    if plain := [file for file in _PLAIN if file in files and file.endswith(wanted)]:
        return start + plain[0]
    if snapshot.outage:  # The one file in the cache need not be the one on the hub.
        raise snapshot.outage
    if len(candidates) == 1:
        return start + candidates[0]
    raise _no_choice(snapshot, start, files, candidates, wanted)


def _no_choice(
    snapshot: Snapshot, start: str, files: list[str], candidates: list[str], wanted: tuple[str, ...]
) -> EshkolError:
    repository, revision = snapshot.address.repository, snapshot.address.revision
    address = addresses.SCHEME + repository + (f"@{revision}" if revision else "")
    if candidates:
        message = f"{repository} has several models: {listing((start + x for x in candidates), 30)}"
        hint = f"name one, as in {address}/{start}{candidates[0]}"
    elif start and not files:
        message = f"{repository} has no file {start[:-1]}"
        hint = did_you_mean(start[:-1], snapshot.files) or f"it has {listing(snapshot.files)}"
    elif weights := [file for file in files if file.endswith(".safetensors")]:
        message = f"{repository} has weights ({listing(weights, 2)}), but no computation to port"
        hint = (
            "import an ONNX export of the model, or make one with torch.onnx.export; "
            f"then eshkol-port load-weights DIR {address} -o DIR2 gives it these weights"
        )
    else:
        message = f"{repository} has no file that ends in {listing(wanted)}"
        hint = f"it has {listing(snapshot.files)}"
    return EshkolError("hub", message, hint=hint)


def _with_companions(snapshot: Snapshot, file: str) -> Path:
    path, (folder, name) = snapshot.first(file), posixpath.split(file)

    def beside(names: Collection[str]) -> list[str]:
        found = {posixpath.normpath(posixpath.join(folder, each)) for each in names}
        # The reader of the file says what is missing, or lies outside.
        return sorted(x for x in found if x in snapshot.files or snapshot.outage)

    if name == SOURCE_FILE:
        start = file.removesuffix(name)
        modules = [x for x in snapshot.files if x.startswith(start) and x.endswith(".esk")]
        for each in {*modules, *beside(MODEL_FILES)}:
            snapshot.get(each)
        return path.parent
    if name.endswith(_INDEX):
        for each in beside(shards_of(path).values()):
            snapshot.get(each)
    elif name.lower().endswith(".onnx") and (data := beside(_locations(path))):
        return snapshot.gathered([file, *filter(addresses.is_inside, data)]) / file
    return path


def _locations(model: Path) -> set[str]:
    """A search finds them at any depth, without parsing a file of gigabytes."""
    if not model.stat().st_size:
        return set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        spans = [(found.end(), _varint(found[1])) for found in _LOCATION.finditer(data)]
        return {data[start : start + length].decode(errors="replace") for start, length in spans}


def _varint(digits: bytes) -> int:
    return sum((digit & 127) << 7 * place for place, digit in enumerate(digits))
