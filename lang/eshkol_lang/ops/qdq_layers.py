"""Float layers whose weights are stored as signed codes, and whose inputs may be rounded.

A weight has one scale, or one for each output channel. With an `input-scale`, the input goes
through `quantize` and `dequantize` first.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops import codes
from eshkol_lang.ops.narrowing import MODULE
from eshkol_lang.ops.windows import Padding, PerAxis
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Operand

_op = partial(op, module=MODULE)
_TABLE = {"weight": "weight", "scale": "scale"}
_LAYER = {**_TABLE, "bias": "bias", "input_scale": "input_scale", "input_zero_point": "input_zero"}


def _check_weight(weight: Any, scale: Any, axis: int) -> None:
    rules.require(scale.dtype == dtypes.F32, "needs a scale of f32")
    codes.check_scales(weight, scale, None, axis, 0)


def _check_input(scale: Any, zero: Any) -> None:
    rules.require((scale is None) == (zero is None), "needs an input's scale and zero together")
    if scale is not None:
        rules.require(scale.ndim == zero.ndim == 0, "needs one scale and one zero for its input")
        is_usual = scale.dtype == dtypes.F32 and zero.dtype in (dtypes.U8, dtypes.I8)
        rules.require(is_usual, "needs an input's scale as f32, and its zero as u8 or i8")


def _rounded(x: Array, scale: Array | None, zero: Array | None) -> Array:
    if scale is None:
        return x
    steps = codes.quantize.function(x.astype(scale.dtype), scale, zero)
    return codes.decoded(steps, scale, zero, 0, 0).astype(x.dtype)


def _affine(
    x: Any, weight: Any, scale: Any, bias: Any, input_scale: Any, input_zero: Any
) -> TensorType:
    result = ops.linear.rule(x, weight, bias)
    _check_weight(weight, scale, 1)
    _check_input(input_scale, input_zero)
    return result


@_op("qdq-linear", rule=_affine, fields=_LAYER)
def qdq_linear(
    x: Array,
    weight: Index,
    scale: Operand,
    bias: Array | None = None,
    /,
    *,
    input_scale: Operand | None = None,
    input_zero: Index | None = None,
) -> Array:
    """`linear` with a weight of codes, `[in out]`, on `x` rounded to steps of `input-scale`."""
    values = codes.decoded(weight, scale, None, 1, 0).astype(x.dtype)
    return ops.linear.function(_rounded(x, input_scale, input_zero), values, bias)


def _convolved(
    x: Any, weight: Any, scale: Any, input_scale: Any, input_zero: Any, **rest: Any
) -> TensorType:
    result = ops.conv.rule(x, weight, **rest)
    _check_weight(weight, scale, 0)
    _check_input(input_scale, input_zero)
    return result


@_op("qdq-conv", rule=_convolved, fields=_LAYER)
def qdq_conv(
    x: Array,
    weight: Index,
    scale: Operand,
    bias: Array | None = None,
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    input_scale: Operand | None = None,
    input_zero: Index | None = None,
) -> Array:
    """`conv` with a weight of codes, on `x` rounded to steps of `input-scale`."""
    values = codes.decoded(weight, scale, None, 0, 0).astype(x.dtype)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return ops.conv.function(_rounded(x, input_scale, input_zero), values, bias, **geometry)


def _looked_up(indices: Any, weight: Any, scale: Any) -> TensorType:
    rules.require(weight.ndim == 2, "needs a table of rows")
    _check_weight(weight, scale, 0)
    return TensorType(dtypes.F32, (*indices.shape, weight.shape[1]))


@_op("qdq-gather", rule=_looked_up, fields=_TABLE)
def qdq_gather(indices: Index, weight: Index, scale: Operand, /) -> Array:
    """Rows of a table of codes, each times its scale."""
    rows = ops.gather.function(weight, indices).astype(dtypes.F32)
    if codes.is_single(scale):
        return rows * scale.reshape(())
    return rows * ops.gather.function(scale, indices)[..., None]
