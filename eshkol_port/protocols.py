"""What each kind of extension must be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

    from eshkol_port.model.export import Export
    from eshkol_port.model.port import Port


class Importer(Protocol):
    def __call__(self, path: Path, /) -> Port:
        """Return the model in a file as source and weights, or raise `EshkolError`."""


class Exporter(Protocol):
    def __call__(self, export: Export, path: Path, /) -> None:
        """Write `path`, and any files beside it. They are moved into place if this returns."""


class Reference(Protocol):
    """Another implementation of a model, made by calling the registered object with a path.

    It may also have `float_types`, which maps an output's name to the dtypes that it is computed
    in. The least precise sets the tolerance; without them, the output's own dtype does.
    """

    name: str

    def __call__(self, inputs: Mapping[str, np.ndarray], /) -> Mapping[str, np.ndarray]:
        """Return the outputs by name, or raise `EshkolError` if it refuses these inputs."""


@dataclass(frozen=True)
class OptimizerSettings:
    """A `learning_rate` of None asks for the optimizer's own default."""

    learning_rate: float | None


class Optimizer(Protocol):
    def __call__(self, settings: OptimizerSettings, /) -> Any:
        """Return an optax `GradientTransformation`."""
