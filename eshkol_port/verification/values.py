"""Comparing a model's outputs with a reference's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from eshkol_lang.errors import listing
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import type_of
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.verification.report import Check

_TOLERANCES = {"f64": 1e-7, "f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
_MASKING = -500
# An outlier is above this size, and this many times the median. Below that size, what stands out
# is the signal itself, as the top class does among probabilities.
_OUTLIER_SIZE, _OUTLIER_RATIO = 50, 30


def tolerance_for(used: Iterable[dtypes.DType]) -> float:
    """Return the tolerance of the least precise float type that an output is computed in."""
    return max((_TOLERANCES.get(dtypes.name_of(dtype), 0) for dtype in used), default=0)


def compare(
    case: str,
    ours: Mapping[str, np.ndarray],
    theirs: Mapping[str, np.ndarray],
    limits: Mapping[str, float],
) -> list[Check]:
    checks = []
    for name in {**theirs, **ours}:
        check = partial(Check, "value", name, case)
        if name not in ours:
            checks.append(check("fail", note=f"the model's outputs are {listing(ours)}"))
        elif name not in theirs:
            checks.append(check("not checked", note="the reference has no such output"))
        else:
            checks.append(_compare(check, ours[name], np.asarray(theirs[name]), limits[name]))
    return checks


def _compare(check: partial[Check], ours: np.ndarray, theirs: np.ndarray, limit: float) -> Check:
    if type_of(ours) != type_of(theirs):
        return check("fail", note=f"it is {type_of(ours)}, and the reference's {type_of(theirs)}")
    if not dtypes.is_float(ours.dtype):
        same = ours == theirs
        if same.size and same.all():
            return check("pass", 0.0, 0.0, 0.0)
        return check("fail", note=_where(~same, ours, theirs)) if same.size else _empty(check)
    ours, theirs = ours.astype(float), theirs.astype(float)
    finite = np.isfinite(theirs)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if (unlike := ~agree & ~(finite & np.isfinite(ours))).any():
        return check("fail", note=_where(unlike, ours, theirs))
    if not ours.size:
        return _empty(check)
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = np.where(agree, 0, abs(ours - theirs))
        errors = np.where(agree, 0, differences / (abs(theirs) + typical_size(theirs[finite])))
    measured = float(errors.max()), limit, float(differences.max())
    if errors.max() > limit:
        return check("fail", *measured, note=_where(errors == errors.max(), ours, theirs))
    if np.isnan(theirs).any() or not finite.any():
        return check("not checked", note="both give values that are not finite")
    if not theirs.any():
        return check("not checked", *measured, note="both give nothing but zeros")
    return check("pass", *measured)


def _empty(check: partial[Check]) -> Check:
    return check("not checked", 0.0, 0.0, 0.0, note="it is empty")


def typical_size(values: np.ndarray) -> float:
    """Return the root mean square of `values`, less masked elements and outliers."""
    sizes = abs(values[values > _MASKING])
    if sizes.max(initial=0) > _OUTLIER_SIZE:
        distinct = np.unique(sizes[sizes > 0])  # A filler counts once, however much it fills.
        median = distinct[(len(distinct) - 1) // 2]
        sizes = sizes[sizes <= max(_OUTLIER_SIZE, _OUTLIER_RATIO * median)]
    return float(np.hypot.reduce(sizes, initial=0.0) / np.sqrt(max(sizes.size, 1)))


def _where(wrong: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> str:
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    spell = "{:.7g}".format if ours.dtype.kind == "f" else str
    return f"at {show_shape(map(int, at))} it is {spell(ours[at])}, not {spell(theirs[at])}"
