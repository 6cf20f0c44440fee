"""`verify`: a model against a reference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port._arguments import finite_number, require, whole_number
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, require_model
from eshkol_port.protocols import Reference
from eshkol_port.verification import cases, references, trials
from eshkol_port.verification.cases import Case
from eshkol_port.verification.comparison import Comparison
from eshkol_port.verification.divergence import Search
from eshkol_port.verification.flattening import as_flat
from eshkol_port.verification.gradients import check_gradients
from eshkol_port.verification.references import Counterpart
from eshkol_port.verification.report import Check, Depth, Fault, Report, Status, fault_at
from eshkol_port.verification.runs import Runs
from eshkol_port.verification.trials import Trial
from eshkol_port.verification.weights import Pairing, is_code

# Gradients take the first case of no more elements than this, and else the smallest.
_CHEAP_INPUTS = 50_000


def verify(
    model: Model,
    against: Any = None,
    *,
    reference: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    gradients: bool = False,
    depths: bool = False,
    tolerance: float | None = None,
    gradient_tolerance: float | None = None,
    seed: int = 0,
    allow: Collection[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Compare `model` with a file or an object, by default the file that it was imported from.

    `reference` names the plugin that runs it, and `allow` is for a model folder. Without `inputs`,
    seeded ones are made at up to three sizes. With `depths`, intermediate values are compared even
    if the outputs agree. `progress` is told how many gradients are checked, and how many there are.
    """
    require_model(model)
    options = Options(inputs, gradients, depths, tolerance, gradient_tolerance, seed, progress)
    try:
        found = references.find(model, against, reference, allow)
    except EshkolError as error:
        if not (gradients and against is None and error.code == "no-reference"):
            raise
        found = None
    notes = []
    if (steps := model._provenance.trained_steps) and against is None and found:
        notes.append(
            f"this model was trained for {counted(steps, 'step')}, so it should differ from its"
            " original; to check its export, use export --verify"
        )
    return compare(model, found, options, notes)


@dataclass(frozen=True)
class Options:
    inputs: Mapping[str, Any] | None = None
    gradients: bool = False
    depths: bool = False
    tolerance: float | None = None
    gradient_tolerance: float | None = None
    seed: int = 0
    progress: Callable[[int, int], None] | None = None

    def __post_init__(self) -> None:
        whole_number("the seed", self.seed, least=0)
        for limit in (self.tolerance, self.gradient_tolerance):
            if limit is not None:
                require(finite_number("a tolerance", limit) >= 0, "a tolerance", "0 or more", limit)


