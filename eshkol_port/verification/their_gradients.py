"""A model's gradients against those that its reference computes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.verification.report import Check
from eshkol_port.verification.rounding import MARGIN, epsilon
from eshkol_port.verification.runs import Gradients, Key
from eshkol_port.verification.trials import Trial
from eshkol_port.verification.values import LIMITS
from eshkol_port.verification.weights import Pair, Pairing

Arrays = Mapping[str, np.ndarray]

_HOPELESS = 0.05


def shared_factors(trial: Trial, factors: Arrays) -> Arrays:
    """Return the factors of a sum of the outputs that the reference can differentiate too."""
    recorded = trial.reference.cotangents
    if recorded is not None:
        stated = recorded.keys() & factors.keys()
        if odd := [name for name in stated if recorded[name].shape != factors[name].shape]:
            message = f"the recorded gradient of the output {odd[0]} does not have its shape"
            raise EshkolError("reference", message)
        default = 0.0 if stated else 1.0
        factors = {n: recorded.get(n, np.full(f.shape, default)) for n, f in factors.items()}
    return {name: f.astype(float) * (name in trial.theirs) for name, f in factors.items()}


class TheirGradients:
    """`failure` says why the reference gave none, if it tried."""

    def __init__(self, trial: Trial, pairing: Pairing, ours: Gradients) -> None:
        self._trial, self._pairing, self._ours = trial, pairing, ours
        factors = ours.factors.items()
        cotangents = {n: f.astype(trial.theirs[n].dtype) for n, f in factors if n in trial.theirs}
        self._theirs: Arrays = {}
        self._used: set[str] = set()
        self.failure = None
        try:
            self._theirs = trial.reference.gradients(trial.case.inputs, cotangents)
        except EshkolError as error:
            self.failure = error.message

    def judge(self, check: partial[Check], key: Key, tolerance: float | None) -> Check | None:
        """Return None if the reference has no gradient for this tensor."""
        check, ours = partial(check, method="reference"), np.asarray(self._ours.exact[key])
        misses = []
        for pair in self._pairs(key, ours.ndim):
            if (theirs := self._theirs.get(pair.name)) is not None:
                self._used.add(pair.name)
                if theirs.shape != self._shape(key, pair, ours):
                    return check("fail", note=f"the reference's is {show_shape(theirs.shape)}")
                theirs = theirs.astype(float)
                misses.append((_length(pair.as_theirs(ours, theirs) - theirs), _length(theirs)))
        if not (finite := [each for each in misses if np.isfinite(each[0])]):
            return check("not checked", note="the reference's is not finite") if misses else None
        miss, size = min(finite)[0], max(min(finite)[1], _length(ours))
        least = LIMITS[dtypes.name_of(self._trial.precision)][0]
        limit = least if tolerance is None else tolerance
        if size and miss <= limit * size:
            return check("pass", miss / size, limit)
        noise = MARGIN * self._rounding[key]
        if size <= noise and _length(ours) <= noise * least:
            return check("pass", 0.0, limit, note="its gradient is zero")
        if tolerance is None and miss <= noise:
            if miss > max(_HOPELESS, 10 * limit) * size:
                return check("not checked", note="rounding, or a kink, swamps it on these inputs")
            return check("pass", miss / size, noise / size)
        return check("fail", miss / size, limit, note="" if ours.any() else "it is cut off")

    def _pairs(self, key: Key, rank: int) -> list[Pair]:
        """Without a weight of the reference to go by, it has the original's name and axes."""
        as_it_is = Pair(key.name, tuple(range(rank)), 0)
        if key.is_input:
            return [as_it_is]
        name, weights = self._pairing.outside(key.name).name, self._trial.reference.weights
        if self._pairing.pairs.get(key.name) or name in weights or key.name in weights:
            return self._pairing.one_to_one(key.name)
        recorded = Pair(name, self._pairing.recorded_axes(key.name), 0)
        return [recorded if name in self._theirs else as_it_is]

    def unused(self) -> list[str]:
        """Return the recorded gradients that no tensor was compared with."""
        recorded = self._trial.reference.cotangents or {}
        return [name for name in recorded if name not in self._used | self._ours.factors.keys()]

    def _shape(self, key: Key, pair: Pair, ours: np.ndarray) -> tuple[int, ...]:
        weight = None if key.is_input else self._trial.reference.weights.get(pair.name)
        return ours.transpose(pair.axes).shape if weight is None else weight.shape

    @cached_property
    def _rounding(self) -> dict[Key, float]:
        """How far rounding moves each gradient, which near a kink may be far."""
        ours, runs = self._ours, self._ours.runs
        points = runs.shaken(2 * epsilon(self._trial.precision))
        moves = dict.fromkeys(runs.keys, 0.0)
        for other in chain([ours.narrow], (runs.gradients(p, ours.factors) for p in points)):
            for key in runs.keys:
                move = _length(np.asarray(other[key], float) - ours.exact[key])
                moves[key] = max(moves[key], move if np.isfinite(move) else 0)
        return moves


def _length(array: Any) -> float:
    return float(np.linalg.norm(array))
