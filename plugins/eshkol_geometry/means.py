"""The Fréchet mean."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_geometry.space import Space, as_floats, tracing_key
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import failures
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.manifolds import stored_as

ITERATIONS = 64


def frechet_mean(
    space: Space, points: Array, weights: Any = None, *, iterations: int = ITERATIONS
) -> Array:
    """Return the point with the least weighted sum of squared distances to `points`, `[… n d]`.

    `weights` is `[… n]`. On a sphere the mean is unique only if the points lie in one hemisphere.
    It is an error if `iterations` steps do not reach it; under `jax.jit`, the result is then NaN.
    """
    (points,), dtype = as_floats(points)
    space.check_shapes("frechet-mean", [points.shape], pairs=True)
    weights = jnp.asarray(jnp.ones(points.shape[-2]) if weights is None else weights, points.dtype)
    if weights.shape[-1:] != points.shape[-2:-1] or points.shape[-2] == 0:
        given = f"{show_shape(points.shape)} and {show_shape(weights.shape)}"
        raise EshkolError(
            "shape-mismatch", f"frechet-mean needs points and a weight for each, got {given}"
        )
    usable = (weights >= 0).all(-1) & (weights.sum(-1) > 0)
    failures.require(
        usable, jnp.zeros((), int), "out-of-range", "weights must be 0 or more, and not all 0"
    )
    mean, has_settled = _descend(tracing_key(), space, points, weights, iterations)
    if mean.dtype != dtype:
        with stored_as(dtype):
            mean = space.project(mean).astype(dtype)
    message = f"frechet-mean has not converged after {iterations} iterations"
    failures.require(has_settled, jnp.zeros((), int), "convergence", message)
    return jnp.where((usable & has_settled)[..., None], mean, jnp.nan)


@partial(jax.jit, static_argnums=(0, 4))
def _descend(
    _: Any, space: Space, points: Array, weights: Array, iterations: int
) -> tuple[Array, Array]:
    """Nesterov's descent, tuned by a bound on the Hessian. A unit step diverges for far points."""
    shares = (weights / weights.sum(-1, keepdims=True))[..., None]

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        mean, ahead = state
        pull = jnp.sum(shares * space.log_map(ahead[..., None, :], points), -2)
        spread = space.squared_distance(ahead[..., None, :], points)[..., None]
        bound = jax.lax.stop_gradient(jnp.sum(shares * space.stiffness(spread), -2))
        moved = space.exp_map(ahead, pull / bound)
        momentum = (jnp.sqrt(bound) - 1) / (jnp.sqrt(bound) + 1)
        return (moved, space.exp_map(moved, -momentum * space.log_map(moved, mean))), None

    start = space.project(jnp.sum(shares * points, -2))
    state = jax.lax.scan(step, (start, start), length=iterations)[0]
    mean = step(state, None)[0][0]
    tolerance = jnp.sqrt(jnp.finfo(points.dtype).eps) * jnp.max(jnp.abs(points), (-2, -1))
    return mean, jnp.max(jnp.abs(mean - state[0]), -1) <= tolerance
