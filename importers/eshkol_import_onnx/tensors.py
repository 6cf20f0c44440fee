"""The elements of stored tensors, in the model's file or beside it."""

from __future__ import annotations

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from eshkol_import_onnx.faults import invalid
from eshkol_import_onnx.loading import OnnxModel
from eshkol_import_onnx.protos import external_tensors
from eshkol_lang.errors import EshkolError
from eshkol_lang.limits import check_unpacked
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType, is_possible
from eshkol_lang.tensors.sizes import show_shape
from eshkol_onnx_ops.table import Unsupported
from eshkol_onnx_ops.types import to_dtype
from eshkol_port.files import aligned, packing
from eshkol_port.files.companions import companion
from eshkol_port.files.identify import sha256


def elements(tensor: ir.TensorProtocol, model: Path) -> np.ndarray:
    dtype, shape = _type(tensor, model)
    if isinstance(tensor, ir.ExternalTensor):
        return packing.from_bytes(aligned.read(*_claim(tensor, model)), dtype, shape)
    if dtype == dtypes.STRING:
        try:
            texts = [each.decode() for each in tensor.string_data()]  # type: ignore[attr-defined]
        except UnicodeDecodeError:
            raise Unsupported("strings that are not UTF-8") from None
        return np.array(texts, dtype).reshape(shape)
    array = np.asarray(tensor.numpy(), dtype).reshape(shape)
    return np.asarray(array.view(np.uint8) != 0) if dtype == dtypes.BOOL else array


def _type(tensor: ir.TensorProtocol, model: Path) -> tuple[np.dtype, tuple[int, ...]]:
    dtype, shape = to_dtype(int(tensor.dtype)), tuple(tensor.shape.numpy())
    if not is_possible(TensorType(dtype, shape)):
        raise invalid(model, f"the tensor {tensor.name} has the shape {show_shape(shape)[:200]}")
    return dtype, shape


def check_checksums(proto: onnx.ModelProto, model: Path) -> None:
    """A tensor may give the SHA-1 of the whole file that its data is in."""
    places = ({x.key: x.value for x in each.external_data} for each in external_tensors(proto))
    claims = {(x["location"], x["checksum"].lower()) for x in places if x.get("checksum")}
    for location, checksum in sorted(claims):
        with (file := companion(model, location, "external data")).open("rb") as data:
            digest = hashlib.file_digest(data, lambda: hashlib.sha1(usedforsecurity=False))
        if digest.hexdigest() != checksum:
            message = f"{file} does not have the checksum that {model.name} gives for it"
            raise EshkolError("file", message, hint="download or copy it again")


def data_digests(model: OnnxModel) -> dict[str, str]:
    """Return the SHA-256 of each file of external data, by its location."""
    return {name: sha256(file) for name, file in data_files(model).items()}


def data_files(model: OnnxModel) -> dict[str, Path]:
    """Return the other files that hold its data, having checked each tensor's claim on them."""
    claims, files = Counter[Path](), dict[str, Path]()
    for tensor in _stored(model):
        if isinstance(tensor, ir.ExternalTensor):
            try:
                file, _, count = _claim(tensor, model.path)
            except Unsupported as feature:
                raise invalid(model.path, f"the tensor {tensor.name} has {feature}") from None
            files[str(tensor.location)] = file
            claims[file.resolve()] += count
    if claims:
        stored = sum(file.stat().st_size for file in claims)
        check_unpacked(f"the external data of {model.path}", stored, claims.total())
    return {name: file for name, file in sorted(files.items()) if name != model.path.name}


def _stored(model: OnnxModel) -> list[object]:
    values = [each.value for node in model.all_nodes() for each in node.attributes.values()]
    graphs = [model.content.graph, *(each for each in values if isinstance(each, ir.Graph))]
    return [*values, *(x.const_value for each in graphs for x in each.initializers.values())]


def _claim(tensor: ir.ExternalTensor, model: Path) -> tuple[Path, int, int]:
    """Return the file that has the tensor's bytes, with their offset and their count."""
    dtype, shape = _type(tensor, model)
    if dtype == dtypes.STRING:
        raise invalid(model, f"the strings of {tensor.name} are said to be in another file")
    file = companion(model, str(tensor.location), f"the data of {tensor.name}")
    count, offset = packing.byte_count(dtype, shape), tensor.offset or 0
    if tensor.length not in (None, 0, count):  # To ONNX Runtime, 0 says nothing.
        raise invalid(
            model, f"the length of {tensor.name} does not match its size, {show_shape(shape)}"
        )
    if file.stat().st_size < offset + count:
        message = f"{file} is cut short: it ends before {tensor.name} does"
        raise EshkolError("file", message, hint="download or copy it again")
    return file, offset, count
