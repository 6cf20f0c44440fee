"""`verify`: a model against a reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port import registry
from eshkol_port._arguments import as_path, finite_number, require, whole_number
from eshkol_port.files import identify
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, StrPath, require_model
from eshkol_port.protocols import Reference
from eshkol_port.verification import cases, values
from eshkol_port.verification.cases import Case
from eshkol_port.verification.gradients import GradientChecker
from eshkol_port.verification.report import Check, Report

_CASES = 3
_AGAINST_HINT = "name a reference with --against FILE"


@dataclass(frozen=True)
class _Trial:
    """What the reference and the model made of one case."""

    case: Case
    theirs: Mapping[str, Any]
    ours: Mapping[str, Any] | EshkolError


def verify(
    model: Model,
    against: StrPath | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    gradients: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Compare `model` with the file `against`, by default the one that it was imported from.

    Without `inputs`, seeded ones are made at up to three sizes. `tolerance` is for values.
    `progress` is told how many gradients have been checked, and how many there are.
    """
    require_model(model)
    seed = whole_number("the seed", seed, least=0)
    if tolerance is not None:
        require(finite_number("a tolerance", tolerance) >= 0, "a tolerance", "0 or more", tolerance)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        given = None if inputs is None else _given(model, inputs)
        reference = _reference(model, as_path("against", against) if against else None)
        if given:
            trials = [_try(model, given, reference(given.inputs))]
        else:
            trials = _sample(model, reference, seed)
        found = [(trial.case, _values(trial, reference, tolerance)) for trial in trials]
        checks = [check for _, each in found for check in each]
        ran = [case for case, each in found if any(check.error is not None for check in each)]
        if gradients:
            checks += _gradients(model, reference, ran[:1], seed, progress)
    return Report(
        reference.name, tuple(checks), (*_notes(model, against), *getattr(reference, "notes", ()))
    )


def _given(model: Model, inputs: Mapping[str, Any]) -> Case:
    arrays = prepare(model._program.inputs, inputs)
    return Case("given inputs", {name: np.asarray(array) for name, array in arrays.items()})


def _original(model: Model) -> Path:
    original = model._provenance.original
    if original is None or original.path is None:
        raise EshkolError("reference", "this model records no original", hint=_AGAINST_HINT)
    data = {original.path.parent / name: digest for name, digest in original.data_sha256.items()}
    for path, digest in {original.path: original.sha256, **data}.items():
        if not path.is_file():
            message = f"the original is no longer at {path}"
            raise EshkolError("reference", message, hint=_AGAINST_HINT)
        if identify.sha256(path) != digest:
            message = f"{path} is not the file that was imported: its SHA-256 differs"
            hint = f"to use it anyway, pass --against {original.path}"
            raise EshkolError("reference", message, hint=hint)
    return original.path


def _reference(model: Model, against: Path | None) -> Reference:
    plugins = registry.installed()
    if against:
        return identify.reference_for(against, plugins).load()(against)
    path = _original(model)
    # A folder can name any file as its original. Only a format that imports is data, and not code.
    identify.importer_for(path, plugins)
    options = model._provenance.original.options if model._provenance.original else ()
    make = identify.reference_for(path, plugins).load()
    return make(path, **dict.fromkeys(inspect.signature(make).parameters.keys() & options, True))


def _try(model: Model, case: Case, theirs: Mapping[str, Any]) -> _Trial:
    try:
        return _Trial(case, theirs, model(case.inputs))
    except EshkolError as error:
        return _Trial(case, theirs, error)


def _sample(model: Model, reference: Reference, seed: int) -> list[_Trial]:
    """Try the first generated cases that are fair ones."""
    trials, refusals = [], []
    for case in cases.generate(model, seed):
        try:
            trials.append(_try_if_fair(model, reference, case))
        except EshkolError as refusal:
            refusals.append(f"with {case.title}, {refusal.message}")
        if len(trials) == _CASES:
            break
    if not trials:
        reason = refusals[0] if refusals else "they would be too large"
        message = f"no generated inputs suit this model: {reason}"
        raise EshkolError("reference", message, hint="pass real ones with --inputs IN.npz")
    return trials


def _try_if_fair(model: Model, reference: Reference, case: Case) -> _Trial:
    theirs = reference(case.inputs)
    if not all(np.isfinite(array).all() for array in theirs.values()):
        case = case.with_positive_floats()
        theirs = reference(case.inputs)
    if not any(array.size for array in theirs.values()):
        raise EshkolError("reference", "every output is empty")
    trial = _try(model, case, theirs)
    # An image smaller than a window has no result, though a reference may make one up.
    if isinstance(trial.ours, EshkolError) and "has a window of" in trial.ours.message:
        raise trial.ours
    return trial


def _values(trial: _Trial, reference: Reference, tolerance: float | None) -> list[Check]:
    title, theirs, ours = trial.case.title, trial.theirs, trial.ours
    if isinstance(ours, EshkolError):
        note = f"the model fails{f' at {ours.span}' if ours.span else ''}: {ours.message}"
        return [Check("value", name, title, "fail", note=note) for name in theirs]
    if tolerance is not None:
        return values.compare(title, ours, theirs, dict.fromkeys(theirs, tolerance))
    # The model has no say in its own tolerance, or an edit could loosen it.
    used = getattr(reference, "float_types", {})
    limits = {
        name: values.tolerance_for([np.asarray(array).dtype, *used.get(name, ())])
        for name, array in theirs.items()
    }
    return values.compare(title, ours, theirs, limits)


def _gradients(
    model: Model,
    reference: Reference,
    usable: list[Case],
    seed: int,
    progress: Callable[[int, int], None] | None,
) -> Iterator[Check]:
    checker = GradientChecker(model, usable[0], seed, reference) if usable else None
    if checker is None or not checker.keys:
        note = (
            "nothing trains, and no input is a float" if checker else "no output could be compared"
        )
        yield Check("gradient", "all", "", "not checked", note=note)
        return
    for done, check in enumerate(checker.checks(), 1):
        yield check
        if progress:
            progress(done, len(checker.keys))


def _notes(model: Model, against: StrPath | None) -> Iterator[str]:
    if (steps := model._provenance.trained_steps) and against is None:
        yield (
            f"this model was trained for {counted(steps, 'step')}, so it should differ from its"
            " original; to check its export, name that file with --against"
        )
    if unread := model._graph and model._graph.unread_weights():
        yield f"the model never reads {listing(unread)}"
