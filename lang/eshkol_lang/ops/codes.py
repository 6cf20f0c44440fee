"""Between numbers and their codes: `x = (code - zero) * scale`.

A scale and its zero are single numbers, or vectors along `axis`. With a `block`, they have the
codes' shape but for `axis`, where each serves that many codes.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written
from eshkol_lang.ops.narrowing import MODULE, to_small_float
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand


def is_single(x: Any) -> bool:
    return all(size == 1 for size in x.shape)


def check_scales(x: Any, scale: Any, zero: Any, axis: int, block: int) -> None:
    rules.require(block >= 0, "needs a positive block")
    for name, each in (("scale", scale), ("zero", zero)):
        if each is None or (is_single(each) and each.ndim <= max(1, x.ndim)):
            continue
        position = rules.axis(axis, x.ndim)
        length = x.shape[position]
        blocks = (length + block - 1) // block if block else length
        wanted = rules.replaced(x.shape, position, blocks) if block else (length,)
        rules.require(each.ndim == len(wanted), f"needs one {name}, or a rank of {len(wanted)}")
        for ours, theirs in zip(each.shape, wanted, strict=True):
            rules.unify(ours, theirs, f"sizes of its {name} and its codes")


def spread(each: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """Return a scale or a zero in a form that broadcasts over codes of `shape`."""
    if is_single(each):
        return each.reshape(())
    axis %= len(shape)
    if not block:
        return each.reshape(each.size, *[1] * (len(shape) - axis - 1))
    return lax.slice_in_dim(
        jnp.repeat(each, min(block, shape[axis]), axis), 0, shape[axis], 1, axis
    )


def working_type(*tensors: Any) -> dtypes.DType:
    return dtypes.F64 if any(each.dtype == dtypes.F64 for each in tensors) else dtypes.F32


def ratio(a: Array, b: Any) -> Array:
    """Return `a / b`, by way of float64: an accelerator's float32 division would move ties."""
    wide = dtypes.in_effect(dtypes.F64)
    return as_written.divide(a.astype(wide), b).astype(a.dtype)


def encoded(steps: Array, zero: Array | None, dtype: dtypes.DType, saturate: bool = True) -> Array:
    """Return the codes that lie `steps` from `zero`."""
    steps = lax.stop_gradient(steps)
    offset = 0 if zero is None else lax.stop_gradient(zero).astype(steps.dtype)
    if dtypes.is_float(dtype):
        moved = jnp.where(offset == 0, steps, steps + offset)
        return to_small_float(moved, dtype, saturate)
    least, most = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    codes = jnp.clip(jnp.round(steps) + offset, least, most)
    return jnp.where(jnp.isnan(codes), least, codes).astype(dtypes.carrier(dtype)).astype(dtype)


def code_type(zero: Any, dtype: dtypes.DType | None) -> dtypes.DType:
    if dtype is None:
        return dtypes.U8 if zero is None else zero.dtype
    return dtype


def _quantized(
    x: Abstract,
    scale: Abstract,
    zero: Abstract | None,
    dtype: dtypes.DType | None,
    axis: int,
    block: int,
    precision: dtypes.DType | None,
    **_: Any,
) -> TensorType:
    check_scales(x, scale, zero, axis, block)
    dtype = code_type(zero, dtype)
    is_code = (dtypes.is_integer(dtype) and dtype.itemsize <= 2) or dtypes.is_narrow(dtype)
    hint = "give the zero a dtype, or add one such as :dtype i8"
    rules.require(is_code, f"cannot make codes of {dtypes.name_of(dtype)}", hint)
    is_whole = zero is None or dtypes.is_integer(zero.dtype) or dtypes.is_float(dtype)
    rules.require(is_whole, "needs an integer zero for integer codes")
    rules.require(precision is None or dtypes.is_float(precision), "needs a float precision")
    return TensorType(dtype, x.shape)


@op("quantize", rule=_quantized, module=MODULE)
def quantize(
    x: Array,
    scale: Array,
    zero: Operand | None = None,
    /,
    *,
    dtype: dtypes.DType | None = None,
    axis: int = 1,
    block: int = 0,
    saturate: bool = True,
    precision: dtypes.DType | None = None,
) -> Array:
    """The nearest codes to `x`, of `dtype`, or else the zero's, or else u8. A tie goes to even.

    The division is in float32, or in `precision`. Only a float8 can decline to `saturate`.
    """
    working = working_type(x)

    def rounded(value: Array) -> Array:
        if precision is not None and precision != value.dtype:
            value = lax.optimization_barrier(value.astype(precision))
        return value.astype(working)

    steps = rounded(ratio(rounded(x), spread(rounded(scale), x.shape, axis, block)))
    offset = None if zero is None else spread(zero, x.shape, axis, block)
    return encoded(steps, offset, code_type(zero, dtype), saturate)


def value_type(scale: Any, dtype: dtypes.DType | None = None) -> dtypes.DType:
    """Return the dtype of what `scale` dequantises."""
    if dtype is not None:
        return dtype
    is_ordinary = dtypes.is_float(scale.dtype) and not dtypes.is_narrow(scale.dtype)
    return scale.dtype if is_ordinary else dtypes.in_effect(dtypes.F32)


def decoded(codes: Array, scale: Array, zero: Array | None, axis: int, block: int) -> Array:
    """The result is in float32 or better."""
    working = working_type(codes, scale)
    steps = codes.astype(working)
    if zero is not None:
        steps -= spread(zero.astype(working), codes.shape, axis, block)
    return steps * spread(scale.astype(working), codes.shape, axis, block)


def _dequantized(
    codes: Abstract,
    scale: Abstract,
    zero: Abstract | None,
    dtype: dtypes.DType | None,
    axis: int,
    block: int,
) -> TensorType:
    check_scales(codes, scale, zero, axis, block)
    rules.require(dtype is None or dtypes.is_float(dtype), "needs a float dtype")
    return TensorType(value_type(scale, dtype), codes.shape)


@op("dequantize", rule=_dequantized, module=MODULE)
def dequantize(
    codes: Operand,
    scale: Array,
    zero: Operand | None = None,
    /,
    *,
    dtype: dtypes.DType | None = None,
    axis: int = 1,
    block: int = 0,
) -> Array:
    """`(codes - zero) * scale`, in `dtype` or else the scale's."""
    return decoded(codes, scale, zero, axis, block).astype(value_type(scale, dtype))


def _with_its_scale(x: Abstract) -> list[TensorType]:
    return [TensorType(dtypes.U8, x.shape), TensorType(x.dtype, ()), TensorType(dtypes.U8, ())]


@op("dynamic-quantize", rule=_with_its_scale, module=MODULE)
def dynamic_quantize(x: Array, /) -> list[Array]:
    """The list of u8 codes, a scale and a zero that just cover 0 and all the elements of `x`."""
    wide = x.astype(working_type(x))
    least, most = jnp.min(wide, initial=0), jnp.max(wide, initial=0)
    scale = jnp.where(least == most, 1, ratio(most - least, 255)).astype(x.dtype)
    zero = encoded(ratio(-least, scale), None, dtypes.U8)
    return [encoded(ratio(wide, scale), zero, dtypes.U8), scale, zero]
