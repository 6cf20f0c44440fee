"""ONNX Runtime's own GroupQueryAttention and RotaryEmbedding."""

from __future__ import annotations

from eshkol_lang import ops
from eshkol_lang.ops.attention import extend_cache, merge_heads, rotary, split_heads
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.attention import attend, in_heads, looked_up, require_angles
from eshkol_onnx_ops.attention_steps import Steps, positions, size_tensor
from eshkol_onnx_ops.refusals import refuse
from eshkol_onnx_ops.table import Unsupported, reads, sizes_of


def _counting_from(first: Abstract, count: Dim) -> Abstract:
    return ops.add(ops.reshape(ops.cast(first, dtypes.I64), [-1, 1]), positions(count))


@reads("com.microsoft.RotaryEmbedding", fixed=(2, 3))
def _read_rotary(
    x: Abstract,
    ids: Abstract,
    cos: Abstract,
    sin: Abstract,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,  # It only allows more positions than the caches have.
) -> Abstract:
    refuse(scale=scale != 1 and scale)
    rules.require(x.ndim in (3, 4) and cos.ndim == 2, "needs a tensor of rank 3 or 4, and matrices")
    count = num_heads or x.shape[-1] // sizes.maximum(1, 2 * cos.shape[1])
    if x.ndim == 3 and not isinstance(count, int):
        raise Unsupported("no num_heads, and a free width")
    heads = in_heads(x, count if isinstance(count, int) else None)
    if ids.ndim < 2:
        rules.unify(sizes.product(ids.shape), 1, "numbers of first positions")
        ids = _counting_from(ids, heads.shape[2])
    require_angles(heads, cos, rotary_embedding_dim)
    y = rotary(heads, looked_up(cos, ids), looked_up(sin, ids), interleaved=bool(interleaved))
    return merge_heads(y) if x.ndim == 3 else y


@reads("com.microsoft.GroupQueryAttention", fixed=(7, 8), weights=(11, 14, 15))
def _read_group_query(
    q: Abstract,
    k: Abstract | None,
    v: Abstract | None,
    past_key: Abstract | None,
    past_value: Abstract | None,
    last_keys: Abstract,
    total: Abstract,
    cos: Abstract | None = None,
    sin: Abstract | None = None,
    position_ids: Abstract | None = None,
    bias: Abstract | None = None,
    sinks: Abstract | None = None,
    k_scale: Abstract | None = None,
    v_scale: Abstract | None = None,
    q_norm_weight: Abstract | None = None,
    k_norm_weight: Abstract | None = None,
    query_seqlens: Abstract | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Abstract]:
    refuse(k_scale=k_scale, v_scale=v_scale, sliding_window_cache=sliding_window_cache)
    refuse(k_quant_type=k_quant_type != "NONE" and k_quant_type)
    refuse(v_quant_type=v_quant_type != "NONE" and v_quant_type)
    if local_window_size == 0 or local_window_size < -1:
        raise Unsupported(f"local_window_size = {local_window_size}")
    rules.require(bool(past_key) == bool(past_value), "needs both past keys and values, or neither")
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    q = ops.rms_norm(q, q_norm_weight, qk_norm_epsilon) if q_norm_weight else q
    k = ops.rms_norm(k, k_norm_weight, qk_norm_epsilon) if k_norm_weight else k
    lengths, most = ops.add(ops.reshape(last_keys, [-1]), 1), sizes_of(total)[0]

    def start_of(x: Abstract) -> Abstract:
        """A prompt that is padded on the right is longer than its length, and starts at 0."""
        return ops.maximum(ops.subtract(lengths, query_seqlens or x.shape[2]), 0)

    if do_rotary:
        rules.require(cos and sin, "needs cos_cache and sin_cache for do_rotary")
        ids = _counting_from(start_of(q), q.shape[2])
        if position_ids:
            ids = position_ids if query_seqlens else _given_ids(position_ids, q.shape[2], most)
        tables = [looked_up(table, ids) for table in (cos, sin) if table]
        q = rotary(q, *tables, interleaved=bool(rotary_interleaved))
        k = k if k.shape[2] == 0 else rotary(k, *tables, interleaved=bool(rotary_interleaved))
    at, offset = start_of(k), start_of(q)
    if past_key and past_value:
        size = sizes.maximum(most, past_key.shape[2])
        k = extend_cache(past_key, _without_padding(k, query_seqlens), at, size=size)
        v = extend_cache(past_value, _without_padding(v, query_seqlens), at, size=size)
    steps = Steps(
        q,
        k,
        v,
        bias=bias and ops.pad(bias, [(0, 0)] * 3 + [(0, k.shape[2] - bias.shape[-1])]),
        causal=bool(causal),
        window=(local_window_size - 1, None) if local_window_size > 0 else None,
        lengths=lengths,
        offset=offset,
        scale=scale or None,
        softcap=softcap if softcap > 0 else None,
        sinks=sinks or (ops.full([], q.dtype.type(0)) if smooth_softmax == 1 else None),
    )
    results = [merge_heads(attend(steps)), k, v]
    if not qk_output:
        return results
    shown = ops.where(steps.visible(), steps.scores(), 0) if qk_output == 1 else steps.shares()
    return [*results, ops.cast(ops.slice_(shown, [0, most], axis=3), q.dtype)]


def _heads(
    q: Abstract, k: Abstract | None, v: Abstract | None, heads: int, shared: int
) -> list[Abstract]:
    rules.require(q.ndim == 3 and bool(k) == bool(v), "needs keys and values, apart or packed")
    if k is None or v is None:
        return ops.split(split_heads(q, heads + 2 * shared), [heads, shared, shared], 1)
    return [split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)]


def _given_ids(ids: Abstract, count: Dim, total: Dim) -> Abstract:
    """A first prompt counts on from the very first id, whatever the others are."""
    counted = _counting_from(ops.slice_(ops.reshape(ids, [-1]), [0, 1]), count)
    if count == total or sizes.differ(count, total):
        return counted if count == total else ids
    return ops.where(ops.equal(size_tensor(count), total), counted, ids)


def _without_padding(new: Abstract, counts: Abstract | None) -> Abstract:
    if counts is None:
        return new
    is_real = ops.less(ops.unsqueeze(positions(new.shape[2]), 1), ops.unsqueeze(counts, [1, 2, 3]))
    return ops.where(is_real, new, 0)
