"""The types of ONNX's values: tensors, sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.containers import ListType, OptionalType, Type, Unranked, dtype_in
from eshkol_onnx_ops.table import Unsupported
from eshkol_onnx_ops.types import to_code, to_dtype


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def from_onnx(type_: Any, shape: ir.Shape | None, size: Callable[[Any], Any] = _fixed) -> Type:
    """`size` translates a tensor's sizes. Those in a sequence vary unless they are fixed."""
    if isinstance(type_, ir.OptionalType):
        return OptionalType(from_onnx(type_.elem_type, shape))  # type: ignore[arg-type]
    if isinstance(type_, ir.SequenceType) and isinstance(type_.elem_type, ir.TensorType):
        item = from_onnx(type_.elem_type, shape)
        return ListType(dtype_in(item), item)  # type: ignore[arg-type]
    if not isinstance(type_, ir.TensorType):
        raise Unsupported("a type other than a tensor, a sequence of tensors or an optional")
    dtype = to_dtype(int(type_.dtype))
    return Unranked(dtype) if shape is None else TensorType(dtype, tuple(map(size, shape)))


def to_onnx(type_: Type | None, size: Callable[[Any], Any] = _fixed) -> ir.TypeAndShape:
    if isinstance(type_, OptionalType):
        inner = to_onnx(type_.inner)
        return ir.TypeAndShape(ir.OptionalType(inner.type), inner.shape)  # type: ignore[arg-type]
    if isinstance(type_, ListType):
        item = to_onnx(type_.item or Unranked(dtype_in(type_)))
        return ir.TypeAndShape(ir.SequenceType(item.type), item.shape)  # type: ignore[arg-type]
    type_ = type_ or Unranked(dtypes.F32)
    shape = ir.Shape(map(size, type_.shape)) if isinstance(type_, TensorType) else None
    return ir.TypeAndShape(ir.TensorType(ir.DataType(to_code(type_.dtype))), shape)
