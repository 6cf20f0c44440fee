"""The Poincaré ball.

Each formula is written in a point's *room*, `1 - c |x|²`, and in differences of points. In that
form nothing cancels, for points that are near each other or near the boundary.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry import numerics
from eshkol_geometry.gaps import squared_gaps
from eshkol_geometry.numerics import (
    asinh_ratio,
    cosh,
    dot,
    hyperbolic_length,
    shortened,
    tanh_ratio,
)
from eshkol_geometry.space import (
    Space,
    as_floats,
    checked_curvature,
    on_pairs,
    operation,
    stored_type,
)
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.manifolds import stored_as

MARGIN = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-12, "float64": 2.0**-40}
"""The share of the radius by which a result stays inside.

There its room has 3 good digits or, in 16 bits, outlasts the rounding.
"""

_LONGEST_HALF_STEP = 40.0
"""The step crosses the ball in float64, and this one's `cosh` can be squared in float32."""

_C_LEAST_ROOM, _C_GREATEST_SCALE = 1e-7, 100.0


class Hyperbolic(Space):
    """A model of hyperbolic space that can give its points as ones of the ball."""

    @property
    def curvature(self) -> Any:
        return self.parameters[0]

    def _c(self, like: Array) -> Array:
        return -jnp.asarray(self.curvature, like.dtype)

    def _in_ball(self, x: Array) -> tuple[Array, Array]:
        """Return the point of the ball, and its room."""
        raise NotImplementedError

    def _ratio(self, x: Array, y: Array) -> Array:
        (x, x_room), (y, y_room) = self._in_ball(x), self._in_ball(y)
        return dot(x - y, x - y) / x_room / y_room

    def _ratios(self, x: Array, y: Array) -> Array:
        return pairwise_ratios(self._in_ball(x), self._in_ball(y))

    @operation
    def distance(self, x: Array, y: Array) -> Array:
        return hyperbolic_length(self._ratio(x, y), self._c(x))[..., 0]

    @on_pairs
    def pairwise_distance(self, x: Array, y: Array) -> Array:
        return hyperbolic_length(self._ratios(x, y), self._c(x))

    @operation
    def squared_distance(self, x: Array, y: Array) -> Array:
        return self._squared_length(self._ratio(x, y))[..., 0]

    @on_pairs
    def pairwise_squared_distance(self, x: Array, y: Array) -> Array:
        return self._squared_length(self._ratios(x, y))

    def _squared_length(self, ratio: Array) -> Array:
        return 4 * ratio * jnp.square(asinh_ratio(self._c(ratio) * ratio))

    def stiffness(self, squared_distance: Array) -> Array:
        return 1 / tanh_ratio(self._c(squared_distance) * squared_distance)


def pairwise_ratios(x: tuple[Array, Array], y: tuple[Array, Array]) -> Array:
    return squared_gaps(x[0], y[0]) * (1 / x[1]) * (1 / y[1]).mT


