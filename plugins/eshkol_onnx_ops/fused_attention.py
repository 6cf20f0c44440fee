"""ONNX Runtime's own Attention and MultiHeadAttention."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.ops.attention import merge_heads, split_heads, write_cache
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.attention import appended, attend, in_heads
from eshkol_onnx_ops.attention_steps import Steps, positions, size_tensor
from eshkol_onnx_ops.fused_layers import plus
from eshkol_onnx_ops.refusals import refuse
from eshkol_onnx_ops.table import Unsupported, reads, sizes_of


def _kept_keys(mask: Abstract, batch: Dim, total: Dim) -> Abstract:
    """Return `[batch 1 queries keys]`, or with 1 for the queries, from any form of a mask."""
    if mask.ndim in (2, 3):
        return ops.unsqueeze(ops.greater(mask, 0), [1, 2] if mask.ndim == 2 else 1)
    if mask.ndim != 1:
        raise Unsupported(f"a mask of rank {mask.ndim}")

    def column(bounds: Abstract) -> Abstract:
        return ops.unsqueeze(ops.cast(bounds, dtypes.I64), [1, 2, 3])

    # It holds where each example ends; and then where each starts, if it is twice as long.
    count = mask.shape[0]
    fits = not all(sizes.differ(count, n) for n in (batch, 2 * batch, 3 * batch + 2))
    rules.require(fits, f"cannot use a mask of {count} entries for a batch of {batch}")
    kept = ops.less(
        positions(total), column(mask if count == batch else ops.slice_(mask, [0, batch]))
    )
    if count == batch or sizes.differ(count, 2 * batch):
        return kept
    starts = ops.slice_(ops.pad(mask, [(0, batch)]), [batch, 2 * batch])
    starts = ops.where(ops.equal(size_tensor(count), 2 * batch), starts, 0)
    return ops.logical_and(kept, ops.greater_equal(positions(total), column(starts)))


def masked(steps: Steps, mask: Abstract | None, penalty: float) -> Steps:
    """A masked key is not hidden. Its score is only lowered, by so much that it rarely counts."""
    if mask is None:
        return steps
    kept = _kept_keys(mask, steps.queries.shape[0], steps.keys.shape[2])
    if penalty <= jnp.finfo(dtypes.F32).min and (earlier := steps.visible()):
        # Later keys get the least float too, so a query that has only masked keys sees them all.
        kept, steps = ops.logical_and(kept, earlier), replace(steps, causal=False, mask=None)
    lowered = ops.where(kept, ops.full([], steps.queries.dtype.type(0)), penalty)
    return replace(steps, bias=ops.add(lowered, steps.bias) if steps.bias else lowered)


def self_attention(
    projected: Abstract,
    mask: Abstract | None,
    past: Abstract | None,
    bias: Abstract | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: tuple[int, ...] = (),
) -> list[Abstract]:
    """Return the outputs of Attention, given its queries, keys and values side by side."""
    rules.require(projected.ndim == 3, "needs an input [batch positions width]")
    rules.require(len(qkv_hidden_sizes) in (0, 3), "needs three qkv_hidden_sizes")
    parts = ops.split(projected, qkv_hidden_sizes if len(set(qkv_hidden_sizes)) > 1 else 3, -1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past:
        k, v = appended(ops.gather(past, 0), k), appended(ops.gather(past, 1), v)
    steps = Steps(q, k, v, bias=bias, causal=bool(unidirectional), scale=scale or None)
    y = merge_heads(attend(masked(steps, mask, mask_filter_value)))
    return [y, ops.stack([k, v])] if k.shape == v.shape else [y]


@reads("com.microsoft.Attention", weights=(1, 2))
def _read_attention(
    x: Abstract,
    weights: Abstract,
    bias: Abstract | None = None,
    mask: Abstract | None = None,
    past: Abstract | None = None,
    attention_bias: Abstract | None = None,
    past_sequence_length: Abstract | None = None,  # It counts only if the buffer is shared.
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Abstract]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return self_attention(
        ops.linear(x, weights, bias),
        mask,
        past,
        attention_bias,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        qkv_hidden_sizes=qkv_hidden_sizes,
    )


def _unpacked(x: Abstract, count: int) -> list[Abstract]:
    rules.require(x.ndim == 5 and x.shape[3] == count, f"needs {count} tensors, apart or packed")
    return [ops.transpose(ops.gather(x, i, axis=3), 1, 2) for i in range(count)]


@reads("com.microsoft.MultiHeadAttention", weights=(3,))
def _read_multi_head(
    q: Abstract,
    k: Abstract | None = None,
    v: Abstract | None = None,
    bias: Abstract | None = None,
    mask: Abstract | None = None,
    attention_bias: Abstract | None = None,
    past_key: Abstract | None = None,
    past_value: Abstract | None = None,
    past_sequence_length: Abstract | None = None,
    cache_indirection: Abstract | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    outputs: int,
) -> list[Abstract]:
    refuse(cache_indirection=cache_indirection)
    rules.require(bool(past_key) == bool(past_value), "needs both past keys and values, or neither")
    if k is None or v is None:
        if bias:
            raise Unsupported("a bias for packed inputs")
        q, k, v = _unpacked(q, 3) if k is None else [q, *_unpacked(k, 2)]
    elif bias:
        width = q.shape[-1]
        biases = ops.split(bias, [width, width, sizes.product(bias.shape) - 2 * width])
        # Keys and values that are in heads already come from a cache, and have had their bias.
        q, k, v = (plus(x, b) if x.ndim == 3 else x for x, b in zip((q, k, v), biases, strict=True))
    q, k, v = (in_heads(x, num_heads) for x in (q, k, v))
    pasts, presents = [past_key, past_value], None
    if past_key and past_value and past_sequence_length:  # The past is a buffer, filled that far.
        at, filled = ops.reshape(past_sequence_length, []), sizes_of(past_sequence_length)[0]
        presents = [write_cache(past_key, k, at), write_cache(past_value, v, at)]
        pasts = [ops.slice_(past, [0, filled], axis=2) for past in pasts]
    keys, values = appended(pasts[0], k), appended(pasts[1], v)
    steps = Steps(q, keys, values, bias=attention_bias, scale=scale or None)
    steps = masked(_causal(steps, k.shape[2]) if unidirectional else steps, mask, mask_filter_value)
    results = [merge_heads(attend(steps)), *(presents or [keys, values])]
    if outputs < 4:
        return results
    return [*results, ops.maximum(ops.cast(steps.scores(), q.dtype), jnp.finfo(q.dtype).min)]


def _causal(steps: Steps, new_keys: Dim) -> Steps:
    """The first query stands at the first new key, but the last sees all, however many they are."""
    count, total = steps.queries.shape[2], steps.keys.shape[2]
    if count == new_keys:
        return replace(steps, causal=True)
    rows = ops.unsqueeze(positions(count), 1)
    earlier = ops.less_equal(positions(total), ops.add(rows, total - new_keys))
    return replace(steps, mask=ops.logical_or(earlier, ops.equal(rows, count - 1)))
