"""The sample inputs that a Python model is traced on, and the names of its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port.model.inputs import as_numbers
from eshkol_references.calling import goes_by_name, parameters


def named_samples(inputs: Any, name: str, like: Any, skipped: int = 0) -> dict[str, np.ndarray]:
    """A tuple's arrays are named after the parameters of `like`, less its `skipped` first ones."""
    if inputs is None:
        hint = "pass inputs={NAME: array}, or on the command line --inputs IN.npz"
        raise EshkolError("usage", f"to port {name}, sample inputs are needed", hint=hint)
    found = parameters(like)[skipped:]
    known = [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if not isinstance(inputs, Mapping):
        arrays = inputs if isinstance(inputs, tuple | list) else [inputs]
        ordered = [x.name for x in found if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        ordered += [f"input_{position}" for position in range(len(ordered), len(arrays))]
        inputs = dict(zip(ordered, arrays, strict=False))
    elif not (goes_by_name(like, inputs) or inputs.keys().isdisjoint(known)):
        # In order, they would go to parameters that they were not meant for.
        unknown = [str(each) for each in inputs if each not in known]
        if unknown:
            hint = did_you_mean(unknown[0], known) or f"its inputs: {listing(known)}"
            raise EshkolError("input", f"{name} has no input {listing(unknown)}", hint=hint)
    return {str(key): _sample(f"the sample {key}", value) for key, value in inputs.items()}


def _sample(subject: str, value: Any) -> np.ndarray:
    array = np.asarray(as_numbers(subject, value))
    if not array.size:
        raise EshkolError("input", f"{subject} is empty", hint="give at least one example")
    return array


def output_names(places: Iterable[str], name: str) -> list[str]:
    """Return names for a result's tensors, from their keys and positions."""
    if not (places := list(places)):
        raise EshkolError("import", f"{name} returns no array")
    if places == ["0"]:
        return ["output"]
    return [f"output_{place}" if place[0].isdigit() else place for place in places]
