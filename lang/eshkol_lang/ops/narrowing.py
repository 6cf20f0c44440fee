"""Rounding to the floats of 8 bits and fewer."""

from __future__ import annotations

from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand

MODULE = "eshkol/quantization"
_BIAS, _LARGEST, _NAN = 127, 254, 255


def _narrowed(x: Abstract, dtype: dtypes.DType, rounding: str, **_: Any) -> TensorType:
    is_small_float = dtypes.is_float(dtype) and dtypes.is_narrow(dtype)
    rules.require(is_small_float, "needs a float dtype of 8 bits or fewer", "use cast")
    rules.require(rounding == "nearest" or dtype == dtypes.E8M0, "rounds up or down only to f8e8m0")
    return TensorType(dtype, x.shape)


@op("round-to", rule=_narrowed, module=MODULE)
def round_to(
    x: Operand,
    dtype: dtypes.DType,
    /,
    *,
    saturate: bool = True,
    rounding: Literal["nearest", "up", "down"] = "nearest",
) -> Array:
    """`x` as a float of 8 bits or fewer. Unlike `cast`, what is too large becomes the largest.

    Only the powers of two, f8e8m0, have a choice of `rounding`, and there a tie goes up. No
    gradient passes.
    """
    wide = lax.stop_gradient(x if x.dtype == dtypes.F64 else x.astype(dtypes.F32))
    if dtype == dtypes.E8M0:
        return _power_of_two(wide, saturate, rounding)
    return to_small_float(wide, dtype, saturate)


def to_small_float(x: Array, dtype: dtypes.DType, saturate: bool) -> Array:
    """Some of XLA's emitters wrap round just past the largest value, or make a NaN of -0."""
    limits = jnp.finfo(dtype)
    largest = float(limits.max)
    if saturate:
        x = jnp.where(abs(x) > largest, jnp.sign(x) * largest, x)
    else:
        x = jnp.where(abs(x) > largest * (1 + float(limits.eps) / 2), x * jnp.inf, x)
    if dtype.name.endswith("uz"):
        x = jnp.where(abs(x) <= float(limits.smallest_subnormal) / 2, 0, x)
    return x.astype(dtype)


def _power_of_two(x: Array, saturate: bool, rounding: str) -> Array:
    """This reads the bits, because the least power is a denormal float32, which XLA flushes."""
    layout = jnp.finfo(x.dtype)
    bits, one = lax.bitcast_convert_type(x, f"int{layout.bits}"), 1 << layout.nmant
    bits = jnp.where((bits > 0) & (bits < one), 2 * bits - one, bits)
    offset = layout.maxexp - 1 - _BIAS
    lift = {"down": 0, "nearest": one // 2, "up": one - 1}[rounding]
    is_small = (bits < offset * one) | (lax.bitcast_convert_type(x, bits.dtype) == 0)
    is_large = bits > (offset + _LARGEST) * one
    code = (bits + lift) // one - offset
    code = jnp.where(is_large, _LARGEST if saturate else _NAN, code)
    code = jnp.where(is_small, 0 if saturate else _NAN, code)
    code = jnp.where(jnp.isnan(x), _NAN, code)
    return lax.bitcast_convert_type(code.astype(dtypes.U8), dtypes.E8M0)
