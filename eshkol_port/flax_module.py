"""A model as a Flax NNX module."""

from __future__ import annotations

from typing import Any

from eshkol_lang.extras import needing
from eshkol_port.model.model import Model, require_model


def as_flax(model: Model) -> Any:
    """Return an NNX module whose `params` are those of `model`, each as an `nnx.Param`.

    It takes and gives what `model.apply` does, and its `to_model()` gives a model again.
    """
    require_model(model)
    with needing("eshkol-port[flax]"):
        from eshkol_port.model.nnx_module import FlaxModel
    return FlaxModel(model)
