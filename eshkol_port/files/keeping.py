"""The user's own files, which stay in a folder when it is written again."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path


def keep_others(folder: Path, draft: Path, ours: Collection[str]) -> None:
    """Copy all that is in `folder` to the `draft` that replaces it, but for the paths `ours`."""

    def ignored(inside: str, names: list[str]) -> list[str]:
        return [x for x in names if Path(inside, x).relative_to(folder).as_posix() in ours]

    try:
        if folder.is_dir():
            shutil.copytree(folder, draft, symlinks=True, dirs_exist_ok=True, ignore=ignored)
    except shutil.Error as faults:
        file, _, reason = faults.args[0][0]
        raise OSError(f"{file} could not be kept: {reason}") from None
