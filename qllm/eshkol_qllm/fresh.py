"""A qLLM that has not been trained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eshkol_lang.tensors.abstract import type_of
from eshkol_port import Model
from eshkol_port._arguments import whole_number
from eshkol_qllm.config import Config, read_config
from eshkol_qllm.porting import port

_SMALL = 0.02


def new_model(config: Mapping[str, Any], *, faithful: bool = False, seed: int = 0) -> Model:
    """Return a qLLM with random weights. Its arithmetic is exact, unless it is `faithful`."""
    settled = replace(read_config(config, "the new model"), exact=not faithful)
    weights = initial_weights(settled, seed)
    types = {name: type_of(array) for name, array in weights.items()}
    return Model(port(settled, types, lambda: weights, "the new model"))


def initial_weights(config: Config, seed: int) -> dict[str, np.ndarray]:
    """Small weights start the queries and keys well inside the ball, where they can move."""
    random = np.random.default_rng(whole_number("the seed", seed, least=0))

    def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith(("gamma", "score_weights")):
            return np.ones(shape)
        return np.zeros(shape) if len(shape) == 1 else random.normal(0, _SMALL, shape)

    return {name: initial(name, shape).astype("f") for name, shape in config.shapes().items()}
