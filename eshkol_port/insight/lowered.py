"""A model as XLA is given it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from eshkol_lang.errors import EshkolError
from eshkol_port.insight.samples import sample_for
from eshkol_port.insight.words import shortened
from eshkol_port.model.model import Model
from eshkol_port.model.staged import holds_strings


def as_stablehlo(model: Model, inputs: Mapping[str, Any] | None) -> str:
    """Return the module for the shapes of `inputs`, before tuning. The weights are arguments."""
    sample, staged = sample_for(model, inputs), model._program.staged

    def forward(p: Any, inputs: Any) -> Any:
        return staged.traced(p, inputs)

    if holds_strings((model._weights, sample.inputs)):
        raise EshkolError("unsupported", "StableHLO cannot hold strings")
    with jax.enable_x64(True):
        lowered = jax.jit(forward, keep_unused=True).lower(model._weights, sample.inputs)
    labelled = (
        {path: f"p.{path}" for path in model._weights},
        {name: jax.tree.map(lambda _, name=name: name, x) for name, x in sample.inputs.items()},
    )
    legend = (f"// %arg{n} is {shortened(x, 200)}" for n, x in enumerate(jax.tree.leaves(labelled)))
    return "\n".join([f"// With {shortened(sample.title, 200)}.", *legend, lowered.as_text()])
