"""The contract of a manifold: the laws that training relies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import listing
from eshkol_port.protocols import Manifold
from eshkol_port.testing.contracts import are_close, contract, require

__tracebackhide__ = True

_STEP = 1e-6
_NEAR, _FAR = 0.2, 3.0


def check_manifold(name: str, *parameters: Any, shape: Sequence[int] = (3, 5, 4)) -> None:
    """Check the manifold that `parameters` make, on seeded points in an array of `shape`."""
    with contract("manifold", name) as entry:
        manifold = entry.load()(*parameters)
        lacking = [x for x in vars(Manifold) if x[0] != "_" and not hasattr(manifold, x)]
        require(not lacking, f"lacks {listing(lacking)}")
        start, g, h = jnp.asarray(np.random.default_rng(0).normal(size=(3, *shape)))
        for scale in _FAR, _NEAR:
            x = manifold.project(scale * start)
            require(x.shape == start.shape, "must keep the shape in project")
            require(np.all(manifold.contains(x)), "does not contain what project gives")
        require(are_close(manifold.project(x), x), "must project a point of its own to itself")
        is_saturated, points = manifold.is_saturated(x), manifold.contains(x).shape
        require(is_saturated.shape == points, "must tell of each point whether it is_saturated")
        u, v = (manifold.riemannian_gradient(x, each) for each in (g, h))
        _check_metric(manifold, x, g, u, v)
        _check_steps(manifold, x, u, v)


def _check_metric(manifold: Manifold, x: Any, gradient: Any, u: Any, v: Any) -> None:
    require(np.all(manifold.inner(x, v, v) > 0), "must give a tangent a positive inner product")
    require(
        are_close(manifold.inner(x, u, v).sum(), jnp.sum(gradient * v)),
        "must have inner(x, riemannian_gradient(x, g), v) = sum(g * v) for a tangent v",
    )
    speed = manifold.squared_speed(x, v)
    fits = jnp.broadcast_shapes(speed.shape, x.shape) == x.shape and np.all(speed >= 0)
    require(fits, "must give each coordinate a squared_speed of 0 or more")
    is_quadratic = are_close(manifold.squared_speed(x, 2 * v), 4 * speed)
    require(is_quadratic, "must give twice the tangent four times the squared_speed")


def _check_steps(manifold: Manifold, x: Any, u: Any, v: Any) -> None:
    def moves_along(point: Any, tangent: Any) -> bool:
        ahead, behind = (manifold.advance(point, t * tangent, tangent)[0] for t in (_STEP, -_STEP))
        return are_close((ahead - behind) / (2 * _STEP), tangent, 1e-5)

    require(are_close(manifold.advance(x, 0 * u, v), (x, v)), "must stay put on a step of 0")
    y, carried = manifold.advance(x, 0.1 * u, v)
    require(np.all(manifold.contains(y)), "does not contain the point that advance reaches")
    require(moves_along(x, u), "must advance along a small step from riemannian_gradient")
    require(moves_along(y, carried), "must carry a tangent to a tangent at the new point")
    compiled = jax.jit(lambda *xs: manifold.advance(*xs))(x, 0.1 * u, v)
    require(are_close(compiled, (y, carried)), "advances elsewhere when compiled")
