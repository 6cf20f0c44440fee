"""Running a model and its reference on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.ops import windows
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import type_of
from eshkol_port.model.model import Model
from eshkol_port.verification import cases, values
from eshkol_port.verification.cases import Case
from eshkol_port.verification.guidance import Guide, rounds
from eshkol_port.verification.references import Counterpart
from eshkol_port.verification.report import Check
from eshkol_port.verification.rounding import Rounding, coarsest, float_types_of
from eshkol_port.verification.runs import Runs

Arrays = Mapping[str, np.ndarray]

_CASES = 3
_RANDOM = "it is random; if an input can turn the noise off, set that with --inputs"
_GUIDED = (
    "quantisation amplifies rounding, so the model was checked op by op: each op that quantises got"
    " the reference's own input, provided that the model's agreed with it within the limit"
)


@dataclass
class Trial:
    """What the model and its reference made of one case. `ours` is empty if there is an `error`."""

    model: Model
    reference: Counterpart
    case: Case
    theirs: Arrays
    ours: Arrays
    error: EshkolError | None
    guide: Guide | None = None

    @cached_property
    def precision(self) -> dtypes.DType:
        """The coarsest float type that the comparison allows for."""
        used = [dtype for name in self.theirs for dtype in self._float_types(name)]
        stored = [x.dtype for x in self.case.inputs.values()] + [*float_types_of(self.model)]
        return coarsest(used if any(map(dtypes.is_float, used)) else stored)

    def _float_types(self, name: str) -> list[dtypes.DType]:
        own = self._shared_types if self.reference.is_informal else ()
        return [*self.reference.float_types(name, self.theirs[name]), *own]

    @cached_property
    def _shared_types(self) -> set[dtypes.DType]:
        """Those of the port that it is given, or that the reference shows: no edit adds to them."""
        used = float_types_of(self.model) | {y.dtype for y in self.ours.values()}
        known = {x.dtype for x in self.model._weights.values()}
        known |= {x.dtype for x in self.case.inputs.values()}
        if any(dtypes.is_float(each) and each.itemsize == 2 for each in used - known):
            with suppress(EshkolError):
                known |= {x.dtype for x in self.reference.intermediates(self.case.inputs).values()}
        return used & known

    def checks(self, tolerance: float | None) -> Iterator[Check]:
        """A quantised model that differs gets a second run, in step with the reference."""
        if self.error or not (self.reference.has_intermediates and rounds(self.model)):
            rounding = Rounding(Runs(self.model, self.case.inputs), self.precision)
            yield from self._checks(tolerance, rounding.variants)
            return
        checks = list(self._checks(tolerance, lambda *_: None))
        if any(check.status == "fail" for check in checks) and (guide := self._guide(tolerance)):
            free, self.guide = self.ours, guide
            self.ours = guide.outputs(self.model, self.case.inputs)
            checks = [self._guided(c, free) for c in self._checks(tolerance, lambda *_: None)]
            self.reference.notes += [_GUIDED] * (_GUIDED not in self.reference.notes)
        yield from checks

    def _guide(self, tolerance: float | None) -> Guide | None:
        limit = values.limits_for(self.precision)[0] if tolerance is None else tolerance
        try:
            return Guide(self.reference.intermediates(self.case.inputs), limit)
        except EshkolError as error:
            self.reference.notes.append(f"it could not be checked op by op: {error.message}")
            return None

    def _guided(self, check: Check, free: Arrays) -> Check:
        if check.status != "pass" or self.ours[check.name].dtype == dtypes.STRING:
            return check
        ours, theirs = (x[check.name].astype(float) for x in (free, self.theirs))
        apart = np.nan_to_num(abs(ours - theirs), posinf=0).max()
        return replace(check, note=f"op by op; left to itself it differs by up to {apart:.2g}")

    def guiding(self) -> AbstractContextManager[None]:
        return self.guide.guiding() if self.guide else nullcontext()

    def _checks(self, tolerance: float | None, variants: Callable[..., Any]) -> Iterator[Check]:
        for name in {**self.theirs, **self.ours}:
            check = partial(Check, "value", name, self.case.title)
            ours, theirs = self.ours.get(name), self.theirs.get(name)
            if self.error:
                place = f" at {self.error.span}" if self.error.span else ""
                yield check("fail", note=f"the model fails{place}: {self.error.message}")
            elif ours is None:
                yield check("fail", note=f"the model's outputs are {listing(self.ours)}")
            elif theirs is not None and self._is_random(name):
                yield check("not checked", note=_RANDOM)
            elif theirs is None:
                yield check("not checked", note="the reference has no such output")
            elif not self._are_alike(ours, theirs):
                yield check(
                    "fail", note=f"it is {type_of(ours)}, and the reference's {type_of(theirs)}"
                )
            elif tolerance is not None:
                yield values.compare(check, ours, theirs, (tolerance, tolerance))
            else:
                limits = values.limits_for(coarsest(self._float_types(name)))
                yield values.compare(
                    check, ours, theirs, limits, partial(variants, name, ours.shape)
                )

    def _is_random(self, name: str) -> bool:
        return name in self._again and not np.array_equal(self._again[name], self.theirs[name])

    @cached_property
    def _again(self) -> Arrays:
        """If the model draws random numbers, what a second run of the reference gives."""
        graph = self.model._graph
        draws = graph and any(op.is_random for op in graph.ops())
        return self.reference(self.case.inputs) if draws else {}

    def _are_alike(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        kinds = (dtypes.is_float, dtypes.is_integer) if self.reference.is_informal else ()
        of_a_kind = any(kind(ours.dtype) and kind(theirs.dtype) for kind in kinds)
        return ours.shape == theirs.shape and (ours.dtype == theirs.dtype or of_a_kind)


def attempt(model: Model, reference: Counterpart, case: Case, theirs: Arrays) -> Trial:
    try:
        ours, error = model(case.inputs), None
    except EshkolError as fault:
        ours, error = {}, fault
    return Trial(
        model,
        reference,
        case,
        reference.as_outputs(theirs, _expected(model, ours, theirs)),
        ours,
        error,
    )


def _expected(model: Model, ours: Arrays, theirs: Arrays) -> list[str]:
    """An edit may reorder or drop outputs, but the reference still has the original's."""
    original = list(model._provenance.outputs.values())
    if not (ours and ours.keys() <= set(original)):
        return list(ours)
    return original if len(theirs) >= len(original) else [n for n in original if n in ours]


