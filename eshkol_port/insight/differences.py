"""What changed between two models: in source, weights and outputs."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, aligned, counted
from eshkol_lang.library import random
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import type_of
from eshkol_port.insight.samples import sample_for
from eshkol_port.insight.words import AsText, as_json
from eshkol_port.model.inputs import flattened
from eshkol_port.model.model import Model, require_model

SAME = "same"
_TABLES = "inputs", "weights", "outputs"
_ROWS_SHOWN = 20


class Change(NamedTuple):
    """`status` is same, changed, retyped, reshaped, added or removed.

    `largest` is the greatest change of an element. `relative` is the norm of the change over
    that of the first tensor.
    """

    name: str
    status: str
    before: str | None
    after: str | None
    elements: int | None = None
    largest: float | None = None
    relative: float | None = None


@dataclass(frozen=True, repr=False)
class Diff(AsText):
    """`source` is a unified diff. If the outputs could not be compared, `notes` say why."""

    source: str
    inputs: tuple[Change, ...]
    weights: tuple[Change, ...]
    outputs: tuple[Change, ...] = ()
    sample: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        changes = *self.inputs, *self.weights, *self.outputs
        return not self.source and all(each.status == SAME for each in changes)

    def to_json(self) -> str:
        tables = {key: [x._asdict() for x in getattr(self, key)] for key in _TABLES}
        return as_json({"same": self.is_empty} | vars(self) | tables)

    def __str__(self) -> str:
        parts = [f"Source:\n{self.source}" if self.source else "Source: the same."]
        tables = {"Inputs": self.inputs, "Weights": self.weights}
        if self.outputs:
            tables[f"Outputs, with {self.sample}"] = self.outputs
        parts += ("\n".join(_table(*each)) for each in tables.items())
        return "\n\n".join([*parts, *(f"note: {text}" for text in self.notes)])


def diff(first: Model, second: Model, inputs: Mapping[str, Any] | None = None) -> Diff:
    """Compare two models. Their outputs are those for `inputs`, which by default are seeded."""
    require_model(first)
    require_model(second)
    source = "\n".join(_source_lines(first._sources, second._sources))
    found = Diff(source, (*_inputs(first, second),), (*_changes(first._weights, second._weights),))
    try:
        sample = sample_for(first, inputs)
        before, after = (_outputs(each, sample.inputs) for each in (first, second))
    except EshkolError as error:
        if inputs is not None:
            raise
        return replace(found, notes=(f"no outputs were compared: {error.message}",))
    return replace(found, outputs=(*_changes(before, after),), sample=sample.title)


def _inputs(first: Model, second: Model) -> Iterator[Change]:
    ours, theirs = ({x.name: x.type or "any" for x in m._program.inputs} for m in (first, second))
    for name in {**ours, **theirs}:
        before, after = ours.get(name), theirs.get(name)
        kept = SAME if before == after else "retyped"
        yield Change(name, "added" if not before else kept if after else "removed", before, after)


def _outputs(model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Both get one seed, or a model that draws random numbers would differ from itself."""
    with jax.enable_x64(True):
        arrays, key = model._program.gate(inputs), random.key_of(0)
        return flattened(model._program.staged(model._weights, arrays, key, copies=model._copies))


def _source_lines(first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[str]:
    for name in {**first, **second}:
        before, after = (each.get(name, "").splitlines() for each in (first, second))
        yield from difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Change]:
    for name in {**first, **second}:
        a, b = (_as_array(each[name]) if name in each else None for each in (first, second))
        before, after = (None if x is None else str(type_of(x)) for x in (a, b))
        if a is None or b is None:
            yield Change(name, "added" if a is None else "removed", before, after)
        elif a.shape != b.shape:
            yield Change(name, "reshaped", before, after)
        else:
            elements, *sizes = _gaps(a, b)
            status = "retyped" if before != after else "changed" if elements else SAME
            yield Change(name, status, before, after, elements, *sizes)


def _as_array(x: Any) -> np.ndarray:
    return np.asarray(x, dtypes.STRING if x.dtype == object else None)


def _gaps(a: np.ndarray, b: np.ndarray) -> tuple[int, float | None, float | None]:
    """A NaN that stays is no change, and no part of a norm."""
    if dtypes.STRING in (a.dtype, b.dtype):
        return int((a.astype(dtypes.STRING) != b.astype(dtypes.STRING)).sum()), None, None
    x, y = (each.astype(complex if each.dtype.kind == "c" else float) for each in (a, b))
    differs = (a != b if a.dtype == b.dtype else x != y) & ~(np.isnan(x) & np.isnan(y))
    if not differs.any():
        return 0, 0.0, 0.0
    if dtypes.is_inexact(a.dtype) != dtypes.is_inexact(b.dtype):  # Codes mean nothing unscaled.
        return int(differs.sum()), None, None
    with np.errstate(all="ignore"):
        is_long = a.dtype.kind in "iu" and a.dtype.itemsize == 8  # A float would round it.
        old, new = (
            (z[differs].astype(object) for z in (a, b)) if is_long else (x[differs], y[differs])
        )
        gaps = np.abs(old - new).astype(float)
        relative = np.linalg.norm(gaps) / np.linalg.norm(x[np.isfinite(x)])
    return int(differs.sum()), float(gaps.max()), float(relative)


def _table(title: str, changes: tuple[Change, ...]) -> Iterator[str]:
    different = [each for each in changes if each.status != SAME]
    if not different:
        yield f"{title}: the same."
        return
    yield f"{title}: {len(different)} of {counted(len(changes), 'tensor')} differ."
    different.sort(
        key=lambda x: (x.status == "changed", -np.nan_to_num(x.relative or 0, nan=np.inf))
    )
    rows = map(_cells, different[:_ROWS_SHOWN])
    yield from aligned([("NAME", "STATUS", "TYPE", "LARGEST", "RELATIVE"), *rows])
    if rest := different[_ROWS_SHOWN:]:
        yield f"and {len(rest)} more"


def _cells(change: Change) -> tuple[str, ...]:
    types = " -> ".join(dict.fromkeys(filter(None, (change.before, change.after))))
    sizes = ("" if size is None else f"{size:.1e}" for size in (change.largest, change.relative))
    return change.name, change.status, types, *sizes
