"""A model as a Flax NNX module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang.errors import EshkolError
from eshkol_port.model.model import Model, require_model


def as_flax(model: Model) -> Any:
    """Return an NNX module whose `params` are those of `model`, each as an `nnx.Param`.

    It takes and gives what `model.apply` does, and its `to_model()` gives a model again.
    """
    require_model(model)
    if nnx is None:
        raise EshkolError("plugin", "as_flax needs Flax", hint="install eshkol-port[flax]")
    return FlaxModel(model)


try:
    from flax import nnx
except ImportError:
    nnx = None  # type: ignore[assignment]
else:

    class FlaxModel(nnx.Module):
        def __init__(self, model: Model) -> None:
            self._model = model
            # They are copies, because a step that donates its arrays would delete the model's.
            self.params = nnx.data(jax.tree.map(lambda x: nnx.Param(jnp.copy(x)), model.params))

        def __call__(
            self, inputs: Mapping[str, Any], *, key: jax.Array | None = None
        ) -> dict[str, Any]:
            return self._model.apply(self._arrays(), inputs, key=key)

        def to_model(self) -> Model:
            """Return the model with the weights that this module has now."""
            return self._model.with_params(self._arrays())

        def _arrays(self) -> Any:
            return jax.tree.map(
                lambda x: x[...], self.params, is_leaf=lambda x: isinstance(x, nnx.Variable)
            )
