"""Gradients against float64 central differences, along one random direction for each tensor.

The function differentiated is a fixed random sum of every float output. Differences of the model's
own forward pass show that its gradients belong to it; the value checks tie it to the reference.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.transforms import modes
from eshkol_port.model.model import Model
from eshkol_port.model.staged import Staged
from eshkol_port.verification.cases import Case
from eshkol_port.verification.report import Check

TOLERANCE = 1e-5
# Relative to a tensor's own size. A shorter step crosses fewer kinks, but rounds worse.
_STEPS = (1e-5, 1e-6, 1e-7, 1e-8)
_ROUNDING = 64 * np.finfo(float).eps

Arrays = Mapping[str, Any]
Key = tuple[int, str]
_WEIGHTS, _INPUTS = 0, 1


class GradientChecker:
    """`keys` are the tensors that have a gradient: the weights that train, and float inputs."""

    def __init__(self, model: Model, case: Case, seed: int, reference: Any) -> None:
        self.case, self.program = case, model._program
        self.random = np.random.default_rng(seed)
        self.unread = set(model._graph.unread_weights()) if model._graph else set()
        floats = (name for name, x in case.inputs.items() if dtypes.is_float(x.dtype))
        self.keys = [
            *((_WEIGHTS, path) for path in model._trained()),
            *((_INPUTS, n) for n in floats),
        ]
        given = model._weights, case.inputs
        self.point = [{name: _widened(array) for name, array in part.items()} for part in given]
        self.outputs = self._forward(self.point)
        self.factors = {
            name: np.where(np.isfinite(y), self.random.standard_normal(y.shape), 0)
            for name, y in self.outputs.items()
        }
        self.theirs = {}
        if hasattr(reference, "gradients"):
            dtypes_ = {name: y.dtype for name, y in reference(case.inputs).items()}
            self.factors = {n: f.astype(dtypes_.get(n, float)) for n, f in self.factors.items()}
            self.theirs = reference.gradients(case.inputs, self.factors)
        differentiate = Staged(self._differentiate)
        self.finite = {k: bool(jnp.isfinite(g).all()) for k, g in differentiate(given).items()}
        with dtypes.widened():
            self.gradients = differentiate(self.point)

    def _forward(self, point: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        with dtypes.widened():
            outputs = self.program.staged(*point)
        return {name: np.asarray(y) for name, y in outputs.items() if dtypes.is_float(y.dtype)}

    def _differentiate(self, point: Any) -> dict[Key, jax.Array]:
        def total(varied: Mapping[Key, Any]) -> tuple[Any, Any]:
            moved = _with(point, varied)
            outputs, failure = failures.collect(lambda: self.program.evaluate(*moved))
            terms = (jnp.where(f != 0, outputs[name], 0) * f for name, f in self.factors.items())
            return sum((term.sum() for term in terms), 0.0), failure

        varied = {(part, name): point[part][name] for part, name in self.keys}
        with modes.differentiating("reverse"):
            gradients, failure = jax.grad(total, has_aux=True)(varied)
        failures.report(failure)
        return gradients

    def checks(self) -> Iterator[Check]:
        for key in self.keys:
            check = partial(Check, "gradient", key[1], self.case.title)
            if key[0] == _WEIGHTS and key[1] in self.unread:
                yield check("not checked", note="the model never reads it")
            elif not any(factors.any() for factors in self.factors.values()):
                yield check("not checked", note="no output holds a finite float")
            elif not (self.finite[key] and np.isfinite(self.gradients[key]).all()):
                yield check("fail", note="its gradient is not finite")
            elif key[1] in self.theirs:
                ours, theirs = np.asarray(self.gradients[key]), np.asarray(self.theirs[key[1]])
                error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
                yield check("pass" if error <= 1e-4 else "fail", error, 1e-4)
            else:
                yield self._check(check, key)

    def _check(self, check: partial[Check], key: Key) -> Check:
        start, gradient = np.asarray(self.point[key[0]][key[1]]), np.asarray(self.gradients[key])
        scale = float(np.median(abs(start))) if start.size else 0
        direction = self.random.standard_normal(start.shape) * (scale or 1)
        claimed, size = np.vdot(gradient, direction), np.linalg.norm(gradient) * (scale or 1)
        errors = []
        for step in _STEPS:
            ahead, behind, noise = self._slopes(key, start, direction, step)
            measured = (ahead + behind) / 2
            # Only the longest step may plead rounding, which the others could plead for anything.
            floor = noise if step == _STEPS[0] else 0
            if max(size, abs(ahead), abs(behind)) <= floor:
                return check("pass", 0.0, TOLERANCE, note="its gradient is zero")
            span = max(size, abs(measured), floor / TOLERANCE, np.finfo(float).tiny)
            errors.append(float(abs(measured - claimed) / span))
            if errors[-1] <= TOLERANCE:
                return check("pass", errors[-1], TOLERANCE)
        # Where the two sides disagree there is no one slope, and either may be the one reported.
        if not abs(ahead - behind) < abs(measured - claimed) - noise:
            return check("not checked", note="the model has a kink or a jump at these inputs")
        note = "its gradient is cut off" if size == 0 else ""
        return check("fail", min(errors), TOLERANCE, note=note)

    def _slopes(
        self, key: Key, start: np.ndarray, direction: np.ndarray, step: float
    ) -> tuple[float, float, float]:
        """Return the slopes on either side of `start`, and how far rounding may move them."""
        slopes, noise = [], 0.0
        for signed in (step, -step):
            outputs = self._forward(_with(self.point, {key: start + signed * direction}))
            change = 0.0
            for name, factors in self.factors.items():
                before, after = self.outputs[name], outputs[name]
                if after.shape != before.shape:
                    return np.nan, np.nan, 0
                # Subtracting first keeps a mask's huge constants out of the sum.
                moved = (factors != 0) & (after != before)
                change += np.vdot(factors[moved], after[moved] - before[moved])
                noise += _ROUNDING * np.linalg.norm(factors[moved] * before[moved]) / step
            slopes.append(change / signed)
        return slopes[0], slopes[1], noise


def _widened(array: Any) -> jax.Array:
    return jnp.asarray(array, dtypes.F64 if dtypes.is_float(array.dtype) else None)


def _with(point: Any, changes: Mapping[Key, Any]) -> list[dict[str, Any]]:
    moved = [dict(part) for part in point]
    for (part, name), array in changes.items():
        moved[part][name] = array
    return moved
