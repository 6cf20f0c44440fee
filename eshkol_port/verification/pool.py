"""A reference's intermediate values, looked up by value: an edited source has no names to go by."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from eshkol_lang.tensors import dtypes
from eshkol_port.verification.values import errors

_PROBES = 64
_FINALISTS = 3


class Match(NamedTuple):
    error: float
    position: int


def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the root mean square of the elements' errors, which rounding moves but little."""
    each = np.minimum(errors(ours.astype(float), theirs.astype(float)), 1)
    return float(np.sqrt(np.mean(np.square(each))))


def is_comparable(array: Any) -> bool:
    is_real = isinstance(array, np.ndarray) and dtypes.is_supported(array.dtype)
    return is_real and array.size > 0


class Pool:
    """If it `ignores_order`, two tensors agree when they hold the same elements in any layout."""

    def __init__(self, named: Mapping[str, Any], *, ignores_order: bool = False) -> None:
        self.ignores_order = ignores_order
        self.labels = [label for label, array in named.items() if is_comparable(array)]
        self.arrays: list[np.ndarray] = [named[label] for label in self.labels]
        self._by_size: defaultdict[int, list[int]] = defaultdict(list)
        for position, array in enumerate(self.arrays):
            self._by_size[array.size].append(position)
        self._probes = [_probe(self._flat(array)) for array in self.arrays]

    def _flat(self, array: np.ndarray) -> np.ndarray:
        return np.sort(array.astype(float), None) if self.ignores_order else array.ravel()

    def nearest(self, value: np.ndarray, among: list[int] | None = None) -> Match | None:
        """Return the nearest value, or the earliest of several. Probes pick the finalists."""
        positions = self._by_size[value.size] if among is None else among
        if not positions or not is_comparable(value):
            return None
        flat = self._flat(value)
        theirs, ours = np.stack([self._probes[n] for n in positions]), _probe(flat)
        with np.errstate(all="ignore"):
            rough = np.fmin(abs(theirs - ours) / (abs(theirs) + abs(ours)), 1)
        scores = np.where(theirs == ours, 0, rough).mean(1)
        ranked = np.argsort(scores, kind="stable")
        # Tensors that the probes cannot tell apart all get a full comparison.
        count = max(_FINALISTS, min(16, np.sum(scores == scores[ranked[0]])))
        finalists = (positions[n] for n in ranked[:count])
        return min(Match(gap(flat, self._flat(self.arrays[n])), n) for n in finalists)

    def following(self, position: int, size: int) -> Iterator[int]:
        return (n for n in self._by_size[size] if n > position)


def _probe(flat: np.ndarray) -> np.ndarray:
    """No stride of a tensor lines up with the golden ratio."""
    golden = np.arange(_PROBES) * (np.sqrt(5) - 1) / 2 % 1
    return flat[(golden * flat.size).astype(int)].astype(float)
