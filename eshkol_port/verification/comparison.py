"""Every value of a model in one trial, beside the nearest of its reference's."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from eshkol_lang.tensors import dtypes
from eshkol_port.verification.pool import Match, Pool, gap, is_comparable
from eshkol_port.verification.report import Depth
from eshkol_port.verification.rounding import MARGIN, epsilon
from eshkol_port.verification.trace import Step, Trace, ancestors
from eshkol_port.verification.trials import Trial

# A value does not count as the cause of an error that is this many times its own.
_GREATEST_GROWTH = 1000
# In units of the reference's precision. A port that rounds worse than this is itself at fault.
_MOST_ROUNDING = 100


class Comparison:
    """`agreeing` holds the steps that the reference has too, up to rounding."""

    def __init__(self, trial: Trial, failing: Collection[str]) -> None:
        self.trial, self.failing = trial, failing
        with trial.guiding():
            self.trace = Trace(trial.model, trial.case.inputs)
            # In float64 a quantised model takes other codes, which says nothing of its rounding.
            wide = (
                self.trace if trial.guide else Trace(trial.model, trial.case.inputs, widened=True)
            )
        self.steps = [step for step in self.trace.steps if is_comparable(step.value)]
        self.rounding = self._measure_rounding(wide)
        gaps = self._gaps(self.trace)
        self.is_cured_by_float64 = max(self._gaps(wide), default=1) < max(gaps, default=0) / 4
        self._least = max(gaps, default=0) / _GREATEST_GROWTH
        self._named = trial.reference.intermediates(trial.case.inputs)
        self.pool, self.nearest, self.agreeing = self._match(Pool(self._named))
        # A reference that keeps its channels last has nearly every value in another order.
        count = len(self.agreeing)
        if 2 * count < len(self.steps) and len(self._in_any_order[2]) > 2 * count + 2:
            self.pool, self.nearest, self.agreeing = self._in_any_order
        self.taken = {match.position for match in self.agreeing.values()}

    def _gaps(self, trace: Trace) -> list[float]:
        outputs = ((trace.outputs.get(name), self.trial.theirs[name]) for name in self.failing)
        return [gap(a.value, b) for a, b in outputs if a and a.value.shape == b.shape and b.size]

    def _measure_rounding(self, wide: Trace) -> dict[Step, float]:
        exact = {step.identity: step.value for step in wide.steps}
        pairs = ((step, exact.get(step.identity, step.value)) for step in self.steps)
        return {step: gap(step.value, y) if y.shape == step.value.shape else 0 for step, y in pairs}

    def limit(self, step: Step) -> float:
        unit = epsilon(self.trial.precision)
        return max(self._least, MARGIN * np.clip(self.rounding[step], unit, _MOST_ROUNDING * unit))

    def _match(self, pool: Pool) -> tuple[Pool, dict[Step, Match], dict[Step, Match]]:
        """A second way to the same value does not agree: it may stand where another should be."""
        nearest = {step: match for step in self.steps if (match := pool.nearest(step.value))}
        agreeing: dict[Step, Match] = {}
        taken = set()
        for step, match in nearest.items():
            if match.position in {agreeing[x].position for x in step.operands if x in agreeing}:
                # It changes nothing, which may be because its other operand is wrong.
                is_fair = all(x in agreeing or x.key for x in step.operands)
            else:
                is_fair = match.position not in taken
            if match.error <= self.limit(step) and is_fair:
                agreeing[step] = match
                taken.add(match.position)
        return pool, nearest, agreeing

    @cached_property
    def _in_any_order(self) -> tuple[Pool, dict[Step, Match], dict[Step, Match]]:
        return self._match(Pool(self._named, ignores_order=True))

    def _is_rearranged(self, step: Step) -> bool:
        """Whether the reference has these elements, but only under other axes."""
        pool, _, agreeing = self._in_any_order
        if step not in agreeing:
            return False
        alike = [n for n, array in enumerate(pool.arrays) if array.shape == step.value.shape]
        match = pool.nearest(step.value, alike)
        return not (match and match.error <= self.limit(step))

    @cached_property
    def excused(self) -> set[Step]:
        """What leads to a value that agrees, or that the reference lays out in its own way."""
        right = (s for s in self.steps if s in self.agreeing or self._is_rearranged(s))
        return ancestors(filter(_is_telling, right))

    def depths(self) -> Iterator[Depth]:
        for step, match in self.nearest.items():
            agrees = step in self.agreeing
            is_shown = agrees or (self.failing and step not in self.excused)
            if is_shown and step.span and dtypes.is_float(step.value.dtype):
                node, rounding = self.pool.labels[match.position], self.rounding[step]
                yield Depth(step.span.line, step.name, node, match.error, rounding, agrees)


def _is_telling(step: Step) -> bool:
    """A value with few distinct elements may agree by chance."""
    return len(np.unique(step.value.ravel()[:999])) > 2
