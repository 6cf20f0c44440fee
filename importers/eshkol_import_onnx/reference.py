"""An ONNX file as the reference for `verify`, run by ONNX Runtime or by the onnx library."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from eshkol_import_onnx.loading import holds_only_weights, load_model, parse_file, quiet
from eshkol_import_onnx.precision import float_types
from eshkol_import_onnx.tensors import elements
from eshkol_lang.errors import EshkolError
from eshkol_port.files.identify import only_weights

Arrays = Mapping[str, np.ndarray]

_FATAL_ONLY = 4


class _OnnxFile:
    def __init__(self, path: Path) -> None:
        if holds_only_weights(proto := parse_file(path)):
            raise only_weights(path)
        self._path, self._model = path, load_model(proto, path)
        self.float_types = float_types(self._model)
        self.input_shapes = {
            value.name: [
                size if isinstance(size, int) and size >= 0 else None for size in value.shape
            ]
            for value in self._model.content.graph.inputs
            if value.shape is not None
        }

    def weights(self) -> Arrays:
        stored = {name: x.const_value for name, x in self._model.content.graph.initializers.items()}
        for node in self._model.nodes:
            if node.op_type == "Constant" and "value" in node.attributes:
                stored[str(node.outputs[0].name)] = node.attributes["value"].as_tensor()
        floats = {name: x for name, x in stored.items() if x and x.dtype.is_floating_point()}
        return {name: elements(tensor, self._path) for name, tensor in floats.items()}

    def _labels(self) -> dict[str, str]:
        """Return what to call each computed value, by its name."""
        return {
            value.name: f"the {node.op_type} node {node.name or value.name}"
            + f", output {n}" * bool(n)
            for node in self._model.nodes
            for n, value in enumerate(node.outputs)
            if value.name and node.op_type != "Constant"
        }

    def _proto(self) -> onnx.ModelProto:
        with quiet():
            return ir.to_proto(self._model.content)


class OnnxRuntime(_OnnxFile):
    """The graph runs as it is written: the runtime's own rewrites are not what is being checked."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._session = _session(path, path)
        on_gpu = "CUDAExecutionProvider" in self._session.get_providers()
        self.name = f"ONNX Runtime {onnxruntime.__version__}{' with CUDA' * on_gpu} on {path.name}"

    def __call__(self, inputs: Arrays) -> Arrays:
        return _run(self._session, inputs)

    def intermediates(self, inputs: Arrays) -> Arrays:
        proto, labels = self._proto(), self._labels()
        shown = {output.name for output in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in labels if n not in shown)
        results = _run(_session(proto.SerializeToString(), self._path), inputs)
        return {label: results[name] for name, label in labels.items()}


def _session(model: Path | bytes, path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Its idle threads would otherwise take the cores from XLA.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(path.parent))
    gpu = [("CUDAExecutionProvider", {"use_tf32": 0})] if _has_cuda() else []
    try:
        return onnxruntime.InferenceSession(model, options, [*gpu, "CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no base class.
        hint = "the onnx library may run it: pass --reference onnx-reference"
        raise EshkolError(
            "reference", f"ONNX Runtime cannot load {path}: {error}", hint=hint
        ) from None


def _has_cuda() -> bool:
    """The GPU build offers CUDA on any machine, and complains at length where there is none."""
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers() and not driver.cuInit(
            0
        ):
            onnxruntime.preload_dlls()
            return True
    return False


def _run(session: Any, inputs: Arrays) -> Arrays:
    try:
        results = session.run(None, dict(inputs))
    except Exception as error:
        raise EshkolError("reference", f"ONNX Runtime refuses the inputs: {error}") from None
    return {each.name: array for each, array in zip(session.get_outputs(), results, strict=True)}


class OnnxLibrary(_OnnxFile):
    """`onnx.reference`, in NumPy. It is slow, but runs some types that the runtime lacks."""

    def __init__(self, path: Path) -> None:
        from onnx.reference import ReferenceEvaluator

        super().__init__(path)
        self.name = f"onnx.reference {onnx.__version__} on {path.name}"
        for value in self._model.content.graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = ir.tensor(elements(value.const_value, path), name=value.name)
        try:
            self._evaluator = ReferenceEvaluator(self._proto())
        except Exception as error:
            raise EshkolError("reference", f"onnx.reference cannot load {path}: {error}") from None

    def _values(self, inputs: Arrays) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._evaluator.run(None, dict(inputs), intermediate=True)
        except Exception as error:
            raise EshkolError("reference", f"onnx.reference refuses the inputs: {error}") from None

    def __call__(self, inputs: Arrays) -> Arrays:
        values = self._values(inputs)
        return {name: values[name] for name in self._evaluator.output_names}

    def intermediates(self, inputs: Arrays) -> Arrays:
        values = self._values(inputs)
        return {label: values[name] for name, label in self._labels().items()}
