"""The ways to lay one tensor over another, and how alike their values then are."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from itertools import permutations
from typing import TypeVar

import numpy as np

Order = tuple[int, ...]
Shape = tuple[int, ...]
Key = TypeVar("Key")

# Unrelated tensors of one scale are √2 apart, and fine-tuning moves a weight by a few hundredths.
NEAR = 0.5
_ROUNDING = 2**-7
# Fewer numbers than this come near each other by chance.
_FEWEST_TO_BE_NEAR = 16
_MARGIN = 3
_MOST_AXES = 5
_SAMPLE = 4096


@functools.cache
def orders(ours: Shape, theirs: Shape) -> frozenset[Order]:
    """Return each order of our axes that gives their shape, or would but for axes of size 1."""
    axes = tuple(range(len(ours)))
    tried = permutations(axes) if len(ours) <= _MOST_AXES else [axes]
    plain = tuple if len(ours) == len(theirs) else _squeezed
    return frozenset(o for o in tried if plain(tuple(ours[a] for a in o)) == plain(theirs))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def effect(order: Order, shape: Shape) -> Order:
    """Orders with one effect put the elements in one sequence."""
    return tuple(axis for axis in order if shape[axis] != 1)


def distance(ours: np.ndarray, theirs: np.ndarray, order: Order) -> float:
    """Return how far apart they are, in units of their spread: infinite if values cannot tell."""
    x, y = _samples(ours, theirs, order)
    if not y.size or not (spread := float(np.linalg.norm(y - y.mean()))):
        return math.inf
    gap = float(np.linalg.norm(x - y))
    is_rounded = gap <= _ROUNDING * spread
    return gap / spread if is_rounded or y.size >= _FEWEST_TO_BE_NEAR else math.inf


def is_same(ours: np.ndarray, theirs: np.ndarray, order: Order) -> bool:
    return bool(np.allclose(*_samples(ours, theirs, order), rtol=_ROUNDING, atol=1e-7))


def is_rescaled(ours: np.ndarray, theirs: np.ndarray, order: Order) -> bool:
    """Return whether ours is theirs times a factor, or plus a shift, and not theirs itself."""
    x, y = _samples(ours, theirs, order)
    if y.size < _FEWEST_TO_BE_NEAR or not (x.std() and y.std()) or is_same(ours, theirs, order):
        return False
    residual = x - np.polyval(np.polyfit(y, x, 1), y)
    fits = np.linalg.norm(residual) < NEAR * np.linalg.norm(x - x.mean())
    return bool(fits and _MARGIN * np.linalg.norm(residual) < np.linalg.norm(x - y))


def nearest(distances: Mapping[Key, float]) -> Key | None:
    """Return the one that is near, and much nearer than any other."""
    first, second, *_ = [*sorted(distances.values()), math.inf, math.inf]
    is_clear = first < NEAR and _MARGIN * first < second
    return min(distances, key=distances.__getitem__) if is_clear else None


def _samples(ours: np.ndarray, theirs: np.ndarray, order: Order) -> tuple[np.ndarray, np.ndarray]:
    chosen = _positions(theirs.size)
    x, y = (np.real(each.flat[chosen]).astype(float) for each in (ours.transpose(order), theirs))
    is_finite = np.isfinite(x) & np.isfinite(y)
    return x[is_finite], y[is_finite]


@functools.cache
def _positions(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False))
