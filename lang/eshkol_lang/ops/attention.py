"""Attention, and what goes with it in a transformer: the module `eshkol/attention`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import fused_attention
from eshkol_lang.ops.caches import extend_cache as extend_cache
from eshkol_lang.ops.caches import write_cache as write_cache
from eshkol_lang.ops.cells import checked_lengths
from eshkol_lang.ops.linear_attention import linear_attention as linear_attention
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Mask
from eshkol_lang.tensors.sizes import Shape

_MODULE = "eshkol/attention"

ABSORBING = -1e30
"""Adding any ordinary score to a float this low, or lower, gives that float."""


def _split(x: Abstract, heads: int) -> TensorType:
    rules.require(x.ndim >= 2, "needs a tensor [… positions width]")
    *batch, positions, width = x.shape
    divides = heads > 0 and not sizes.differ(width % heads, 0)
    rules.require(divides, f"cannot share a width of {width} among {heads} heads")
    return TensorType(x.dtype, (*batch, heads, positions, width // heads))


@op("split-heads", rule=_split, domain="anything", module=_MODULE)
def split_heads(x: Array, heads: int, /) -> Array:
    """`x`, `[… positions heads*width]`, as `[… heads positions width]`."""
    return jnp.swapaxes(x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads), -2, -3)


def _merged(x: Abstract) -> TensorType:
    rules.require(x.ndim >= 3, "needs a tensor [… heads positions width]")
    *batch, heads, positions, width = x.shape
    return TensorType(x.dtype, (*batch, positions, heads * width))


@op("merge-heads", rule=_merged, domain="anything", module=_MODULE)
def merge_heads(x: Array, /) -> Array:
    """`x`, `[… heads positions width]`, as `[… positions heads*width]`."""
    *batch, heads, positions, width = x.shape
    return jnp.swapaxes(x, -2, -3).reshape(*batch, positions, heads * width)


def _rotated(x: Abstract, cos: Abstract, sin: Abstract, interleaved: bool) -> TensorType:
    rules.require(x.ndim and cos.ndim, "needs tensors of rank 1 or more")
    *rest, angles = rules.same_shape([cos, sin])
    is_full = angles == x.shape[-1] and not sizes.differ(angles % 2, 0)
    too_many = sizes.is_natural(2 * angles - x.shape[-1] - 1)
    rules.require(
        is_full or not too_many, f"cannot turn a width of {x.shape[-1]} by {angles} angles"
    )
    rules.stretches_to(Abstract(x.dtype, tuple(rest)), x.shape[:-1], "angles")
    return type_of(x)


@op("rotary", rule=_rotated, module=_MODULE)
def rotary(x: Array, cos: Array, sin: Array, /, *, interleaved: bool = False) -> Array:
    """`x` with pairs of features turned by the angles whose `cos` and `sin` are given.

    With `n` angles on their last axis, feature `i` pairs with `i + n`, or with its neighbour if
    `interleaved`, and those from `2n` on pass unchanged. `cos` and `sin` may instead be as wide as
    `x`, with each angle at both features of its pair. Their other axes broadcast to those of `x`.
    """
    is_full = cos.shape[-1] == x.shape[-1]
    count = cos.shape[-1] // 2 if is_full else cos.shape[-1]

    def pairs(y: Array) -> tuple[Array, Array]:
        y = y[..., : 2 * count].astype(dtypes.accumulator(x.dtype))
        return (y[..., 0::2], y[..., 1::2]) if interleaved else (y[..., :count], y[..., count:])

    (a, b), cosines, sines = pairs(x), *(pairs(y) if is_full else (y, y) for y in (cos, sin))
    turned = [a * cosines[0] - b * sines[0], b * cosines[1] + a * sines[1]]
    joined = jnp.stack(turned, -1 if interleaved else -2).reshape(*x.shape[:-1], 2 * count)
    return jnp.concatenate([joined.astype(x.dtype), x[..., 2 * count :]], -1)


def scores_shape(queries: Abstract, keys: Abstract) -> Shape:
    """Return `[… heads queries keys]`."""
    rules.require(queries.ndim == keys.ndim >= 2, "needs queries and keys of one rank, 2 or more")
    rules.unify(queries.shape[-1], keys.shape[-1], "widths of queries and keys")
    if queries.ndim > 2 and queries.shape[-3] != keys.shape[-3]:
        heads, shared = queries.shape[-3], keys.shape[-3]
        divides = shared != 0 and not sizes.differ(heads % shared, 0)
        rules.require(divides, f"cannot share {shared} heads of keys among {heads} of queries")
    batch = rules.broadcast(queries.shape[:-3], keys.shape[:-3])
    return (*batch, *queries.shape[-3:-1], keys.shape[-2])


def _attended(
    queries: Abstract,
    keys: Abstract,
    values: Abstract,
    window: Sequence[int | None] | None,
    softcap: float | None,
    **others: Any,
) -> TensorType:
    scores = scores_shape(queries, keys)
    rules.same_shape([keys, values], except_at=keys.ndim - 1)
    for name, shape in {
        "mask": scores,
        "bias": scores,
        "lengths": scores[:-3],
        "offset": scores[:-3],
        "sinks": scores[:-2],
    }.items():
        rules.stretches_to(others[name], shape, name)
    is_window = window is None or (len(window) == 2 and all((side or 0) >= 0 for side in window))
    rules.require(is_window, "needs a window [before after], each 0 or more, or #f")
    rules.require(softcap is None or softcap > 0, "needs a softcap above 0")
    return TensorType(queries.dtype, (*scores[:-1], values.shape[-1]))


def _grouped_product(a: Array, b: Array, dtype: dtypes.DType) -> Array:
    """Multiply each head of `a` by the head of `b` that its group shares, without copying that."""
    if a.ndim < 3 or a.shape[-3] == b.shape[-3]:
        return jnp.matmul(a, b, preferred_element_type=dtype)
    (*batch, heads, rows, width), shared = a.shape, b.shape[-3]
    stacked = a.reshape(*batch, shared, heads // shared * rows, width)
    product = jnp.matmul(stacked, b, preferred_element_type=dtype)
    return product.reshape(*product.shape[:-3], heads, rows, b.shape[-1])


def _for_each_example(counts: Array) -> Array:
    return counts.astype(int).reshape(*counts.shape, 1, 1, 1) if counts.ndim else counts.astype(int)


def _averaged(values: Array, scores: Array, sinks: Array | None) -> Array:
    """A row that is all -inf gives zeros, and so does its gradient.

    Dividing last spares both passes a tensor of the scores' size.
    """
    top = jnp.max(scores, -1, keepdims=True, initial=-jnp.inf)
    top = lax.stop_gradient(top if sinks is None else jnp.maximum(top, sinks[..., None, None]))
    top = jnp.where(top == -jnp.inf, 0, top)
    shares = jnp.exp(scores - top)
    total = shares.sum(-1, keepdims=True)
    total += 0 if sinks is None else jnp.exp(sinks[..., None, None] - top)
    # So that the sum cannot overflow. The sizes of an export may be symbols.
    unit = 0.5 ** count.bit_length() if isinstance(count := scores.shape[-1], int) else 1
    summed = _grouped_product(shares, values.astype(scores.dtype) * unit, scores.dtype)
    return summed / jnp.where(total == 0, 1, total * unit)


@op("attention", rule=_attended, module=_MODULE)
def attention(
    queries: Array,
    keys: Array,
    values: Array,
    /,
    *,
    mask: Mask | None = None,
    bias: Array | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    lengths: Index | None = None,
    offset: Index | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    fill: float | None = None,
) -> Array:
    """The `values` averaged by how well their `keys` match each of the `queries`.

    Each is `[… heads positions width]`. Keys and values may have fewer heads, each of which then
    serves a run of the queries' heads. A score is a dot product times `scale`, `1/sqrt(width)`
    unless given; squashed by `tanh` to within `softcap`; plus `bias`. `sinks` holds for each head a
    score that takes a share of the softmax and has no value.

    `mask` and `bias` broadcast to `[… heads queries keys]`. A key is hidden where `mask` is false,
    from its example's entry in `lengths` on, after the query if `causal`, or outside the `window`
    of `[before after]` positions around the query, in which `#f` leaves a side open. The first
    query stands at the key `offset`; by default the last query stands at the last key, or the last
    within `lengths`. A query that sees no key gives zeros. With `fill`, a hidden key has that score
    instead of none, so that such a query takes the mean of all the values.
    """
    wide, count, total = dtypes.accumulator(queries.dtype), queries.shape[-2], keys.shape[-2]
    end = total if lengths is None else _for_each_example(checked_lengths(lengths, total))
    first = end - count if offset is None else _for_each_example(offset)
    ahead = jnp.arange(total) - (jnp.arange(count)[:, None] + first)
    before, after = window or (None, None)
    after = 0 if causal else after
    masks = [
        mask,
        None if lengths is None else jnp.arange(total) < end,
        None if before is None else ahead >= -before,
        None if after is None else ahead <= after,
    ]
    given = [each for each in masks if each is not None]
    seen = reduce(jnp.logical_and, given) if given else None
    is_plain = all(x is None for x in (bias, softcap, sinks)) and (
        fill is None or fill <= ABSORBING
    )
    if is_plain and fused_attention.is_available(queries):
        blind = int(fill is not None and fill > -jnp.inf)
        if (fused := fused_attention.attend(queries, keys, values, seen, scale, blind)) is not None:
            return fused
    scores = _grouped_product(queries, jnp.swapaxes(keys, -1, -2), wide)
    scores *= jnp.asarray(queries.shape[-1], wide) ** -0.5 if scale is None else scale
    scores = scores if softcap is None else softcap * jnp.tanh(scores / softcap)
    scores = scores if bias is None else scores + bias
    scores = scores if seen is None else jnp.where(seen, scores, -jnp.inf if fill is None else fill)
    return _averaged(values, scores, sinks).astype(values.dtype)
