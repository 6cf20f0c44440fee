"""The losses and the optimizer steps that a graph made for training holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.layers import scaled
from eshkol_onnx_ops.table import Unsupported, reads


@reads("NegativeLogLikelihoodLoss", fixed=(2,))
def _read_likelihood(
    logs: Abstract,
    target: Abstract,
    weights: Abstract | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Abstract:
    if reduction not in ("none", "sum", "mean"):
        raise Unsupported(f"reduction = {reduction}")
    rules.require(logs.ndim >= 2, "needs scores [batch classes …]")
    rules.same_shape([target, Abstract(target.dtype, rules.replaced(logs.shape, 1))])
    labels, wide = ops.cast(target, dtypes.I64), dtypes.accumulator(logs.dtype)
    ignored = None if ignore_index is None else ops.equal(labels, ignore_index)

    def counted(x: Abstract) -> Abstract:
        return ops.where(ignored, 0, x) if ignored else x

    labels = counted(labels)
    picked = ops.squeeze(ops.take_along(logs, ops.unsqueeze(labels, 1), axis=1), 1)
    losses = counted(ops.negate(ops.cast(picked, wide)))
    shares = ops.cast(ops.logical_not(ignored), wide) if ignored else None
    if weights:
        shares = counted(ops.cast(ops.gather(weights, labels), wide))
        losses = ops.multiply(losses, shares)
    if reduction == "mean":
        losses = ops.divide(ops.sum_(losses), ops.sum_(shares)) if shares else ops.mean(losses)
    return ops.cast(ops.sum_(losses) if reduction == "sum" else losses, logs.dtype)


@reads("SoftmaxCrossEntropyLoss", fixed=(2,))
def _read_cross_entropy(
    scores: Abstract,
    target: Abstract,
    weights: Abstract | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> list[Abstract]:
    logs = ops.log_softmax(scores, 1)
    loss = _read_likelihood(logs, target, weights, reduction=reduction, ignore_index=ignore_index)
    return [loss, logs]


def _update_each(
    update: Callable[..., Sequence[Abstract]],
    rate: Abstract,
    count: Abstract,
    tensors: Sequence[Abstract],
    kinds: int,
    decay: float,
) -> list[Abstract]:
    """`tensors` lists every variable, then every gradient, and so on. So does the result."""
    variables = len(tensors) // kinds
    rules.require(
        variables and len(tensors) % kinds == 0, f"needs {kinds} tensors for each variable"
    )
    rows = []
    for x, gradient, *state in (tensors[i::variables] for i in range(variables)):
        slope = ops.add(scaled(x, decay), gradient) if decay else gradient
        rows.append(update(ops.cast(rate, x.dtype), ops.cast(count, x.dtype), x, slope, *state))
    return [tensor for kind in zip(*rows, strict=True) for tensor in kind]


def _descended(
    x: Abstract, rate: Abstract, slope: Abstract, squares: Abstract, eps: float
) -> Abstract:
    return ops.subtract(x, ops.divide(ops.multiply(rate, slope), ops.add(ops.sqrt(squares), eps)))


@reads("ai.onnx.preview.training.Adagrad", fixed=(0,))
def _read_adagrad(
    rate: Abstract,
    count: Abstract,
    *tensors: Abstract,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> list[Abstract]:
    def update(
        rate: Abstract, count: Abstract, x: Abstract, slope: Abstract, squares: Abstract
    ) -> list[Abstract]:
        rate = ops.divide(rate, ops.add(1, scaled(count, decay_factor)))
        squares = ops.add(squares, ops.square(slope))
        return [_descended(x, rate, slope, squares, epsilon), squares]

    return _update_each(update, rate, count, tensors, 3, norm_coefficient)


@reads("ai.onnx.preview.training.Adam", fixed=(0,))
def _read_adam(
    rate: Abstract,
    count: Abstract,
    *tensors: Abstract,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Abstract]:
    def averaged(old: Abstract, new: Abstract, kept: float) -> Abstract:
        return ops.add(scaled(old, kept), scaled(new, 1 - kept))

    def update(
        rate: Abstract,
        count: Abstract,
        x: Abstract,
        slope: Abstract,
        mean: Abstract,
        squares: Abstract,
    ) -> list[Abstract]:
        mean, squares = averaged(mean, slope, alpha), averaged(squares, ops.square(slope), beta)
        first, second = (
            ops.where(ops.greater(count, 0), ops.subtract(1, ops.power(kept, count)), 1)
            for kept in (alpha, beta)
        )
        rate = ops.divide(ops.multiply(rate, ops.sqrt(second)), first)
        x = _descended(x, rate, mean, squares, epsilon)
        return [scaled(x, 1 - norm_coefficient_post), mean, squares]

    return _update_each(update, rate, count, tensors, 4, norm_coefficient)


@reads("ai.onnx.preview.training.Momentum", fixed=(0,))
def _read_momentum(
    rate: Abstract,
    count: Abstract,
    *tensors: Abstract,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Abstract]:
    if mode not in ("standard", "nesterov"):
        raise Unsupported(f"mode = {mode}")

    def update(
        rate: Abstract, count: Abstract, x: Abstract, slope: Abstract, velocity: Abstract
    ) -> list[Abstract]:
        push = ops.where(ops.greater(count, 0), scaled(slope, beta), slope)
        velocity = ops.add(scaled(velocity, alpha), push)
        step = ops.add(slope, scaled(velocity, alpha)) if mode == "nesterov" else velocity
        return [ops.subtract(x, ops.multiply(rate, step)), velocity]

    return _update_each(update, rate, count, tensors, 3, norm_coefficient)
