"""Matrix products and convolutions of quantised numbers."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops.codes import is_single
from eshkol_lang.ops.convolution import kernel_window
from eshkol_lang.ops.quantization import (
    dynamic_linear,
    dynamic_quantize,
    integer_conv,
    integer_matmul,
    quantize,
    quantized_conv,
    quantized_matmul,
)
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.quantization import alike, zero_of
from eshkol_onnx_ops.spatial import Ints, check_kernel, window_attributes, window_settings
from eshkol_onnx_ops.table import Emitter, reads, writes

Optional = Abstract | None

reads("MatMulInteger")(lambda a, b, a_zero=None, b_zero=None: integer_matmul(a, b, a_zero, b_zero))


def _zero(zero: Optional, codes: Abstract) -> Optional:
    return zero and zero_of(ops.reshape(zero, []) if is_single(zero) else zero, codes.dtype)


def _triple(codes: Abstract, scale: Abstract, zero: Abstract) -> list[Any]:
    return [codes, *alike(scale, _zero(zero, codes))]


@writes(integer_matmul)
def _write_integer_matmul(
    out: Emitter, a: Abstract, b: Abstract, a_zero: Optional, b_zero: Optional
) -> Any:
    return out.node("MatMulInteger", a, b, _zero(a_zero, a), _zero(b_zero, b))


@reads("QLinearMatMul", fixed=range(8))
def _read_quantized_matmul(*inputs: Abstract) -> Abstract:
    return quantized_matmul(*inputs)


@writes(quantized_matmul)
def _write_quantized_matmul(out: Emitter, **given: Abstract) -> Any:
    a, b = (_triple(given[x], given[f"{x}_scale"], given[f"{x}_zero"]) for x in "ab")
    return out.node("QLinearMatMul", *a, *b, *alike(given["scale"], given["zero"]))


def _convolution_row(op_type: str, op: Any, weight_at: int) -> None:
    @reads(op_type, fixed=range(9))
    def read(
        *inputs: Abstract,
        auto_pad: str,
        group: int,
        pads: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        kernel_shape: Ints = None,
    ) -> Abstract:
        check_kernel(inputs[weight_at], kernel_shape)
        return op(*inputs, groups=group, **window_settings(auto_pad, pads, strides, dilations))


_convolution_row("ConvInteger", integer_conv, 1)
_convolution_row("QLinearConv", quantized_conv, 3)


def _window(x: Abstract, weight: Abstract, groups: int, **geometry: Any) -> dict[str, Any]:
    return {"group": groups, **window_attributes(kernel_window(x, weight, **geometry), x)}


@writes(integer_conv)
def _write_integer_conv(
    out: Emitter,
    x: Abstract,
    weight: Abstract,
    x_zero: Optional,
    weight_zero: Optional,
    **rest: Any,
) -> Any:
    zeros = _zero(x_zero, x), _zero(weight_zero, weight)
    return out.node("ConvInteger", x, weight, *zeros, **_window(x, weight, **rest))


@writes(quantized_conv)
def _write_quantized_conv(
    out: Emitter, scale: Abstract, zero: Abstract, bias: Optional, **rest: Any
) -> Any:
    x, weight = (
        _triple(rest[name], rest.pop(f"{name}_scale"), rest.pop(f"{name}_zero"))
        for name in ("x", "weight")
    )
    bias = bias and ops.cast(bias, dtypes.I32)
    return out.node("QLinearConv", *x, *weight, *alike(scale, zero), bias, **_window(**rest))


@reads("com.microsoft.MatMulIntegerToFloat", fixed=(2, 3), weights=(6,))
def scaled_product(
    a: Abstract,
    b: Abstract,
    a_scale: Abstract,
    b_scale: Abstract,
    a_zero: Optional = None,
    b_zero: Optional = None,
    bias: Optional = None,
) -> Abstract:
    a_scale, b_scale = (ops.reshape(x, []) if is_single(x) else x for x in (a_scale, b_scale))
    sums = ops.cast(integer_matmul(a, b, a_zero, b_zero), dtypes.accumulator(a_scale.dtype))
    factor = ops.multiply(ops.cast(a_scale, sums.dtype), ops.cast(b_scale, sums.dtype))
    y = ops.cast(ops.multiply(sums, factor), a_scale.dtype)
    return y if bias is None else ops.add(y, bias)


@reads("com.microsoft.DynamicQuantizeMatMul", fixed=(2,), weights=(4,))
def dynamic_product(
    x: Abstract, weight: Abstract, scale: Abstract, zero: Optional = None, bias: Optional = None
) -> Abstract:
    codes, x_scale, x_zero = dynamic_quantize(x)
    return scaled_product(codes, weight, x_scale, scale, x_zero, zero, bias)


writes(dynamic_linear)(lambda out, **arguments: dynamic_product(**arguments))


@reads("com.microsoft.QGemm", fixed=(1, 4, 7))
def _read_gemm(
    a: Abstract,
    a_scale: Abstract,
    a_zero: Abstract,
    b: Abstract,
    b_scale: Abstract,
    b_zero: Abstract,
    c: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Abstract:
    rules.require(a.ndim == b.ndim == 2, "needs two matrices")
    rules.require((scale is None) == (zero is None), "needs both y_scale and y_zero_point, or none")
    a, b = ops.transpose(a) if transA else a, ops.transpose(b) if transB else b
    sums = integer_matmul(a, b, a_zero, b_zero)
    sums = sums if c is None else ops.add(sums, c)
    factor = ops.multiply(ops.multiply(a_scale, alpha), b_scale)
    y = ops.multiply(ops.cast(sums, factor.dtype), factor)
    return y if scale is None else quantize(y, scale, zero)
