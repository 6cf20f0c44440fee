"""Resampling a tensor to another shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from eshkol_lang.ops import as_written
from eshkol_lang.ops.interpolation import REACH, Mode, share
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import TensorType, known_elements
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length, Operand
from eshkol_lang.tensors.sizes import Dim, Shape


def _half_pixel(i: Any, scale: Any, old: int, new: int) -> Any:
    return (i + 0.5) / scale - 0.5


# Where cell `i` of `new` cells lies among `old` ones. These are given float32 for the nearest
# cell, as runtimes compute them: its rounding decides which cell that is.
_COORDINATES: dict[str, Callable[[Any, Any, int, int], Any]] = {
    "half-pixel": _half_pixel,
    "pytorch-half-pixel": lambda i, scale, old, new: _half_pixel(i, scale, old, new) * (new > 1),
    "symmetric-half-pixel": lambda i, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5
    ),
    "tf-half-pixel": lambda i, scale, old, new: (i + 0.5) / scale,
    "align-corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
_TIE = 1e-6  # A place this near to halfway between two cells was meant to be halfway.
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "half-down": lambda xp, at: xp.floor(at) + (at - xp.floor(at) > 0.5 + _TIE),
    "half-up": lambda xp, at: xp.floor(at) + (at - xp.floor(at) >= 0.5 - _TIE),
    "floor": lambda xp, at: xp.floor(at),
    "ceiling": lambda xp, at: xp.ceil(at),
}


def _scaled(size: Dim, scale: float) -> Dim:
    rules.require(0 < scale < math.inf, "needs positive scales")
    if isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    exact = ratio.denominator <= 64  # Then float32 multiplies it without rounding.
    return size * ratio.numerator // ratio.denominator if exact else sizes.variable()


def _fitting_scale(olds: Sequence[Any], shape: Sequence[Any], fit: str) -> np.float32:
    rules.require(all(olds), "cannot keep the proportions of an empty tensor")
    scales = np.array(shape, "float32") / np.array(olds, "float32")
    return scales.min() if fit == "contain" else scales.max()


def _fitted(olds: Sequence[Dim], shape: Sequence[Dim], fit: str) -> Sequence[Dim]:
    if fit == "stretch":
        return shape
    if not all(isinstance(size, int) for size in (*olds, *shape)):
        return [sizes.variable() for _ in olds]
    scales = _fitting_scale(olds, shape, fit) * np.array(olds, "float32")
    return [math.floor(size + 0.5) for size in scales.tolist()]


def _resized(
    x: Any,
    shape: Sequence[Dim] | None,
    scale: Sequence[float] | None,
    factors: Any,
    axes: Sequence[int] | None,
    fit: str,
    mode: str,
    region: Any,
    **_: Any,
) -> TensorType:
    given = [each for each in (shape, scale, factors) if each is not None]
    rules.require(len(given) == 1, "needs either a shape or a :scale")
    olds = [x.shape[axis] for axis in rules.axes(axes, x.ndim)]
    counts = (len(given[0]),) if factors is None else factors.shape
    rules.require(_is_vector(counts, len(olds)), f"needs a value for each of {len(olds)} axes")
    is_region = region is None or _is_vector(region.shape, 2 * len(olds))
    rules.require(is_region, f"needs a region of {len(olds)} starts and then as many ends")
    is_number = dtypes.is_float(x.dtype) or dtypes.is_integer(x.dtype)
    rules.require(mode == "nearest" or is_number, "interpolates only real numbers")
    rules.require(fit == "stretch" or shape is not None, "needs a shape to :fit")
    if shape is not None:
        news = _fitted(olds, rules.natural(shape), fit)
    else:
        news = [*map(_scaled, olds, scale)] if scale else [sizes.variable() for _ in olds]
    changed = dict(zip(rules.axes(axes, x.ndim), news, strict=True))
    return TensorType(x.dtype, rules.natural(changed.get(*each) for each in enumerate(x.shape)))


def _is_vector(shape: Shape, length: int) -> bool:
    return len(shape) == 1 and not sizes.differ(shape[0], length)


def spanning(start: Array, end: Array, old: int, new: int) -> Array:
    """Return `new` evenly spaced places among `old` cells, whose first is 0 and whose last is 1."""
    if new == 1:
        return 0.5 * (start + end) * (old - 1)
    steps = jnp.arange(new, dtype=start.dtype) * (end - start) * (old - 1)
    return start * (old - 1) + as_written.divide(steps, new - 1)


@dataclass(frozen=True)
class _Filter:
    mode: str
    cubic_coefficient: float
    exclude_outside: bool

    def apply(self, x: Array, axis: int, at: Any, narrowing: Any, about: float) -> Array:
        """Return `x` at the places `at`, through a filter that is `1 / narrowing` times as wide.

        `about` is `narrowing` as a plain number.
        """
        xp, old = at.__array_namespace__(), x.shape[axis]
        reach = math.ceil(REACH[self.mode] / about)
        cells = xp.floor(at) + np.arange(1 - reach, 1 + reach, dtype=at.dtype)[:, None]
        shares = share((cells - at) * narrowing, self.mode, self.cubic_coefficient)
        if self.exclude_outside:
            shares = shares * ((cells >= 0) & (cells < old))
        total = shares.sum(0)
        shares = shares / xp.where(total == 0, 1, total)
        taps = jnp.take(x, xp.clip(cells, 0, old - 1).astype(int), axis)
        return jnp.sum(taps * _along(shares, axis, x).astype(x.dtype), axis)


def _along(values: Any, axis: int, x: Array) -> Any:
    return values.reshape(*values.shape, *[1] * (x.ndim - axis - 1))


def _whole(y: Array, dtype: dtypes.DType, *, rounds: bool) -> Array:
    """Return the integers of `dtype` that stand for `y`, still as floats."""
    # A flat stretch of 100s must not be cut to 99 for a rounding in its shares.
    nudged = y * (1 + 16 * jnp.finfo(y.dtype).eps)
    limits = jnp.iinfo(dtype)
    whole = jnp.floor(nudged + 0.5) if rounds else jnp.trunc(nudged)
    return jnp.clip(whole, float(limits.min), float(limits.max))


@op("resize", rule=_resized, domain="anything")
def resize(
    x: Array,
    shape: Sequence[Length] | None = None,
    /,
    *,
    scale: Sequence[float] | None = None,
    factors: Operand | None = None,
    axes: Sequence[int] | None = None,
    fit: Literal["stretch", "contain", "cover"] = "stretch",
    mode: Mode = "nearest",
    coordinates: Literal[
        "half-pixel",
        "pytorch-half-pixel",
        "symmetric-half-pixel",
        "tf-half-pixel",
        "align-corners",
        "asymmetric",
    ] = "half-pixel",
    rounding: Literal["half-down", "half-up", "floor", "ceiling"] = "half-down",
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    region: Operand | None = None,
    fill: float = 0.0,
) -> Array:
    """`x` resampled to `shape`, or by a `scale`, on each of `axes` or on all.

    `factors` is a scale in a tensor; code in which it depends on an input is interpreted. A `fit`
    keeps the proportions, within `shape` or around it. `coordinates` says how new cells map to old
    ones, and `rounding` which one is nearest. Instead, a `region` gives each axis's first place and
    then each one's last, from 0 to 1, and places outside `x` hold `fill`. `antialias` widens the
    filter where an axis shrinks. A filter repeats the edge, unless it must `exclude-outside`.
    Integers are cut towards zero by the plain linear filter, and rounded by the others.
    """
    if factors is not None:
        scale = known_elements(factors).tolist()
    target = _resized(x, shape, scale, None, axes, fit, mode, region).shape
    chosen = rules.axes(axes, x.ndim)
    if shape and fit != "stretch":
        scale = [float(_fitting_scale([x.shape[axis] for axis in chosen], shape, fit))] * len(shape)
    real = np.float32 if mode == "nearest" else dtypes.in_effect(dtypes.F64).type
    is_whole = mode != "nearest" and dtypes.is_integer(x.dtype)
    rounds = antialias or mode == "cubic"
    y = x.astype(real if is_whole else dtypes.accumulator(x.dtype))
    interpolation, outside = _Filter(mode, cubic_coefficient, exclude_outside), jnp.asarray(False)
    for position, axis in sorted(enumerate(chosen), key=lambda pair: -pair[1]):
        old, new = x.shape[axis], target[axis]
        assert isinstance(new, int)
        rules.require(old or not new, "cannot enlarge an empty axis")
        factor: Any = real(scale[position]) if scale else real(new) / real(old or 1)
        if new == 0 or (factor == 1 and region is None):
            y = y[(slice(None),) * axis + (slice(new),)]
            continue
        narrowing = min(float(factor), 1) if antialias else 1
        if factors is not None and mode != "nearest":
            factor = factors[position].astype(real)  # It has a gradient.
        if region is None:
            at = _COORDINATES[coordinates](np.arange(new, dtype=real), factor, old, new)
        else:
            ends = region.astype(dtypes.accumulator(region.dtype))[position :: len(chosen)]
            at = jnp.reshape(spanning(ends[0], ends[1], old, new), new)
            outside = outside | _along((at < 0) | (at > old - 1), axis, x)
        if mode == "nearest":
            cells = _ROUNDINGS[rounding](at.__array_namespace__(), at)
            y = jnp.take(y, cells.clip(0, old - 1).astype(int), axis)
            continue
        y = interpolation.apply(y, axis, at, factor if narrowing < 1 else 1, narrowing)
        if is_whole and antialias:  # Image libraries round each pass.
            y = _whole(y, x.dtype, rounds=True)
    y = (_whole(y, x.dtype, rounds=rounds) if is_whole else y).astype(x.dtype)
    return y if region is None else jnp.where(outside, jnp.asarray(fill).astype(x.dtype), y)
