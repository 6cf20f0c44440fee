"""Weights chosen by a user's globs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from eshkol_lang.errors import EshkolError, did_you_mean, listing


def _matches(path: str, glob: str) -> bool:
    """A glob may also name whole parts of a path, as `query` or `layer.0` do."""
    return fnmatchcase(path, glob) or fnmatchcase(f".{path}.", f"*.{glob}.*")


def matching(globs: Iterable[str], paths: Collection[str], kind: str) -> list[str]:
    """Return the `paths` that match. A glob that matches none is an error about their `kind`."""
    chosen: set[str] = set()
    for glob in globs:
        if not (found := {path for path in paths if _matches(path, glob)}):
            parts = {part for path in paths for part in (path, *path.split("."))}
            hint = did_you_mean(glob, parts) or f"they are {listing(paths, 6)}"
            raise EshkolError("usage", f"{glob} matches none of the {kind}", hint=hint)
        chosen |= found
    return [path for path in paths if path in chosen]
