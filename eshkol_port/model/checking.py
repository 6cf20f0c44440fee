"""The check of a model folder, which reads the types of its weights and none of their numbers."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import jax

from eshkol_lang.checking.checker import Checker
from eshkol_lang.checking.findings import Findings
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port import registry
from eshkol_port.files.arrays import read_types
from eshkol_port.model import folder, paths
from eshkol_port.model.declarations import settle_weights
from eshkol_port.model.program import Sources, forward_of


def check_folder(home: Path, allow: Collection[str] = ()) -> Findings:
    port = folder.read_folder(home, read_types)
    sources = Sources(port, home, registry.installed(), allow)
    checker = Checker(sources.interpreter)
    stored = {path: Abstract(each.dtype, each.shape) for path, each in port.weights.items()}
    with jax.enable_x64(True), checker.running():
        module = sources.interpreter.load(sources.main)
        try:
            forward = forward_of(module)
            weights, _ = settle_weights(stored, sources.interpreter.weights)
        except EshkolError as error:
            if not checker.findings.of("error"):
                checker.findings.add(
                    "unchecked" if error.code != "model" and error.code != "weights" else "error",
                    error,
                )
            return checker.findings
        abstract = {path: Abstract(x.dtype, x.shape) for path, x in weights.items()}
        checker.trials.try_model(forward, paths.as_record(abstract))
        checker.trials.try_all(forward)
    return checker.findings
