"""Finding the first value at which a model leaves its reference for good.

A value that the reference lacks is not yet wrong: a source may get to the same result another way.
So a suspect is one that leads to a wrong output, and to no value that agrees.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

import numpy as np

from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.verification import causes
from eshkol_port.verification.comparison import Comparison
from eshkol_port.verification.pool import Match
from eshkol_port.verification.report import Fault, fault_at
from eshkol_port.verification.rounding import MARGIN, epsilon
from eshkol_port.verification.trace import Step, ancestors, nearest_weight
from eshkol_port.verification.weights import Pairing

_SUSPECTS_TRIED = 6
_NODES_AHEAD = 12
_NODES_OF_A_STEP = 5
_UNRELATED = 0.4


class Search:
    def __init__(self, comparison: Comparison, pairing: Pairing) -> None:
        self._seen, self._pool, self._pairing = comparison, comparison.pool, pairing
        outputs = (comparison.trace.outputs.get(name) for name in comparison.failing)
        self._ends = [step for step in outputs if step and step.span]

    def first_fault(self) -> Fault | None:
        seen, suspects = self._seen, self._suspects()
        if imprecise := self._imprecision():
            return imprecise
        share = 1 if seen.trial.reference.is_informal else 0.5
        if len(self._pool.arrays) < share * len(seen.steps):
            return self._from_few_values(suspects)
        for step in suspects[:_SUSPECTS_TRIED]:
            if explained := self._explained(step) or self._misshapen(step) or self._omission(step):
                return self._moved_to_its_factor(explained, step, suspects)
        if suspects:
            return self._unexplained(suspects[0])
        if self._ends:
            cause = "the reference computes this value, but it is not this output"
            return self._fault(self._ends[0], cause, seen.agreeing.get(self._ends[0]))
        return None

    def faint_fault(self) -> Fault | None:
        """Return a fault that the outputs barely show. Only one with a cure is sure to be one."""
        astray = (step for step in self._seen.steps if step not in self._seen.agreeing)
        for step in islice(filter(causes.can_be_faint, astray), _SUSPECTS_TRIED):
            if all(x in self._seen.agreeing or x.key for x in step.operands):
                cure = self._best_cure(step, None)
                if cure and cure[1].error > MARGIN * self._seen.limit(step):
                    return self._fault(step, *cure)
        return None

    def _suspects(self) -> list[Step]:
        seen = self._seen
        leading = ancestors(self._ends or seen.steps[-1:], set(seen.steps) - seen.agreeing.keys())
        guilty = leading - seen.excused or leading
        return [step for step in seen.steps if step in guilty]

    def _imprecision(self) -> Fault | None:
        """If float64 cures the outputs, blame the first coarse type, or else the worst rounding."""
        seen, precision = self._seen, self._seen.trial.precision
        used = ancestors(self._ends)
        floats = [s for s in seen.steps if s in used and dtypes.is_float(s.value.dtype)]
        if not (floats and seen.is_cured_by_float64):
            return None
        if coarse := [step for step in floats if epsilon(step.value.dtype) > epsilon(precision)]:
            ours, theirs = dtypes.name_of(coarse[0].value.dtype), dtypes.name_of(precision)
            cause = f"precision: it is {ours}, and the reference has {theirs} or better"
            return self._fault(coarse[0], cause, self._counterpart(coarse[0]))

        def growth(step: Step) -> float:
            before = (seen.rounding.get(x, 0) for x in step.operands)
            return seen.rounding[step] / max(epsilon(precision), *before, 0)

        worst = max(floats, key=growth)
        cause = "precision: rounding error grows most here, and in float64 the outputs agree"
        return self._fault(worst, cause, seen.nearest.get(worst))

    def _unexplained(self, step: Step) -> Fault:
        agreeing = self._seen.agreeing
        if causes.scales(step) and (scaled := [x for x in step.operands if x in agreeing]):
            position = agreeing[max(scaled, key=lambda x: x.array.size)].position
            cause = f"{causes.SCALE} that the reference lacks"
            return self._fault(step, cause, self._against(step, position))
        if not (counterpart := self._counterpart(step)):
            shape = f"the shape: the reference has nothing like {show_shape(step.array.shape)}"
            is_alone = all(array.size != step.array.size for array in self._pool.arrays)
            return self._fault(step, shape if is_alone else None, None)
        weight = causes.wrong_weight(step, self._pairing)
        return self._fault(step, weight and f"{weight}, though that is not all", counterpart)

    def _moved_to_its_factor(self, fault: Fault, step: Step, suspects: list[Step]) -> Fault:
        """A wrong scale may first have a counterpart some linear steps after it is applied."""
        if not (fault.cause or "").startswith(causes.SCALE):
            return fault
        before = ancestors([step])
        factors = [each for each in suspects if each in before and causes.scales(each)]
        if not factors or factors[0] is step:
            return fault
        return replace(
            self._fault(factors[0], fault.cause, None), node=fault.node, error=fault.error
        )

    def _from_few_values(self, suspects: list[Step]) -> Fault | None:
        """Most values have no counterpart. Look for a plain cause, and else for a near miss."""
        seen = self._seen
        best: dict[int, Step] = {}
        for step in suspects:
            if cause := causes.wrong_weight(step, self._pairing):
                return self._fault(step, cause, None)
        for step in sorted(seen.nearest.keys() & suspects, key=seen.nearest.__getitem__):
            best.setdefault(seen.nearest[step].position, step)
        has_only_outputs = len(self._pool.arrays) <= len(seen.trial.theirs)
        if has_only_outputs or not (missed := best.keys() - seen.taken):
            return None
        step = best[min(missed)]
        vague = "this line, or an earlier one for which the reference shows no value"
        return self._explained(step) or self._fault(step, vague, seen.nearest[step])

    def _explained(self, step: Step) -> Fault | None:
        counterpart = self._counterpart(step)
        cure = self._best_cure(step, counterpart)
        if cause := causes.wrong_weight(step, self._pairing):
            # A weight may differ for a good reason: exporters fold normalisations into them.
            replaced = causes.with_their_weights(step, self._pairing)
            if match := next(filter(None, (self._cure(step, y) for y in replaced)), None):
                return self._fault(step, cause, self._against(step, match.position))
            if not replaced:
                return self._fault(step, cause, cure[1] if cure else counterpart)
        return self._fault(step, *cure) if cure else None

    def _misshapen(self, step: Step) -> Fault | None:
        """Look for an operand with the right elements, which broadcasts along the wrong axes."""
        seen = self._seen
        for operand in filter(seen.agreeing.__contains__, step.operands):
            start, shape = seen.agreeing[operand].position, operand.array.shape
            for position in [start, *self._free_after(start, operand.array.size)]:
                if (theirs := self._pool.arrays[position].shape) == shape:
                    continue
                values = causes.with_operand(step, operand, operand.value.reshape(theirs))
                if any(self._cure(step, y) for y in values):
                    alike = ancestors([operand], {s for s in seen.steps if s.array.shape == shape})
                    cause = f"the axes: it is {show_shape(shape)}, and not {show_shape(theirs)}"
                    return self._fault(min(alike, key=seen.steps.index), cause, None)
        return None

    def _best_cure(self, step: Step, counterpart: Match | None) -> tuple[str, Match] | None:
        """Of the repairs that give a value of the reference, return that which changes least."""
        theirs = self._pool.arrays[counterpart.position] if counterpart else None
        cures = [
            (self._against(step, match.position), match.error, cause)
            for cause, value in causes.repairs(step, theirs)
            if (match := self._cure(step, value))
        ]
        best = min(cures, key=lambda cure: cure[:2], default=None)
        return best and (best[2], best[0])

    def _against(self, step: Step, position: int) -> Match:
        fits = self._pool.arrays[position].size == step.value.size
        return (fits and self._pool.nearest(step.value, [position])) or Match(1, position)

    def _cure(self, step: Step, value: np.ndarray) -> Match | None:
        """Return the reference's value that `value` is, unless another step has that already."""
        match, seen = self._pool.nearest(value), self._seen
        is_cure = match and match.position not in seen.taken and match.error <= seen.limit(step)
        return match if is_cure else None

    def _omission(self, step: Step) -> Fault | None:
        """Look for an operand that is right, but on which the reference works further."""
        seen = self._seen
        if not all(x in seen.agreeing or x.key for x in step.operands):
            return None
        before = seen.steps[: seen.steps.index(step)]
        for operand in step.operands:
            start = seen.agreeing[operand].position if operand in seen.agreeing else -1
            for position in self._free_after(start, operand.array.size):
                other = self._pool.arrays[position].reshape(operand.array.shape)
                if not any(self._cure(step, y) for y in causes.with_operand(step, operand, other)):
                    continue
                kind = causes.omission(operand.value, other, [*before, *seen.trace.tensors])
                if kind or position <= start + _NODES_OF_A_STEP:
                    cause = f"{kind or 'a missing step'}, between {operand.name} and {step.name}"
                    # If one follows the other at once, it was most likely taken off the first.
                    blamed = operand if before[-1:] == [operand] else step
                    return self._fault(blamed, cause, self._pool.nearest(operand.value, [position]))
        return None

    def _free_after(self, position: int, size: int) -> list[int]:
        following = self._pool.following(position, size)
        return list(islice((n for n in following if n not in self._seen.taken), _NODES_AHEAD))

    def _counterpart(self, step: Step) -> Match | None:
        """Return the likeliest of the reference's values that follow those which `step` reads."""
        seen = self._seen
        read = [seen.agreeing[x].position for x in step.operands if x in seen.agreeing]
        ahead = self._free_after(max(read, default=-1), step.value.size)
        match = self._pool.nearest(step.value, ahead)
        is_unrelated = match and match.error > _UNRELATED
        alike = [n for n in ahead if self._pool.arrays[n].shape == step.value.shape]
        return self._pool.nearest(step.value, alike[:1]) if is_unrelated else match

    def _fault(self, step: Step, cause: str | None, match: Match | None) -> Fault:
        assert step.span
        return fault_at(
            step.span,
            "value",
            f"The first value that diverges is that of {step.name}",
            node=self._pool.labels[match.position] if match else None,
            error=match.error if match else None,
            cause=cause,
            near=nearest_weight(step),
        )
