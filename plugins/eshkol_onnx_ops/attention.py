"""Attention, rotary embedding and the cache of keys and values, as the standard has them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.attention import (
    attention,
    extend_cache,
    merge_heads,
    rotary,
    scores_shape,
    split_heads,
    write_cache,
)
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.attention_steps import Steps, positions
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes
from eshkol_onnx_ops.types import to_dtype


def attend(steps: Steps) -> Abstract:
    options = dict(vars(steps))
    return attention(*(options.pop(name) for name in ("queries", "keys", "values")), **options)


def in_heads(x: Abstract, heads: int | None) -> Abstract:
    """Return `[batch heads positions width]`, which `x` may be already."""
    rules.require(x.ndim in (3, 4), "needs tensors of rank 3 or 4")
    rules.require(x.ndim == 4 or heads, "needs its numbers of heads for tensors of rank 3")
    return x if x.ndim == 4 else split_heads(x, heads)


def appended(past: Abstract | None, new: Abstract) -> Abstract:
    return ops.concat([past, new], -2) if past else new


def _padded_mask(mask: Abstract, total: Dim) -> Abstract:
    """Hide the keys that a mask stops short of."""
    if mask.ndim == 0 or mask.shape[-1] == total:
        return mask
    widths = [*[(0, 0)] * (mask.ndim - 1), (0, sizes.maximum(0, total - mask.shape[-1]))]
    return ops.pad(mask, widths, None if mask.dtype == dtypes.BOOL else -math.inf)


@reads("Attention", fixed=(3,))
def _read_attention(
    q: Abstract,
    k: Abstract,
    v: Abstract,
    mask: Abstract | None = None,
    past_key: Abstract | None = None,
    past_value: Abstract | None = None,
    lengths: Abstract | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
    outputs: int,
) -> list[Abstract]:
    rules.require(bool(past_key) == bool(past_value), "needs both past keys and values, or neither")
    rules.require(not (past_key and lengths), "takes past keys or nonpad_kv_seqlen, but not both")
    rules.require(min(left_window_size, right_window_size) >= -1, "needs windows of -1 or more")
    rules.require(0 <= qk_matmul_output_mode <= 3, "needs a qk_matmul_output_mode from 0 to 3")
    keys = appended(past_key, in_heads(k, kv_num_heads))
    values = appended(past_value, in_heads(v, kv_num_heads))
    window = [None if side < 0 else side for side in (left_window_size, right_window_size)]
    steps = Steps(
        in_heads(q, q_num_heads),
        keys,
        ops.cast(values, q.dtype),
        causal=bool(is_causal),
        window=None if window == [None, None] else window,
        lengths=lengths,
        scale=scale,
        softcap=softcap if softcap > 0 else None,
    )
    if not lengths:
        steps = steps.starting_at(past_key.shape[-2] if past_key else 0)
    if mask:
        is_boolean = mask.dtype == dtypes.BOOL
        mask = mask if is_boolean else ops.cast(mask, q.dtype)
        mask = _padded_mask(mask, keys.shape[-2]) if opset >= 24 else mask
        steps = replace(steps, mask=mask) if is_boolean else replace(steps, bias=mask)
    precision = to_dtype(softmax_precision) if softmax_precision else None
    if precision in (q.dtype, dtypes.accumulator(q.dtype)):
        precision = None
    y = steps.result(precision) if precision else attend(steps)
    results = [merge_heads(y) if q.ndim == 3 else y, keys, values]
    if outputs < 4:
        return results
    shown = (steps.products, steps.capped, steps.scores, lambda: steps.shares(precision))
    return [*results, ops.cast(shown[qk_matmul_output_mode](), q.dtype)]


@writes(attention)
def _write_attention(out: Emitter, **arguments: Any) -> Any:
    steps = Steps(**arguments)
    q, k, v = steps.queries, steps.keys, steps.values
    fits = q.ndim == 4 and q.shape[0] == k.shape[0] and q.dtype != dtypes.F64
    is_plain = not steps.sinks and steps.fill is None and (steps.scale is None or steps.scale > 0)
    if out.opset < 23 or not (fits and is_plain):
        return steps.result(finite_bias=steps.bias is not None and out.is_finite(steps.bias))
    # Without past keys, the operator puts the first query at the first key.
    first = steps.offset.content if steps.offset else k.shape[2] - q.shape[2]
    is_causal = steps.causal and not steps.lengths and _is_zero(first)
    if is_causal and steps.window is None:
        steps = replace(steps, causal=False)
    mask = steps.visible()
    if steps.bias:
        # ONNX Runtime takes the least float for -inf, and so gives zeros for a row of nothing else.
        least = jnp.finfo(q.dtype).min
        bias = ops.where(ops.equal(steps.bias, least), np.nextafter(least, -least), steps.bias)
        mask = ops.where(mask, bias, -math.inf) if mask else bias
    given = {"scale": steps.scale, "softcap": steps.softcap, "is_causal": int(is_causal)}
    attributes: dict[str, Any] = {name: value for name, value in given.items() if value}
    # Runtimes do not broadcast a mask along the queries, and one that is short of keys is padded.
    return out.node(
        "Attention", q, k, v, mask and ops.expand(mask, scores_shape(q, k)[2:]), **attributes
    )


def _is_zero(position: Any) -> bool:
    return position is not None and getattr(position, "ndim", 0) == 0 and bool(position == 0)


@writes(split_heads)
def _write_split_heads(out: Emitter, x: Abstract, heads: int) -> Any:
    return ops.transpose(ops.reshape(x, [*x.shape[:-1], heads, x.shape[-1] // heads]), -3, -2)


@writes(merge_heads)
def _write_merge_heads(out: Emitter, x: Abstract) -> Any:
    *batch, heads, length, width = x.shape
    return ops.reshape(ops.transpose(x, -3, -2), [*batch, length, heads * width])


def looked_up(table: Abstract, ids: Abstract) -> Abstract:
    """Return the rows of a table of angles for `ids`, `[batch positions]`, to suit every head."""
    rules.require(table.ndim == 2 and ids.ndim == 2, "needs matrices as its caches and positions")
    return ops.gather(table, ops.unsqueeze(ids, 1))


def require_angles(x: Abstract, cos: Abstract, turned: int) -> None:
    """Object unless `cos` has an angle for each pair of the `turned` features: 0 stands for all."""
    too_many = sizes.is_natural(turned - x.shape[-1] - 1)
    rules.require(not too_many, f"cannot turn {turned} of {x.shape[-1]} features")
    rules.unify(turned or x.shape[-1], 2 * cos.shape[-1], "numbers of features and of cached pairs")


@reads("RotaryEmbedding", fixed=(1, 2))
def _read_rotary(
    x: Abstract,
    cos: Abstract,
    sin: Abstract,
    ids: Abstract | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Abstract:
    rules.require(ids or cos.ndim == 3, "needs position_ids, or caches of rank 3")
    cos, sin = (looked_up(table, ids) if ids else ops.unsqueeze(table, 1) for table in (cos, sin))
    heads = in_heads(x, num_heads)
    require_angles(heads, cos, rotary_embedding_dim)
    y = rotary(heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(y) if x.ndim == 3 else y


@writes(rotary)
def _write_rotary(
    out: Emitter, x: Abstract, cos: Abstract, sin: Abstract, interleaved: bool
) -> Any:
    width, angles = x.shape[-1], cos.shape[-1]
    count = angles // 2 if angles == width else angles
    is_fusable = x.ndim == 4 and cos.shape[-3:-2] in ((), (1,)) and x.dtype != dtypes.F64
    if out.opset >= 23 and is_fusable and angles != width and isinstance(count, int):
        shape = [x.shape[0], 1, x.shape[2], count]
        tables = (ops.squeeze(ops.expand(table, shape), 1) for table in (cos, sin))
        turned = 0 if 2 * count == width else 2 * count
        settings = {"interleaved": int(interleaved), "rotary_embedding_dim": turned}
        return out.node("RotaryEmbedding", x, *tables, **settings)
    if 2 * count != width:
        turned, rest = (ops.slice_(x, at, axis=-1) for at in ([0, 2 * count], [2 * count, None]))
        return ops.concat([rotary(turned, cos, sin, interleaved=interleaved), rest], -1)
    wide, cos, sin = (ops.cast(y, dtypes.accumulator(x.dtype)) for y in (x, cos, sin))
    if not interleaved:
        cos, sin = (t if angles == width else ops.concat([t, t], -1) for t in (cos, sin))
        a, b = ops.split(wide, 2, -1)
        across = ops.concat([ops.negate(b), a], -1)
        return ops.cast(ops.add(ops.multiply(wide, cos), ops.multiply(across, sin)), x.dtype)

    def woven(first: Abstract, second: Abstract) -> Abstract:
        return ops.reshape(ops.stack([first, second], -1), x.shape)

    a, b = (ops.slice_(wide, [start, None, 2], axis=-1) for start in (0, 1))
    if angles == width:
        y = ops.add(ops.multiply(wide, cos), ops.multiply(woven(ops.negate(b), a), sin))
    else:
        first = ops.subtract(ops.multiply(a, cos), ops.multiply(b, sin))
        y = woven(first, ops.add(ops.multiply(b, cos), ops.multiply(a, sin)))
    return ops.cast(y, x.dtype)


@reads("TensorScatter")
def _read_tensor_scatter(
    cache: Abstract, update: Abstract, at: Abstract | None = None, *, axis: int, mode: str
) -> Abstract:
    if mode not in ("linear", "circular"):
        raise Unsupported(f"mode = {mode}")
    return write_cache(cache, update, at or 0, axis=axis, circular=mode == "circular")


@writes(write_cache)
def _write_cache(
    out: Emitter, cache: Abstract, update: Abstract, at: Abstract, axis: int, circular: bool
) -> Any:
    starts, axis = ops.expand(ops.cast(at, dtypes.I64), cache.shape[:1]), axis % cache.ndim
    if out.opset >= 24:
        mode = "circular" if circular else "linear"
        return out.node("TensorScatter", cache, update, starts, axis=axis, mode=mode)
    places = ops.add(ops.unsqueeze(starts, 1), positions(update.shape[axis]))
    places = ops.modulo(places, cache.shape[axis]) if circular else places
    others = [each for each in range(1, cache.ndim) if each != axis]
    everywhere = ops.expand(ops.unsqueeze(places, others), update.shape)
    return out.node("ScatterElements", cache, everywhere, update, axis=axis)


@writes(extend_cache)
def _write_extension(
    out: Emitter, cache: Abstract, update: Abstract, at: Abstract, size: Dim
) -> Any:
    ends = ops.reshape(ops.cast(at, dtypes.I64), [-1, *[1] * (cache.ndim - 1)])
    room = [*[(0, 0)] * (cache.ndim - 2), (0, size - cache.shape[-2]), (0, 0)]
    is_kept = ops.less(ops.unsqueeze(positions(size), 1), ends)
    return write_cache(ops.where(is_kept, ops.pad(cache, room), 0), update, at)
