"""Arithmetic, logic and activations."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, same, writes

for _op_type, _op in {
    "Abs": ops.absolute,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "Ceil": ops.ceiling,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Det": ops.det,
    "Elu": ops.elu,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "HardSigmoid": ops.hard_sigmoid,
    "HardSwish": ops.hard_swish,
    "IsNaN": ops.is_nan,
    "LeakyRelu": ops.leaky_relu,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Mul": ops.multiply,
    "Neg": ops.negate,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Relu": ops.relu,
    "Round": ops.round_,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}.items():
    same(_op_type, _op)

reads("Identity")(lambda x: x)
reads("Sum")(lambda *xs: reduce(ops.add, xs))
reads("Mean")(lambda *xs: ops.divide(reduce(ops.add, xs), len(xs)))
reads("Max")(lambda *xs: reduce(ops.maximum, xs))
reads("Min")(lambda *xs: reduce(ops.minimum, xs))
reads("Reciprocal")(lambda x: ops.divide(1, x))
reads("Div")(lambda a, b: (ops.divide if dtypes.is_float(a.dtype) else ops.quotient)(a, b))
reads("Mod")(lambda a, b, *, fmod: (ops.remainder if fmod else ops.modulo)(a, b))
reads("Mish")(lambda x: ops.mish(x))
reads("PRelu")(lambda x, slope: ops.where(ops.greater(x, 0), x, ops.multiply(slope, x)))
reads("Selu")(lambda x, *, alpha, gamma: ops.multiply(gamma, ops.elu(x, alpha)))
reads("ThresholdedRelu")(lambda x, *, alpha: ops.where(ops.greater(x, alpha), x, 0))
reads("Expm1")(lambda x: ops.expm1(x))
reads("Log1p")(lambda x: ops.log1p(x))
reads("Softsign")(lambda x: ops.divide(x, ops.add(1, ops.absolute(x))))

writes(ops.maximum)(lambda out, a, b: out.node("Max", a, b))
writes(ops.minimum)(lambda out, a, b: out.node("Min", a, b))
writes(ops.divide)(lambda out, a, b: out.node("Div", a, b))
writes(ops.quotient)(lambda out, a, b: out.node("Div", a, b))
writes(ops.floor_quotient)(lambda out, a, b: ops.quotient(ops.subtract(a, ops.modulo(a, b)), b))
writes(ops.power)(lambda out, base, exponent: out.node("Pow", base, exponent))
writes(ops.square)(lambda out, x: ops.multiply(x, x))
writes(ops.stop_gradient)(lambda out, x: x)
writes(ops.silu)(lambda out, x: ops.multiply(x, ops.sigmoid(x)))
writes(ops.mish)(lambda out, x: ops.multiply(x, ops.tanh(ops.softplus(x))))
writes(ops.is_infinite)(lambda out, x: ops.equal(ops.absolute(x), math.inf))


@reads("IsInf")
def _read_is_infinite(x: Abstract, *, detect_negative: int, detect_positive: int) -> Abstract:
    if detect_negative and detect_positive:
        return ops.is_infinite(x)
    return ops.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@reads("Pow")
def _read_power(base: Abstract, exponent: Abstract) -> Abstract:
    floats = [x.dtype for x in (base, exponent) if dtypes.is_float(x.dtype)]
    working = max(floats, key=lambda dtype: dtype.itemsize, default=base.dtype)
    if floats and not dtypes.is_float(base.dtype):
        working = dtypes.F64
    return ops.cast(ops.power(ops.cast(base, working), ops.cast(exponent, working)), base.dtype)


@writes(ops.remainder)
def _write_remainder(out: Emitter, a: Abstract, b: Abstract) -> Any:
    if dtypes.is_float(a.dtype):
        return out.node("Mod", a, b, fmod=1)
    return ops.subtract(a, ops.multiply(ops.quotient(a, b), b))  # Runtimes take fmod in floats.


@writes(ops.modulo)
def _write_modulo(out: Emitter, a: Abstract, b: Abstract) -> Any:
    if not dtypes.is_float(a.dtype):
        return out.node("Mod", a, b)
    rest = ops.remainder(a, b)
    return ops.where(ops.less(ops.multiply(ops.sign(rest), ops.sign(b)), 0), ops.add(rest, b), rest)


@writes(ops.log1p)
def _write_log1p(out: Emitter, x: Abstract) -> Any:
    """`1 + x` rounds a small `x`. The ratio of `x` to what was kept of it makes up for that."""
    if out.opset >= 29:
        return out.node("Log1p", x)
    logarithm = ops.log(rounded := ops.add(1, x))
    corrected = ops.multiply(logarithm, ops.divide(x, ops.subtract(rounded, 1)))
    near = ops.where(ops.equal(rounded, 1), x, corrected)
    return ops.where(ops.less(ops.absolute(x), 0.5), near, logarithm)


@writes(ops.expm1)
def _write_expm1(out: Emitter, x: Abstract) -> Any:
    if out.opset >= 29:
        return out.node("Expm1", x)
    half = ops.tanh(ops.multiply(0.5, x))
    near = ops.divide(ops.multiply(2, half), ops.subtract(1, half))
    return ops.where(ops.less(ops.absolute(x), 0.5), near, ops.subtract(ops.exp(x), 1))


@reads("Clip")
def _read_clip(x: Abstract, min: Any = None, max: Any = None) -> Abstract:
    return ops.clip(x, min, max)


@writes(ops.clip)
def _write_clip(out: Emitter, x: Abstract, low: Abstract | None, high: Abstract | None) -> Any:
    if all(bound is None or bound.ndim == 0 for bound in (low, high)):
        return out.node("Clip", x, low, high)
    raised = x if low is None else ops.maximum(x, low)
    return raised if high is None else ops.minimum(raised, high)


@reads("Gelu")
def _read_gelu(x: Abstract, *, approximate: str) -> Abstract:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"approximate = {approximate}")
    return ops.gelu(x, approximate=approximate == "tanh")


@writes(ops.gelu)
def _write_gelu(out: Emitter, x: Abstract, approximate: bool) -> Any:
    if out.opset >= 20:
        return out.node("Gelu", x, approximate="tanh" if approximate else "none")
    if approximate:
        inner = ops.add(x, ops.multiply(0.044715, ops.power(x, 3)))
        gate = ops.tanh(ops.multiply(math.sqrt(2 / math.pi), inner))
    else:
        gate = ops.erf(ops.divide(x, math.sqrt(2)))
    return ops.multiply(ops.multiply(x, ops.add(gate, 1)), 0.5)


@reads("Swish")
def _read_swish(x: Abstract, *, alpha: float) -> Abstract:
    return ops.multiply(x, ops.sigmoid(ops.multiply(x, alpha)))


@reads("Celu")
def _read_celu(x: Abstract, *, alpha: float) -> Abstract:
    if alpha == 0:
        raise Unsupported("alpha = 0")
    wide = ops.cast(x, dtypes.accumulator(x.dtype))
    if alpha > 0:
        return ops.cast(ops.multiply(alpha, ops.elu(ops.divide(wide, alpha))), x.dtype)
    below = ops.multiply(alpha, ops.expm1(ops.divide(ops.clip(wide, None, 0), alpha)))
    return ops.cast(ops.add(ops.relu(wide), below), x.dtype)


@reads("Shrink")
def _read_shrink(x: Abstract, *, bias: float, lambd: float) -> Abstract:
    wide = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.F64)
    above = ops.where(ops.greater(wide, lambd), ops.subtract(wide, bias), 0)
    return ops.cast(ops.where(ops.less(wide, -lambd), ops.add(wide, bias), above), x.dtype)
