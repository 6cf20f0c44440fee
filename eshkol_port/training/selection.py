"""Weights chosen by glob."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port.model.model import Model
from eshkol_port.training.quantized import advice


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


def trained_paths(model: Model, only: Sequence[str], freeze: Sequence[str]) -> list[str]:
    """Statistics and constants never train, whatever matches them."""
    if not (paths := list(model._trained())):
        hint = advice(model) or "declare one in model.esk, with (weight path :role trained)"
        raise EshkolError("weights", "the model has no weight that trains", hint=hint)
    frozen = set(matching(freeze, model._weights, "weights"))
    chosen = matching(only, paths, "weights that can train") if only else paths
    if not (chosen := [path for path in chosen if path not in frozen]):
        raise EshkolError("usage", "every weight is frozen", hint="change --freeze or --only")
    return chosen
