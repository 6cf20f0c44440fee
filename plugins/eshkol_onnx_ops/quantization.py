"""Between floats and their codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops import gguf
from eshkol_lang.ops.codes import code_type, is_single, value_type, working_type
from eshkol_lang.ops.quantization import dequantize, dequantize_packed, dynamic_quantize, quantize
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.casts import is_float8
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes
from eshkol_onnx_ops.types import to_code, to_dtype

_DIVIDES_AS_ITS_SCALE = 23


def _granularity(scale: Abstract, axis: int, block: int) -> dict[str, int]:
    return {} if is_single(scale) else {"axis": axis, "block": block}


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear", fixed=(1, 2))
def _read_quantize(
    x: Abstract,
    scale: Abstract,
    zero: Abstract | None = None,
    *,
    opset: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Abstract:
    dtype = code_type(zero, to_dtype(output_dtype) if output_dtype else None)
    rules.require(zero is None or zero.dtype == dtype, "has a zero point of another type")
    division = dtypes.F32
    if opset >= _DIVIDES_AS_ITS_SCALE:
        division = to_dtype(precision) if precision else scale.dtype
    if not dtypes.is_float(division):
        raise Unsupported("a division in integers")
    if x.dtype != scale.dtype or not dtypes.is_float(x.dtype):
        x, scale = ops.cast(x, dtypes.F32), ops.cast(scale, dtypes.F32)
    return quantize(
        x,
        scale,
        zero,
        dtype=dtype if zero is None and dtype != dtypes.U8 else None,
        saturate=bool(saturate) or not is_float8(dtype),
        precision=None if division in (dtypes.F32, dtypes.E8M0) else division,
        **_granularity(scale, axis, block_size),
    )


def alike(scale: Abstract, zero: Abstract | None) -> tuple[Abstract, Abstract | None]:
    """Return a scale and a zero of one shape, as ONNX wants them."""
    shape = next((x.shape for x in (scale, zero) if x and not is_single(x)), ())

    def fitted(x: Abstract) -> Abstract:
        return ops.expand(ops.reshape(x, []), shape) if is_single(x) else x

    return fitted(scale), zero and fitted(zero)


def _attributes(scale: Abstract, axis: int, block: int) -> dict[str, int]:
    return ({"axis": axis} | ({"block_size": block} if block else {})) if scale.ndim else {}


def zero_of(zero: Abstract, dtype: dtypes.DType) -> Abstract:
    """Return a zero in the dtype of its codes, if that is sure to hold it."""
    if zero.dtype == dtype:
        return zero
    if zero.content is not None and not zero.holds_sizes:
        narrowed = zero.content.astype(dtypes.F64).astype(dtype)
        if (narrowed.astype(dtypes.F64) == zero.content.astype(dtypes.F64)).all():
            return literal(narrowed)
    message = f"ONNX needs a zero point of {dtypes.name_of(dtype)}, as its codes are"
    raise EshkolError("unsupported", message, hint="convert it with cast")


@writes(quantize)
def _write_quantize(
    out: Emitter,
    x: Abstract,
    scale: Abstract,
    zero: Abstract | None,
    dtype: dtypes.DType | None,
    axis: int,
    block: int,
    saturate: bool,
    precision: dtypes.DType | None,
) -> Any:
    dtype = code_type(zero, dtype)
    if zero is None and dtype != dtypes.U8 and not dtypes.is_narrow(dtype):
        zero = literal(np.zeros((), dtype))
    scale, zero = alike(scale, zero and zero_of(zero, dtype))
    settings = _attributes(scale, axis, block)
    if zero is None and dtype != dtypes.U8:
        settings["output_dtype"] = to_code(dtype)
    if is_float8(dtype):
        settings["saturate"] = int(saturate)
    division = working_type(x) if precision is None else precision
    if division.itemsize < dtypes.F32.itemsize:
        out.needs_opset(_DIVIDES_AS_ITS_SCALE, f"a division in {dtypes.name_of(division)}")
    x, scale = ops.cast(x, division), ops.cast(scale, division)
    return out.node("QuantizeLinear", x, scale, zero, **settings)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear", fixed=(0, 1, 2))
def _read_dequantize(
    x: Abstract,
    scale: Abstract,
    zero: Abstract | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Abstract:
    dtype = to_dtype(output_dtype) if output_dtype else None
    dtype = None if dtype is None or dtype == value_type(scale) else dtype
    return dequantize(x, scale, zero, dtype=dtype, **_granularity(scale, axis, block_size))


def spread(each: Abstract, x: Abstract, axis: int, block: int) -> Abstract:
    """Return a scale or a zero in a form that broadcasts over the codes `x`."""
    if is_single(each):
        return ops.reshape(each, [])
    axis = rules.axis(axis, x.ndim)
    if not block:
        return ops.reshape(each, [-1, *[1] * (x.ndim - axis - 1)])
    blocks = ops.quotient(ops.arange(0, x.shape[axis], dtype=dtypes.I64), block)
    return ops.gather(each, blocks, axis=axis)


def _is_native(x: Abstract, scale: Abstract, zero: Abstract | None, dtype: dtypes.DType) -> bool:
    """Return whether runtimes have DequantizeLinear for these. They take some zeros to be 0."""
    is_small = dtypes.is_integer(x.dtype) and x.dtype.itemsize <= 2
    is_code = is_small or x.dtype == dtypes.I32 or dtypes.is_narrow(x.dtype)
    is_plain_zero = zero is None or (is_small and zero.dtype == x.dtype)
    is_wide = dtypes.F64 in (scale.dtype, dtype)
    return is_code and x.dtype != dtypes.E8M0 and is_plain_zero and not is_wide


@writes(dequantize)
def _write_dequantize(
    out: Emitter,
    codes: Abstract,
    scale: Abstract,
    zero: Abstract | None,
    dtype: dtypes.DType | None,
    axis: int,
    block: int,
) -> Any:
    dtype = value_type(scale, dtype)
    if zero and (known := out.weight_array(zero)) is not None and not known.astype(float).any():
        zero = zero if dtypes.is_integer(codes.dtype) and codes.dtype.itemsize <= 2 else None
    if scale.dtype != dtype:
        scale = ops.cast(scale, working_type(scale))
    if _is_native(codes, scale, zero, dtype):
        scale, zero = alike(scale, zero)
        made = out.node("DequantizeLinear", codes, scale, zero, **_attributes(scale, axis, block))
        return ops.cast(out.typed(made, scale.dtype, codes.shape), dtype)
    steps = ops.cast(codes, working := working_type(codes, scale))
    if zero:
        steps = ops.subtract(steps, spread(ops.cast(zero, working), codes, axis, block))
    scaled = ops.multiply(steps, spread(ops.cast(scale, working), codes, axis, block))
    return ops.cast(scaled, dtype)


reads("DynamicQuantizeLinear")(lambda x: dynamic_quantize(x))
writes(dynamic_quantize)(lambda out, x: out.node("DynamicQuantizeLinear", x, outputs=3))


@reads("DequantizePacked")
def _read_packed(x: Abstract, *, format: str, shape: Sequence[int], output_dtype: int) -> Abstract:
    name, dtype = format.removeprefix("gguf:"), to_dtype(output_dtype)
    if name == format or name not in gguf.FORMATS:
        raise Unsupported(f"format = {format}")
    return dequantize_packed(x, shape, format=name, dtype=None if dtype == dtypes.F32 else dtype)


@writes(dequantize_packed)
def _write_packed(
    out: Emitter, data: Abstract, shape: Sequence[int], format: str, dtype: dtypes.DType | None
) -> Any:
    code = to_code(dtypes.F32 if dtype is None else dtype)
    return out.node(
        "DequantizePacked", data, format=f"gguf:{format}", shape=shape, output_dtype=code
    )
