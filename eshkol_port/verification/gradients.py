"""The gradient for each weight and float input, of one random sum of the outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_port.verification.custom_rules import check_rules
from eshkol_port.verification.differences import (
    FLOAT32,
    FLOAT64,
    Differences,
    random_factors,
    size_of,
)
from eshkol_port.verification.lost_gradients import where_lost
from eshkol_port.verification.report import Check, Fault, fault_at
from eshkol_port.verification.rounding import MARGIN, float_types_of
from eshkol_port.verification.runs import Gradients, Key, Point, Runs
from eshkol_port.verification.their_gradients import TheirGradients, shared_factors
from eshkol_port.verification.trials import Trial
from eshkol_port.verification.weights import Pairing

_MODES_AGREE = 1e-9


def check_gradients(
    runs: Runs,
    case: str,
    reference: tuple[Trial, Pairing] | None,
    seed: int,
    tolerance: float | None,
    progress: Callable[[int, int], None],
) -> Iterator[Check | Fault]:
    whole = partial(Check, "gradient", "all", case, method="differences")
    if not runs.keys:
        yield whole("not checked", note="nothing trains, and no input is a float")
        return
    random = np.random.default_rng(seed)
    try:
        outputs = {n: y for n, y in runs.outputs(runs.point).items() if dtypes.is_float(y.dtype)}
        factors = random_factors(outputs, random)
        ours = Gradients(runs, shared_factors(reference[0], factors) if reference else factors)
    except EshkolError as error:
        if error.code == "reference":
            raise
        yield whole(
            "not checked" if error.code == "not-differentiable" else "fail", note=error.message
        )
        if error.span:
            yield fault_at(error.span, "gradient", "Differentiation stops here", cause=error.hint)
        return
    theirs = reference and TheirGradients(*reference, ours)
    if theirs and theirs.failure:
        yield whole("not checked", note=theirs.failure, method="reference")
    yield from _Checker(ours, theirs, case, tolerance, random).findings(progress)


class _Checker:
    def __init__(
        self,
        ours: Gradients,
        theirs: TheirGradients | None,
        case: str,
        tolerance: float | None,
        random: np.random.Generator,
    ) -> None:
        self._ours, self._theirs, self._case = ours, theirs, case
        self._runs, self._tolerance, self._random = ours.runs, tolerance, random
        scheme, graph = FLOAT32 if ours.calls_c else FLOAT64, ours.runs.model._graph
        self._scheme = scheme if tolerance is None else replace(scheme, tolerance=tolerance)
        self._unread = {Key(False, path) for path in graph.unread_weights()} if graph else set()

    def findings(self, progress: Callable[[int, int], None]) -> Iterator[Check | Fault]:
        runs, failing = self._runs, set()
        faults: dict[tuple[str, int], Fault] = {}
        for done, key in enumerate(runs.keys, 1):
            yield (check := self._check(key))
            failing |= {key} if check.status == "fail" else set()
            progress(done, len(runs.keys))
        if self._ours.has_rules:
            for check, fault in check_rules(runs, self._case, self._scheme, self._random):
                yield check
                faults |= {(fault.file, fault.line): fault} if fault else {}
        for name in self._theirs.unused() if self._theirs else ():
            yield Check("gradient", name, self._case, "not checked", note="no tensor has this name")
        yield (modes := self._forward_against_reverse())
        yield from faults.values()
        if failing and not faults:
            are_finite = all(np.isfinite(self._ours.narrow[key]).all() for key in failing)
            yield from where_lost(runs, failing, are_finite)
        elif not faults and modes.status == "fail" and modes.error is None:
            yield from where_lost(runs, set(runs.keys), are_finite=False)

    @cached_property
    def _differences(self) -> Differences:
        runs, factors = self._runs, self._ours.factors
        gradients = partial(runs.gradients, factors=factors)
        return Differences(runs.outputs, gradients, runs.point, factors, self._scheme, self._random)

    @cached_property
    def _agreeing(self) -> dict[Key, float]:
        return dict(self._differences.agreeing_together(self._ours.exact))

    def _check(self, key: Key) -> Check:
        check = partial(Check, "gradient", key.name, self._case, method="differences")
        if key in self._unread:
            return check("not checked", note="the model never reads it")
        if not any(factors.any() for factors in self._ours.factors.values()):
            return check("not checked", note="no output holds a finite float")
        gradient = np.asarray(self._ours.exact[key])
        overflows = not np.isfinite(self._ours.narrow[key]).all()
        # Training scales the loss of a float16 model until nothing overflows.
        is_fatal = overflows and dtypes.BY_NAME["f16"] not in float_types_of(self._runs.model)
        if is_fatal or not np.isfinite(gradient).all():
            return check("fail", note="its gradient is not finite")
        found = self._theirs and self._theirs.judge(check, key, self._tolerance)
        if not found and key in self._agreeing:
            found = check("pass", self._agreeing[key], self._scheme.tolerance)
        elif not found:
            found = self._differences.judge(check, key, gradient)
        elif found.status == "fail":
            found = self._second_opinion(found, check, key, gradient)
        return replace(found, note=found.note or "it overflows in float16") if overflows else found

    def _second_opinion(
        self, failure: Check, check: partial[Check], key: Key, gradient: np.ndarray
    ) -> Check:
        """Differences tell a wrong gradient from the reference's other choice at a kink."""
        if self._differences.judge(check, key, gradient).status != "pass":
            return failure
        if self._differences.has_kink(key, gradient):
            note = "the inputs lie on a kink, where the two take different slopes"
            return check("not checked", note=note, method="reference")
        return replace(failure, note=failure.note or "the port's agrees with its own differences")

    def _forward_against_reverse(self) -> Check:
        check = partial(Check, "mode", "all tensors at once", self._case, method="reverse mode")
        runs, factors = self._runs, self._ours.factors
        direction, size = {}, 0.0
        for key in runs.keys:
            scale = size_of(np.asarray(runs.point[key]))
            direction[key] = np.asarray(self._random.uniform(-1, 1, runs.point[key].shape) * scale)
            size += float(np.linalg.norm(self._ours.exact[key])) * scale
        if not 0 < size < np.inf:
            return check("not checked", note="the gradient is zero, or is not finite")

        def along(gradients: Point) -> float:
            return sum(float(np.vdot(gradients[key], x)) for key, x in direction.items())

        def rounding(times: float) -> float:
            """Both modes are linear, so only rounding changes with the size of their seeds."""
            forward = runs.slope({key: times * x for key, x in direction.items()}, factors)
            reverse = along(runs.gradients(runs.point, {n: times * f for n, f in factors.items()}))
            return (abs(forward / times - slope) + abs(reverse / times - claimed)) / size

        try:
            slope, claimed = runs.slope(direction, factors), along(self._ours.exact)
        except EshkolError as refusal:
            return check("not checked", note=refusal.message)
        except TypeError as fault:
            if "custom_vjp" not in str(fault):  # JAX has no class for this error.
                raise
            return check("not checked", note="an op with a custom_vjp has no forward mode")
        if not np.isfinite(slope):
            return check("fail", note="in forward mode the slope is not finite")
        error = abs(slope - claimed) / size
        limit = self._scheme.tolerance if self._ours.calls_c else _MODES_AGREE
        if error > limit:
            limit = max(limit, min(MARGIN * max(map(rounding, (3, 5, 7))), self._scheme.tolerance))
        return check("pass" if error <= limit else "fail", error, limit)
