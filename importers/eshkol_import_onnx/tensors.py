"""The elements of stored tensors, in the model's file or beside it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.loading import OnnxModel, invalid
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_onnx_ops.types import to_dtype
from eshkol_port.files import aligned, packing
from eshkol_port.files.identify import LFS_POINTER, head_of, lies_beside, sha256


def elements(tensor: ir.TensorProtocol, model: Path) -> np.ndarray:
    dtype, shape = to_dtype(int(tensor.dtype)), tuple(tensor.shape.numpy())
    if min(shape, default=0) < 0:
        raise invalid(model, f"the tensor {tensor.name} has the shape {show_shape(shape)}")
    if isinstance(tensor, ir.ExternalTensor):
        return _external(tensor, dtype, shape, model)
    try:
        return np.asarray(tensor.numpy(), dtype).reshape(shape)
    except (ValueError, MemoryError):
        problem = f"the bytes of {tensor.name} do not match its size, {show_shape(shape)}"
        raise invalid(model, problem) from None


def data_digests(model: OnnxModel) -> dict[str, str]:
    """Return the SHA-256 of each file of external data, by its location."""
    values = [each.value for node in model.all_nodes() for each in node.attributes.values()]
    graphs = [model.content.graph, *(each for each in values if isinstance(each, ir.Graph))]
    tensors = [*values, *(x.const_value for each in graphs for x in each.initializers.values())]
    locations = {str(each.location) for each in tensors if isinstance(each, ir.ExternalTensor)}
    others = sorted(locations - {model.path.name})
    return {name: sha256(_data_file(name, "data", model.path)) for name in others}


def _external(
    tensor: ir.ExternalTensor, dtype: np.dtype, shape: tuple[int, ...], model: Path
) -> np.ndarray:
    if dtype == dtypes.STRING:
        raise invalid(model, f"the strings of {tensor.name} are said to be in another file")
    file = _data_file(str(tensor.location), f"the data of {tensor.name}", model)
    count, offset = packing.byte_count(dtype, shape), tensor.offset or 0
    if offset < 0 or tensor.length not in (None, count):
        raise invalid(
            model, f"the length of {tensor.name} does not match its size, {show_shape(shape)}"
        )
    if head_of(file).startswith(LFS_POINTER):
        message = f"{file}, which should hold {tensor.name}, is a Git LFS pointer"
        raise EshkolError("file", message, hint="run git lfs pull, or download the file itself")
    if file.stat().st_size < offset + count:
        message = f"{file} is cut short: it ends before {tensor.name} does"
        raise EshkolError("file", message, hint="download or copy it again")
    return packing.from_bytes(aligned.read(file, offset, count), dtype, shape)


def _data_file(location: str, subject: str, model: Path) -> Path:
    file = model.parent / location
    if file != model and not lies_beside(location, model):
        problem = f"{subject} is in {location}, outside the model's folder"
        raise invalid(model, problem, "save the model again with its data beside it")
    if not file.is_file():
        problem = f"{subject} is in {location}, which is missing"
        raise invalid(model, problem, f"put that file in {model.parent}")
    return file
