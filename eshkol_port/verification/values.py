"""Comparing a model's output with a reference's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.verification.report import Check
from eshkol_port.verification.rounding import MARGIN, Variants

# For each type, the error that always passes, and the error beyond which rounding shows nothing.
LIMITS = {"f64": (1e-7, 1e-3), "f32": (4e-5, 2e-3), "f16": (1e-2, 0.1), "bf16": (5e-2, 0.3)}
_MASKING = -500
# An outlier is above this size, and this many times the median. Below that size, what stands out
# is the signal itself, as the top class does among probabilities.
_OUTLIER_SIZE, _OUTLIER_RATIO = 50, 30


def limits_for(dtype: dtypes.DType) -> tuple[float, float]:
    return LIMITS[dtypes.name_of(dtype)]


def compare(
    check: partial[Check],
    ours: np.ndarray,
    theirs: np.ndarray,
    limits: tuple[float, float],
    variants: Callable[[], Variants | None] = lambda: None,
) -> Check:
    """`variants` takes several runs, so it is called only if it could matter."""
    if not ours.size:
        return check("not checked", 0.0, 0.0, 0.0, note="it is empty")
    if not dtypes.is_float(ours.dtype) or dtypes.is_narrow(ours.dtype):
        return _exact(check, ours, theirs, variants)
    ours, theirs = ours.astype(float), theirs.astype(float)
    finite = np.isfinite(theirs)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if (unlike := ~agree & ~(finite & np.isfinite(ours))).any():
        return check("fail", note=_where(unlike, ours, theirs))
    each = errors(ours, theirs)
    error, (limit, hopeless), note = float(each.max()), limits, ""
    if error > limit and (others := variants()):
        inherent = max(_greatest(other, others.exact) for other in others.shaken)
        rounding = max(inherent, _greatest(ours, others.exact) * others.is_fairly_rounded)
        limit, note = max(limit, MARGIN * rounding), f"its own rounding error is {rounding:.1e}"
        if hopeless < error <= limit:
            if error <= MARGIN * inherent or _greatest(others.exact, theirs) > hopeless:
                note = f"it is off by {error:.1e}, but {note} on these inputs"
                return check("not checked", note=note)
            limit = hopeless  # The reference shows that these digits need not be lost.
    measured = error, limit, float(abs(ours[~agree] - theirs[~agree]).max(initial=0))
    if error > limit:
        return check("fail", *measured, note=_where(each == error, ours, theirs))
    if np.isnan(theirs).any() or not finite.any():
        return check("not checked", note="both give values that are not finite")
    if not theirs.any():
        return check("not checked", *measured, note="both give nothing but zeros")
    return check("pass", *measured, note=note)


def _exact(
    check: partial[Check],
    ours: np.ndarray,
    theirs: np.ndarray,
    variants: Callable[[], Variants | None],
) -> Check:
    wrong, note = (ours != theirs) & ((ours == ours) | (theirs == theirs)), ""  # NaNs are alike.
    if wrong.any():
        # Only a value that some rounding really gives is excused.
        others = [found.exact, *found.shaken] if (found := variants()) else []
        excused = np.any([wrong & (other == theirs) for other in others], 0)
        if (wrong & ~excused).any():
            return check("fail", note=_where(wrong & ~excused, ours, theirs))
        note = f"rounding decides {wrong.sum():,} of its {wrong.size:,} elements"
    if wrong.all() or not (theirs.any() or theirs.size == 1):
        return check("not checked", 0.0, 0.0, 0.0, note=note or "both give nothing but zeros")
    return check("pass", 0.0, 0.0, 0.0, note=note)


def _greatest(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(errors(ours.astype(float), theirs.astype(float)).max())


def errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return each element's error, over its size and the typical one. If that is not finite, 1."""
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(all="ignore"):
        sizes = abs(theirs) + typical_size(theirs[np.isfinite(theirs)])
        ratios = abs(ours - theirs) / sizes
        return np.where(agree, 0, np.where(np.isfinite(ratios), ratios, 1))


def typical_size(values: np.ndarray) -> float:
    """Return the root mean square of `values`, less masked elements and outliers."""
    sizes = abs(values[values > _MASKING])
    if sizes.max(initial=0) > _OUTLIER_SIZE:
        distinct = np.unique(sizes[sizes > 0])  # A filler counts once, however much it fills.
        median = distinct[(len(distinct) - 1) // 2]
        sizes = sizes[sizes <= max(_OUTLIER_SIZE, _OUTLIER_RATIO * median)]
    largest = sizes.max(initial=0)
    return float(largest * np.sqrt(np.mean(np.square(sizes / largest)))) if largest else 0.0


def _where(wrong: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> str:
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    spell = "{:.7g}".format if ours.dtype.kind == "f" else str
    return f"at {show_shape(map(int, at))} it is {spell(ours[at])}, not {spell(theirs[at])}"
