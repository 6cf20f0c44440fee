"""Normalisation layers. Their statistics are taken in float32 or better."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand

_SCALE = {"weight": "weight", "gamma": "weight"}
_AFFINE = {**_SCALE, "bias": "bias", "beta": "bias"}


def _wide(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))


def _standardized(x: Array, axes: int | Sequence[int], eps: float) -> Array:
    centered = _wide(x) - jnp.mean(_wide(x), axes, keepdims=True)
    return centered * lax.rsqrt(jnp.mean(centered * centered, axes, keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _over_features(
    x: Abstract,
    weight: Abstract | None,
    axis: int | Sequence[int],
    eps: float,
    bias: Abstract | None = None,
) -> TensorType:
    rules.axes(axis, x.ndim)
    rules.stretches_to(weight, x.shape, "weight")
    rules.stretches_to(bias, x.shape, "bias")
    return type_of(x)


@op("layer-norm", rule=_over_features, fields=_AFFINE)
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    /,
    eps: float = 1e-5,
    axis: int | Sequence[int] = -1,
) -> Array:
    """`(x - mean) / sqrt(variance + eps)` over `axis`, times `weight`, plus `bias`."""
    return _affine(_standardized(x, axis, eps).astype(x.dtype), weight, bias)


@op("rms-norm", rule=_over_features, fields=_SCALE)
def rms_norm(
    x: Array, weight: Array | None = None, /, eps: float = 1e-5, axis: int | Sequence[int] = -1
) -> Array:
    """`x / sqrt(mean(x²) + eps)` over `axis`, times `weight`."""
    scale = lax.rsqrt(jnp.mean(jnp.square(_wide(x)), axis, keepdims=True) + eps)
    return _affine((_wide(x) * scale).astype(x.dtype), weight, None)


def _over_channels(
    x: Abstract, eps: float, groups: int = 1, **vectors: Abstract | None
) -> TensorType:
    rules.require(x.ndim >= 2, "needs a tensor [batch channels …]")
    divides = groups > 0 and not sizes.differ(x.shape[1] % groups, 0)
    rules.require(divides, f"cannot put {x.shape[1]} channels in {groups} groups")
    for name, vector in vectors.items():
        if vector is not None:
            rules.require(vector.ndim == 1, f"needs a vector as its {name}")
            rules.unify(x.shape[1], vector.shape[0], f"numbers of channels in x and {name}")
    return type_of(x)


def _by_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2)).astype(_wide(x).dtype)


def _affine_by_channel(y: Array, x: Array, *vectors: Array | None) -> Array:
    weight, bias = (None if vector is None else _by_channel(vector, x) for vector in vectors)
    return _affine(y, weight, bias).astype(x.dtype)


@op(
    "batch-norm",
    rule=_over_channels,
    fields={**_AFFINE, "running_mean": "mean", "running_var": "variance"},
)
def batch_norm(
    x: Array,
    weight: Operand | None = None,
    bias: Operand | None = None,
    /,
    *,
    mean: Operand,
    variance: Operand,
    eps: float = 1e-5,
) -> Array:
    """Standardise each channel of `x`, `[batch channels …]`, by its running statistics."""
    y = (_wide(x) - _by_channel(mean, x)) * lax.rsqrt(_by_channel(variance, x) + eps)
    return _affine_by_channel(y, x, weight, bias)


@op("group-norm", rule=_over_channels, fields=_AFFINE)
def group_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    groups: int,
    eps: float = 1e-5,
) -> Array:
    """Standardise each group of channels of each example in `x`, `[batch channels …]`."""
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    y = _standardized(grouped, tuple(range(2, grouped.ndim)), eps).reshape(x.shape)
    return _affine_by_channel(y, x, weight, bias)
