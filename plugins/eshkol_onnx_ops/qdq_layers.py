"""Layers on codes as float operators behind DequantizeLinear, and `fake-quantize` as arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.codes import is_single, working_type
from eshkol_lang.ops.fake_quantization import fake_quantize, largest_code, shared_axes
from eshkol_lang.ops.quantization import dequantize, qdq_conv, qdq_gather, qdq_linear, quantize
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.table import Emitter, writes

Optional = Abstract | None


def _rounded(x: Abstract, scale: Optional, zero: Optional) -> Abstract:
    if scale is None:
        return x
    codes = quantize(ops.cast(x, scale.dtype), scale, zero)
    return ops.cast(dequantize(codes, scale, zero), x.dtype)


def _values(weight: Abstract, scale: Abstract, axis: int, x: Abstract) -> Abstract:
    return ops.cast(dequantize(weight, scale, axis=axis), x.dtype)


@writes(qdq_linear)
def _write_linear(
    out: Emitter,
    x: Abstract,
    weight: Abstract,
    scale: Abstract,
    bias: Optional,
    input_scale: Optional,
    input_zero: Optional,
) -> Any:
    if input_scale is not None:
        return ops.linear(_rounded(x, input_scale, input_zero), _values(weight, scale, 1, x), bias)
    # ONNX Runtime would make this a MatMulNBits, which rounds `x`. It does not if the axis is
    # given as -1. One scale has no axis, so there a Sum of one term keeps the nodes apart.
    values = _values(weight, scale, -1, x)
    if is_single(scale):
        values = out.typed(out.node("Sum", values), values.dtype, values.shape)
    return ops.linear(x, values, bias)


@writes(qdq_conv)
def _write_conv(
    out: Emitter,
    x: Abstract,
    weight: Abstract,
    scale: Abstract,
    input_scale: Optional,
    input_zero: Optional,
    **rest: Any,
) -> Any:
    return ops.conv(_rounded(x, input_scale, input_zero), _values(weight, scale, 0, x), **rest)


@writes(qdq_gather)
def _write_gather(out: Emitter, indices: Abstract, weight: Abstract, scale: Abstract) -> Any:
    # The rows are picked first: a runtime would decode the whole table on every run.
    rows = ops.gather(weight, indices)
    if is_single(scale):
        return dequantize(rows, scale)
    scales = ops.unsqueeze(ops.gather(scale, indices), -1)
    return ops.multiply(dequantize(rows, literal(np.ones((), scale.dtype))), scales)


@writes(fake_quantize)
def _write_fake(out: Emitter, x: Abstract, bits: int, axis: int | None) -> Any:
    wide, axes = ops.cast(x, working_type(x)), shared_axes(x.ndim, axis)
    reach = ops.reduce_max(ops.absolute(wide), axes, keepdim=True) if axes else ops.absolute(wide)
    scale = ops.divide(reach, largest_code(bits))
    scale = ops.where(ops.equal(scale, 0), 1, scale)
    steps = out.typed(out.node("Round", ops.divide(wide, scale)), wide.dtype, x.shape)
    return ops.cast(ops.multiply(steps, scale), x.dtype)
