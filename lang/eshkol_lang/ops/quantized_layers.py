"""Layers on quantised numbers. Products of codes are summed exactly, in 32-bit integers.

In a product of matrices, the left one's scale and zero are single or go by rows, and the right
one's go by columns. In a convolution, the weight's may go by output channels.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import product
from typing import Any

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.ops import codes
from eshkol_lang.ops.convolution import kernel_window
from eshkol_lang.ops.narrowing import MODULE
from eshkol_lang.ops.windows import Padding, PerAxis
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Operand

_op = partial(op, module=MODULE)
_TABLE = {"weight": "weight", "scale": "scale", "zero_point": "zero"}
_LAYER = {**_TABLE, "bias": "bias"}


def _row_shape(each: Any) -> tuple[Any, ...]:
    return () if codes.is_single(each) else (*each.shape, 1) if each.ndim == 1 else each.shape


def _check_factors(matrix: Abstract, by_rows: bool, *factors: Abstract | None) -> None:
    for each in factors:
        if each is not None and not codes.is_single(each):
            rules.require(matrix.ndim > 1, "needs a single scale and zero for a vector")
            wanted = rules.replaced(matrix.shape, matrix.ndim - (1 if by_rows else 2), 1)
            given = Abstract(each.dtype, _row_shape(each) if by_rows else each.shape)
            rules.stretches_to(given, wanted, "scale or zero")


def _by_rows(each: Array | None) -> Array | None:
    return None if each is None else each.reshape(_row_shape(each))


def _by_columns(each: Array | None) -> Array | None:
    return each.reshape(()) if each is not None and codes.is_single(each) else each


def _centred(x: Array, zero: Array | None) -> Array:
    wide = dtypes.I32 if dtypes.is_integer(x.dtype) else dtypes.F32
    return x.astype(wide) if zero is None else x.astype(wide) - zero.astype(wide)


def _product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    left, right = _centred(a, _by_rows(a_zero)), _centred(b, _by_columns(b_zero))
    if left.dtype != right.dtype:
        left, right = left.astype(dtypes.F32), right.astype(dtypes.F32)
    return jnp.matmul(left, right)


def _summed(a: Abstract, b: Abstract, a_zero: Any, b_zero: Any) -> TensorType:
    _check_factors(a, True, a_zero)
    _check_factors(b, False, b_zero)
    return TensorType(dtypes.I32, ops.matmul.rule(a, b).shape)


@_op("integer-matmul", rule=_summed)
def integer_matmul(
    a: Index, b: Index, a_zero: Index | None = None, b_zero: Index | None = None, /
) -> Array:
    """The matrix product of `a - a-zero` and `b - b-zero`, as i32."""
    return _product(a, b, a_zero, b_zero)


def _requantized(sums: Array, first: Any, second: Any, scale: Array, zero: Array) -> Array:
    working = codes.working_type(scale)
    factor = codes.ratio(first.astype(working) * second.astype(working), scale.reshape(()))
    return codes.encoded(sums.astype(working) * factor, zero.reshape(()), zero.dtype)


def _check_output(scale: Abstract, zero: Abstract) -> None:
    rules.require(codes.is_single(scale) and codes.is_single(zero), "needs one scale and zero")
    rules.require(zero.dtype.itemsize <= 2, "needs a zero with the dtype of the codes to make")


def _multiplied(
    a: Abstract, b: Abstract, a_scale: Any, b_scale: Any, scale: Any, zero: Any, **zeros: Any
) -> TensorType:
    _check_factors(a, True, a_scale)
    _check_factors(b, False, b_scale)
    _check_output(scale, zero)
    return TensorType(zero.dtype, _summed(a, b, **zeros).shape)


@_op("quantized-matmul", rule=_multiplied)
def quantized_matmul(
    a: Operand,
    a_scale: Operand,
    a_zero: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand,
    scale: Operand,
    zero: Operand,
    /,
) -> Array:
    """The product of two quantised matrices, quantised with `scale` and `zero`."""
    sums = _product(a, b, a_zero, b_zero)
    rows = _by_rows(a_scale)
    if b.ndim == 1 and rows is not None and rows.ndim:
        rows = rows[..., 0]
    columns = _by_columns(b_scale)
    if a.ndim == 1 and columns is not None and columns.ndim > 1:
        columns = columns[..., 0, :]
    return _requantized(sums, rows, columns, scale, zero)


def _correlated(
    x: Abstract, weight: Abstract, x_zero: Any, weight_zero: Any, bias: Any = None, **geometry: Any
) -> TensorType:
    shape = ops.conv.rule(x, weight, bias, **geometry).shape
    rules.require(x_zero is None or codes.is_single(x_zero), "needs one zero for its input")
    codes.check_scales(weight, None, weight_zero, 0, 0)
    return TensorType(dtypes.I32, shape)


@_op("integer-conv", rule=_correlated)
def integer_conv(
    x: Index,
    weight: Index,
    x_zero: Index | None = None,
    weight_zero: Index | None = None,
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """`conv` of `x - x-zero` with `weight - weight-zero`, as i32."""
    window = kernel_window(x, weight, stride, padding, dilation)
    counts: Any = [window.positions(axis, size) for axis, size in enumerate(x.shape[2:])]
    pads = [(0, 0), (0, 0), *window.padding(x.shape[2:])]
    padded = jnp.pad(_centred(x, _by_columns(x_zero)), pads)
    offsets = None if weight_zero is None else codes.spread(weight_zero, weight.shape, 0, 0)
    # XLA convolves integers slowly or not at all, so this is a product with the windows' cells.
    cuts = [
        [slice(i * gap, i * gap + (count - 1) * step + 1, step) for i in range(size)]
        for size, gap, step, count in zip(
            window.kernel, window.dilation, window.stride, counts, strict=True
        )
    ]
    cells = jnp.stack([padded[:, :, *cut] for cut in product(*cuts)], 2)
    depth = math.prod(weight.shape[1:])
    kernels = _centred(weight, offsets).reshape(groups, len(weight) // groups, depth)
    grouped = cells.reshape(len(x), groups, depth, *counts)
    return jnp.einsum("goi,ngi...->ngo...", kernels, grouped).reshape(len(x), len(weight), *counts)


def _convolved(x_scale: Any, weight_scale: Any, scale: Any, zero: Any, **rest: Any) -> TensorType:
    shape = _correlated(**rest).shape
    rules.require(codes.is_single(x_scale), "needs one scale for its input")
    codes.check_scales(rest["weight"], weight_scale, None, 0, 0)
    _check_output(scale, zero)
    return TensorType(zero.dtype, shape)


@_op("quantized-conv", rule=_convolved)
def quantized_conv(
    x: Index,
    x_scale: Operand,
    x_zero: Index,
    weight: Index,
    weight_scale: Operand,
    weight_zero: Index,
    scale: Operand,
    zero: Index,
    bias: Index | None = None,
    /,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """`conv` of quantised numbers, quantised with `scale` and `zero`.

    `bias` counts in steps of `x-scale * weight-scale`.
    """
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    sums = integer_conv.function(x, weight, x_zero, weight_zero, **geometry)
    if bias is not None:
        sums += codes.spread(bias.astype(dtypes.I32), sums.shape, 1, 0)
    by_channel = codes.spread(weight_scale, sums.shape, 1, 0)
    return _requantized(sums, x_scale.reshape(()), by_channel, scale, zero)


def _layer(x: Any, weight: Any, scale: Any, zero: Any, bias: Any, block: int = 0) -> TensorType:
    result = ops.linear.rule(x, weight, bias)
    codes.check_scales(weight, scale, zero, 0 if block else 1, block)
    return result


@_op("dynamic-linear", rule=_layer, fields=_LAYER)
def dynamic_linear(
    x: Array, weight: Index, scale: Array, zero: Index | None = None, bias: Array | None = None, /
) -> Array:
    """`linear` in integers: `x` goes through `dynamic-quantize`, and meets a weight of codes."""
    x_codes, x_scale, x_zero = codes.dynamic_quantize.function(x)
    sums = _product(x_codes, weight, x_zero, zero).astype(codes.working_type(x))
    y = (sums * (x_scale.astype(sums.dtype) * _by_columns(scale))).astype(x.dtype)
    return y if bias is None else y + bias


@_op("block-linear", rule=_layer, fields=_LAYER)
def block_linear(
    x: Array,
    weight: Operand,
    scale: Array,
    zero: Operand | None = None,
    bias: Array | None = None,
    /,
    *,
    block: int,
) -> Array:
    """`linear` with a weight of codes, `[in out]`, in which each `block` rows share a scale."""
    values = codes.decoded(weight, scale, zero, 0 if block else 1, block)
    return ops.linear.function(x, values.astype(x.dtype), bias)


def _looked_up(indices: Any, weight: Any, scale: Any, zero: Any, block: int) -> TensorType:
    rules.require(weight.ndim > 1 and block > 0, "needs a table of rows, and a positive block")
    rules.require(zero is None or zero.shape == scale.shape, "needs a zero for each scale")
    rules.require(scale.shape[:-1] == weight.shape[:-1], "needs scales for each row")
    codes.check_scales(weight, scale, zero, -1, block)
    return TensorType(codes.value_type(scale), (*indices.shape, *weight.shape[1:]))


@_op("block-gather", rule=_looked_up, fields=_TABLE)
def block_gather(
    indices: Index, weight: Operand, scale: Operand, zero: Operand | None = None, /, *, block: int
) -> Array:
    """Rows of a table of codes, dequantised. Each `block` codes of the last axis share a scale."""
    rows: Any = [
        None if each is None else ops.gather.function(each, indices)
        for each in (weight, scale, zero)
    ]
    return codes.decoded(rows[0], rows[1], rows[2], -1, block).astype(codes.value_type(scale))
