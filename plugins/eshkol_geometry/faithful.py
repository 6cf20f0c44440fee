"""qLLM's formulas as its C code computes them, for a model that was trained with them."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.ball import Ball
from eshkol_geometry.gaps import squared_gaps
from eshkol_geometry.numerics import dot, hyperbolic_length, shortened
from eshkol_geometry.space import checked_curvature, on_pairs, operation
from eshkol_lang.errors import EshkolError

_LEAST_DENOMINATOR = 1e-7  # The C's own value is not published.
_DAMPED_FROM = 100


def _ball(curvature: Any) -> Ball:
    return Ball(checked_curvature("qLLM's ball", curvature, "negative", lambda k: k < 0))


def project(x: Array, curvature: Any) -> Array:
    """Return `x` kept inside the ball by a margin that grows with the dimension."""
    return _project(_ball(curvature), x)


@operation
def _project(ball: Ball, x: Array) -> Array:
    size = x.shape[-1]
    margin = 0.01 + 0.005 * math.sqrt(size) + 0.02 * (size >= 100) + 0.05 * (size >= 1000)
    if margin > 1 - 1e-9:
        message = f"qLLM's margin leaves the ball no radius in {size:,} dimensions"
        raise EshkolError("out-of-range", message, hint="use the exact form")
    return shortened(x, -jnp.asarray(ball.curvature, x.dtype), 1 - margin)[0]


def _damping(size: int) -> float:
    return 1 / (1 + 0.001 * math.log(size))


def _length(ball: Ball, ratio: Array) -> Array:
    """Return `2 acosh(1 + 2 ratio) / √-curvature`, which is twice the true distance at -1."""
    radius = lax.rsqrt(-jnp.asarray(ball.curvature, ratio.dtype))
    return 2 * radius * hyperbolic_length(ratio, jnp.ones((), ratio.dtype))


def distance(x: Array, y: Array, curvature: Any) -> Array:
    """Return the C's distance between two points, which takes them to lie in the unit ball."""
    return _distance(_ball(curvature), x, y)


@operation
def _distance(ball: Ball, x: Array, y: Array) -> Array:
    rooms = jnp.maximum((1 - dot(x, x)) * (1 - dot(y, y)), _LEAST_DENOMINATOR)
    damping = _damping(x.shape[-1]) if x.shape[-1] >= _DAMPED_FROM else 1
    return _length(ball, dot(x - y, x - y) / rooms * damping)[..., 0]


def pairwise_distance(queries: Array, keys: Array, curvature: Any) -> Array:
    """Return the distances by which the C's attention scores, which have other guards."""
    return _pairwise_distance(_ball(curvature), queries, keys)


@on_pairs
def _pairwise_distance(ball: Ball, x: Array, y: Array) -> Array:
    margin = 1e-6 + 1e-8 * math.sqrt(x.shape[-1])
    x_room, y_room = (1 - jnp.minimum(dot(p, p), (1 - margin) ** 2) for p in (x, y))
    rooms = jnp.maximum(x_room * y_room.mT, margin)
    return _length(ball, squared_gaps(x, y) / rooms * _damping(x.shape[-1]))
