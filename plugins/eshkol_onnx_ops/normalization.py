"""Normalisation over features, and over any axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes
from eshkol_onnx_ops.types import to_dtype

_FLOAT = 1


def _trailing(x: Abstract, axis: int) -> int | list[int]:
    count = x.ndim - rules.axis(axis, x.ndim)
    return -1 if count == 1 else list(range(-count, 0))


def affine(x: Abstract, weight: Abstract | None, bias: Abstract | None = None) -> Abstract:
    x = x if weight is None else ops.multiply(x, weight)
    return x if bias is None else ops.add(x, bias)


def _over_root_mean_square(x: Abstract, axis: Any, eps: float) -> Abstract:
    return ops.divide(x, ops.sqrt(ops.add(ops.mean(ops.power(x, 2), axis, keepdim=True), eps)))


def _centered(x: Abstract, axis: Any) -> Abstract:
    return ops.subtract(x, ops.mean(x, axis, keepdim=True))


def _wide(x: Abstract) -> Abstract:
    return ops.cast(x, dtypes.accumulator(x.dtype))


def stashed(x: Abstract, stash_type: int) -> Abstract:
    """The ops take their statistics in float32 or better, so that type needs no cast."""
    rules.require(dtypes.is_float(to_dtype(stash_type)), "needs a float type as its stash_type")
    return x if stash_type == _FLOAT else ops.cast(x, to_dtype(stash_type))


def _normalized(norm: Op, x: Abstract, weights: Sequence[Any], **options: Any) -> Abstract:
    """The result has the type of the weights."""
    if x.dtype == weights[0].dtype:
        return norm(x, *weights, **options)
    return affine(ops.cast(norm(_wide(x), **options), weights[0].dtype), *weights)


def statistics(
    x: Abstract, axis: Any, eps: float, dtype: dtypes.DType, *, centered: bool
) -> list[Abstract]:
    """Return the mean, and what a layer norm multiplies by; or unless `centered`, an RMS norm."""
    mean = ops.mean(_wide(x), axis, keepdim=True)
    squares = ops.square(ops.subtract(_wide(x), mean) if centered else _wide(x))
    factor = ops.rsqrt(ops.add(ops.mean(squares, axis, keepdim=True), eps))
    return [ops.cast(mean, dtype), ops.cast(factor, dtype)]


@reads("LayerNormalization")
def _read_layer_norm(
    x: Abstract,
    scale: Abstract,
    bias: Abstract | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    outputs: int,
) -> list[Abstract]:
    x, axes = stashed(x, stash_type), _trailing(x, axis)
    y = _normalized(ops.layer_norm, x, [scale, bias], eps=epsilon, axis=axes)
    if outputs == 1:
        return [y]
    return [y, *statistics(x, axes, epsilon, to_dtype(stash_type), centered=True)]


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
    return affine(ops.cast(standardized, x.dtype), weight, bias)


@reads("RMSNormalization", "SimplifiedLayerNormalization", weights=(1,))
def _read_rms_norm(
    x: Abstract,
    scale: Abstract,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    outputs: int,
) -> list[Abstract]:
    x, axes = stashed(x, stash_type), _trailing(x, axis)
    y = _normalized(ops.rms_norm, x, [scale], eps=epsilon, axis=axes)
    if outputs == 1:
        return [y]
    return [y, statistics(x, axes, epsilon, to_dtype(stash_type), centered=False)[1]]


@writes(ops.rms_norm)
def _write_rms_norm(
    out: Emitter, x: Abstract, weight: Abstract | None, eps: float, axis: Any
) -> Any:
    if out.opset >= 23 and (first := _fused_axis(x, axis, weight)):
        return out.node("RMSNormalization", x, weight, axis=first, epsilon=eps)
    return affine(ops.cast(_over_root_mean_square(_wide(x), axis, eps), x.dtype), weight)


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


@reads("LpNormalization")
def _read_unit_length(x: Abstract, *, axis: int, p: int) -> Abstract:
    if p not in (1, 2):
        raise Unsupported(f"p = {p}")
    wide = _wide(x)
    length = (
        ops.norm(wide, axis, keepdim=True)
        if p == 2
        else ops.sum_(ops.absolute(wide), axis, keepdim=True)
    )
    return ops.cast(ops.divide(wide, ops.where(ops.equal(length, 0), 1, length)), x.dtype)


@reads("MeanVarianceNormalization", since=9)
def _read_standardize(x: Abstract, *, axes: Sequence[int], epsilon: float = 1e-9) -> Abstract:
    deviation = ops.add(ops.std(_wide(x), axes or None, keepdim=True), epsilon)
    return ops.cast(ops.divide(_centered(_wide(x), axes or None), deviation), x.dtype)


@reads("MeanVarianceNormalization")
def _read_old_standardize(
    x: Abstract, *, across_channels: int = 0, normalize_variance: int = 1
) -> Abstract:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return _read_standardize(x, axes=axes) if normalize_variance else _centered(x, axes)
