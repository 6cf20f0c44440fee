"""The module `eshkol/insight`: graphs, profiles and the sizes of gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import List, Record, Symbol, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.expander import invoke, parts
from eshkol_lang.evaluator.invocations import Invocation
from eshkol_lang.evaluator.lambdas import expand_function
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Library, Primitive, code_of, is_number
from eshkol_lang.evaluator.scope import Scope, Special
from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.syntax.forms import Group
from eshkol_lang.syntax.writer import mention
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of
from eshkol_lang.transforms.survey import Survey
from eshkol_port.insight.drawing.flow import Flow, flow_of_model, flow_of_run
from eshkol_port.insight.drawing.panels import arrays_in
from eshkol_port.insight.drawing.run import drawn
from eshkol_port.insight.drawing.svg import Looks
from eshkol_port.insight.gradients import GradientReport, Limits, Statistics, statistics_of
from eshkol_port.insight.profiling.measuring import Stopwatch, Traced
from eshkol_port.insight.profiling.report import COLUMNS, Profile, as_table, profile_of
from eshkol_port.insight.profiling.run import interpreting
from eshkol_port.procedures.crossing import plain
from eshkol_port.procedures.models import model_of

library = Library()


def _record(fields: Mapping[str, Any]) -> Record:
    return Record({k.replace("_", "-"): False if x is None else x for k, x in fields.items()})


def _flow(procedure: Procedure, inputs: Sequence[Any]) -> Flow:
    places.before_effect("drawing a graph")
    if model := model_of(procedure):
        given = dict(zip(model.input_names, map(plain, inputs), strict=False))
        return flow_of_model(model, given if inputs else None)
    code = code_of(procedure)
    names = [*(code.required if code else ()), *(f"input-{n}" for n in range(len(inputs)))]

    def run() -> dict[str, Any]:
        return arrays_in(["result"], [machine.call(procedure, *inputs)])

    flow = flow_of_run(Invocation(procedure.name, code), run)
    arrays = arrays_in(names, inputs)
    flow.inputs = {name: x for name, x in arrays.items() if name in names}
    flow.weights = {path: x for path, x in arrays.items() if path not in names}
    flow.remarks.append("Percentages are of the FLOPs.")
    return flow


@library.define("visualize-model")
def _visualize(
    model: Procedure,
    *inputs: Any,
    format: Any = "svg",
    show_shapes: bool = True,
    show_dtypes: bool = True,
    highlight_bottlenecks: bool = True,
) -> str:
    """A picture of `model` by its functions, as the text of a file. `format` is `'svg` or `'html`.

    A procedure that is no loaded model is called with `inputs`, to see what it does.
    """
    looks = Looks(show_shapes, show_dtypes, highlight_bottlenecks)
    return drawn(_flow(model, inputs), plain(format), looks)


def _traced(root: Invocation, thunk: Procedure) -> Traced:
    """The tensors that the body refers to are arguments, as they are for `jit`."""
    tensors = Survey(thunk, []).variables
    given = {str(n): each.array for n, each in enumerate(tensors)}

    def hold(arrays: Mapping[str, Any]) -> None:
        for n, each in enumerate(tensors):
            each.array = arrays[str(n)]

    def computed(arrays: Mapping[str, Any], _: Any) -> list[Any]:
        try:
            hold(arrays)
            return [*arrays_in([""], [machine.call(thunk)]).values()]
        finally:
            hold(given)

    if (traced := Traced(root, computed, given, {})).drops_work():
        raise places.TraceStopped("untraceable", "the body does not return all that it computes")
    return traced


def _profiled(thunk: Procedure) -> Record:
    places.before_effect("with-profiling")
    root = Invocation("(body)", code_of(thunk))
    try:
        meter: Traced | Stopwatch = _traced(root, thunk)
        result = machine.call(thunk)
    except places.TraceStopped as stop:
        with (meter := interpreting(stop)).running(root):
            result = machine.call(thunk)
    profile = profile_of(meter.measured(), "")
    rows = {
        key: make_list([*map(_record, getattr(profile, key))]) for key in ("functions", "lines")
    }
    totals = {key: getattr(profile, key) for key in ("seconds", "flops", "peak_bytes")}
    return _record({"result": result, **totals, **rows, "report": profile})


def _with_profiling(form: Group, scope: Scope) -> Node:
    """`(with-profiling body …)` is a record of the body's `result` and of what it costs.

    It has `seconds`, `flops` and `peak-bytes`, and lists of records by `functions` and by `lines`.
    """
    body = parts(form, "(with-profiling body …)", 1, math.inf)
    thunk = expand_function("with-profiling", Group(()), body, scope, form)
    return invoke(Primitive("with-profiling", _profiled), [thunk], form.span)


library["with-profiling"] = Special(_with_profiling)


@library.define("%profile-table")
def _profile_table(profiled: Any, *shown: Any) -> str:
    report = profiled.fields.get("report") if isinstance(profiled, Record) else None
    if not isinstance(report, Profile):
        message = f"print-profile needs what with-profiling gives, got {mention(profiled)}"
        raise EshkolError("wrong-type", message)
    return as_table(report, [x for x, on in zip(COLUMNS, shown, strict=True) if on is not False])


@library.define("gradient-statistics")
def _gradient_statistics(grads: Any, *, vanishing: Any = None, exploding: Any = None) -> Any:
    """A record for each tensor in `grads`, with its `name`, `verdict`, `norm`, `largest` and more.

    The verdict is `ok`, `zero`, `not-finite`, `vanishing` if no element reaches that option, which
    is 1e-7, or `exploding` if one exceeds that option, which is 1e3. It also takes its own result.
    """
    places.before_effect("gradient-statistics")
    given = {"vanishing": plain(vanishing), "exploding": plain(exploding)}
    chosen = {name: limit for name, limit in given.items() if limit is not None}
    limits, found = Limits(**chosen), _statistics(grads)
    found = [*map(limits.judged, found)] if chosen else found
    rows = (x._asdict() | {"verdict": Symbol(x.verdict.replace(" ", "-"))} for x in found)
    return make_list([*map(_record, rows)])


def _statistics(grads: Any) -> Sequence[Statistics]:
    if isinstance(grads, List) and all(_is_statistics(each) for each in grads):
        rows = (Statistics(*plain(each).values()) for each in grads)
        return [x._replace(verdict=x.verdict.replace("-", " ")) for x in rows]
    leaves = trees.named_leaves(grads, "")
    arrays = {
        n or "gradient": array_of(x) for n, x in leaves if isinstance(x, Tensor) or is_number(x)
    }
    if not arrays:
        raise EshkolError("wrong-type", f"there is no gradient in {mention(grads)}")
    return statistics_of(arrays, Limits())


def _is_statistics(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.fields.get("verdict"), Symbol)


def _report(grads: Any) -> GradientReport:
    places.before_effect("reporting on gradients")
    return GradientReport(tuple(_statistics(grads)))


@library.define("%gradient-table")
def _gradient_table(grads: Any) -> str:
    return str(_report(grads))


@library.define("plot-gradient-distribution")
def _plot(grads: Any) -> str:
    """A plot of the magnitudes in each of `grads`, or in their statistics, as SVG text."""
    return _report(grads).to_svg()


module = BuiltinModule(values=library, file=resources.files(__package__) / "insight.esk")
