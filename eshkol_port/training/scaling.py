"""Loss scaling, which keeps gradients within the narrow range of float16."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from eshkol_lang.tensors import dtypes
from eshkol_port.model.model import Model

# Powers of two, so that scaling rounds nothing.
_GREATEST, _LEAST, _BACKOFF = 2.0**32, 2.0**-16, 4
_STEPS_BEFORE_GROWTH = 100


class LossScale:
    """A `factor` for the loss that stays close to the greatest at which no gradient overflows."""

    def __init__(self) -> None:
        self.factor = _GREATEST
        self.steps = 0

    def shrink(self) -> bool:
        """Lower the factor after an overflow, and return whether it is worth trying again."""
        self.factor, self.steps = self.factor / _BACKOFF, 0
        return self.factor >= _LEAST

    def count_step(self) -> None:
        self.steps += 1
        if self.steps % _STEPS_BEFORE_GROWTH == 0:
            self.factor = min(2 * self.factor, _GREATEST)


def uses_float16(model: Model, inputs: Iterable[Any]) -> bool:
    """A dtype can only come from a weight, from an input, or from its name in the source."""
    arrays = (*model._weights.values(), *inputs)
    return any(dtypes.name_of(array.dtype) == "f16" for array in arrays) or any(
        re.search(r"\bf16\b", text) for text in model._sources.values()
    )
