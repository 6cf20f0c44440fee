"""Activations, products and norms that an optimiser has fused with their neighbours."""

from __future__ import annotations

from collections.abc import Callable

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.attention_steps import positions
from eshkol_onnx_ops.layers import gemm, scaled
from eshkol_onnx_ops.normalization import statistics
from eshkol_onnx_ops.table import Unsupported, reads

_I32 = dtypes.BY_NAME["i32"]


def plus(x: Abstract, bias: Abstract | None) -> Abstract:
    rules.stretches_to(bias, x.shape, "addend")
    return ops.add(x, bias) if bias else x


def swish(x: Abstract, alpha: float) -> Abstract:
    return ops.silu(x) if alpha == 1 else ops.multiply(x, ops.sigmoid(ops.multiply(x, alpha)))


reads("com.microsoft.Gelu")(lambda x: ops.gelu(x))
reads("com.microsoft.QuickGelu")(lambda x, *, alpha=1.702: swish(x, alpha))
reads("com.microsoft.BiasGelu", weights=(1,))(lambda x, bias: ops.gelu(plus(x, bias)))
reads("com.microsoft.BiasAdd", weights=(1,))(lambda x, bias, skip: plus(plus(x, bias), skip))
reads("com.microsoft.FastGelu", weights=(1,))(
    lambda x, bias=None: ops.gelu(plus(x, bias), approximate=True)
)


@reads("com.microsoft.BiasSplitGelu", weights=(1,))
def _read_split_gelu(x: Abstract, bias: Abstract) -> Abstract:
    value, gate = ops.split(plus(x, bias), 2, -1)
    return ops.multiply(value, ops.gelu(gate))


@reads("SwiGLU")
def _read_swiglu(gate: Abstract, value: Abstract, *, alpha: float) -> Abstract:
    rules.same_shape([gate, value])
    return ops.multiply(swish(gate, alpha), value)


@reads("GeGLU")
def _read_geglu(gate: Abstract, value: Abstract, *, approximate: str) -> Abstract:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"approximate = {approximate}")
    rules.same_shape([gate, value])
    wide = dtypes.accumulator(gate.dtype)
    opened = ops.gelu(ops.cast(gate, wide), approximate=approximate == "tanh")
    return ops.cast(ops.multiply(opened, ops.cast(value, wide)), gate.dtype)


@reads("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", weights=(1,))
def _read_fused_matmul(
    a: Abstract,
    b: Abstract,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Abstract:
    def arranged(x: Abstract, batch_is_inside: int, is_transposed: int) -> Abstract:
        rules.require(x.ndim > 2 or not batch_is_inside, "needs a batch to transpose")
        x = ops.permute(x, [*range(1, x.ndim - 1), 0, x.ndim - 1]) if batch_is_inside else x
        return ops.transpose(x) if is_transposed and x.ndim > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return scaled(ops.einsum("i,i->", [a, b]) if a.ndim == b.ndim == 1 else ops.matmul(a, b), alpha)


# Each activation's count of numbers, and its function of `x` and those.
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Abstract]]] = {
    "Relu": (0, ops.relu),
    "Sigmoid": (0, ops.sigmoid),
    "Tanh": (0, ops.tanh),
    "Softplus": (0, ops.softplus),
    "Softsign": (0, lambda x: ops.divide(x, ops.add(1, ops.absolute(x)))),
    "Elu": (1, ops.elu),
    "LeakyRelu": (1, ops.leaky_relu),
    "ThresholdedRelu": (1, lambda x, alpha: ops.where(ops.greater(x, alpha), x, 0)),
    "Selu": (2, lambda x, alpha, gamma: scaled(ops.elu(x, alpha), gamma)),
    "HardSigmoid": (2, lambda x, alpha, beta: ops.hard_sigmoid(x, alpha=alpha, beta=beta)),
    "ScaledTanh": (2, lambda x, alpha, beta: scaled(ops.tanh(scaled(x, beta)), alpha)),
    "ParametricSoftplus": (2, lambda x, alpha, beta: scaled(ops.softplus(scaled(x, beta)), alpha)),
}


