"""LoRA: weights that stay as they are, and to which a product of two thin matrices is added."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.library.weights import Declaration
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.model.declarations import paths_of

Weights = Mapping[str, Any]

_ROOT = "lora."


def _factors(path: str) -> tuple[str, str]:
    return f"{_ROOT}{path}.down", f"{_ROOT}{path}.up"


def parted(weights: Weights, declarations: Sequence[Declaration]) -> tuple[Weights, Weights]:
    """Return a model's own weights, and those of its adapters."""
    bases = (path.removeprefix(_ROOT).rpartition(".")[0] for path in weights)
    factors = {each for base in bases if base in weights for each in _factors(base)}
    changes = {path: x for path, x in weights.items() if path in factors}
    if changes and not any(each.lora for each in declarations):
        raise _undeclared(changes)
    return {path: x for path, x in weights.items() if path not in changes}, changes


def _undeclared(paths: Any) -> EshkolError:
    return EshkolError(
        "weights",
        f"the weights hold adapters that the source does not declare: {listing(paths, 2)}",
        hint="restore the (weight … :lora …) forms; export merges the adapters",
    )


class Adapters:
    """With any, only they train, and the weights that a later form gives the role `trained`."""

    def __init__(self, declarations: Sequence[Declaration], weights: Weights) -> None:
        self._declared: dict[str, Declaration] = {}
        self._also_trained: set[str] = set()
        for each in declarations:
            if each.lora:
                self._declared |= dict.fromkeys(paths_of(each, weights), each)
            elif self._declared and each.role == "trained":
                self._also_trained.update(paths_of(each, weights))
        on_manifolds = {
            p for each in declarations if each.manifold for p in paths_of(each, weights)
        }
        for path, declaration in self._declared.items():
            if weights[path].ndim < 2 or not dtypes.is_float(weights[path].dtype):
                message = f"{path} is no matrix of floats, so it cannot have an adapter"
                raise EshkolError("weights", message, span=declaration.span)
            if path in on_manifolds:
                message = f"an adapter would move {path} off its manifold"
                raise EshkolError("weights", message, span=declaration.span)

    def __bool__(self) -> bool:
        return bool(self._declared)

    def are_among(self, weights: Weights) -> bool:
        return any(_factors(path)[0] in weights for path in self._declared)

    def roles(self, plain: Mapping[str, str]) -> dict[str, str]:
        frozen = [path for path in plain if plain[path] == "trained" and self]
        factors = [each for path in self._declared for each in _factors(path)]
        trained = [*factors, *(x for x in self._also_trained if plain[x] == "trained")]
        return {**plain, **dict.fromkeys(frozen, "constant"), **dict.fromkeys(trained, "trained")}

    def settled(self, weights: Weights, stored: Weights) -> dict[str, Any]:
        """Return every adapter's factors. New ones have the product 0."""
        found = {}
        for path, declaration in self._declared.items():
            for name, new in zip(
                _factors(path), _new(path, weights[path], declaration), strict=True
            ):
                found[name] = stored.get(name, new)
                if found[name].shape != new.shape:
                    shapes = show_shape(found[name].shape), show_shape(new.shape)
                    message = f"{name} is stored as {shapes[0]}, but this rank needs {shapes[1]}"
                    raise EshkolError("weights", message, span=declaration.span)
        if stray := stored.keys() - found.keys():
            raise _undeclared(sorted(stray))
        return found

    def merged(self, weights: Weights) -> dict[str, Any]:
        """Return the weights that `forward` reads."""
        found = dict(weights)
        for path, declaration in self._declared.items() if self.are_among(weights) else ():
            down, up = map(found.pop, _factors(path))
            assert declaration.lora
            change = ops.matmul(ops.multiply(down, declaration.lora[1]), up)
            base = found[path]
            total = ops.add(ops.cast(base, change.dtype), ops.reshape(change, base.shape))
            found[path] = ops.cast(total, base.dtype)
        return found


def _new(path: str, weight: Any, declaration: Declaration) -> tuple[np.ndarray, np.ndarray]:
    assert declaration.lora
    rank, dtype = declaration.lora[0], dtypes.accumulator(weight.dtype)
    rows, *rest = weight.shape
    draws = np.random.default_rng(zlib.crc32(path.encode())).uniform(-1, 1, (rows, rank))
    return (draws / math.sqrt(rows)).astype(dtype), np.zeros((rank, math.prod(rest)), dtype)
