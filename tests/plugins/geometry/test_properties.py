"""What holds on every manifold, at seeded random points."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from eshkol_geometry import Ball, Lorentz, Sphere, Stiefel, frechet_mean
from eshkol_port import EshkolError
from support.manifolds import SPACES, each_space, points, tangents

SLOW = "lorentz", "product"
spaces = pytest.mark.parametrize(
    "space",
    [
        pytest.param(space, id=name, marks=[pytest.mark.full] if name in SLOW else [])
        for name, space in SPACES.items()
    ],
)


@spaces
def test_log_undoes_exp_and_is_as_long_as_the_distance(space, rng):
    v = tangents(space, x := points(space, rng), rng)
    y = space.exp_map(x, v)
    assert space.contains(y).all()
    assert_allclose(space.log_map(x, y), v, atol=1e-8)
    assert_allclose(space.distance(x, y) ** 2, space.inner(x, v, v), rtol=1e-8)


@spaces
def test_transport_keeps_inner_products_and_follows_the_geodesic(space, rng):
    x = points(space, rng)
    u, v = tangents(space, x, rng), tangents(space, x, rng)
    y = space.exp_map(x, tangents(space, x, rng))
    moved = [space.transport(x, y, each) for each in (u, v)]
    assert_allclose(space.inner(y, *moved), space.inner(x, u, v), atol=1e-8)
    assert_allclose(space.to_tangent(y, moved[0]), moved[0], atol=1e-8)
    assert_allclose(space.transport(x, y, space.log_map(x, y)), -space.log_map(y, x), atol=1e-8)


@pytest.mark.full
@each_space
def test_distance_is_a_metric(space, rng):
    x = points(space, rng)
    table = np.asarray(space.pairwise_distance(x, x))
    assert_allclose(table, space.distance(x[:, None], x), atol=1e-10)
    assert_allclose(table, table.T, atol=1e-12)
    assert ((table == 0) == np.eye(len(x))).all()
    assert (table[:, None] <= table[..., None] + table + 1e-10).all()


@pytest.mark.full
@each_space
def test_the_riemannian_gradient_of_half_the_squared_distance_is_minus_the_log(space, rng):
    x, y = points(space, rng), points(space, rng)
    slopes = jax.jit(jax.grad(lambda x: space.squared_distance(x, y).sum() / 2))(x)
    assert_allclose(space.riemannian_gradient(x, slopes), -space.log_map(x, y), atol=1e-7)


@pytest.mark.full
@each_space
@pytest.mark.usefixtures("quickly_compiled")
def test_the_maps_have_two_derivatives_also_where_the_points_meet(space, rng):
    x = points(space, rng, 2, spread=0.2)
    v = tangents(space, x, rng) * [[1], [0]]

    def there_and_back(x, v):
        y = space.exp_map(x, v)
        return space.transport(x, y, space.log_map(x, y)) + space.squared_distance(x, y)[:, None]

    check_grads(jax.jit(there_and_back), (x, v), 2, modes=["fwd"], eps=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("space", [Ball(), Lorentz(), Sphere()], ids=repr)
def test_the_logs_from_the_frechet_mean_cancel(space, rng):
    center = points(space, rng, 1).repeat(20, 0)
    spread = 0.7 if isinstance(space, Sphere) else 5
    x, weights = space.exp_map(center, spread * tangents(space, center, rng)), rng.uniform(size=20)
    assert_allclose(weights @ space.log_map(frechet_mean(space, x, weights), x), 0, atol=1e-8)
    with pytest.raises(EshkolError, match="not converged"):
        frechet_mean(space, x, weights, iterations=1)


def test_the_ball_and_the_hyperboloid_are_one_space(rng):
    ball, sheet = Ball(-2.0), Lorentz(-2.0)
    x, y = points(ball, rng, spread=0.1), points(ball, rng, spread=0.1)
    a, b = sheet.from_ball(x), sheet.from_ball(y)
    product = np.sum(a[:, 1:] * b[:, 1:], -1) - a[:, 0] * b[:, 0]
    assert_allclose(ball.distance(x, y), np.arccosh(-2 * product) / np.sqrt(2), rtol=1e-10)
    assert_allclose(sheet.to_ball(a), x, atol=1e-14)


@pytest.mark.full
def test_the_stiefel_projection_has_two_derivatives(rng):
    check_grads(jax.jit(Stiefel().project), (rng.normal(size=(4, 3)),), 2, eps=1e-6)


def test_stiefel_has_what_an_optimizer_needs_and_refuses_the_rest(rng):
    space = Stiefel()
    x = space.project(rng.normal(size=(4, 5, 3)))
    v = space.to_tangent(x, rng.normal(size=x.shape))
    assert_allclose(x.mT @ v + v.mT @ x, 0, atol=1e-12)
    assert_allclose(space.retract(x, 1e-6 * v), x + 1e-6 * v, atol=1e-10)
    assert space.contains(space.retract(x, v)).all()
    for name in ("distance", "exp_map", "log_map"):
        with pytest.raises(EshkolError, match=f"has no {name.replace('_', '-')}"):
            getattr(space, name)(x, x)
