"""What values an activation takes, in constant memory, and the range that its codes then cover."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_STEPS = 255
_DROPPED_BITS = 16
_TAIL = 1e-4
_SHARES = np.geomspace(1, 1 / 16, 49)


@dataclass(frozen=True)
class Range:
    """It holds 0, which has a code of its own."""

    low: float
    high: float

    @property
    def scale(self) -> np.ndarray:
        step = (self.high - self.low) / _STEPS
        return np.array(step if step >= np.finfo(np.float32).tiny else 1, np.float32)

    @property
    def zero(self) -> np.ndarray:
        return np.array(np.rint(-self.low / self.scale), np.uint8)


class Histogram:
    """A bin is the first 16 bits of a float32, so no bin depends on the data or on its order."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._zeros = 0
        self._counts = np.zeros(2 ** (32 - _DROPPED_BITS), np.int64)

    def add(self, values: np.ndarray) -> None:
        """`values` are finite float32."""
        others = values[values != 0]
        self._zeros += values.size - others.size
        self.low, self.high = (
            float(others.min(initial=self.low)),
            float(others.max(initial=self.high)),
        )
        bins = others.view(np.uint32) >> _DROPPED_BITS
        self._counts += np.bincount(bins, minlength=len(self._counts))

    @property
    def is_empty(self) -> bool:
        """Whether it has seen nothing but zeros."""
        return self.low == self.high

    def _bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the middles of the bins that are in use, in order, and their counts."""
        used = np.flatnonzero(self._counts)
        bits = (used.astype(np.uint32) << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))
        middles = bits.view(np.float32).astype(float).clip(self.low, self.high)
        order = np.argsort(middles)
        return middles[order], self._counts[used][order]

    def whole(self) -> Range:
        return Range(self.low, self.high)

    def without_tails(self) -> Range:
        values, counts = self._bins()
        tail = _TAIL * (counts.sum() + self._zeros)
        low = values[np.argmax(counts.cumsum() > tail)]
        high = values[::-1][np.argmax(counts[::-1].cumsum() > tail)]
        return Range(min(float(low), 0), max(float(high), 0))

    def of_least_error(self) -> Range:
        bins, best = self._bins(), self.whole()

        def error(candidate: Range) -> float:
            return _mean_square_error(*bins, candidate)

        for _ in range(2):
            best = min((Range(best.low, self.high * share) for share in _SHARES), key=error)
            best = min((Range(self.low * share, best.high) for share in _SHARES), key=error)
        return best

    def noise(self, covered: Range) -> float:
        """Return the error of rounding, as a share of the median magnitude. Zeros do not count.

        Outliers would raise a mean, and so hide that they leave the other values few codes.
        """
        values, counts = self._bins()
        order = np.argsort(np.abs(values))
        median = abs(values[order][np.argmax(counts[order].cumsum() >= counts.sum() / 2)])
        return float(np.sqrt(_mean_square_error(values, counts, covered)) / median)


def _mean_square_error(values: np.ndarray, counts: np.ndarray, covered: Range) -> float:
    clipped = values.clip(covered.low, covered.high)
    rounding = np.minimum(float(covered.scale) ** 2 / 12, clipped**2)
    return float(np.average((values - clipped) ** 2 + rounding, weights=counts))


METHODS: dict[str, Callable[[Histogram], Range]] = {
    "minmax": Histogram.whole,
    "percentile": Histogram.without_tails,
    "mse": Histogram.of_least_error,
}
