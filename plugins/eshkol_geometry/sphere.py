"""The sphere.

An angle is taken from the shorter of two chords: that to the point, or that to its antipode. The
usual `acos(x·y)` has an infinite slope at both ends.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.gaps import squared_gaps
from eshkol_geometry.numerics import asin_ratio, cos, dot, first, root, sin_ratio
from eshkol_geometry.space import Space, checked_curvature, on_pairs, operation, tolerance


@jax.tree_util.register_pytree_node_class
class Sphere(Space):
    """The points at the distance `1 / √curvature` from the origin.

    Every geodesic joins two antipodes, so `log_map` and `transport` choose one, the same for both.
    """

    name = "the sphere"
    least_size = 2

    def __init__(self, curvature: Any = 1.0) -> None:
        self.parameters = (checked_curvature(self.name, curvature, "positive", lambda k: k > 0),)

    @property
    def curvature(self) -> Any:
        return self.parameters[0]

    def _k(self, like: Array) -> Array:
        return jnp.asarray(self.curvature, like.dtype)

    @operation
    def project(self, x: Array) -> Array:
        """The origin goes to the first axis."""
        largest = lax.stop_gradient(jnp.max(jnp.abs(x), -1, keepdims=True))
        is_origin = largest < jnp.sqrt(jnp.finfo(x.dtype).tiny)
        x = jnp.where(is_origin, jnp.arange(x.shape[-1]) == 0, x / jnp.where(is_origin, 1, largest))
        return x * lax.rsqrt(self._k(x) * dot(x, x))

    @operation
    def contains(self, x: Array) -> Array:
        return jnp.abs(self._k(x) * dot(x, x)[..., 0] - 1) <= tolerance(x)

    @operation
    def to_tangent(self, x: Array, v: Array) -> Array:
        return v - self._k(x) * dot(x, v) * x

    @operation
    def faithful_gradient(self, x: Array, gradient: Array) -> Array:
        """The C reads the product from the first point only."""
        return gradient - first(dot(gradient, x)) * x

    @operation
    def inner(self, x: Array, u: Array, v: Array) -> Array:
        return jnp.sum(jnp.broadcast_arrays(x, u)[1] * v, -1)

    def _squared_length(self, apart: Array, opposite: Array) -> Array:
        """Take the squared chords to a point and to its antipode."""
        k, is_near = self._k(apart), apart <= opposite
        shorter = jnp.where(is_near, apart, opposite)
        stretch = asin_ratio(jnp.minimum(k * shorter / 4, 0.75))  # Beyond 1/2 only off the sphere.
        beyond = math.pi * lax.rsqrt(k) - root(jnp.where(is_near, 1, shorter)) * stretch
        return jnp.where(is_near, shorter * jnp.square(stretch), jnp.square(beyond))

    @operation
    def squared_distance(self, x: Array, y: Array) -> Array:
        return self._squared_length(dot(x - y, x - y), dot(x + y, x + y))[..., 0]

    @on_pairs
    def pairwise_squared_distance(self, x: Array, y: Array) -> Array:
        return self._squared_length(squared_gaps(x, y), squared_gaps(x, -y))

    @operation
    def exp_map(self, x: Array, v: Array) -> Array:
        squared = self._k(x) * dot(v, v)
        return self.project(cos(squared) * x + sin_ratio(squared) * v)

    def _heading(self, x: Array, chord: Array) -> Array:
        """Return the unit tangent at `x` along `chord`, or any if that part is only rounding."""

        def across(v: Array) -> Array:  # Unlike `to_tangent`, it allows for a rounded radius.
            return v - dot(x, v) / jnp.maximum(dot(x, x), 0.5 / self._k(x)) * x

        heading = across(chord)
        is_lost = self._k(x) * dot(heading, heading) < (4 * jnp.finfo(x.dtype).eps) ** 2
        flattest = jnp.arange(x.shape[-1]) == jnp.argmin(jnp.abs(x), -1, keepdims=True)
        heading = jnp.where(is_lost, across(flattest.astype(x.dtype)), heading)
        return heading * lax.rsqrt(dot(heading, heading))

    @operation
    def log_map(self, x: Array, y: Array) -> Array:
        apart, opposite = dot(x - y, x - y), dot(x + y, x + y)
        is_near, squared = apart <= opposite, self._squared_length(apart, opposite)
        angle_squared = jnp.where(is_near, self._k(x) * squared, 0)
        near = self.to_tangent(x, y - x) / sin_ratio(angle_squared)
        heading = self._heading(x, jnp.where(is_near, 0, x + y))
        return jnp.where(is_near, near, heading * root(squared))

    @operation
    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """It is the reflection that swaps `x` and `-y`.

        Near antipodes the radial part of `x + y` is mostly rounding, so it is found from the rest.
        """
        cosine = self._k(x) * dot(x, y)
        heading = self._heading(x, jnp.where(cosine < 0, x + y, 0))
        rise = self._k(x) * dot(heading, x + y) / (1 + jnp.abs(cosine))
        mirror = jnp.where(cosine < 0, heading + rise * x, x + y)
        mirror *= lax.rsqrt(dot(mirror, mirror))
        return self.to_tangent(y, v - 2 * dot(mirror, v) * mirror)
