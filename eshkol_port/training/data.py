"""Training data: arrays named as the model's inputs, and `target`, a row for each example."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.syntax.forms import Name
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.model.inputs import Input, as_numbers, converted

TARGET = "target"

Batch = tuple[dict[str, np.ndarray], np.ndarray]


class Examples:
    """An input of rank 0 is a setting, which every batch gets whole."""

    def __init__(self, inputs: Sequence[Input], data: Mapping[str, Any]) -> None:
        if TARGET not in data:
            message = f"the training data has no array named {TARGET}"
            raise EshkolError("data", message, hint=f"the arrays given: {listing(data)}")
        for each in inputs:
            _require_batch_first(each)
        is_input = any(each.name == TARGET for each in inputs)
        given = {name: array for name, array in data.items() if name != TARGET or is_input}
        self.inputs = {name: np.asarray(x) for name, x in converted(inputs, given).items()}
        self.target = np.asarray(as_numbers(TARGET, data[TARGET]))
        rows = {name: len(x) for name, x in self.inputs.items() if x.ndim}
        rows[TARGET] = self.count = len(self.target) if self.target.ndim else 0
        if len(set(rows.values())) > 1 or not self.count:
            counts = listing(f"{name} has {count}" for name, count in rows.items())
            raise EshkolError("data", f"each array needs one row for each example, but {counts}")
        for name, array in self.inputs.items():
            _refuse(name, array, np.isnan)  # An infinity may be a mask's.
        _refuse(TARGET, self.target, lambda x: ~np.isfinite(x))

    def take(self, rows: np.ndarray) -> Batch:
        inputs = {name: x[rows] if x.ndim else x for name, x in self.inputs.items()}
        return inputs, self.target[rows]

    def batches(self, size: int, seed: int) -> Iterator[Batch]:
        """Yield batches of one size forever. A pass's last examples join the next pass's first."""
        random, waiting = np.random.default_rng(seed), np.empty(0, int)
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, random.permutation(self.count)])
            yield self.take(waiting[:size])
            waiting = waiting[size:]


def _require_batch_first(given: Input) -> None:
    if given.wrappers:
        message = f"training takes examples as rows of arrays, which the input {given} is not"
        raise EshkolError("data", message, hint="in model.esk, make forward take a tensor there")
    shape = (given.pattern and given.pattern.shape) or ()
    named = [isinstance(size, Name) and "batch" in size.text.lower() for size in shape]
    if any(named[1:]) and not named[0]:
        raise EshkolError(
            "data",
            f"training takes examples along the first axis, but the input {given} has them later",
            hint="in model.esk, make the batch its first axis and transpose it in forward",
        )


def _refuse(name: str, array: np.ndarray, is_bad: Any) -> None:
    if dtypes.is_float(array.dtype) and len(bad := np.argwhere(is_bad(array))):
        message = f"{name} holds {array[tuple(bad[0])]} at {show_shape(bad[0].tolist())}"
        raise EshkolError("data", message, hint="remove that example, or fill in its value")
