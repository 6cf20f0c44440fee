"""Which weights a run trains."""

from __future__ import annotations

from collections.abc import Sequence

from eshkol_lang.errors import EshkolError
from eshkol_port.model.globs import matching
from eshkol_port.model.model import Model
from eshkol_port.training.quantized import advice


def trained_paths(model: Model, only: Sequence[str], freeze: Sequence[str]) -> list[str]:
    """Statistics and constants never train, whatever matches them."""
    if not (paths := list(model._trained())):
        hint = advice(model) or "declare one in model.esk, with (weight path :role trained)"
        raise EshkolError("weights", "the model has no weight that trains", hint=hint)
    frozen = set(matching(freeze, model._weights, "weights"))
    chosen = matching(only, paths, "weights that can train") if only else paths
    if not (chosen := [path for path in chosen if path not in frozen]):
        raise EshkolError("usage", "every weight is frozen", hint="change --freeze or --only")
    return chosen
