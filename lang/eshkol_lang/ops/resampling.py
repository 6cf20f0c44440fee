"""Resampling a tensor to another shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length
from eshkol_lang.tensors.sizes import Dim, Shape

# Where cell `i` of `new` cells lies among `old` ones. These are given float32 for the nearest
# cell, as runtimes compute them: its rounding decides which cell that is.
_COORDINATES: dict[str, Callable[[Any, Any, int, int], Any]] = {
    "half-pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch-half-pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "align-corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "half-down": lambda at: np.ceil(at - 0.5),
    "half-up": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceiling": np.ceil,
}


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    exact = ratio.denominator <= 64  # Then float32 multiplies it without rounding.
    return size * ratio.numerator // ratio.denominator if exact else sizes.variable()


def _resized(
    x: Abstract | Array, shape: Shape | None, scale: Sequence[float] | None, mode: str, **_: Any
) -> TensorType:
    rules.require((shape is None) != (scale is None), "needs either a shape or a :scale")
    rules.require(len(shape or scale or ()) == x.ndim, f"needs a value for each of {x.ndim} axes")
    rules.require(mode == "nearest" or dtypes.is_float(x.dtype), "interpolates only floats")
    rules.require(all(factor > 0 for factor in scale or ()), "needs positive scales")
    return TensorType(x.dtype, rules.natural(shape or map(_scaled, x.shape, scale or ())))


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


@op("resize", rule=_resized, domain="anything")
def resize(
    x: Array,
    shape: Sequence[Length] | None = None,
    /,
    *,
    scale: Sequence[float] | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinates: Literal[
        "half-pixel", "pytorch-half-pixel", "align-corners", "asymmetric"
    ] = "half-pixel",
    rounding: Literal["half-down", "half-up", "floor", "ceiling"] = "half-down",
    cubic_coefficient: float = -0.75,
) -> Array:
    """`x` resampled to `shape`, or by a `scale` for each axis, without antialiasing.

    `coordinates` says how new cells map to old ones, and `rounding` which one is nearest.
    """
    target = _resized(x, None if shape is None else tuple(shape), scale, mode).shape
    real = np.float32 if mode == "nearest" else np.float64
    y = x.astype(dtypes.accumulator(x.dtype))
    for axis, (old, new) in enumerate(zip(x.shape, target, strict=True)):
        assert isinstance(new, int)
        rules.require(old or not new, "cannot enlarge an empty axis")
        factor = real(scale[axis]) if scale else real(new) / real(old or 1)
        if factor == 1:
            continue
        at = _COORDINATES[coordinates](np.arange(new, dtype=real), factor, old, new)
        if mode == "nearest":
            y = jnp.take(y, np.clip(_ROUNDINGS[rounding](at), 0, old - 1).astype(int), axis)
            continue
        cells = np.floor(at) + np.array([[0], [1]] if mode == "linear" else [[-1], [0], [1], [2]])
        distance = np.abs(cells - at)
        shares = 1 - distance if mode == "linear" else _cubic(distance, cubic_coefficient)
        taps = jnp.take(y, np.clip(cells, 0, old - 1).astype(int), axis)
        shares = shares.reshape(*shares.shape, *[1] * (x.ndim - axis - 1)).astype(y.dtype)
        y = jnp.sum(taps * shares, axis)
    return y.astype(x.dtype)
