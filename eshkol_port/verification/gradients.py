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
from eshkol_port.verification.rounding import float_types_of
from eshkol_port.verification.runs import Gradients, Key, Runs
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
        yield self._forward_against_reverse()
        yield from faults.values()
        if failing and not faults:
            are_finite = all(np.isfinite(self._ours.narrow[key]).all() for key in failing)
            yield from where_lost(runs, failing, are_finite)

    @cached_property
    def _differences(self) -> Differences:
        runs = self._runs
        return Differences(runs.outputs, runs.point, self._ours.factors, self._scheme, self._random)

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
        if not found:
            found = self._differences.judge(check, key, gradient)
        elif (
            found.status == "fail"
            and self._differences.judge(check, key, gradient).status == "pass"
        ):
            return replace(found, note=found.note or "the port's agrees with its own differences")
        return replace(found, note=found.note or "it overflows in float16") if overflows else found

    def _forward_against_reverse(self) -> Check:
        check = partial(Check, "mode", "all tensors at once", self._case, method="reverse mode")
        direction, claimed, size = {}, 0.0, 0.0
        for key in self._runs.keys:
            start, gradient = np.asarray(self._runs.point[key]), np.asarray(self._ours.exact[key])
            direction[key] = np.asarray(self._random.uniform(-1, 1, start.shape) * size_of(start))
            claimed += np.vdot(gradient, direction[key])
            size += np.linalg.norm(gradient) * size_of(start)
        if not 0 < size < np.inf:
            return check("not checked", note="the gradient is zero, or is not finite")
        try:
            slope = self._runs.slope(direction, self._ours.factors)
        except EshkolError as refusal:
            return check("not checked", note=refusal.message)
        limit = self._scheme.tolerance if self._ours.calls_c else _MODES_AGREE
        error = float(abs(slope - claimed) / size)
        return check("pass" if error <= limit else "fail", error, limit)
