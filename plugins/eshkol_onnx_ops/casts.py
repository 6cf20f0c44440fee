"""Conversions between element types."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from eshkol_lang import ops
from eshkol_lang.ops.quantization import round_to
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes
from eshkol_onnx_ops.types import to_code, to_dtype


def is_float8(dtype: dtypes.DType) -> bool:
    return dtypes.is_narrow(dtype) and dtypes.width(dtype) == 8


def _is_small_integer(dtype: dtypes.DType) -> bool:
    return dtypes.is_narrow(dtype) and dtypes.is_integer(dtype)


def _converted(x: Abstract, dtype: dtypes.DType, saturate: int, round_mode: str) -> Abstract:
    if x.dtype == dtype or dtypes.STRING in (x.dtype, dtype):
        return ops.cast(x, dtype)
    if dtype == dtypes.E8M0:
        if round_mode not in ("up", "down", "nearest"):
            raise Unsupported(f"round_mode = {round_mode}")
        return round_to(x, dtype, saturate=bool(saturate), rounding=round_mode)
    if dtypes.is_narrow(dtype) and dtypes.is_float(dtype):  # A float4 always saturates.
        return round_to(x, dtype, saturate=bool(saturate) or not is_float8(dtype))
    if _is_small_integer(dtype) and dtypes.is_float(x.dtype):
        x = _nearest_integer(ops.cast(x, dtypes.accumulator(x.dtype)), ml_dtypes.iinfo(dtype))
    return ops.cast(x, dtype)


def _nearest_integer(x: Abstract, limits: Any) -> Abstract:
    """ONNX leaves open how a float becomes 4 or 2 bits.

    This rounds as ONNX Runtime does, ties away from zero, and like the onnx library gives 0 for
    what is out of range.
    """
    whole = ops.cast(x, dtypes.I32)
    rest = ops.subtract(x, ops.cast(whole, x.dtype))
    nearest = ops.add(whole, ops.cast(ops.multiply(rest, 2), dtypes.I32))
    fits = ops.equal(ops.clip(nearest, int(limits.min), int(limits.max)), nearest)
    return ops.where(fits, nearest, 0)


@reads("Cast")
def _read_cast(x: Abstract, *, to: int, saturate: int = 1, round_mode: str = "up") -> Abstract:
    return _converted(x, to_dtype(to), saturate, round_mode)


@reads("CastLike")
def _read_cast_like(
    x: Abstract, like: Abstract, *, saturate: int = 1, round_mode: str = "up"
) -> Abstract:
    return _converted(x, like.dtype, saturate, round_mode)


@writes(ops.cast)
def _write_cast(out: Emitter, x: Abstract, dtype: dtypes.DType) -> Any:
    if is_float8(dtype):
        return _write_round_to(out, x, dtype, saturate=False, rounding="nearest")
    if _is_small_integer(dtype) and dtypes.is_float(x.dtype):  # Runtimes differ in their rounding.
        limits, wide = ml_dtypes.iinfo(dtype), ops.cast(x, dtypes.accumulator(x.dtype))
        x = ops.cast(ops.clip(wide, int(limits.min), int(limits.max)), dtypes.I32)
    return out.node("Cast", x, to=to_code(dtype))


@writes(round_to)
def _write_round_to(
    out: Emitter, x: Abstract, dtype: dtypes.DType, saturate: bool, rounding: str
) -> Any:
    settings: dict[str, Any] = {"saturate": int(saturate)} if is_float8(dtype) else {}
    if dtype == dtypes.E8M0:
        settings["round_mode"] = rounding
    return out.node("Cast", x, to=to_code(dtype), **settings)
