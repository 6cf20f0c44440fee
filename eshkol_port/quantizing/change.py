"""How far quantising has moved a model's outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from eshkol_lang.tensors import dtypes
from eshkol_port.model.inputs import flattened
from eshkol_port.model.model import Model
from eshkol_port.quantizing.batches import Data, batches
from eshkol_port.quantizing.padding import masks_in, without_padding


@dataclass
class Change:
    """Sums over one output. Elements that are not finite floats are only counted."""

    squares: float = 0
    squared_errors: float = 0
    largest: float = 0
    count: int = 0
    unequal: int = 0
    has_other_shape: bool = False

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        self.count += before.size
        if not dtypes.is_float(before.dtype):
            self.unequal += int(np.sum(before != after))
            return
        before, after = before.astype(float), after.astype(float)
        finite = np.isfinite(before) & np.isfinite(after)
        is_kept = (before == after) | (np.isnan(before) & np.isnan(after))
        self.unequal += int(np.sum(~finite & ~is_kept))
        errors = np.abs(after[finite] - before[finite])
        self.squares += float(np.sum(before[finite] ** 2))
        self.squared_errors += float(np.sum(errors**2))
        self.largest = float(errors.max(initial=self.largest))

    @property
    def relative(self) -> float:
        if not self.squares:
            return math.inf if self.squared_errors else 0
        return math.sqrt(self.squared_errors / self.squares)

    def facts(self) -> dict[str, Any]:
        return {x: getattr(self, x) for x in ("relative", "largest", "unequal", "has_other_shape")}

    def __str__(self) -> str:
        parts = ["changes its shape"] if self.has_other_shape else []
        if self.squared_errors:
            share = self.relative
            parts.append(f"moves by {share:.2%} of its norm, and by {self.largest:.3g} at most")
        if self.unequal:
            parts.append(f"differs outright in {self.unequal:,} of {self.count:,} elements")
        return "; ".join(parts) or "is unchanged"


def changes(before: Model, after: Model, data: Data) -> dict[str, Change]:
    """Return the change of each output, apart from padded positions."""
    found = defaultdict[str, Change](Change)
    with jax.enable_x64(True):
        for batch in batches(data, before._program.inputs):
            masks, new = masks_in(batch), flattened(after(batch))
            for name, old in flattened(before(batch)).items():
                if name not in new or new[name].shape != old.shape:
                    found[name].has_other_shape = True
                else:
                    found[name].add(*(without_padding(x, masks) for x in (old, new[name])))
    return dict(found)
