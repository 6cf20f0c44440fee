"""An ONNX file, run by ONNX Runtime, as the reference for `verify`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from eshkol_import_onnx.loading import load_model, parse_file
from eshkol_import_onnx.precision import float_types
from eshkol_lang.errors import EshkolError

_FATAL_ONLY = 4


class OnnxRuntime:
    """The graph runs as it is written: the runtime's own rewrites are not what is being checked."""

    def __init__(self, path: Path) -> None:
        self.name = f"ONNX Runtime {onnxruntime.__version__} on {path.name}"
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Its idle threads would otherwise take the cores from XLA.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its exceptions share no base class.
            raise EshkolError("reference", f"ONNX Runtime cannot load {path}: {error}") from None
        self.float_types = float_types(load_model(parse_file(path), path))

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            results = self._session.run(None, dict(inputs))
        except Exception as error:
            raise EshkolError("reference", f"ONNX Runtime refuses the inputs: {error}") from None
        return {each.name: a for each, a in zip(self._session.get_outputs(), results, strict=True)}
