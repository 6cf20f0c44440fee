"""A gradient against central differences, along one random direction for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.verification.report import Check

Point = Mapping[Any, Any]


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
_CANCELLED = 1e-3
_SMALLEST_GROUP, _LARGEST_GROUP = 4, 24
_ALIKE = 30
"""The most by which the slopes of the tensors in a group may differ, as a factor."""
_KINK = "there is a kink or a jump at these inputs"


def size_of(array: np.ndarray) -> float:
    """Return the median size of the elements, from a sample of them; or 1, if that is 0."""
    sample = array.ravel()[:: 1 + array.size // 2**16]
    return (float(np.median(abs(sample))) if array.size else 0) or 1


class Differences:
    """Of the sum of what `function` gives at a point, each result times its `factors`.

    `gradients` gives what is claimed at any point. It is asked only if `point` lies on a kink.
    """

    def __init__(
        self,
        function: Callable[[Point], Mapping[Any, np.ndarray]],
        gradients: Callable[[Point], Point] | None,
        point: Point,
        factors: Mapping[Any, np.ndarray],
        scheme: Scheme,
        random: np.random.Generator,
    ) -> None:
        self._function, self._gradients, self._point = function, gradients, point
        self._factors, self._scheme, self._random = factors, scheme, random
        self._outputs = function(point)
        self._suited = scheme.steps[0]  # A step that suited one tensor likely suits the next.

    def judge(self, check: partial[Check], key: Any, gradient: Any) -> Check:
        check = partial(check, method="differences")
        steps, limit = self._scheme.steps, self._scheme.tolerance
        slopes, claimed, size = self._along_a_line(key, gradient)
        errors = []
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
        # Where the two sides disagree there is no one slope. Several kinks may all but cancel.
        bend, miss = abs(ahead - behind), abs(measured - claimed)
        if self._gradients and not bend <= noise + _CANCELLED * miss:
            return self._judge_nearby(check, key)
        if not bend < miss - noise:
            return check("not checked", note=_KINK)
        note = "its gradient is cut off" if size == 0 else ""
        return check("fail", min(errors), limit, note=note)

    def agreeing_together(self, gradients: Point) -> Iterator[tuple[Any, float]]:
        """Yield tensors that pass in groups, with their errors. Each group costs one difference.

        Each tensor moves so that it has an equal share in the slope, and the group's error is set
        against one share. So a wrong gradient fails here as surely as it would alone.
        """
        scales = {key: size_of(np.asarray(self._point[key])) for key in gradients}
        sizes = {key: float(np.linalg.norm(x)) * scales[key] for key, x in gradients.items()}
        waiting = sorted((key for key in sizes if 0 < sizes[key] < np.inf), key=sizes.__getitem__)
        while waiting:
            share = sizes[waiting[0]]
            group = [key for key in waiting[:_LARGEST_GROUP] if sizes[key] <= _ALIKE * share]
            del waiting[: len(group)]
            lengths = {key: scales[key] * share / sizes[key] for key in group}
            yield from self._agreeing(lengths, gradients, share)

    def _agreeing(
        self, lengths: Mapping[Any, float], gradients: Point, share: float
    ) -> Iterator[tuple[Any, float]]:
        """A group that fails is halved: fewer tensors cross fewer kinks."""
        if len(keys := list(lengths)) < _SMALLEST_GROUP:
            return
        normal = self._random.standard_normal
        direction = {key: normal(gradients[key].shape) * lengths[key] for key in keys}
        claimed = sum(np.vdot(np.asarray(gradients[key]), direction[key]) for key in keys)
        for step in dict.fromkeys((self._suited, self._scheme.steps[-1])):
            ahead, behind, _ = self._slopes(direction, step)
            if (error := abs((ahead + behind) / 2 - claimed) / share) <= self._scheme.tolerance:
                self._suited = step
                yield from ((key, float(error)) for key in keys)
                return
        for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
            yield from self._agreeing({key: lengths[key] for key in half}, gradients, share)

    def has_kink(self, key: Any, gradient: Any) -> bool:
        slopes, _, size = self._along_a_line(key, gradient)
        ahead, behind, noise = slopes(self._scheme.steps[-1])
        return abs(ahead - behind) > noise + 10 * self._scheme.tolerance * size

    def _judge_nearby(self, check: partial[Check], key: Any) -> Check:
        if self._nearby and np.isfinite(self._nearby[1][key]).all():
            differences, gradients = self._nearby
            found = differences.judge(check, key, gradients[key])
            return replace(found, note=found.note or "checked beside a kink at these inputs")
        return check("not checked", note=_KINK)

    @cached_property
    def _nearby(self) -> tuple[Differences, Point] | None:
        """Zeros move too, and only upwards, where roots and logarithms are defined."""
        assert self._gradients
        moved, scheme = dict(self._point), self._scheme
        for key in self._gradients(self._point):
            start = np.asarray(moved[key])
            shift = self._random.uniform(5, 15, start.shape) * scheme.steps[0] * size_of(start)
            moved[key] = start + shift
        try:
            found = Differences(self._function, None, moved, self._factors, scheme, self._random)
            is_alike = all(found._outputs[n].shape == f.shape for n, f in self._factors.items())
            return (found, self._gradients(moved)) if is_alike else None
        except EshkolError:
            return None

    def _along_a_line(self, key: Any, gradient: Any) -> tuple[Callable[[float], Any], float, float]:
        """Return its slopes for a step, the slope that `gradient` claims, and their likely size."""
        start, gradient = np.asarray(self._point[key]), np.asarray(gradient)
        direction = self._random.standard_normal(start.shape) * (scale := size_of(start))
        slopes = cache(partial(self._slopes, {key: direction}))
        return slopes, float(np.vdot(gradient, direction)), float(np.linalg.norm(gradient)) * scale

    def _slopes(self, direction: Point, step: float) -> tuple[float, float, float]:
        """Return the slopes on either side of the point, and how far rounding may move them."""
        slopes, noise = [], 0.0
        for signed in (step, -step):
            shifted = {k: np.asarray(self._point[k]) + signed * x for k, x in direction.items()}
            outputs = self._function({**self._point, **shifted})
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
        if y.size and not drawn.sum():  # That would hide the gradient of a bias.
            drawn.flat[0] *= -1
        factors[name] = np.where(np.isfinite(y), drawn, 0)
    return factors
