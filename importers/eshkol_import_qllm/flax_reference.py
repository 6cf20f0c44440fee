"""A qLLM's file, run by a Flax model that shares no code with the port."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import jax
import numpy as np

from eshkol_import_qllm.importer import contents_of
from eshkol_lang.errors import EshkolError
from eshkol_lang.extras import needing
from eshkol_lang.tensors import dtypes
from eshkol_port.files.identify import only_weights
from eshkol_qllm.porting import check_tensors
from eshkol_qllm.settings import assumptions
from eshkol_references.jax_function import JaxFunction

Arrays = Mapping[str, np.ndarray]


class FlaxQllm:
    def __init__(self, path: Path, *, exact: bool = False) -> None:
        found = contents_of(path)
        if not (config := found.config):
            raise only_weights(path)
        exact = exact or config.exact
        check_tensors(config, found.types, str(path))
        with needing("eshkol-port[flax]"):
            from flax import nnx

            from eshkol_qllm.flax_model import Qllm
        self.name = f"a Flax qLLM{', in exact arithmetic,' * exact} on {path.name}"
        caution = "the Flax model shares the port's assumptions; only your C library tests them"
        self.notes = [caution] if assumptions(config) else []
        stored = {name: x for name, x in found.load().items() if name in config.shapes()}
        wide = dtypes.F64 if any(x.dtype == dtypes.F64 for x in stored.values()) else dtypes.F32
        weights = {name: x.astype(wide) for name, x in stored.items()}
        layout, state = nnx.split(Qllm(asdict(config), weights, faithful=not exact))
        self._config = config
        logits = jax.jit(lambda state, input_ids: {"logits": nnx.merge(layout, state)(input_ids)})
        self._model = model = JaxFunction((logits, state))
        self.weights, self.gradients = model.weights, model.gradients
        self.intermediates = model.intermediates

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._model({"input_ids": self._ids(inputs)})

    def _ids(self, inputs: Arrays) -> np.ndarray:
        ids, config = inputs.get("input_ids"), self._config
        if ids is None or ids.ndim != 2 or not dtypes.is_integer(ids.dtype):
            raise EshkolError("reference", "a qLLM takes input_ids, integers [batch seq]")
        if ids.shape[1] > config.max_seq_len:
            raise EshkolError("reference", f"this qLLM takes {config.max_seq_len} tokens at most")
        if ((ids < 0) | (ids >= config.vocab_size)).any():
            raise EshkolError("reference", f"this qLLM has the tokens 0 to {config.vocab_size - 1}")
        return ids
