"""The Lorentz model of hyperbolic space.

Minkowski's product of large coordinates cancels, so it is avoided. A point is known by its space
coordinates alone, lengths are measured in the ball, and tangents are measured at the origin.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.ball import MARGIN, Ball, Hyperbolic
from eshkol_geometry.numerics import asinh_ratio, cosh, dot, shortened, sinh_ratio
from eshkol_geometry.space import checked_curvature, operation, tolerance

_LONGEST_STEP = {"float32": 20.0, "float64": 64.0}
"""It crosses all that `project` allows, and its `cosh` can still be squared."""


@jax.tree_util.register_pytree_node_class
class Lorentz(Hyperbolic):
    """The upper sheet of `-t² + |x|² = 1 / curvature`, with the time `t` as first coordinate."""

    name = "the Lorentz model"
    least_size = 2

    def __init__(self, curvature: Any = -1.0) -> None:
        self.parameters = (checked_curvature(self.name, curvature, "negative", lambda k: k < 0),)

    def _space(self, x: Array) -> tuple[Array, Array]:
        """Return the space coordinates, no further out than the ball's, and `√c` times the time."""
        space, _ = shortened(x[..., 1:], self._c(x), 1 / MARGIN[x.dtype.name])
        return space, jnp.sqrt(1 + self._c(x) * dot(space, space))

    def _in_ball(self, x: Array) -> tuple[Array, Array]:
        space, time = self._space(x)
        return space / (1 + time), 2 / (1 + time)

    def _ratio(self, x: Array, y: Array) -> Array:
        """Near points are subtracted here, since far out the ball would round their gap away."""
        (a, a_time), (b, b_time), c = self._space(x), self._space(y), self._c(x)
        times = a_time + b_time
        gap = (a - b) * (2 + times) - (a + b) * (c * dot(a - b, a + b) / times)
        is_near = 4 * c * dot(a - b, a - b) < jnp.square(jnp.minimum(a_time, b_time))
        near = dot(gap, gap) / (16 * (1 + a_time) * (1 + b_time))
        return jnp.where(is_near, near, super()._ratio(x, y))

    def _tangent(self, x: Array, space_part: Array) -> Array:
        space, time = self._space(x)
        time_part = jnp.sqrt(self._c(x)) * dot(space, space_part) / time
        return _joined(time_part, space_part)

    def _at_origin(self, x: Array, v: Array) -> Array:
        """Return the space part of the tangent `v`, transported to the origin."""
        space, time = self._space(x)
        return v[..., 1:] - self._c(x) * dot(space, v[..., 1:]) / (time * (1 + time)) * space

    @operation
    def project(self, x: Array) -> Array:
        space, time = self._space(x)
        return _joined(time * lax.rsqrt(self._c(x)), space)

    @operation
    def contains(self, x: Array) -> Array:
        time = jnp.sqrt(1 / self._c(x) + dot(x[..., 1:], x[..., 1:]))[..., 0]
        return jnp.abs(x[..., 0] - time) <= tolerance(x) * time

    @operation
    def is_saturated(self, x: Array) -> Array:
        return self._space(x)[1][..., 0] > 0.99 / MARGIN[x.dtype.name]

    @operation
    def to_tangent(self, x: Array, v: Array) -> Array:
        x = self.project(x)
        product = dot(x[..., 1:], v[..., 1:]) - x[..., :1] * v[..., :1]
        return self._tangent(x, v[..., 1:] + self._c(x) * product * x[..., 1:])

    @operation
    def riemannian_gradient(self, x: Array, gradient: Array) -> Array:
        return self.to_tangent(x, _joined(-gradient[..., :1], gradient[..., 1:]))

    @operation
    def inner(self, x: Array, u: Array, v: Array) -> Array:
        return jnp.sum(self._at_origin(x, u) * self._at_origin(x, v), -1)

    @operation
    def exp_map(self, x: Array, v: Array) -> Array:
        longest, c = _LONGEST_STEP[x.dtype.name], self._c(x)
        direction, _ = shortened(self._at_origin(x, v), c, longest)
        squared, (space, time) = c * dot(direction, direction), self._space(x)
        velocity = direction + c * dot(space, direction) / (1 + time) * space
        return self.project(_joined(time, cosh(squared) * space + sinh_ratio(squared) * velocity))

    @operation
    def log_map(self, x: Array, y: Array) -> Array:
        spread, (start, _), (end, _) = (
            self._c(x) * self._ratio(x, y),
            self._space(x),
            self._space(y),
        )
        length = asinh_ratio(spread) * lax.rsqrt(1 + spread)
        return self._tangent(x, (end - start - 2 * spread * start) * length)

    @operation
    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """In the ball it is a turn, and the directions there are those at the origin here."""
        turned = self._ball().turn(self._in_ball(x), self._in_ball(y), self._at_origin(x, v))
        space, time = self._space(y)
        return self._tangent(y, turned + self._c(x) * dot(space, turned) / (1 + time) * space)

    def _ball(self) -> Ball:
        return Ball.tree_unflatten(None, self.parameters)

    @operation
    def to_ball(self, x: Array) -> Array:
        """Return the same point in the ball of this curvature, which has one coordinate fewer."""
        return self._ball().project(self._in_ball(x)[0])

    def from_ball(self, x: Array) -> Array:
        """Return the same point here, with one coordinate more."""
        return _from_ball(self._ball(), x)


@operation
def _from_ball(ball: Ball, x: Array) -> Array:
    x, room = ball.within(x, MARGIN[x.dtype.name])
    return _joined((2 / room - 1) * lax.rsqrt(ball._c(x)), 2 * x / room)


def _joined(time: Array, space: Array) -> Array:
    batch = jnp.broadcast_shapes(time.shape[:-1], space.shape[:-1])
    return jnp.concatenate([jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in (time, space)], -1)
