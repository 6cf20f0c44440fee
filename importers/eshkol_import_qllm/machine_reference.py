"""A QLMW file, run by NumPy one state at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_qllm import qlmw


class NumpyMachine:
    def __init__(self, path: Path) -> None:
        self.name = f"NumPy on {path.name}"
        self._sizes, self._arrays = qlmw.read(path)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            pairs = list(zip(inputs["state"], inputs["context"], strict=True))
            with np.errstate(all="ignore"):
                steps = [self._step(*pair) for pair in pairs]
            return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
        except (KeyError, ValueError, IndexError, TypeError):
            message = (
                "the machine takes a state [batch width] and a context [batch positions width]"
            )
            raise EshkolError("reference", message) from None

    def _step(self, x: np.ndarray, context: np.ndarray) -> dict[str, np.ndarray]:
        found = {"forward": self._through(range(self._sizes.layers - 1), self._attend(x, context))}
        if self._sizes.has_backward:
            found["backward"] = self._through(qlmw.BACKWARD_LAYERS, x)
        return found

    def _attend(self, x: np.ndarray, context: np.ndarray) -> np.ndarray:
        if not len(context):
            return x
        wq, wk, wv, wo, bq = (self._arrays[name][0] for name in ("wq", "wk", "wv", "wo", "bq"))
        h, compared = self._sizes.head_width, qlmw.KEY_WIDTH
        scores = (wq @ x + bq)[:compared] @ (wk @ context.T)[:compared] / h**0.5
        shares = np.exp(scores - scores.max())
        fetched = (wv @ context.T) @ (shares / shares.sum())
        fetched[h:] = 0
        return x + wo @ fetched

    def _through(self, layers: Iterable[int], x: np.ndarray) -> np.ndarray:
        for layer in layers:
            w = {name: array[layer] for name, array in self._arrays.items()}
            up, z = x @ w["ff_up"] + w["ff_up_b"], x @ w["ff_gate"] + w["ff_gate_b"]
            gate = np.where(abs(z) > 20, z > 0, 1 / (1 + np.exp(-z)))
            if w["ff_type"] in (1, 2):
                x = x + ((up * (up if w["ff_type"] == 1 else gate)) @ w["ff_down"] + w["ff_down_b"])
        return x
