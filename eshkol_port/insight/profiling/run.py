"""`profile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax

from eshkol_lang.evaluator.invocations import Invocation
from eshkol_lang.places import TraceStopped
from eshkol_port.insight.profiling.measuring import Stopwatch, Traced
from eshkol_port.insight.profiling.report import Profile, profile_of
from eshkol_port.insight.samples import sample_for
from eshkol_port.model.model import Model, require_model


def profile(model: Model, inputs: Mapping[str, Any] | None = None) -> Profile:
    """Measure `model(inputs)`, by function and by line. By default the inputs are seeded."""
    require_model(model)
    sample = sample_for(model, inputs)
    model(sample.inputs)  # Only this raises what compiled code finds wrong with the inputs.
    with jax.enable_x64(True):
        meter = meter_for(root_of(model), model._program.evaluate, model._weights, sample.inputs)
        return profile_of(meter.measured(), sample.title)


def root_of(model: Model) -> Invocation:
    return Invocation("forward", model._program.forward.code)


def meter_for(
    root: Invocation, function: Callable[..., Any], weights: Mapping, inputs: Mapping
) -> Traced | Stopwatch:
    """Return the function's trace, or if it has none, a stopwatch that has run it."""
    try:
        return Traced(root, function, weights, inputs)
    except TraceStopped as stop:
        stopwatch = interpreting(stop)
    with stopwatch.running(root):
        function(weights, inputs)
    return stopwatch


def interpreting(stop: TraceStopped) -> Stopwatch:
    stopwatch, place = Stopwatch(), f", at {stop.span}" if stop.span else ""
    stopwatch.ledger.notes[f"this is interpreted, since {stop.message}{place}"] = None
    return stopwatch
