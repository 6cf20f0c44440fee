"""A qLLM's file, run by a Flax model that shares no code with the port."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_import_qllm.importer import contents_of
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_qllm.porting import check_tensors
from eshkol_qllm.settings import assumptions

Arrays = Mapping[str, np.ndarray]


class FlaxQllm:
    def __init__(self, path: Path, *, exact: bool = False) -> None:
        found = contents_of(path)
        if not (config := found.config):
            message = f"{path} holds only weights, so it has no computation to compare with"
            raise EshkolError("reference", message, hint="name a reference with --against FILE")
        check_tensors(config, found.types, str(path))
        try:
            from flax import nnx

            from eshkol_qllm.flax_model import Qllm
        except ImportError as error:
            hint = 'run pip install ".[flax]" in the clone; or pass --against your C library'
            raise EshkolError("plugin", f"this reference needs Flax: {error}", hint=hint) from None
        self.name = f"a Flax qLLM{', in exact arithmetic,' * exact} on {path.name}"
        self.notes = [
            "the Flax model makes the port's assumptions; only your C library tests them"
        ] * bool(assumptions(config))
        stored = {name: x for name, x in found.load().items() if name in config.shapes()}
        wide = dtypes.F64 if any(x.dtype == dtypes.F64 for x in stored.values()) else dtypes.F32
        weights = {name: x.astype(wide) for name, x in stored.items()}
        layout, self._state = nnx.split(Qllm(asdict(config), weights, faithful=not exact))
        self._config = config

        def logits(state: Any, ids: Any) -> Any:
            return nnx.merge(layout, state)(ids)

        def slopes(state: Any, ids: Any, cotangent: Any) -> dict[str, Any]:
            tree = jax.grad(lambda state: (logits(state, ids) * cotangent).sum())(state)
            return {".".join(map(str, at)): x[...] for at, x in nnx.to_flat_state(tree)}

        self._logits, self._slopes = jax.jit(logits), jax.jit(slopes)

    def __call__(self, inputs: Arrays) -> Arrays:
        return {"logits": np.asarray(self._logits(self._state, self._ids(inputs)))}

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        return self._slopes(self._state, self._ids(inputs), cotangents["logits"])

    def _ids(self, inputs: Arrays) -> np.ndarray:
        ids, config = inputs.get("input_ids"), self._config
        if ids is None or ids.ndim != 2 or not dtypes.is_integer(ids.dtype):
            raise EshkolError("reference", "a qLLM takes input_ids, integers [batch seq]")
        if ids.shape[1] > config.max_seq_len:
            raise EshkolError("reference", f"this qLLM takes {config.max_seq_len} tokens at most")
        if ((ids < 0) | (ids >= config.vocab_size)).any():
            raise EshkolError("reference", f"this qLLM has the tokens 0 to {config.vocab_size - 1}")
        return ids