def sample(model: Model, reference: Counterpart, seed: int) -> Iterator[Trial]:
    """Yield the first few generated cases that are fair ones."""
    count, refusals, cramped = 0, [], []
    for case in cases.generate(model, seed):
        try:
            trial = _attempt_if_fair(model, reference, case)
        except EshkolError as refusal:
            refusals.append(f"with {case.title}, {refusal.message}")
            continue
        # An image smaller than a window has no result, though a reference may make one up.
        if trial.error and windows.did_not_fit(trial.error):
            refusals.append(f"with {case.title}, {trial.error.message}")
            cramped = [trial]
            continue
        if refusals and not count:
            reference.notes.append(f"some inputs were passed over: {refusals[0]}")
        yield trial
        if (count := count + 1) == _CASES:
            return
    if not (count or cramped):
        reason = refusals[0] if refusals else "they would be too large"
        message = f"the reference ran on none of the generated inputs: {reason}"
        hint = "if it needs particular inputs, pass them with --inputs IN.npz"
        raise EshkolError("reference", message, hint=hint)
    if not count:
        yield from cramped  # No image is large enough, so the window is at fault.


def _attempt_if_fair(model: Model, reference: Counterpart, case: Case) -> Trial:
    theirs = reference(case.inputs)
    if not cases.are_finite(theirs):
        case = case.with_positive_floats()
        theirs = reference(case.inputs)
    if not any(array.size for array in theirs.values()):
        raise EshkolError("reference", "every output is empty")
    return attempt(model, reference, case, theirs)
