"""A model as XLA is given it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from eshkol_lang.errors import EshkolError
from eshkol_port.insight.samples import sample_for
from eshkol_port.model.model import Model


def as_stablehlo(model: Model, inputs: Mapping[str, Any] | None) -> str:
    """Return the module for the shapes of `inputs`, before tuning. The weights are arguments."""
    sample, staged = sample_for(model, inputs), model._program.staged

    def forward(p: Any, inputs: Any) -> Any:
        return staged.traced(p, inputs)

    try:
        with jax.enable_x64(True):
            lowered = jax.jit(forward).lower(model._weights, sample.inputs)
    except TypeError:
        raise EshkolError("unsupported", "StableHLO cannot hold strings") from None
    return f"// With {sample.title}.\n{lowered.as_text()}"
