"""One model as the reference for another."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.model.model import Model
from eshkol_port.verification.rounding import float_types_of
from eshkol_port.verification.runs import Runs
from eshkol_port.verification.trace import Trace

Arrays = Mapping[str, np.ndarray]


class OtherModel:
    def __init__(self, model: Model, name: str) -> None:
        self._model, self.name = model, name
        used = float_types_of(model)
        self.float_types = dict.fromkeys(model._graph.outputs if model._graph else (), used)

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            return self._model(inputs)
        except EshkolError as error:
            raise EshkolError("reference", f"{self.name} fails: {error.message}") from None

    def weights(self) -> Arrays:
        return {path: np.asarray(array) for path, array in self._model._merged()._weights.items()}

    def intermediates(self, inputs: Arrays) -> Arrays:
        steps = enumerate(Trace(self._model, inputs).steps, 1)
        return {f"{step.name} at {step.span} (value {n})": step.value for n, step in steps}

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        runs = Runs(self._model, inputs)
        return {
            key.name: np.asarray(x) for key, x in runs.gradients(runs.point, cotangents).items()
        }
