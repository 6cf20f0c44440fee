"""The class of the modules that `as_flax` makes. Importing it needs Flax."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from eshkol_port.model.model import Model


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
