"""Attention whose scores are hyperbolic distances."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_geometry import faithful as in_c
from eshkol_geometry.ball import MARGIN, Ball, pairwise_ratios
from eshkol_geometry.numerics import hyperbolic_length
from eshkol_geometry.space import as_floats, on_pairs
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import failures
from eshkol_lang.tensors.sizes import show_shape

_ADDITIVE_MASK = (
    "the mask of geodesic-attention cannot be negative: it is not added to the scores, "
    "but is 1 where a key is seen and 0 where it is hidden"
)


def geodesic_attention(
    queries: Array,
    keys: Array,
    values: Array,
    curvature: Any = -1.0,
    mask: Any = None,
    *,
    causal: bool = False,
    heads: int | None = None,
    scale: Any = 1.0,
    faithful: bool = False,
) -> Array:
    """Return `values` averaged by the softmax of `-scale` times each key's distance from a query.

    The three are `[… positions width]`; `heads` cuts the width into parts that attend separately.
    Queries and keys are projected into the ball. `mask` broadcasts to `[… queries keys]`, and is 0
    where a key is hidden. With `causal`, the last query sees the last key, and each earlier one a
    key fewer. A query that sees no key gives zeros. A negative entry of `mask` is an error;
    under `jax.jit`, the result is then NaN.
    """
    (queries, keys, values), dtype = as_floats(queries, keys, values)
    _check(queries, keys, values, mask, heads)
    scale, kept = jnp.asarray(scale, queries.dtype), None
    if mask is not None:
        kept = jnp.atleast_2d(jnp.asarray(mask))
        if kept.dtype != bool:
            is_valid = (kept >= 0).all()
            failures.require(is_valid, jnp.zeros((), int), "out-of-range", _ADDITIVE_MASK)
            scale, kept = jnp.where(is_valid, scale, jnp.nan), kept != 0
    if causal:
        count, length = queries.shape[-2], keys.shape[-2]
        earlier = jnp.arange(count)[:, None] + (length - count) >= jnp.arange(length)
        kept = earlier if kept is None else kept & earlier
    if heads is not None:
        queries, keys, values = (_apart(x, heads) for x in (queries, keys, values))
        kept = None if kept is None else kept[..., None, :, :]
    if faithful:
        projected = (in_c.project(x, curvature) for x in (queries, keys))
        distances = in_c.pairwise_distance(*projected, curvature)  # type: ignore[call-arg]
    else:
        distances = projected_distance(queries, keys, curvature)
    attended = _shares(-scale * distances, kept) @ values
    return (attended if heads is None else _together(attended)).astype(dtype)


def projected_distance(x: Array, y: Array, curvature: Any) -> Array:
    """Projecting and measuring at once, a point that is moved has exactly the margin's room."""
    return _projected_distance(Ball(curvature), x, y)


@on_pairs
def _projected_distance(ball: Ball, x: Array, y: Array) -> Array:
    margin = MARGIN[x.dtype.name]
    ratios = pairwise_ratios(ball.within(x, margin), ball.within(y, margin))
    return hyperbolic_length(ratios, -jnp.asarray(ball.curvature, x.dtype))


def _shares(scores: Array, kept: Array | None) -> Array:
    if kept is None:
        return jax.nn.softmax(scores)
    sees_any = kept.any(-1, keepdims=True)
    return jax.nn.softmax(jnp.where(kept | ~sees_any, scores, -jnp.inf)) * sees_any


def _apart(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def _together(x: Array) -> Array:
    return x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])


def _check(queries: Array, keys: Array, values: Array, mask: Any, heads: int | None) -> None:
    shapes = [x.shape for x in (queries, keys, values)]

    def refuse(objection: str, *more: tuple[int, ...]) -> EshkolError:
        given = ", ".join(map(show_shape, [*shapes, *more]))
        return EshkolError("shape-mismatch", f"geodesic-attention needs {objection}, got {given}")

    if min(map(len, shapes)) < 2 or keys.shape[-2] != values.shape[-2]:
        raise refuse("[… positions width] three times, with a value for each key")
    if queries.shape[-1] != keys.shape[-1]:
        raise refuse("queries and keys of one width")
    if heads is not None and (heads < 1 or any(shape[-1] % heads != 0 for shape in shapes)):
        raise refuse(f"widths that {heads} heads divide")
    try:
        batch = jnp.broadcast_shapes(*(shape[:-2] for shape in shapes))
        scores = (*batch, queries.shape[-2], keys.shape[-2])
        fits = mask is None or jnp.broadcast_shapes(scores, jnp.shape(mask)) == scores
    except ValueError:
        fits = False
    if not fits:
        raise refuse(
            "leading axes and a mask that broadcast", *([] if mask is None else [jnp.shape(mask)])
        )