def compare(
    model: Model, reference: Reference | None, options: Options, notes: Iterable[str] = ()
) -> Report:
    """Without a reference, only the gradients can be checked."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        flat, inputs = as_flat(model._merged(), options.inputs)
        run = _Run(flat, replace(options, inputs=inputs), notes=list(notes))
        if reference is None:
            run.alone()
        else:
            run.against(Counterpart(reference, model._program.inputs))
    if unread := model._graph and model._graph.unread_weights():
        run.notes.append(f"the model never reads {listing(unread)}")
    found = run.checks, run.notes, run.faults, run.depths
    return Report(reference.name if reference else None, *map(tuple, found))  # type: ignore[arg-type]


@dataclass
class _Run:
    model: Model
    options: Options
    notes: list[str]
    checks: list[Check] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    depths: list[Depth] = field(default_factory=list)

    def alone(self) -> None:
        case = self._given(self.options.inputs) or cases.first_that_runs(
            self.model, self.options.seed
        )
        self.checks.append(Check("value", "all", "", "not checked", note="there is no reference"))
        self._gradients(case, None)

    def against(self, reference: Counterpart) -> None:
        pairing, usable = Pairing(self.model, reference.weights), []
        for trial in self._trials(reference):
            self.checks += (found := list(trial.checks(self.options.tolerance)))
            usable += [trial] * any(check.error is not None for check in found)
            if failing := [check.name for check in found if check.status == "fail"]:
                self._look_inside(trial, pairing, failing)
                break
        else:
            self.checks += _unseen_differences(self.model, pairing)
            if usable and (self.options.depths or self.options.gradients):
                self._look_inside(usable[0], pairing, [])
        if self.options.gradients and usable:
            trial = min(usable, key=lambda trial: max(trial.case.size, _CHEAP_INPUTS))
            self._gradients(trial.case, (trial, pairing))
        elif self.options.gradients:
            note = "no output could be compared"
            self.checks.append(Check("gradient", "all", "", "not checked", note=note))
        self.notes += [*reference.notes, *pairing.notes(), *_narrower_inputs(self.model, reference)]

    def _given(self, inputs: Mapping[str, Any] | None, title: str = "given inputs") -> Case | None:
        if inputs is None:
            return None
        arrays = prepare(self.model._program.inputs, inputs)
        return Case(title, {name: np.asarray(array) for name, array in arrays.items()})

    def _trials(self, reference: Counterpart) -> Iterable[Trial]:
        case = self._given(self.options.inputs)
        if case is None:
            recorded = reference.recorded_inputs(self.model.input_names)
            case = self._given(recorded or None, "recorded inputs")
        if case is None:
            return trials.sample(self.model, reference, self.options.seed)
        return [trials.attempt(self.model, reference, case, reference(case.inputs))]

    def _look_inside(self, trial: Trial, pairing: Pairing, failing: list[str]) -> None:
        if trial.error and trial.error.span:
            self.faults.append(
                fault_at(trial.error.span, "value", "The model fails here", cause=trial.error.hint)
            )
            return
        if failing and trial.ours.keys().isdisjoint(failing):
            return
        if not (failing or self.options.depths or trial.reference.has_intermediates):
            return
        try:
            comparison = Comparison(trial, failing)
        except EshkolError as error:
            if failing or self.options.depths:
                self.notes.append(f"intermediate values could not be compared: {error.message}")
            return
        self.depths += comparison.depths()
        search = Search(comparison, pairing)
        if failing:
            fault = search.first_fault()
            self.notes += ["the reference shows too few values to tell the line"] * (not fault)
        elif fault := search.faint_fault() if self.options.tolerance is None else None:
            name, note = f"the value on line {fault.line}", "the outputs barely show it"
            self.checks.append(Check("value", name, trial.case.title, "fail", note=note))
        self.faults += [fault] if fault else []

    def _gradients(self, case: Case, reference: tuple[Trial, Pairing] | None) -> None:
        runs, options = Runs(self.model, case.inputs), self.options
        progress = options.progress or (lambda done, total: None)
        for found in check_gradients(
            runs, case.title, reference, options.seed, options.gradient_tolerance, progress
        ):
            if isinstance(found, Check):
                self.checks.append(found)
            else:
                self.faults.append(found)


def _unseen_differences(model: Model, pairing: Pairing) -> Iterator[Check]:
    """Such a weight may be wrong where no input reached it; or else the source makes up for it.

    Nothing makes up for a wrong code.
    """
    for path, pair in pairing.differing().items():
        note = f"it is {pair.error:.1e} off {pair.name}, though no output showed it"
        status: Status = "fail" if is_code(model._weights[path].dtype) else "not checked"
        yield Check("weight", path, "", status, pair.error, note=note)


def _narrower_inputs(model: Model, reference: Counterpart) -> Iterator[str]:
    for each in model._program.inputs:
        ours, theirs = (
            (each.pattern and each.pattern.shape) or (),
            reference.shapes.get(each.name, ()),
        )
        for axis, (size, other) in enumerate(zip(ours, theirs, strict=False)):
            if isinstance(size, int) and other is None:
                yield f"the model fixes axis {axis} of {each.name} at {size}, unlike the reference"
