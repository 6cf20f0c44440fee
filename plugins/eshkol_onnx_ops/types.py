"""ONNX's element types."""

from __future__ import annotations

import onnx

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops.table import Unsupported

_CODES = {
    dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype)
    for dtype in filter(dtypes.is_supported, dtypes.BY_NAME.values())
}
_CODES[dtypes.STRING] = onnx.TensorProto.STRING
_DTYPES: dict[int, dtypes.DType] = {code: dtype for dtype, code in _CODES.items()}


def to_code(dtype: dtypes.DType) -> int:
    if dtype not in _CODES:
        raise EshkolError("unsupported", f"the dtype {dtypes.name_of(dtype)} cannot be exported")
    return _CODES[dtype]


def to_dtype(code: int) -> dtypes.DType:
    if code not in _DTYPES:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise Unsupported(f"the element type {names.get(code, code)}")
    return _DTYPES[code]
