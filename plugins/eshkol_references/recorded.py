"""Arrays that another program saved in an `.npz` file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port.files.npz import read_npz

Arrays = Mapping[str, np.ndarray]

_GRADIENT, _WEIGHT = "grad/", "weight/"


class Recorded:
    """Inputs, outputs and intermediate values have their own names, and the rest a prefix."""

    is_informal = True

    def __init__(self, path: Path) -> None:
        self.name, arrays = f"the arrays in {path.name}", read_npz(path)
        others = [name for name, x in arrays.items() if not dtypes.is_supported(x.dtype)]
        self.notes = [f"{path.name} holds no numbers in {listing(others)}"] * bool(others)
        arrays = {name: x for name, x in arrays.items() if name not in others}
        self._gradients, self._weights = (
            {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
            for prefix in (_GRADIENT, _WEIGHT)
        )
        self._values = {n: x for n, x in arrays.items() if not n.startswith((_GRADIENT, _WEIGHT))}
        self.cotangents = self._gradients or None

    def recorded_inputs(self, names: list[str]) -> Arrays:
        if missing := [name for name in names if name not in self._values]:
            message = f"{self.name} do not include the input {listing(missing)}"
            raise EshkolError("reference", message, hint="pass the inputs with --inputs IN.npz")
        return {name: self._values[name] for name in names}

    def __call__(self, inputs: Arrays) -> Arrays:
        for name in inputs.keys() & self._values.keys():
            if not np.array_equal(
                self._values[name].astype(inputs[name].dtype), inputs[name], True
            ):
                message = f"{self.name} were recorded for another {name}"
                raise EshkolError("reference", message, hint="leave out --inputs")
        results = {name: x for name, x in self._values.items() if name not in inputs}
        if not results:
            raise EshkolError("reference", f"{self.name} include no output")
        return results

    def weights(self) -> Arrays:
        return self._weights

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        return self._gradients