@reads("com.microsoft.FusedGemm", weights=(0, 1, 2))
def _read_fused_gemm(
    a: Abstract,
    b: Abstract,
    c: Abstract | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Abstract:
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"the activation {activation!r}")
    count, function = _ACTIVATIONS[activation]
    numbers = [activation_alpha, activation_gamma if activation == "Selu" else activation_beta]
    rules.require(None not in numbers[:count], f"lacks a number that {activation} needs")
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(y, *numbers[:count])


@reads("com.microsoft.SkipLayerNormalization", weights=(2, 3, 4))
def _read_skip_layer_norm(
    x: Abstract,
    skip: Abstract,
    gamma: Abstract,
    beta: Abstract | None = None,
    bias: Abstract | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Abstract]:
    total = plus(plus(x, bias), skip)
    y = ops.layer_norm(total, gamma, beta, epsilon)
    if outputs == 1:
        return [y]
    return [y, *statistics(total, -1, epsilon, dtypes.F32, centered=True), total]


@reads("com.microsoft.SkipSimplifiedLayerNormalization", weights=(2, 3))
def _read_skip_rms_norm(
    x: Abstract,
    skip: Abstract,
    gamma: Abstract,
    bias: Abstract | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Abstract]:
    total = plus(plus(x, bias), skip)
    mean, factor = statistics(total, -1, epsilon, dtypes.F32, centered=False)
    nothing = ops.full(mean.shape, dtypes.F32.type(0))
    return [ops.rms_norm(total, gamma, epsilon), nothing, factor, total]


@reads("com.microsoft.EmbedLayerNormalization", weights=(2, 3, 4, 5, 6))
def _read_embeddings(
    ids: Abstract,
    segment_ids: Abstract | None,
    words: Abstract,
    places: Abstract,
    segments: Abstract | None,
    gamma: Abstract,
    beta: Abstract,
    mask: Abstract | None = None,
    position_ids: Abstract | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # It says only whether the node has the output.
) -> list[Abstract]:
    rules.require(ids.ndim == 2, "needs ids [batch positions]")
    rules.require(bool(segment_ids) == bool(segments), "needs segment ids and their table together")
    at = position_ids or positions(ids.shape[1])
    total = plus(ops.gather(words, ids), ops.gather(places, at))
    total = plus(total, segments and ops.gather(segments, segment_ids))
    lengths = ops.sum_(ops.cast(ops.equal(mask, 1), _I32), 1) if mask else None
    lengths = lengths or ops.full(ids.shape[:1], _I32.type(0))
    return [ops.layer_norm(total, gamma, beta, epsilon), lengths, total]


@reads("com.microsoft.GroupNorm", weights=(1, 2))
def _read_group_norm(
    x: Abstract,
    gamma: Abstract,
    beta: Abstract,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Abstract:
    if activation not in (0, 1):
        raise Unsupported(f"activation = {activation}")
    y = ops.permute(x, (0, 3, 1, 2)) if channels_last else x
    y = ops.group_norm(ops.cast(y, gamma.dtype), gamma, beta, groups=groups, eps=epsilon)
    y = ops.cast(ops.silu(y) if activation else y, x.dtype)
    return ops.permute(y, (0, 2, 3, 1)) if channels_last else y


@reads("com.microsoft.SkipGroupNorm", weights=(1, 2, 4))
def _read_skip_group_norm(
    x: Abstract,
    gamma: Abstract,
    beta: Abstract,
    skip: Abstract,
    bias: Abstract | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Abstract]:
    if not channels_last:
        raise Unsupported("channels_last = 0")
    total = plus(plus(x, bias), ops.unsqueeze(skip, [1, 2]) if skip.ndim == 2 else skip)
    y = _read_group_norm(total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon)
    return [y, total]
