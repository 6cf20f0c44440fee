"""Layers that carry a state of fixed size from one call to the next."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops.attention import linear_attention, merge_heads, split_heads
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.attention_steps import for_heads
from eshkol_onnx_ops.refusals import refuse
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes

# Whether each rule has a decay, and whether it has a rate.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def _in_heads_of(x: Abstract, width: Dim, otherwise: int) -> Abstract:
    count = x.shape[-1] // width if width != 0 else None
    return split_heads(x, count if isinstance(count, int) else otherwise)


@reads("LinearAttention", "com.microsoft.LinearAttention")
def _read_linear_attention(
    q: Abstract,
    k: Abstract,
    v: Abstract,
    state: Abstract | None = None,
    decay: Abstract | None = None,
    rate: Abstract | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,  # It is a hint that changes no result.
    state_window: int = 0,
    outputs: int,
) -> list[Abstract]:
    refuse(state_window=state_window, update_rule=update_rule not in _RULES and repr(update_rule))
    fits = (bool(decay), bool(rate)) == _RULES[update_rule]
    rules.require(fits, f"lacks a decay or a beta for {update_rule}, or has one too many")
    rules.require(all(x.ndim == 3 for x in (q, k, v, decay, rate) if x), "needs tensors of rank 3")
    heads = v_num_heads or kv_num_heads
    q, v = split_heads(q, q_num_heads), split_heads(v, heads)
    k = _in_heads_of(k, q.shape[3], kv_num_heads)
    y, *states = linear_attention(
        _repeated(q, max(heads, q_num_heads)),
        _repeated(k, heads),
        v,
        state=state,
        decay=decay and split_heads(decay, heads),
        rate=rate and _in_heads_of(rate, 1, heads),
        scale=scale or None,
        history=outputs > 2,
    )
    return [merge_heads(y), *states]


def _repeated(x: Abstract, heads: int) -> Abstract:
    fits = x.shape[1] != 0 and heads % x.shape[1] == 0
    rules.require(fits, f"cannot share {x.shape[1]} heads among {heads}")
    return ops.expand(for_heads(x, heads), [heads, 1, 1])


@writes(linear_attention)
def _write_linear_attention(
    out: Emitter,
    queries: Abstract,
    keys: Abstract,
    values: Abstract,
    state: Abstract | None,
    decay: Abstract | None,
    rate: Abstract | None,
    scale: float | None,
    history: bool,
) -> Any:
    out.needs_opset(29 if history else 27, "linear attention" + " with a history" * history)
    (batch, heads, time, _), shared = queries.shape, keys.shape[1]
    rule = next(name for name, has in _RULES.items() if has == (bool(decay), bool(rate)))
    gates = (x and merge_heads(ops.expand(x, [batch, shared, time, 1])) for x in (decay, rate))
    queries = ops.multiply(queries, 0) if scale == 0 else queries  # There, 0 asks for the default.
    y, *states = out.node(
        "LinearAttention",
        *map(merge_heads, (queries, keys, values)),
        state,
        *gates,
        outputs=2 + history,
        q_num_heads=heads,
        kv_num_heads=shared,
        update_rule=rule,
        scale=scale or 0.0,
    )
    merged = out.typed(y, queries.dtype, [batch, time, heads * values.shape[3]])
    return [split_heads(merged, heads), *states]


@reads("CausalConvWithState", "com.microsoft.CausalConvWithState", weights=(1, 2))
def _read_causal_conv(
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None = None,
    past: Abstract | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> list[Abstract]:
    refuse(ndim=ndim != 1 and ndim, channels_last=channels_last, state_window=state_window)
    if activation not in ("none", "silu", "swish"):
        raise Unsupported(f"activation = {activation}")
    rules.require(x.ndim == weight.ndim == 3, "needs an input and a weight of rank 3")
    length, reach = x.shape[2], (weight.shape[2] - 1) * dilation
    rules.unify(past.shape[-1] if past else reach, reach, "lengths of its state and its reach")
    joined = ops.concat([past, x], 2) if past else ops.pad(x, [(0, 0), (0, 0), (reach, 0)])
    y = (
        x
        if length == 0
        else ops.conv(joined, weight, bias, dilation=dilation, groups=weight.shape[0])
    )
    return [y if activation == "none" else ops.silu(y), ops.slice_(joined, [length, None], axis=2)]
