"""Euclidean space."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_geometry.gaps import squared_gaps
from eshkol_geometry.space import Space, on_pairs, operation


@jax.tree_util.register_pytree_node_class
class Euclidean(Space):
    """Flat space. To Adam each coordinate is a part of its own, as it usually is."""

    name = "Euclidean space"

    @operation
    def project(self, x: Array) -> Array:
        return x

    @operation
    def contains(self, x: Array) -> Array:
        return jnp.isfinite(x).all(-1)

    @operation
    def to_tangent(self, x: Array, v: Array) -> Array:
        return jnp.broadcast_arrays(x, v)[1]

    @operation
    def inner(self, x: Array, u: Array, v: Array) -> Array:
        return jnp.sum(self.to_tangent(x, u) * v, -1)

    @operation
    def squared_distance(self, x: Array, y: Array) -> Array:
        return jnp.sum(jnp.square(x - y), -1)

    @on_pairs
    def pairwise_squared_distance(self, x: Array, y: Array) -> Array:
        return squared_gaps(x, y)

    @operation
    def exp_map(self, x: Array, v: Array) -> Array:
        return x + v

    @operation
    def log_map(self, x: Array, y: Array) -> Array:
        return y - x

    @operation
    def transport(self, x: Array, y: Array, v: Array) -> Array:
        return jnp.broadcast_arrays(x, y, v)[2]

    @operation
    def squared_speed(self, x: Array, v: Array) -> Array:
        return jnp.square(self.to_tangent(x, v))

    def faithful_gradient(self, x: Array, gradient: Array) -> Array:
        return self.to_tangent(x, gradient)
