"""A port: everything that a model folder holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError

SOURCE_FILE = "model.esk"
CHECKPOINT_KEY = "eshkol.checkpoint"
"""The key, in a model's metadata, of the name of the checkpoint whose weights it was given."""


class Blocked(EshkolError):
    """A model that cannot be ported, with a line for each thing in the way."""

    def __init__(self, message: str, blockers: Sequence[str], hint: str | None = None) -> None:
        super().__init__("unsupported", "\n  ".join([f"{message}:", *blockers]), hint=hint)
        self.blockers = blockers


@dataclass(frozen=True)
class Original:
    """The file that a model was imported from.

    `data_sha256` covers the files that hold its weights, by their paths from its folder. `options`
    are the importer's that were turned on.
    """

    format: str
    path: Path | None = None
    sha256: str | None = None
    opset: int | None = None
    data_sha256: Mapping[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outside:
    """A weight in the original: its name, and the permutation that made ours of it."""

    name: str
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Provenance:
    """Where a model came from. None of it affects what the model computes.

    `inputs`, `outputs`, `sizes` and `weights` map the source's names to the outside's. A name
    that they lack is the same on both sides. `largest_sizes` are the original's limits, and
    `equations` what the source needed of its free sizes when it was first saved.
    """

    original: Original | None = None
    plugins: tuple[str, ...] = ()
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, str] = field(default_factory=dict)
    weights: Mapping[str, Outside] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    trained_steps: int = 0
    largest_sizes: Mapping[str, int] = field(default_factory=dict)
    equations: tuple[str, ...] | None = None

    def outside(self, path: str) -> Outside:
        """Return how the original knew a weight."""
        return self.weights.get(path, Outside(path))


@dataclass(frozen=True)
class Port:
    """`sources` holds the text of `model.esk` and of any modules beside it, by relative path.

    `weights` holds arrays by their dotted paths. `guessed_roles` are the paths whose role an
    importer could not be sure of, and `notes` are what else it has to tell the user.
    """

    sources: Mapping[str, str]
    weights: Mapping[str, Any]
    provenance: Provenance = field(default_factory=Provenance)
    guessed_roles: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
