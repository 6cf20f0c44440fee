"""The Stiefel manifold: what an optimizer needs of it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.space import Space, is_exporting, operation


@jax.tree_util.register_pytree_node_class
class Stiefel(Space):
    """Matrices `[n p]` with orthonormal columns, and the inner product of their entries.

    Its geodesics have no closed form, so it has no distance, exp, log or parallel transport.
    """

    name = "the Stiefel manifold"
    point_rank = 2

    def objection_to(self, point: tuple[int, ...]) -> str | None:
        is_fixed = all(isinstance(size, int) for size in point)
        return None if is_fixed and point[0] >= point[1] > 0 else "no more columns than rows"

    def distance(self, x: Array, y: Array) -> Array:
        return self._lacks("distance")

    @operation
    def project(self, x: Array) -> Array:
        """It is the Q of the QR factors whose R has a positive diagonal."""
        if is_exporting():
            return _gram_schmidt(x)
        q, r = jnp.linalg.qr(x)
        return jnp.where(jnp.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q)

    @operation
    def contains(self, x: Array) -> Array:
        return (jnp.abs(x.mT @ x - jnp.eye(x.shape[-1], dtype=x.dtype)) <= 1e-4).all((-2, -1))

    @operation
    def to_tangent(self, x: Array, v: Array) -> Array:
        overlap = x.mT @ v
        return v - x @ (overlap + overlap.mT) / 2

    @operation
    def inner(self, x: Array, u: Array, v: Array) -> Array:
        return jnp.sum(jnp.broadcast_arrays(x, u)[1] * v, (-2, -1))

    def advance(self, x: Array, v: Array, carried: Array) -> tuple[Array, Array]:
        y = self.retract(x, v)
        return y, self.to_tangent(y, carried)


def _gram_schmidt(x: Array) -> Array:
    """Return the same Q from products alone. A second pass takes out what rounding left."""
    found = x[..., :0]
    for column in jnp.split(x, x.shape[-1], -1):
        for _ in range(2 if found.shape[-1] else 0):
            column = column - found @ (found.mT @ column)
        column = column * lax.rsqrt(column.mT @ column)
        found = jnp.concatenate([found, column], -1) if found.shape[-1] else column
    return found
