"""ONNX Runtime's mixture of experts. Every expert is computed, and most get a share of 0."""

from __future__ import annotations

from collections.abc import Callable

from eshkol_lang import ops
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.attention_steps import positions
from eshkol_onnx_ops.fused_layers import plus, swish
from eshkol_onnx_ops.refusals import refuse
from eshkol_onnx_ops.table import Unsupported, reads

_ACTIVATIONS: dict[str, Callable[[Abstract], Abstract]] = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=True),
    "silu": ops.silu,
    "identity": lambda x: x,
}


def _shares(logits: Abstract, count: int, normalized: bool) -> Abstract:
    """Return `[tokens experts]`: the router's probability for the best few experts, and else 0."""
    rules.require(logits.ndim == 2, "needs router_probs [tokens experts]")
    best, chosen = ops.top_k(ops.softmax(logits), count)
    best = ops.divide(best, ops.sum_(best, -1, keepdim=True)) if normalized else best
    is_chosen = ops.equal(ops.unsqueeze(chosen, -1), positions(logits.shape[1]))
    return ops.sum_(ops.where(is_chosen, ops.unsqueeze(best, -1), 0), 1)


@reads("com.microsoft.MoE", weights=(2, 3, 4, 5))
def _read_experts(
    x: Abstract,
    logits: Abstract,
    up: Abstract,
    up_bias: Abstract | None,
    down: Abstract,
    down_bias: Abstract | None = None,
    fc3_experts_weights: Abstract | None = None,
    fc3_experts_bias: Abstract | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    normalize_routing_weights: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float | None = None,
    swiglu_fusion: int = 0,
    use_sparse_mixer: int = 0,
) -> Abstract:
    refuse(fc3_experts_weights=fc3_experts_weights, fc3_experts_bias=fc3_experts_bias)
    refuse(use_sparse_mixer=use_sparse_mixer)
    rules.require(up.ndim == down.ndim == 3 and x.ndim, "needs a matrix for each expert")
    shares = _shares(logits, k, bool(normalize_routing_weights))
    tokens = ops.reshape(x, [logits.shape[0], x.shape[-1]])
    hidden = plus(ops.einsum("tw,ehw->teh", [tokens, up]), up_bias)
    if activation_type in _ACTIVATIONS:
        hidden = _ACTIVATIONS[activation_type](hidden)
    elif activation_type == "swiglu" and swiglu_fusion == 1:
        gate, value = (ops.slice_(hidden, [first, None, 2], axis=-1) for first in (0, 1))
        if swiglu_limit is not None:
            gate = ops.minimum(gate, swiglu_limit)
            value = ops.clip(value, -swiglu_limit, swiglu_limit)
        value = ops.add(value, activation_beta) if activation_beta else value
        hidden = ops.multiply(swish(gate, activation_alpha), value)
    else:
        raise Unsupported(f"{activation_type} with swiglu_fusion = {swiglu_fusion}")
    results = plus(ops.einsum("teh,ewh->tew", [hidden, down]), down_bias)
    return ops.reshape(ops.einsum("te,tew->tw", [shares, results]), x.shape)
