"""A gradient against central differences, along one random direction for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from eshkol_port.verification.report import Check


@dataclass(frozen=True)
class Scheme:
    """Steps are relative to a tensor's size. A short one crosses few kinks, but rounds badly."""

    steps: tuple[float, ...]
    rounding: float
    tolerance: float


FLOAT64 = Scheme((1e-5, 1e-6, 1e-7, 1e-8), 64 * float(np.finfo("float64").eps), 1e-5)
FLOAT32 = Scheme((1e-2, 3e-3, 1e-3), 2 * float(np.finfo("float32").eps), 5e-3)
"""For a function that calls C, which stays in its own precision."""

_MEASURABLE = 0.05


def size_of(array: np.ndarray) -> float:
    """Return the median size of the elements, from a sample of them; or 1, if that is 0."""
    sample = array.ravel()[:: 1 + array.size // 2**16]
    return (float(np.median(abs(sample))) if array.size else 0) or 1


class Differences:
    """Of the sum of what `function` gives at `point`, each result times its `factors`."""

    def __init__(
        self,
        function: Callable[[Any], Mapping[Any, np.ndarray]],
        point: Mapping[Any, Any],
        factors: Mapping[Any, np.ndarray],
        scheme: Scheme,
        random: np.random.Generator,
    ) -> None:
        self._function, self._point, self._factors = function, point, factors
        self._scheme, self._random = scheme, random
        self._outputs = function(point)
        self._suited = scheme.steps[0]  # A step that suited one tensor likely suits the next.

    def judge(self, check: partial[Check], key: Any, gradient: Any) -> Check:
        check = partial(check, method="differences")
        steps, limit = self._scheme.steps, self._scheme.tolerance
        start, gradient = np.asarray(self._point[key]), np.asarray(gradient)
        direction = self._random.standard_normal(start.shape) * (scale := size_of(start))
        claimed, size = np.vdot(gradient, direction), np.linalg.norm(gradient) * scale
        errors = []
        slopes = cache(partial(self._slopes, key, start, direction))
        for step in (self._suited, *steps):
            ahead, behind, noise = slopes(step)
            measured = (ahead + behind) / 2
            # Only the longest step may plead rounding, which the others could plead for anything.
            floor = noise if step == steps[0] else 0
            if max(size, abs(ahead), abs(behind)) <= floor:
                return check("pass", 0.0, limit, note="its gradient is zero")
            span = max(size, abs(measured), np.finfo(float).tiny)
            errors.append(float(abs(measured - claimed) / span))
            if errors[-1] <= limit:
                self._suited = step
                return check("pass", errors[-1], limit)
            if errors[-1] * span <= floor:
                if floor > _MEASURABLE * span:
                    return check("not checked", note="its gradient is too small to measure")
                return check("pass", errors[-1], floor / span)
        # Where the two sides disagree there is no one slope, and either may be the one reported.
        if not abs(ahead - behind) < abs(measured - claimed) - noise:
            return check("not checked", note="there is a kink or a jump at these inputs")
        return check(
            "fail", min(errors), limit, note="its gradient is cut off" if size == 0 else ""
        )

    def _slopes(
        self, key: Any, start: np.ndarray, direction: np.ndarray, step: float
    ) -> tuple[float, float, float]:
        """Return the slopes on either side of `start`, and how far rounding may move them."""
        slopes, noise = [], 0.0
        for signed in (step, -step):
            outputs = self._function({**self._point, key: start + signed * direction})
            change = 0.0
            for name, factors in self._factors.items():
                before, after = self._outputs[name], outputs[name]
                if after.shape != before.shape:
                    return np.nan, np.nan, 0
                # Subtracting first keeps a mask's huge constants out of the sum.
                moved = (factors != 0) & (after != before)
                change += np.vdot(factors[moved], after[moved] - before[moved])
                noise += (
                    self._scheme.rounding * np.linalg.norm(factors[moved] * before[moved]) / step
                )
            slopes.append(change / signed)
        return slopes[0], slopes[1], noise


def random_factors(
    outputs: Mapping[Any, np.ndarray], random: np.random.Generator
) -> dict[Any, np.ndarray]:
    """Return a factor for each finite element. They have few bits, so any float type holds them."""
    factors = {}
    for name, y in outputs.items():
        drawn = (np.floor(random.standard_normal(y.shape) * 16) + 0.5) / 16
        factors[name] = np.where(np.isfinite(y), drawn, 0)
    return factors
