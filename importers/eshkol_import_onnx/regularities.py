"""Patterns in an array's elements that show it was computed by a formula, and not learned."""

from __future__ import annotations

import numpy as np

_MASKING = 1e4
_ROUNDING = 5e-3  # Enough for float16.
_FEWEST_TERMS = 8
_MOST_TERMS = 64


def is_regular(array: np.ndarray) -> bool:
    """Return whether the array holds nothing but zeros and one other value."""
    others = array[array != 0]
    return bool((others == others[:1]).all())


def is_mask(array: np.ndarray) -> bool:
    lowest = float(array.min())
    return not np.isfinite(lowest) or (lowest <= -_MASKING and is_regular(array))


def is_positional(array: np.ndarray) -> bool:
    """Return whether the array is a table of sinusoids, or the frequencies of one."""
    table = array.squeeze()
    if table.ndim == 1:
        return _is_geometric(table.astype(float))
    return table.ndim == 2 and (_is_sinusoidal(table) or _is_sinusoidal(table.T))


def _is_geometric(terms: np.ndarray) -> bool:
    if len(terms) < _FEWEST_TERMS or not 0 < 2 * terms.min() < terms.max():
        return False
    return bool(np.ptp(np.diff(np.log(terms))) < _ROUNDING)


def _is_sinusoidal(table: np.ndarray) -> bool:
    """Down a column of any one frequency, x[t - 1] + x[t + 1] is a fixed multiple of x[t]."""
    x = table[:_MOST_TERMS].astype(float)
    if len(x) < _FEWEST_TERMS or not 0.9 < abs(x).max() <= 1 or is_regular(x):
        return False
    middle, neighbours = x[1:-1], x[:-2] + x[2:]
    multiple = (middle * neighbours).sum(0) / np.maximum(np.square(middle).sum(0), 1e-30)
    return bool(abs(neighbours - multiple * middle).max() < _ROUNDING)
