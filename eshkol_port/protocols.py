"""What each kind of extension must be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from eshkol_lang.errors import EshkolError

if TYPE_CHECKING:
    import numpy as np
    from jax import Array

    from eshkol_port.model.export import Export
    from eshkol_port.model.port import Port


class Importer(Protocol):
    def __call__(self, path: Path, /) -> Port:
        """Return the model in a file as source and weights, or raise `EshkolError`.

        An option of `import`, such as `exact`, is refused unless this has a parameter for it.
        """


@dataclass(frozen=True)
class Fetched:
    """A file or a model folder on this machine. A port of it records `metadata`."""

    path: Path
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Fetcher(Protocol):
    def __call__(self, address: str, /, *, suffixes: Collection[str]) -> Fetched:
        """Return what `address` names. If that is no one file, choose one that has a suffix."""


class Exporter(Protocol):
    def __call__(self, export: Export, path: Path, /) -> None:
        """Write `path`, and any files beside it. They are moved into place if this returns."""


class FolderExporter(Protocol):
    """An exporter whose output is a folder. Messages call such a folder `description`."""

    description: str

    def recognises(self, folder: Path, /) -> bool:
        """Return whether it wrote `folder`. No other is replaced, even by force."""

    def write(self, export: Export, folder: Path, /) -> None:
        """Fill the empty `folder`. It is moved into place if this returns."""

    def reference(self, export: Export, folder: Path, /) -> Reference:
        """Return what runs the `folder` that it wrote, for `export --verify`."""


class Reference(Protocol):
    """Another implementation of a model. The registered target makes it from a path or an object.

    Any of these members may be added, and each lets `verify` say more:

    - `weights()`: its weights, by name.
    - `intermediates(inputs)`: the values that it computes, in order, each under a label.
    - `gradients(inputs, cotangents)`: by name, those of its weights and inputs, of the sum of the
      outputs times their cotangents. If it can use only cotangents of its own, set `cotangents`.
    - `recorded_inputs(names)`: the only inputs that it has outputs for.
    - `float_types`: for each output, the dtypes that it is computed in, which set the tolerance.
    - `input_shapes`: for each input, its sizes, with None for a free one.
    - `is_informal`: true if its outputs may have other names and widths, and more may follow them.
    - `notes`: what the report should tell the user.
    """

    name: str

    def __call__(self, inputs: Mapping[str, np.ndarray], /) -> Mapping[str, np.ndarray]:
        """Return the outputs by name, or raise `EshkolError` if it refuses these inputs."""


class Manifold(Protocol):
    """What training asks of the space that a weight lies in. Each method is a JAX function.

    Leading axes count points. Any other method of a built-in manifold, such as `distance`, is
    called by the Eshkol procedure of that name.
    """

    def project(self, x: Array, /) -> Array:
        """Return the point of the manifold that `x` is brought to."""

    def contains(self, x: Array, /) -> Array:
        """Return whether each point lies on the manifold, up to rounding."""

    def is_saturated(self, x: Array, /) -> Array:
        """Return whether each point is as far out as `project` allows."""

    def riemannian_gradient(self, x: Array, gradient: Array, /) -> Array:
        """Return the tangent that stands for the `gradient` of a function of the coordinates."""

    def inner(self, x: Array, u: Array, v: Array, /) -> Array:
        """Return the inner product of two tangents at each point."""

    def squared_speed(self, x: Array, v: Array, /) -> Array:
        """Return, for each coordinate, the squared length of the part of `v` that it belongs to."""

    def advance(self, x: Array, v: Array, carried: Array, /) -> tuple[Array, Array]:
        """Return the point that a step `v` reaches, and the tangent `carried` there."""


@dataclass(frozen=True)
class OptimizerSettings:
    """None asks for the optimizer's own default.

    `manifolds` takes the weights that train, by path, and gives the manifold of each that has one.
    """

    learning_rate: float | None
    steps: int = 100
    schedule: str = "constant"
    warmup: int = 0
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    manifolds: Callable[[Mapping[str, Array]], Mapping[str, Manifold]] | None = None

    def refuse_all_but(self, *followed: str) -> None:
        """Refuse each setting that was given, besides the rate, the steps and those `followed`."""
        for setting in fields(self)[2:]:
            if setting.name in followed or getattr(self, setting.name) == setting.default:
                continue
            option = f"--{setting.name.replace('_', '-')}"
            subject = "weights on manifolds" if setting.name == "manifolds" else option
            message = f"this optimizer does not support {subject}"
            raise EshkolError("usage", message, hint="choose another with --optimizer")


class Optimizer(Protocol):
    def __call__(self, settings: OptimizerSettings, /) -> Any:
        """Return an optax `GradientTransformation`."""
