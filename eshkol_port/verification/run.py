"""`verify`: a model against a reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port import registry
from eshkol_port.files import identify
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, StrPath
from eshkol_port.protocols import Reference
from eshkol_port.verification import cases, values
from eshkol_port.verification.cases import Case
from eshkol_port.verification.gradients import GradientChecker
from eshkol_port.verification.report import Check, Report

_CASES = 3
_AGAINST_HINT = "name a reference with --against FILE"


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
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise EshkolError("usage", f"a tolerance must be 0 or more, got {tolerance}")
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        given = None if inputs is None else _given(model, inputs)
        reference = _reference(Path(against) if against else _original(model))
        answers = [(given, reference(given.inputs))] if given else _sample(model, reference, seed)
        limit = _default_tolerance(model) if tolerance is None else tolerance
        found = [(case, _values(model, case, theirs, limit)) for case, theirs in answers]
        checks = [check for _, each in found for check in each]
        ran = [case for case, each in found if any(check.error is not None for check in each)]
        if gradients:
            checks += _gradients(model, ran[:1], seed, progress)
    return Report(reference.name, tuple(checks), tuple(_notes(model, against)))


def _given(model: Model, inputs: Mapping[str, Any]) -> Case:
    arrays = prepare(model._program.inputs, inputs)
    return Case("given inputs", {name: np.asarray(array) for name, array in arrays.items()})


def _original(model: Model) -> Path:
    original = model._provenance.original
    if original is None or original.path is None:
        raise EshkolError("reference", "this model records no original", hint=_AGAINST_HINT)
    if not original.path.is_file():
        message = f"the original is no longer at {original.path}"
        raise EshkolError("reference", message, hint=_AGAINST_HINT)
    if identify.sha256(original.path) != original.sha256:
        message = f"{original.path} is not the file that was imported: its SHA-256 differs"
        raise EshkolError("reference", message, hint="to use it anyway, name it with --against")
    return original.path


def _reference(path: Path) -> Reference:
    plugins = registry.installed()
    return plugins.find("reference", identify.importer_for(path, plugins).name).load()(path)


def _sample(model: Model, reference: Reference, seed: int) -> list[tuple[Case, Mapping[str, Any]]]:
    """Return the first cases that the reference accepts, with its outputs."""
    answers, refusals = [], []
    for case in cases.generate(model, seed):
        try:
            outputs = reference(case.inputs)
            if not all(np.isfinite(array).all() for array in outputs.values()):
                case = case.with_positive_floats()
                outputs = reference(case.inputs)
            if any(array.size for array in outputs.values()):
                answers.append((case, outputs))
            else:
                refusals.append(f"with {case.title}, every output is empty")
        except EshkolError as refusal:
            refusals.append(f"with {case.title}, {refusal.message}")
        if len(answers) == _CASES:
            break
    if not answers:
        reason = refusals[0] if refusals else "they would be too large"
        message = f"no generated inputs suit the reference: {reason}"
        raise EshkolError("reference", message, hint="pass real ones with --inputs IN.npz")
    return answers


def _default_tolerance(model: Model) -> float:
    graph = model._graph
    computed = [value for node in graph.nodes for value in node.tensors] if graph else []
    declared = [each.pattern for each in model._program.inputs if each.pattern]
    tensors: list[Any] = [*computed, *declared, *model._trained().values()]
    return values.tolerance_for({tensor.dtype for tensor in tensors if tensor.dtype is not None})


def _values(model: Model, case: Case, theirs: Mapping[str, Any], tolerance: float) -> list[Check]:
    try:
        ours = model(case.inputs)
    except EshkolError as error:
        note = f"the model fails{f' at {error.span}' if error.span else ''}: {error.message}"
        return [Check("value", name, case.title, "fail", note=note) for name in theirs]
    return values.compare(case.title, ours, theirs, tolerance)


def _gradients(
    model: Model, usable: list[Case], seed: int, progress: Callable[[int, int], None] | None
) -> Iterator[Check]:
    checker = GradientChecker(model, usable[0], seed) if usable else None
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
