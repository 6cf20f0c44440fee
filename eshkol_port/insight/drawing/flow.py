"""The ops of one call, with the functions that performed them and their shares of the work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import jax

from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.evaluator import invocations
from eshkol_lang.evaluator.invocations import Invocation, watching
from eshkol_lang.graph.graph import Node
from eshkol_lang.places import TraceStopped
from eshkol_lang.tensors.op import Call, observing
from eshkol_port.insight.profiling.costs import Ledger
from eshkol_port.insight.profiling.measuring import Stopwatch
from eshkol_port.insight.profiling.run import meter_for, root_of
from eshkol_port.insight.samples import sample_for
from eshkol_port.model.model import Model


@dataclass
class Flow:
    """Tensors may be abstract or real, and are told apart by their identity."""

    root: Invocation
    nodes: list[Node] = field(default_factory=list)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)
    shares: dict[Span | None, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def weigh(self, ledger: Ledger) -> None:
        """Give each form its share of the FLOPs, with those of the function that it calls."""
        flops, total = Counter[Span | None](), sum(x.flops for x in ledger.costs.values())
        for place, cost in ledger.costs.items():
            calls = [each.span for each in place.invocation.chain()[1:]] if place else []
            flops.update(dict.fromkeys([*calls, place and place.span], cost.flops))
        self.shares = {span: count / total for span, count in flops.items() if count}
        self.remarks += [f"Note: {text}." for text in ledger.notes]

    @contextmanager
    def noting(self) -> Iterator[None]:
        def note(call: Call, result: Any) -> None:
            self.nodes.append(Node(call, result, (), site.span, invocations.current()))

        with observing(note):
            yield


def recorded_flow(model: Model) -> Flow:
    """Return the flow for every size. Nothing is computed."""
    with watching(root := root_of(model)):
        graph = model._record()
    weights = {weight.name: value for value, weight in graph.weights.items()}
    return Flow(root, graph.all_nodes(), graph.inputs, weights, graph.outputs)


def flow_of_model(model: Model, inputs: Mapping[str, Any] | None) -> Flow:
    """A model that cannot be recorded with its sizes free is watched as it runs."""
    try:
        flow = recorded_flow(model)
    except TraceStopped:
        sample, weights = sample_for(model, inputs), model._merged()._weights
        given = {name: _on_device(x) for name, x in sample.inputs.items()}
        flow = flow_of_run(root_of(model), lambda: model._program.evaluate(weights, given))
        flow.inputs, flow.weights = given, weights
        flow.remarks.append(f"This is one run, with {sample.title}.")
        return flow
    try:
        sample = sample_for(model, inputs)
        meter = meter_for(root_of(model), model._program.evaluate, model._weights, sample.inputs)
    except EshkolError:
        if inputs is not None:
            raise
        flow.remarks.append("No costs are shown, because the model needs particular inputs.")
    else:
        flow.remarks.append(f"Percentages are of the FLOPs, with {sample.title}.")
        flow.weigh(meter.ledger)
    return flow


def _on_device(x: Any) -> Any:
    with suppress(TypeError):  # It holds strings.
        return jax.device_put(x)
    return x


def flow_of_run(root: Invocation, run: Callable[[], Mapping[str, Any]]) -> Flow:
    flow, stopwatch = Flow(root), Stopwatch()
    with stopwatch.running(root), flow.noting():
        flow.outputs = run()
    flow.weigh(stopwatch.ledger)
    return flow
