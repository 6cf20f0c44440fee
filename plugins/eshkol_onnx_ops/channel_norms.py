"""Normalisation of each channel, or group of channels."""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.normalization import affine, stashed
from eshkol_onnx_ops.table import Emitter, reads, writes


@reads("BatchNormalization")
def _read_batch_norm(
    x: Abstract,
    scale: Abstract,
    bias: Abstract,
    mean: Abstract,
    variance: Abstract,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> list[Abstract]:
    rules.require(training_mode or opset < 14 or outputs == 1, "has statistics only when training")
    rules.require(x.ndim, "needs a tensor with a batch axis")
    shape, stored_shape = x.shape, mean.shape
    if x.ndim == 1 or not spatial:
        x = ops.reshape(x, [shape[0], sizes.product(shape[1:])])
        scale, bias, mean, variance = (ops.reshape(v, [-1]) for v in (scale, bias, mean, variance))
    if not training_mode and outputs == 1:
        y = ops.batch_norm(x, scale, bias, mean=mean, variance=variance, eps=epsilon)
        return [ops.reshape(y, shape)]
    wide, axes = ops.cast(x, dtypes.accumulator(x.dtype)), [0, *range(2, x.ndim)]
    center, spread = ops.mean(wide, axes), ops.variance(wide, axes)
    y = ops.batch_norm(x, scale, bias, mean=center, variance=spread, eps=epsilon)
    running = (
        ops.add(ops.multiply(ops.cast(old, new.dtype), momentum), ops.multiply(new, 1 - momentum))
        for old, new in ((mean, center), (variance, spread))
    )
    # The old `saved_var` is not specified. Runtimes keep the reciprocal of the deviation in it.
    more = [*running, center, ops.rsqrt(ops.add(spread, epsilon))]
    return [
        ops.reshape(y, shape),
        *(ops.reshape(ops.cast(v, mean.dtype), stored_shape) for v in more),
    ]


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
    weight = weight or ops.full(mean.shape, np.ones((), x.dtype))
    bias = bias or ops.full(mean.shape, np.zeros((), x.dtype))
    operands = [x, weight, bias, mean, variance]
    # The operator admits mixed types, but runtimes have no kernels for them.
    dtype = dtypes.accumulator(x.dtype) if any(v.dtype != x.dtype for v in operands) else x.dtype
    y = out.node("BatchNormalization", *(ops.cast(v, dtype) for v in operands), epsilon=eps)
    return ops.cast(out.typed(y, dtype, x.shape), x.dtype)


@reads("InstanceNormalization")
def _read_instance_norm(
    x: Abstract, scale: Abstract, bias: Abstract, *, epsilon: float
) -> Abstract:
    rules.require(scale.ndim == 1, "needs a scale for each channel")
    return ops.group_norm(x, scale, bias, groups=scale.shape[0] or 1, eps=epsilon)


@reads("GroupNormalization", since=18)
def _read_group_norm(
    x: Abstract,
    scale: Abstract,
    bias: Abstract,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
    opset: int,
) -> Abstract:
    rules.require(x.ndim >= 2 and num_groups > 0, "needs channels, and groups to put them in")
    if opset < 21:  # The weights were those of the groups, and not of the channels.
        members = [num_groups, x.shape[1] // num_groups]
        copies = (ops.expand(ops.unsqueeze(v, 1), members) for v in (scale, bias))
        scale, bias = (ops.reshape(v, [-1]) for v in copies)
    if (working := stashed(x, stash_type)).dtype == x.dtype:
        return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)
    y = ops.cast(ops.group_norm(working, groups=num_groups, eps=epsilon), x.dtype)
    return _affine_by_channel(y, scale, bias)


def _affine_by_channel(x: Abstract, *vectors: Abstract | None) -> Abstract:
    return affine(x, *(v and ops.reshape(v, [-1, *[1] * (x.ndim - 2)]) for v in vectors))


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
    return _affine_by_channel(y, weight, bias)
