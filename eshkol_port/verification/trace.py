"""Every value that a model computes on some inputs, with its line and what it was made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, observing
from eshkol_port.model.model import Model
from eshkol_port.verification.runs import Key, Runs, parted

_MOST_STEPS = 20_000


@dataclass(eq=False)
class Step:
    """A call's result, or with a `key` one of the model's own tensors."""

    name: str
    array: Any
    key: Key | None = None
    call: Call | None = None
    span: Span | None = None
    operands: list[Step] = field(default_factory=list)
    identity: Any = None
    """It is the same for the same step of another run."""

    @property
    def value(self) -> np.ndarray:
        return np.asarray(self.array)


class Trace:
    """The source is interpreted up to any error. What runs in `vmap` or `gradient` is not seen."""

    def __init__(self, model: Model, inputs: Mapping[str, Any], *, widened: bool = False) -> None:
        runs = Runs(model, inputs)
        point = runs.point if widened else runs.given
        # A step holds its array, so that no other can get the same id.
        self._made = {id(x): Step(key.name, x, key) for key, x in point.items()}
        self.tensors = list(self._made.values())
        self._counts: Counter[Any] = Counter()
        self.steps: list[Step] = []
        self.outputs: dict[str, Step | None] = {}
        with suppress(EshkolError), dtypes.widened(widened), observing(self._note):
            results = model._program.evaluate(*parted(point))
            self.outputs = {name: self.step_of(array) for name, array in results.items()}

    def step_of(self, array: Any) -> Step | None:
        return self._made.get(id(array))

    def _note(self, call: Call, result: Any) -> None:
        operands = [step for _, x in call.tensors() if (step := self.step_of(x))]
        for array in result if isinstance(result, list) else [result]:
            is_known = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
            if is_known and site.span and len(self.steps) < _MOST_STEPS:
                self._counts[place := (site.span, call.op)] += 1
                identity = place, self._counts[place]
                step = Step(call.op.name, array, None, call, site.span, operands, identity)
                self._made[id(array)] = step
                self.steps.append(step)


def ancestors(starts: Iterable[Step], within: Any = None) -> set[Step]:
    """Return `starts` and all that they are made from, by way of the steps `within` if given."""
    found: set[Step] = set()
    waiting = list(starts)
    while waiting:
        step = waiting.pop()
        if step not in found and (within is None or step in within):
            found.add(step)
            waiting += step.operands
    return found


def nearest_weight(step: Step) -> str | None:
    level, seen = [step], set()
    while level:
        if names := [each.name for each in level if each.key and not each.key.is_input]:
            return names[0]
        seen.update(level)
        level = [*dict.fromkeys(x for each in level for x in each.operands if x not in seen)]
    return None
