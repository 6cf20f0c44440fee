"""Matrix products and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes

writes(ops.matmul)(lambda out, a, b: out.node("MatMul", a, b))


@reads("MatMul")
def _read_matmul(a: Abstract, b: Abstract) -> Abstract:
    # In source, `matmul` of two vectors keeps one axis.
    return ops.einsum("i,i->", [a, b]) if a.ndim == b.ndim == 1 else ops.matmul(a, b)


reads("Einsum")(lambda *xs, equation: ops.einsum(equation, xs))
writes(ops.einsum)(lambda out, equation, tensors: out.node("Einsum", *tensors, equation=equation))


@reads("Gemm")
def _read_gemm(
    a: Abstract,
    b: Abstract,
    c: Abstract | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Abstract:
    def scaled(x: Abstract, factor: float) -> Abstract:
        return x if factor == 1 else ops.multiply(x, factor)

    rules.require(a.ndim and b.ndim == 2, "needs a matrix as its second input")
    transA = transA and a.ndim > 1
    product = ops.matmul(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b)
    product = scaled(product, alpha)
    return product if c is None or beta == 0 else ops.add(product, scaled(c, beta))


@writes(ops.linear)
def _write_linear(out: Emitter, x: Abstract, weight: Abstract, bias: Abstract | None) -> Any:
    if x.ndim == 2:
        stored = out.stored_transposed(weight)
        return out.node("Gemm", x, stored or weight, bias, transB=int(stored is not None))
    product = ops.matmul(x, weight)
    return product if bias is None else ops.add(product, bias)


def _trailing(x: Abstract, axis: int) -> int | list[int]:
    count = x.ndim - rules.axis(axis, x.ndim)
    return -1 if count == 1 else list(range(-count, 0))


def _affine(x: Abstract, weight: Abstract | None, bias: Abstract | None) -> Abstract:
    x = x if weight is None else ops.multiply(x, weight)
    return x if bias is None else ops.add(x, bias)


def _over_root_mean_square(x: Abstract, axis: Any, eps: float) -> Abstract:
    return ops.divide(x, ops.sqrt(ops.add(ops.mean(ops.power(x, 2), axis, keepdim=True), eps)))


def _centered(x: Abstract, axis: Any) -> Abstract:
    return ops.subtract(x, ops.mean(x, axis, keepdim=True))


def _wide(x: Abstract) -> Abstract:
    return ops.cast(x, dtypes.accumulator(x.dtype))


@reads("LayerNormalization")
def _read_layer_norm(
    x: Abstract,
    scale: Abstract,
    bias: Abstract | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int,
) -> list[Abstract]:
    axes = _trailing(x, axis)
    y = ops.layer_norm(x, scale, bias, epsilon, axes)
    if outputs == 1:
        return [y]
    stashed = ops.cast(x, dtypes.F32)
    deviation = ops.sqrt(ops.add(ops.variance(stashed, axes, keepdim=True), epsilon))
    return [y, ops.mean(stashed, axes, keepdim=True), ops.divide(1, deviation)]


def _fused_axis(x: Abstract, axis: int | Sequence[int], *weights: Abstract | None) -> int | None:
    """Return ONNX's `axis` if its own operator can do this norm. That works in float32."""
    axes = sorted(rules.axes(axis, x.ndim))
    if weights[0] is None or x.dtype == dtypes.F64 or axes != list(range(x.ndim))[-len(axes) :]:
        return None
    fit = all(weight is None or weight.shape == x.shape[axes[0] :] for weight in weights)
    return -len(axes) if fit else None


@writes(ops.layer_norm)
def _write_layer_norm(
    out: Emitter, x: Abstract, weight: Abstract | None, bias: Abstract | None, eps: float, axis: Any
) -> Any:
    if first := _fused_axis(x, axis, weight, bias):
        return out.node("LayerNormalization", x, weight, bias, axis=first, epsilon=eps)
    standardized = _over_root_mean_square(_centered(_wide(x), axis), axis, eps)
    return _affine(ops.cast(standardized, x.dtype), weight, bias)


@reads("RMSNormalization")
def _read_rms_norm(x: Abstract, scale: Abstract, *, axis: int, epsilon: float) -> Abstract:
    normalized = ops.rms_norm(x, None, epsilon, _trailing(x, axis))
    return ops.multiply(ops.cast(normalized, scale.dtype), scale)


@writes(ops.rms_norm)
def _write_rms_norm(
    out: Emitter, x: Abstract, weight: Abstract | None, eps: float, axis: Any
) -> Any:
    if out.opset >= 23 and (first := _fused_axis(x, axis, weight)):
        return out.node("RMSNormalization", x, weight, axis=first, epsilon=eps)
    return _affine(ops.cast(_over_root_mean_square(_wide(x), axis, eps), x.dtype), weight, None)


@reads("BatchNormalization")
def _read_batch_norm(
    x: Abstract,
    scale: Abstract,
    bias: Abstract,
    mean: Abstract,
    variance: Abstract,
    *,
    epsilon: float,
    momentum: float,  # It matters only in training mode, which is refused.
    outputs: int,
) -> Abstract:
    if outputs > 1:
        raise Unsupported("training mode")
    return ops.batch_norm(x, scale, bias, mean=mean, variance=variance, eps=epsilon)


@writes(ops.batch_norm)
def _write_batch_norm(
    out: Emitter,
    x: Abstract,
    weight: Abstract | None,
    bias: Abstract | None,
    mean: Abstract,
    variance: Abstract,
    eps: float,
) -> Any:
    like = weight or bias or mean
    weight = weight or ops.full(mean.shape, np.ones((), like.dtype))
    bias = bias or ops.full(mean.shape, np.zeros((), like.dtype))
    return out.node("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


@reads("InstanceNormalization")
def _read_instance_norm(
    x: Abstract, scale: Abstract, bias: Abstract, *, epsilon: float
) -> Abstract:
    rules.require(scale.ndim == 1, "needs a scale for each channel")
    return ops.group_norm(x, scale, bias, groups=scale.shape[0], eps=epsilon)


@reads("GroupNormalization", since=21)
def _read_group_norm(
    x: Abstract, scale: Abstract, bias: Abstract, *, epsilon: float, num_groups: int
) -> Abstract:
    return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)


@writes(ops.group_norm)
def _write_group_norm(
    out: Emitter,
    x: Abstract,
    weight: Abstract | None,
    bias: Abstract | None,
    groups: int,
    eps: float,
) -> Any:
    if x.shape[1] == groups and x.ndim > 2 and weight and bias and x.dtype != dtypes.F64:
        return out.node("InstanceNormalization", x, weight, bias, epsilon=eps)
    grouped = ops.reshape(x, [x.shape[0], groups, sizes.product(x.shape[1:]) // groups])
    y = ops.reshape(ops.layer_norm(grouped, eps=eps), x.shape)
    by_channel = (v and ops.reshape(v, [-1, *[1] * (x.ndim - 2)]) for v in (weight, bias))
    return _affine(y, *by_channel)


@reads("LRN")
def _read_local_norm(x: Abstract, *, alpha: float, beta: float, bias: float, size: int) -> Abstract:
    others = x.ndim - 2
    padding = [((size - 1) // 2, size // 2), *[(0, 0)] * others]
    squares = ops.unsqueeze(ops.square(_wide(x)), 1)
    means = ops.avg_pool(
        squares, [size, *[1] * others], stride=1, padding=padding, count_padding=True
    )
    divisor = ops.power(ops.add(bias, ops.multiply(alpha, ops.squeeze(means, 1))), beta)
    return ops.cast(ops.divide(_wide(x), divisor), x.dtype)
