"""Pairing a model's weights with a reference's: by name, else by value in any order of axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from eshkol_lang.errors import listing
from eshkol_lang.tensors import dtypes
from eshkol_port.model.model import Model
from eshkol_port.model.port import Outside
from eshkol_port.verification.rounding import coarsest, epsilon

_MOST_AXES_TRIED = 5
# An importer writes smaller tensors, and those of one value, into the source.
_LARGEST_SETTING = 8


@dataclass(frozen=True)
class Pair:
    """`name` is the reference's. Its tensor is ours with `axes` permuted, and perhaps reshaped.

    `error` is the relative difference of their values.
    """

    name: str
    axes: tuple[int, ...]
    error: float

    def as_theirs(self, array: np.ndarray, like: np.ndarray) -> np.ndarray:
        return array.transpose(self.axes).reshape(like.shape)


class Pairing:
    """`pairs` gives each path the weights that it may be: several, if their values are equal."""

    def __init__(self, model: Model, theirs: Mapping[str, np.ndarray]) -> None:
        self._model, self._theirs = model, theirs
        ours = {path: np.asarray(x) for path, x in model._weights.items()} if theirs else {}
        named = {path: self._by_name(path, x) for path, x in ours.items()}
        taken = {pair.name for pair in named.values() if pair and not pair.error}
        self.pairs: dict[str, list[Pair]] = {}
        for path, x in ours.items():
            own = named[path]
            equal = [] if own and not own.error else [*self._by_value(x)]
            free = [pair for pair in equal if pair.name not in taken]
            self.pairs[path] = free or ([own] if own else equal)
        self._claims = Counter(name for pairs in self.pairs.values() for name in _names(pairs))

    def outside(self, path: str) -> Outside:
        return self._model._provenance.outside(path)

    def recorded_axes(self, path: str) -> tuple[int, ...]:
        """Return the order of axes that gives a weight as the original had it."""
        axes = self.outside(path).axes or range(self._model._weights[path].ndim)
        return tuple(map(int, np.argsort(axes)))

    def _by_name(self, path: str, x: np.ndarray) -> Pair | None:
        for name in (self.outside(path).name, path):
            if name in self._theirs:
                pairs, recorded = _alignments(name, x, self._theirs[name]), self.recorded_axes(path)
                return min(pairs, key=lambda p: (p.error, p.axes != recorded), default=None)
        return None

    def _by_value(self, x: np.ndarray) -> Iterator[Pair]:
        length = _length(x)
        for name, y in self._theirs.items():
            if x.size == y.size and abs(_length(y) - length) <= 0.01 * length:
                equal = (pair for pair in _alignments(name, x, y) if not pair.error)
                yield from equal

    def fitted(self, path: str) -> np.ndarray | None:
        """Return the reference's weight in our axes, if it differs from ours."""
        if not (pair := self.differing().get(path)):
            return None
        ours = self._model._weights[path]
        theirs = self._theirs[pair.name].reshape([ours.shape[axis] for axis in pair.axes])
        return theirs.transpose(np.argsort(pair.axes)).astype(ours.dtype)

    def one_to_one(self, path: str) -> list[Pair]:
        """Return its pairs, unless one side ties what the other does not, or the values differ."""
        pairs = self.pairs.get(path, [])
        count = len(_names(pairs))
        is_even = all(self._claims[pair.name] == count and not pair.error for pair in pairs)
        return pairs if is_even else []

    def is_transposed(self, path: str) -> bool:
        """Return whether the weight equals its original, but in other axes than import recorded."""
        name = self.outside(path).name
        orders = [pair.axes for pair in self.pairs.get(path, []) if pair.name == name]
        return bool(orders) and self.recorded_axes(path) not in orders

    def differing(self) -> dict[str, Pair]:
        return {path: pairs[0] for path, pairs in self.pairs.items() if pairs and pairs[0].error}

    def notes(self) -> Iterator[str]:
        trained = self._model._trained()
        if alone := [path for path, pairs in self.pairs.items() if path in trained and not pairs]:
            yield f"the reference has no weight to match {listing(alone)}"
        spare = [
            name
            for name, y in self._theirs.items()
            if not self._claims[name] and dtypes.is_float(y.dtype)
            if y.size > _LARGEST_SETTING and (y != y.flat[0]).any()
        ]
        if spare:
            yield f"the model has no weight to match the reference's {listing(spare)}"


def is_code(dtype: dtypes.DType) -> bool:
    return dtype.itemsize == 1 and dtype != dtypes.BOOL


def _names(pairs: list[Pair]) -> set[str]:
    return {pair.name for pair in pairs}


def _length(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).sum(dtype=float))


def _alignments(name: str, x: np.ndarray, y: np.ndarray) -> Iterator[Pair]:
    """Yield the ways to lay `x` over `y`. A symmetric weight is equal in several."""
    is_recoded = x.dtype != y.dtype and (is_code(x.dtype) or is_code(y.dtype))
    if x.size != y.size or is_recoded:
        return
    orders = permutations(range(x.ndim)) if x.ndim <= _MOST_AXES_TRIED else [tuple(range(x.ndim))]
    rounded = epsilon(coarsest([x.dtype, y.dtype])) * (x.dtype != y.dtype)
    for axes in orders:
        if x.ndim != y.ndim or x.transpose(axes).shape == y.shape:
            error = _relative(x.transpose(axes).reshape(y.shape), y)
            yield Pair(name, axes, error if error > rounded else 0)
            if error <= rounded and x.ndim != y.ndim:
                return


def _relative(x: np.ndarray, y: np.ndarray) -> float:
    if np.array_equal(x, y):
        return 0
    with np.errstate(all="ignore"):
        a, b = (
            np.nan_to_num(each.astype(complex if dtypes.is_complex(each.dtype) else float))
            for each in (x, y)
        )
        return float(np.fmin(np.linalg.norm(a - b) / np.linalg.norm(b), 2)) if (a != b).any() else 0
