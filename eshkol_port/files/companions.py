"""The other files that a model's file names. None may lie outside its folder."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath

from eshkol_lang.errors import EshkolError
from eshkol_port.files.identify import require_data


def companion(file: Path, location: str, subject: str) -> Path:
    """Return the file of raw bytes that `file` names by `location`, and that holds `subject`."""
    found = file.parent / location
    if found == file:
        return file
    shown = f"{file}: {subject} is in {location[:200]}"
    spellings = PurePosixPath(location), PureWindowsPath(location)
    leads_out = "\0" in location or any(path.anchor or ".." in path.parts for path in spellings)
    if leads_out or not lies_beside(found, file):
        message = f"{shown}, outside the model's folder"
        hint = "keep a copy in that folder, not a link, and give its path from there"
        raise EshkolError("file", message, hint=hint)
    if not os.path.isfile(found):
        message = f"{shown}, which is {'no file' if os.path.exists(found) else 'missing'}"
        hint = "write its path with /" if "\\" in location else f"put that file in {file.parent}"
        raise EshkolError("file", message, hint=hint)
    require_data(found)
    return found


def lies_beside(path: Path, file: Path) -> bool:
    """Return whether `path`, with its links followed, is in the folder that `file` is in."""
    target = Path(os.path.realpath(path))
    return any(target.is_relative_to(home) for home in _homes(file))


def _homes(file: Path) -> list[Path]:
    """A hub's cache links each file into a store of blobs, and so does git-annex."""
    folder, real = file.parent.resolve(), file.resolve()
    repositories = [each.parent for each in folder.parents if each.name == "snapshots"]
    stores = [home / "blobs" for each in repositories for home in (each, each.parent)]
    stores += [each for each in real.parents if each.match(".git/annex")]
    return [folder, real.parent, *stores]
