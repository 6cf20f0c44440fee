"""Which positions of a batch are padding, going by the inputs that are masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def masks_in(inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """Return each input that is a `[batch positions]` mask, as true where a position is real."""
    named = ((name.lower(), np.asarray(x)) for name, x in inputs.items() if "mask" in name.lower())
    found = (_real(name, x) for name, x in named if x.ndim == 2 and np.isin(x, (0, 1)).all())
    return [mask for mask in found if mask is not None and mask.any()]


def _real(name: str, mask: np.ndarray) -> np.ndarray | None:
    ones = mask == 1
    if "pad" not in name:
        return ones
    # Libraries disagree on what 1 means in a padding mask. A row without padding tells.
    readings = [each for each in (ones, ~ones) if each.all(1).any()]
    return readings[0] if len(readings) == 1 else None


def without_padding(x: np.ndarray, masks: Sequence[np.ndarray], channel: int = -1) -> np.ndarray:
    """Return the features at the real positions, or all of `x` if it has no mask's positions."""
    if x.ndim < 2:
        return x
    rows = np.moveaxis(x, channel, -1)
    positions = rows.shape[:-1]
    fitting = [mask.reshape(positions) for mask in masks if positions in (mask.shape, (mask.size,))]
    return rows[np.any(fitting, 0)] if fitting else x
