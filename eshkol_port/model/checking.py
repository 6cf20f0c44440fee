"""The check of a model, which reads the types of its weights and none of their numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from eshkol_lang import limits
from eshkol_lang.checking.checker import Checker
from eshkol_lang.checking.equations import Narrowing
from eshkol_lang.checking.findings import Finding, Findings
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Closure
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port import registry
from eshkol_port.files.arrays import read_types
from eshkol_port.model import folder, paths
from eshkol_port.model.adapters import parted
from eshkol_port.model.declarations import settle_weights
from eshkol_port.model.port import Port
from eshkol_port.model.program import Sources, forward_of


def check_folder(home: Path, allow: Collection[str] = (), *, is_brief: bool = False) -> Findings:
    port = folder.read_folder(home, read_types)
    with _forward_tried(port, home, allow, is_brief) as (checker, forward):
        if port.provenance.equations is not None:
            _refuse_others(checker.findings, port.provenance.equations)
        if forward:
            checker.trials.try_all(forward)
    return checker.findings


def equations_of(port: Port) -> tuple[str, ...]:
    """Return what `forward` needs of its free sizes, beyond its signature."""
    with _forward_tried(port, Path(), ()) as (checker, _):
        problems = (each.problem for each in checker.findings.all)
        return tuple(dict.fromkeys(x.equation for x in problems if isinstance(x, Narrowing)))


@contextmanager
def _forward_tried(
    port: Port, home: Path, allow: Collection[str], is_brief: bool = False
) -> Iterator[tuple[Checker, Closure | None]]:
    sources = Sources(port, home, registry.installed(), allow)
    checker = Checker(sources.interpreter, is_brief=is_brief)
    stored = {path: Abstract(each.dtype, each.shape) for path, each in port.weights.items()}
    with jax.enable_x64(True), checker.running(), limits.counting_steps():
        module = sources.interpreter.load(sources.main)
        try:
            forward = forward_of(module)
            declarations = sources.interpreter.weights
            weights, _ = settle_weights(parted(stored, declarations)[0], declarations)
        except EshkolError as error:
            if not checker.findings.of("error"):
                is_definite = error.code in ("model", "weights", "limit")
                checker.findings.add("error" if is_definite else "unchecked", error)
            yield checker, None
            return
        abstract = {path: Abstract(x.dtype, x.shape) for path, x in weights.items()}
        checker.trials.try_model(forward, paths.as_record(abstract))
        yield checker, forward


def _refuse_others(findings: Findings, granted: Collection[str]) -> None:
    """An edit that leaves a model fewer sizes than it had is a fault, where it first shows."""
    found, findings.all = findings.all, []
    refused: set[str] = set()
    for each in found:
        if not isinstance(each.problem, Narrowing) or each.problem.equation in granted:
            findings.all.append(each)
        elif each.problem.equation not in refused:
            refused.add(each.problem.equation)
            findings.all.append(Finding("error", each.problem))
