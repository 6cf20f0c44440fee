"""The model folder: `model.esk`, `weights.safetensors` and `model.json`."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError
from eshkol_lang.interpreter import read_file
from eshkol_port.files import output
from eshkol_port.files.arrays import read_safetensors, write_safetensors
from eshkol_port.files.companions import lies_beside
from eshkol_port.files.identify import require_data
from eshkol_port.files.keeping import keep_others
from eshkol_port.model.port import SOURCE_FILE, Original, Outside, Port, Provenance

FORMAT_VERSION = 1
WEIGHTS_FILE = "weights.safetensors"
PROVENANCE_FILE = "model.json"
MODEL_FILES = SOURCE_FILE, WEIGHTS_FILE, PROVENANCE_FILE


def is_model_folder(folder: Path) -> bool:
    return (folder / SOURCE_FILE).is_file() and (folder / PROVENANCE_FILE).is_file()


def is_model_source(path: Path) -> bool:
    return path.name == SOURCE_FILE and is_model_folder(path.parent)


def check_target(folder: Path, *, force: bool) -> None:
    output.check_folder(folder, force=force, replaceable=is_model_folder)


def read_folder(folder: Path, read: Callable[[Path], Mapping[str, Any]] = read_safetensors) -> Port:
    if not folder.is_dir():
        if folder.exists():
            message = f"{folder} is a file, and not a model folder"
            raise EshkolError(
                "folder", message, hint=f"eshkol-port import {folder} -o DIR makes one"
            )
        raise EshkolError("folder", f"there is no folder {folder}", hint="check the path")
    while True:  # Another run may replace the folder between two of its files.
        before = folder.stat()
        try:
            port = _read_files(folder, read)
        except (EshkolError, OSError, ValueError, KeyError):
            if os.path.samestat(before, folder.stat()):
                raise
        else:
            if os.path.samestat(before, folder.stat()):
                return port


def _read_files(folder: Path, read: Callable[[Path], Mapping[str, Any]]) -> Port:
    for name in MODEL_FILES:
        if not os.path.isfile(folder / name):
            raise EshkolError("folder", f"{folder} is not a whole model folder: it has no {name}")
        if not lies_beside(folder / name, folder / PROVENANCE_FILE):
            message = f"{folder / name} is a link to a file outside the model's folder"
            raise EshkolError("folder", message, hint="put a copy in its place")
        require_data(folder / name)
    provenance = _read_provenance(folder)
    sources = {
        path.relative_to(folder).as_posix(): read_file(path).text for path in _sources(folder)
    }
    return Port(sources, read(folder / WEIGHTS_FILE), provenance)


def _sources(folder: Path) -> list[Path]:
    """Return `model.esk`, and the modules that lie where it really does."""
    main = folder / SOURCE_FILE
    return [main] + [
        path
        for path in sorted(folder.rglob("*.esk"))
        if path != main
        and path.is_file()
        and not path.name.startswith(".")
        and lies_beside(path, folder / PROVENANCE_FILE)
    ]


def write_folder(port: Port, folder: Path, *, force: bool, extras: Sequence[Path] = ()) -> None:
    """Write the folder whole or not at all, with copies of `extras`. Its other files are kept."""
    with output.new_folder(folder, force=force, replaceable=is_model_folder) as draft:
        keep_others(folder, draft, {*MODEL_FILES, *port.sources})
        fill_folder(port, draft, folder)
        for path in extras:
            (draft / path.name).unlink(missing_ok=True)
            shutil.copyfile(path, draft / path.name)


def fill_folder(port: Port, draft: Path, folder: Path) -> None:
    """Write a model's files in `draft`, which will become `folder`."""
    for name, text in port.sources.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text(text, encoding="utf-8", newline="\n")
    write_safetensors(draft / WEIGHTS_FILE, port.weights)
    document = json.dumps(_to_json(port.provenance, folder), indent=2)
    (draft / PROVENANCE_FILE).write_text(document + "\n", encoding="utf-8", newline="\n")


def _to_json(provenance: Provenance, folder: Path) -> dict[str, Any]:
    original = provenance.original
    return {
        "format_version": FORMAT_VERSION,
        "plugins": list(provenance.plugins),
        "original": original and {**vars(original), "path": _relative(original.path, folder)},
        "trained_steps": provenance.trained_steps,
        "inputs": dict(provenance.inputs),
        "outputs": dict(provenance.outputs),
        "sizes": dict(provenance.sizes),
        "largest_sizes": dict(provenance.largest_sizes),
        "equations": provenance.equations,
        "metadata": dict(provenance.metadata),
        "weights": {
            path: {"name": outside.name} | ({"axes": outside.axes} if outside.axes else {})
            for path, outside in provenance.weights.items()
        },
    }


def _relative(path: Path | None, folder: Path) -> str | None:
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix() if path else None
    except ValueError:  # It is on another drive.
        return None


def _read_provenance(folder: Path) -> Provenance:
    file = folder / PROVENANCE_FILE
    try:
        document = json.loads(file.read_bytes())
        version = _typed(document["format_version"], int)
        if version > FORMAT_VERSION:
            message = f"{folder} has format version {version}; this release reads {FORMAT_VERSION}"
            raise EshkolError("folder", message, hint="upgrade eshkol-port")
        if version < 1:
            raise ValueError(f"there is no format version {version}")
        return _from_json(document, folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problems = {KeyError: f"it lacks {error}", AttributeError: "it lacks an object"}
        problem = problems.get(type(error), error)
        hint = "restore it; it never needs editing"
        raise EshkolError("folder", f"{file} is damaged: {problem}", hint=hint) from None


def _from_json(document: dict[str, Any], folder: Path) -> Provenance:
    def names(key: str, within: dict[str, Any] = document) -> dict[str, str]:
        return {name: _typed(text, str) for name, text in within.get(key, {}).items()}

    original, equations = document.get("original"), document.get("equations")
    if original is not None:
        path, digest, opset = map(original.get, ("path", "sha256", "opset"))
        original = Original(
            _typed(original["format"], str),
            None if path is None else Path(os.path.normpath(folder.resolve() / path)),
            None if digest is None else _typed(digest, str),
            None if opset is None else _typed(opset, int),
            names("data_sha256", original),
            tuple(_typed(name, str) for name in original.get("options", ())),
        )
    weights = {
        path: Outside(
            _typed(each["name"], str), tuple(_typed(a, int) for a in each.get("axes", ())) or None
        )
        for path, each in document.get("weights", {}).items()
    }
    return Provenance(
        original,
        tuple(_typed(name, str) for name in document.get("plugins", ())),
        inputs=names("inputs"),
        outputs=names("outputs"),
        sizes=names("sizes"),
        weights=weights,
        metadata=names("metadata"),
        largest_sizes={
            n: _typed(size, int) for n, size in document.get("largest_sizes", {}).items()
        },
        equations=None if equations is None else tuple(_typed(each, str) for each in equations),
        trained_steps=_typed(document.get("trained_steps", 0), int),
    )


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {json.dumps(value)[:40]}")
    return value
