"""The inputs on which a model is looked at."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from eshkol_lang.tensors.containers import full_type
from eshkol_port.model.model import Model
from eshkol_port.verification.cases import Case, first_that_runs


def sample_for(model: Model, inputs: Mapping[str, Any] | None) -> Case:
    """Return `inputs` as the model takes them, or else seeded ones that it runs on."""
    with jax.enable_x64(True):
        case = first_that_runs(model, seed=0) if inputs is None else Case("", inputs)
        arrays = dict(model._program.gate(case.inputs))
        types = (f"{name} {full_type(x)}" for name, x in arrays.items() if hasattr(x, "shape"))
        return Case(case.title or ", ".join(types), arrays)
