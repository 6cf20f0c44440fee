"""Attention without a softmax, which keeps a matrix for each head in place of a cache."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops.cells import require_shape
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand


def _recalled(
    queries: Abstract,
    keys: Abstract,
    values: Abstract,
    state: Abstract | None,
    history: bool,
    **others: Any,
) -> list[TensorType]:
    rules.require(queries.ndim == keys.ndim == 4, "needs tensors [batch heads positions width]")
    batch, shared, time, _ = rules.same_shape([keys, values], except_at=3)
    heads, memory = queries.shape[1], (keys.shape[3], values.shape[3])
    divides = shared != 0 and not sizes.differ(heads % shared, 0)
    rules.require(divides, f"cannot share {shared} heads of keys among {heads} of queries")
    require_shape(queries, (batch, heads, time, memory[0]), "queries")
    require_shape(state, (batch, shared, *memory), "state")
    rules.require(state is None or dtypes.is_float(state.dtype), "needs floats as its state")
    rules.stretches_to(others["decay"], keys.shape, "decay")
    rules.stretches_to(others["rate"], (batch, shared, time, 1), "rate")
    dtype = queries.dtype if state is None else state.dtype
    return [
        TensorType(queries.dtype, (batch, heads, time, memory[1])),
        TensorType(dtype, (batch, shared, *memory)),
        *[TensorType(dtype, (batch, time, shared, *memory))] * history,
    ]


@op("linear-attention", rule=_recalled, module="eshkol/attention")
def linear_attention(
    queries: Array,
    keys: Array,
    values: Array,
    /,
    *,
    state: Operand | None = None,
    decay: Array | None = None,
    rate: Array | None = None,
    scale: float | None = None,
    history: bool = False,
) -> list[Array]:
    """A list of what each query reads from a running sum of keys times values, and the final sum.

    The tensors, their heads and `scale` are as in `attention`, with one batch axis. The sum is
    `[batch heads key-width value-width]`, and starts at `state` or 0. At each position it is first
    multiplied by `exp(decay)`, which broadcasts to the keys. With a `rate`, `[batch heads positions
    1]`, it gains only that share of the value that it does not yet recall: the delta rule. With
    `history`, the list ends in the sum at every position, `[batch positions heads …]`.
    """
    wide, (batch, shared, time, width) = dtypes.accumulator(queries.dtype), keys.shape
    dtype = queries.dtype if state is None else state.dtype

    def by_time(x: Array | None, shape: tuple[int, ...]) -> Array | None:
        return x if x is None else jnp.moveaxis(jnp.broadcast_to(x.astype(wide), shape), -2, 0)

    def turn(memory: Array, now: tuple[Any, ...]) -> tuple[Array, Any]:
        query, key, value, fading, share = now
        memory = memory if fading is None else memory * jnp.exp(fading)[..., None]
        if share is not None:
            value = share * (value - jnp.einsum("bhk,bhkv->bhv", key, memory))
        memory += key[..., None] * value[..., None, :]
        return memory, (query @ memory, memory if history else None)

    grouped = queries.reshape(batch, shared, queries.shape[1] // shared, time, width)
    inputs = (
        *(by_time(x, x.shape) for x in (grouped, keys, values)),
        by_time(decay, keys.shape),
        by_time(rate, (batch, shared, time, 1)),
    )
    start = jnp.zeros((batch, shared, width, values.shape[3])) if state is None else state
    final, (read, states) = lax.scan(turn, start.astype(wide), inputs)
    read *= jnp.asarray(width, wide) ** -0.5 if scale is None else scale
    y = jnp.moveaxis(read, 0, -2).reshape(*queries.shape[:3], values.shape[3])
    past = [] if states is None else [jnp.moveaxis(states, 0, 1).astype(dtype)]
    return [y.astype(queries.dtype), final.astype(dtype), *past]
