"""A model on one set of inputs, as functions of all its tensors: as it is, and in float64."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import observing
from eshkol_lang.transforms import modes, rules
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model
from eshkol_port.model.staged import Staged

Arrays = Mapping[str, Any]


class Key(NamedTuple):
    is_input: bool
    name: str


Point = Mapping[Key, Any]


class Runs:
    """`keys` are the tensors that have a gradient: the weights that train, and float inputs."""

    def __init__(self, model: Model, inputs: Arrays) -> None:
        self.model, inputs = model, prepare(model._program.inputs, inputs)
        self.given = {Key(False, path): x for path, x in model._weights.items()}
        self.given |= {
            Key(True, name): x if x.dtype == dtypes.STRING else jnp.asarray(x)
            for name, x in inputs.items()
        }
        self.keys = [Key(False, path) for path in model._trained()]
        self.keys += [Key(True, name) for name, x in inputs.items() if _is_real(x)]
        self._reverse, self._forward = Staged(self._pull), Staged(self._push)

    @cached_property
    def point(self) -> Point:
        """Every tensor, with the floats in float64."""
        return {k: x.astype(float) if _is_real(x) else x for k, x in self.given.items()}

    def outputs(self, point: Point) -> dict[str, np.ndarray]:
        with dtypes.widened():
            outputs = self.model._program.staged(*parted(point))
        return {name: np.asarray(y) for name, y in outputs.items()}

    def gradients(self, point: Point, factors: Arrays, *, widened: bool = True) -> Point:
        """Return those of the sum of the outputs times their `factors`."""
        with dtypes.widened(widened):
            return self._reverse(point, factors)

    def slope(self, direction: Point, factors: Arrays) -> float:
        """Return the slope of that sum along `direction`, by forward mode."""
        with dtypes.widened():
            return float(self._forward(self.point, direction, factors))

    def shaken(self, size: float) -> Iterator[Point]:
        """Yield the point with each float moved by about `size` of itself, in opposite pairs.

        Whole numbers stay: they are masks and counts, which no rounding changes.
        """
        floats = {key: x for key, x in self.point.items() if _is_real(x)}
        for seed, signed in product(range(2), (size, -size)):
            random, moved = np.random.default_rng(seed), {}
            for key, x in zip(floats, map(np.asarray, floats.values()), strict=True):
                moved[key] = x * (1 + signed * random.uniform(-1, 1, x.shape) * (x != x.round()))
            yield {**self.point, **moved}

    def _total(self, point: Point, varied: Point, factors: Arrays) -> tuple[Any, Any]:
        moved = parted({**point, **varied})
        outputs, failure = failures.collect(lambda: self.model._program.evaluate(*moved))
        terms = (jnp.where(f != 0, _carried(outputs[name]), 0) * f for name, f in factors.items())
        return sum((term.sum() for term in terms), jnp.zeros(())), failure

    def _pull(self, point: Point, factors: Arrays) -> Point:
        varied = {key: point[key] for key in self.keys}
        with modes.differentiating("reverse"):
            gradients, failure = jax.grad(self._total, 1, has_aux=True)(point, varied, factors)
        failures.report(failure)
        return gradients

    def _push(self, point: Point, direction: Point, factors: Arrays) -> Any:
        varied = {key: point[key] for key in direction}
        with modes.differentiating("forward"):
            _, slope, failure = jax.jvp(
                lambda varied: self._total(point, varied, factors), (varied,), (direction,), True
            )
        failures.report(failure)
        return slope


class Gradients:
    """Those of the sum of the outputs times their `factors`: `exact` in float64, and `narrow`."""

    def __init__(self, runs: Runs, factors: Arrays) -> None:
        self.runs, self.factors = runs, factors
        called = set()
        with rules.noting() as uses, observing(lambda call, _: called.add(call.op)):
            self.exact = runs.gradients(runs.point, factors)
        self.narrow = runs.gradients(runs.given, factors, widened=False)
        self.has_rules, self.calls_c = bool(uses), any(op.is_foreign for op in called)


def parted(point: Point) -> tuple[Arrays, Arrays]:
    """Return the weights and the inputs."""
    weights = {key.name: x for key, x in point.items() if not key.is_input}
    return weights, {key.name: x for key, x in point.items() if key.is_input}


def _carried(x: Any) -> Any:
    return x.astype(dtypes.carrier(x.dtype))


def _is_real(x: Any) -> bool:
    """A narrow float is a code, as a quantised integer is: it has no slope and no rounding."""
    return dtypes.is_float(x.dtype) and not dtypes.is_narrow(x.dtype)
