"""Sessions of ONNX Runtime, and the element types that its NumPy interface lacks."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import OrtValue

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tuning.platforms import default_device
from eshkol_onnx_ops.types import to_code, to_dtype
from eshkol_port.files import packing

_FATAL_ONLY = 4
_BEYOND_NUMPY = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(to_code(dtype)).lower()})"
    for dtype in dtypes.BY_NAME.values()
    if dtypes.is_narrow(dtype) or dtype == dtypes.BY_NAME["bf16"]
}


def open_session(model: Path | bytes, path: Path, data: Path | None = None) -> Any:
    """`path` is what messages call the model, and `data` the folder of its external data."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Its idle threads would otherwise take the cores from XLA.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever its suffix.
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(data or path.parent))
    device = default_device()
    settings = {"use_tf32": 0, "device_id": device.local_hardware_id}
    gpu = [("CUDAExecutionProvider", settings)] if device.platform == "gpu" and _has_cuda() else []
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
        is_offered = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if is_offered and not driver.cuInit(0):
            onnxruntime.preload_dlls()
            return True
    return False


def run(session: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    outputs = session.get_outputs()
    try:
        feed = {name: _fed(value) for name, value in inputs.items()}
        plain = [each.name for each in outputs if each.type not in _BEYOND_NUMPY.values()]
        results = dict(zip(plain, session.run(plain, feed), strict=True)) if plain else {}
        if others := [each.name for each in outputs if each.name not in results]:
            values = session.run_with_ort_values(others, {n: _wrapped(x) for n, x in feed.items()})
            results |= dict(zip(others, map(_read, values), strict=True))
    except Exception as error:
        raise EshkolError("reference", f"ONNX Runtime refuses the inputs: {error}") from None
    return {each.name: results[each.name] for each in outputs}


def _fed(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return list(map(_fed, value)) if isinstance(value, list) else value
    if value.dtype not in _BEYOND_NUMPY:
        return value.astype(object) if value.dtype == dtypes.STRING else value
    made = OrtValue.ortvalue_from_shape_and_type(value.shape, to_code(value.dtype))
    if data := packing.to_bytes(value).tobytes():
        ctypes.memmove(made.data_ptr(), data, len(data))
    return made


def _wrapped(value: Any) -> OrtValue:
    if isinstance(value, OrtValue):
        return value
    return OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))


def _read(value: OrtValue) -> np.ndarray:
    dtype, shape = to_dtype(value.element_type()), value.shape()
    count = packing.byte_count(dtype, shape)
    data = ctypes.string_at(value.data_ptr(), count) if count else b""
    return packing.from_bytes(np.frombuffer(data, np.uint8), dtype, shape)
