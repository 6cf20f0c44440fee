"""The Stiefel manifold: what an optimizer needs of it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from eshkol_geometry.space import Space, is_exporting, operation, tolerance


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
        """It is the Q of the QR factors whose R has a positive diagonal.

        A column that depends on those before it gives some direction that they leave free.
        """
        return _gram_schmidt(x) if is_exporting() else _householder(x)

    @operation
    def contains(self, x: Array) -> Array:
        error = jnp.abs(x.mT @ x - jnp.eye(x.shape[-1], dtype=x.dtype))
        return (error <= tolerance(x)).all((-2, -1))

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


def _factors(x: Array) -> tuple[Array, Array]:
    """Return Q, and the diagonal of R as a row."""
    q, r = jnp.linalg.qr(x)
    diagonal = jnp.diagonal(r, 0, -2, -1)[..., None, :]
    return jnp.where(diagonal < 0, -q, q), jnp.abs(diagonal)


def _is_dependent(remainder: Array, x: Array) -> Array:
    """Return whether the length that the earlier columns leave of each is only rounding."""
    rounding = 4 * x.shape[-2] ** 0.5 * float(jnp.finfo(x.dtype).eps)
    return remainder <= rounding * jnp.max(jnp.abs(x), -2, keepdims=True)


@jax.custom_jvp
def _householder(x: Array) -> Array:
    return _factors(x)[0]


@_householder.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A dependent column has no slope. Its column of Q, as a constant, gives the same Q."""
    q, remainder = _factors(lax.stop_gradient(*primals))
    is_dependent = _is_dependent(remainder, *primals)
    return jax.jvp(lambda x: _factors(jnp.where(is_dependent, q, x))[0], primals, tangents)


def _gram_schmidt(x: Array) -> Array:
    """Return the same Q from products alone. A second pass takes out what rounding left."""
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), -2, keepdims=True))
    found = jnp.zeros_like(x[..., :1])
    for column in jnp.split(x / jnp.where(largest > 0, largest, 1), x.shape[-1], -1):
        freest = jnp.argmin(jnp.sum(jnp.square(found), -1, keepdims=True), -2, keepdims=True)
        both = jnp.concatenate([column, jnp.arange(x.shape[-2])[:, None] == freest], -1)
        for _ in range(2):
            both = both - found @ (found.mT @ both)
        own, spare = jnp.split(both, 2, -1)
        column = jnp.where(_is_dependent(jnp.sqrt(own.mT @ own), column), spare, own)
        found = jnp.concatenate([found, column * lax.rsqrt(column.mT @ column)], -1)
    return found[..., 1:]