@jax.tree_util.register_pytree_node_class
class Ball(Hyperbolic):
    """The ball of radius `1 / √-curvature`. At the curvature 0 it is flat, with lengths doubled.

    A point on or beyond the boundary counts as the nearest one that is inside.
    """

    name = "the Poincaré ball"

    def __init__(self, curvature: Any = -1.0) -> None:
        self.parameters = (checked_curvature(self.name, curvature, "0 or less", lambda k: k <= 0),)

    def within(self, x: Array, margin: float) -> tuple[Array, Array]:
        """Return `x` brought inside by `margin`, and its room: a constant, if it had to move."""
        x, moved = shortened(x, self._c(x), 1 - margin)
        least = margin * (2 - margin)
        return x, jnp.where(moved, least, jnp.maximum(numerics.room(x, self._c(x)), least / 2))

    def _in_ball(self, x: Array) -> tuple[Array, Array]:
        return self.within(x, 2 * float(jnp.finfo(x.dtype).eps))

    @operation
    def project(self, x: Array) -> Array:
        return shortened(x, self._c(x), 1 - MARGIN[stored_type(x).name])[0]

    @operation
    def contains(self, x: Array) -> Array:
        return numerics.room(x, self._c(x))[..., 0] > 0

    @operation
    def is_saturated(self, x: Array) -> Array:
        stored = stored_type(x)
        return self._in_ball(x)[1][..., 0] < 2.1 * MARGIN[stored.name] + float(
            jnp.finfo(stored).eps
        )

    @operation
    def to_tangent(self, x: Array, v: Array) -> Array:
        return jnp.broadcast_arrays(x, v)[1]

    @operation
    def riemannian_gradient(self, x: Array, gradient: Array) -> Array:
        return gradient * jnp.square(self._in_ball(x)[1] / 2)

    @operation
    def faithful_gradient(self, x: Array, gradient: Array) -> Array:
        """The C multiplies by λ² where it should divide, and reads λ from the first point only."""
        factor = 2 / jnp.maximum(1 - numerics.first(dot(x, x)), _C_LEAST_ROOM)
        return gradient * jnp.minimum(factor * factor, _C_GREATEST_SCALE)

    @operation
    def inner(self, x: Array, u: Array, v: Array) -> Array:
        factor = 2 / self._in_ball(x)[1]
        return jnp.sum((factor * u) * (factor * v), -1)

    @operation
    def mobius_add(self, x: Array, y: Array) -> Array:
        """Return `x ⊕ y`: `y`, moved by the translation that takes the origin to `x`."""
        return self._added(self._in_ball(x), self._in_ball(y))

    def _added(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        (x, x_room), (y, y_room), c = first, second, self._c(first[0])
        # Across the ball `x + y` is mostly rounding, but the rooms give its part along `y - x`.
        span = c * dot(y - x, y - x)
        lost = (x_room - y_room - c * dot(x + y, y - x)) / jnp.maximum(span, 3)
        total = x + y + lax.stop_gradient(jnp.where(span > 3, lost, 0) * (y - x))
        spread = c * dot(total, total)
        return self.project((x_room * total + spread * x) / (x_room * y_room + spread))

    @operation
    def exp_map(self, x: Array, v: Array) -> Array:
        start = self._in_ball(x)
        return self._added(start, self._from_origin(v / start[1]))

    def _from_origin(self, v: Array) -> tuple[Array, Array]:
        """Return the point reached, and its room, which is right even if the point rounds to 1."""
        v, _ = shortened(v, self._c(v), _LONGEST_HALF_STEP)
        squared = self._c(v) * dot(v, v)
        ratio = tanh_ratio(squared)
        near, far = 1 - squared * jnp.square(ratio), jnp.square(1 / cosh(squared))
        return v * ratio, jnp.where(squared < 1, near, far)

    @operation
    def exp_map0(self, v: Array) -> Array:
        """Return `exp_map` from the origin."""
        return self.project(self._from_origin(v)[0])

    @operation
    def log_map(self, x: Array, y: Array) -> Array:
        (x, x_room), (y, y_room) = self._in_ball(x), self._in_ball(y)
        spread = self._c(x) * dot(y - x, y - x)
        heading = (x_room * (y - x) - spread * x) * lax.rsqrt(x_room * y_room + spread)
        return heading * jnp.sqrt(x_room / y_room) * asinh_ratio(spread / x_room / y_room)

    @operation
    def log_map0(self, y: Array) -> Array:
        """Return `log_map` from the origin."""
        y, room = self._in_ball(y)
        return y * lax.rsqrt(room) * asinh_ratio(self._c(y) * dot(y, y) / room)

    @operation
    def transport(self, x: Array, y: Array, v: Array) -> Array:
        start, end = self._in_ball(x), self._in_ball(y)
        return self.turn(start, end, v) * (end[1] / start[1])

    def turn(self, start: tuple[Array, Array], end: tuple[Array, Array], v: Array) -> Array:
        """Return `v` turned as transport turns it between two points, given with their rooms."""
        (x, x_room), (y, y_room), c = start, end, self._c(v)
        step = y - x
        spread = c * dot(step, step)
        scale = lax.rsqrt(x_room * y_room + spread)

        def across(w: Array) -> Array:
            return c * scale * (dot(step, w) * x - dot(x, w) * step)

        cosine = scale * (x_room + y_room + spread) / 2
        return v + 2 * (cosine * across(v) + across(across(v)))

    def mobius_matmul(self, x: Array, weight: Array) -> Array:
        """Return the point that `weight`, which is `[in out]`, maps `x` to."""
        (x, weight), dtype = as_floats(x, weight)
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
            given = f"{show_shape(x.shape)} and {show_shape(weight.shape)}"
            raise EshkolError(
                "shape-mismatch", f"mobius-matmul needs [… in] and [in out], got {given}"
            )
        with stored_as(dtype):
            return self.exp_map0(self.log_map0(x) @ weight).astype(dtype)

    def mobius_scale(self, factor: Any, x: Array) -> Array:
        """Return the point towards `x` that is `factor` times as far from the origin.

        `factor` broadcasts against the leading axes, so there is one for each point.
        """
        return self.exp_map0(jnp.expand_dims(jnp.asarray(factor), -1) * self.log_map0(x))
