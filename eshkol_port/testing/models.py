"""Assertions about a model. Each takes a model or its folder, and returns the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from eshkol_port.model.model import Model, StrPath, load
from eshkol_port.verification.report import Report
from eshkol_port.verification.run import Options, compare, verify


def assert_matches(
    model: Model | StrPath,
    against: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Raise `AssertionError` unless each output is shown to match a reference, as in `verify`."""
    __tracebackhide__ = True
    report = verify(opened(model), against, inputs=inputs, tolerance=tolerance, seed=seed)
    outputs = [check for check in report.checks if check.kind == "value"]
    shown = {check.name for check in outputs if check.status == "pass"}
    if not (report.passed and all(check.name in shown for check in outputs)):
        raise AssertionError(f"the model is not shown to match its reference\n{report}")
    return report


def assert_gradients(
    model: Model | StrPath,
    against: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Raise `AssertionError` unless the gradients pass. They need no reference."""
    __tracebackhide__ = True
    given: dict[str, Any] = {
        "inputs": inputs,
        "gradients": True,
        "gradient_tolerance": tolerance,
        "seed": seed,
    }
    model = opened(model)
    report = (
        compare(model, None, Options(**given))
        if against is None
        else verify(model, against, **given)
    )
    if not report.passed:
        raise AssertionError(f"the model's gradients are not shown to be right\n{report}")
    return report


def opened(model: Model | StrPath) -> Model:
    return model if isinstance(model, Model) else load(model)
