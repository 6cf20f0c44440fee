"""Values, gradients and Adam's steps against geoopt, in float64.

The sphere and the hyperboloid can be extended to the space around them in many ways, so their
points and tangents are made by projection, and gradients are taken through that.
"""

import runpy
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import Ball, Lorentz, Sphere, Stiefel
from eshkol_optim import adam, sgd

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def in_64_bits():
    with jax.enable_x64(True):
        yield


def assert_agree(ours, theirs, *arrays):
    import torch

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    wanted = theirs(*tensors)
    weights = np.random.default_rng(1).normal(size=tuple(wanted.shape))
    slopes = torch.autograd.grad(wanted, tensors, torch.tensor(weights), materialize_grads=True)
    value, pull = jax.vjp(ours, *arrays)
    for mine, other in zip([value, *pull(weights)], [wanted.detach(), *slopes], strict=True):
        error = np.abs(mine - other.numpy()).max() / max(1, other.abs().max().item())
        assert error < 1e-9


def in_ball(rng, c, largest=0.99):
    x = rng.normal(size=(40, 5))
    return x * (np.linspace(0.01, largest, 40) / np.linalg.norm(x, axis=-1) / c**0.5)[:, None]


BALL = {
    "distance": ("dist", "xy"),
    "squared_distance": ("dist2", "xy"),
    "exp_map": ("expmap", "xv"),
    "log_map": ("logmap", "xy"),
    "retract": ("retr", "xv"),
    "transport": ("transp", "xyv"),
    "inner": ("inner", "xvy"),
    "riemannian_gradient": ("egrad2rgrad", "xv"),
    "mobius_add": ("mobius_add", "xy"),
    "exp_map0": ("expmap0", "y"),
    "log_map0": ("logmap0", "y"),
}


@pytest.mark.parametrize("c", [1.0, 0.3])
@pytest.mark.parametrize("name", [*BALL, "mobius_matmul"])
def test_the_ball(name, c, rng):
    import geoopt
    import torch

    given = {
        "x": in_ball(rng, c),
        "y": rng.permutation(in_ball(rng, c)),
        "v": in_ball(rng, c, 0.009),
    }
    given["w"] = 0.3 * rng.normal(size=(5, 3))
    method, letters = BALL.get(name, ("mobius_matvec", "xw"))

    class Differentiable(geoopt.PoincareBall):
        k = property(lambda self: self.given)

    def theirs(k, *tensors):
        ball = Differentiable(torch.tensor(c, dtype=torch.float64))
        ball.given = k
        tensors = (tensors[1].T, tensors[0]) if "w" in letters else tensors
        if name == "inner":  # Without keepdim, geoopt broadcasts each point against every other.
            return ball.inner(*tensors, keepdim=True)[:, 0]
        return getattr(ball, method)(*tensors)

    arrays = [given[letter] for letter in letters]
    assert_agree(lambda k, *xs: getattr(Ball(k), name)(*xs), theirs, np.float64(-c), *arrays)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *product(["lorentz", "sphere"], ["distance", "exp_map", "log_map", "inner"]),
        ("lorentz", "transport"),  # On the sphere, geoopt only projects.
    ],
)
def test_the_hyperboloid_and_the_sphere(kind, name, rng):
    import geoopt
    import torch

    space = Lorentz() if kind == "lorentz" else Sphere()
    peer = (
        geoopt.Lorentz(torch.tensor(1.0, dtype=torch.float64))
        if kind == "lorentz"
        else geoopt.Sphere()
    )
    method, letters = BALL[name]

    def through(compute, project, to_tangent):
        def function(x, y, v):
            given = {"x": project(x), "y": project(y), "v": to_tangent(project(x), v)}
            return compute(*(given[letter] for letter in ("xvv" if name == "inner" else letters)))

        return function

    ours = through(getattr(space, name), space.project, space.to_tangent)
    theirs = through(getattr(peer, method), peer.projx, peer.proju)
    assert_agree(ours, theirs, *(0.5 * rng.normal(size=(3, 40, 5))))


def test_stiefel(rng):
    import geoopt
    import torch

    x, peer = np.linalg.qr(rng.normal(size=(6, 3)))[0], geoopt.EuclideanStiefel()
    assert_agree(Stiefel().to_tangent, peer.proju, x, rng.normal(size=x.shape))
    v = rng.normal(size=x.shape)
    assert_allclose(
        Stiefel().retract(x, v), peer.retr(torch.tensor(x), torch.tensor(v)), atol=1e-12
    )


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_a_hundred_steps_follow_geoopts(kind, rng):
    import geoopt
    import torch

    x, target, ball = in_ball(rng, 1, 0.9), in_ball(rng, 1, 0.9), Ball()
    peer = geoopt.PoincareBallExact(torch.tensor(1.0, dtype=torch.float64))
    point = geoopt.ManifoldParameter(torch.tensor(x), manifold=peer)
    if kind == "adam":
        rule, optimizer = adam(0.02, ball), geoopt.optim.RiemannianAdam([point], 0.02)
    else:
        rule, optimizer = (
            sgd(0.002, ball, momentum=0.5),
            geoopt.optim.RiemannianSGD([point], 0.002, 0.5),
        )
    state = rule.init(x)
    slopes = jax.jit(jax.grad(lambda x: ball.squared_distance(x, target).sum()))
    if kind == "sgd":  # geoopt's momentum starts as the Euclidean gradient, not as 0.
        optimizer.state[point]["momentum_buffer"] = torch.zeros_like(point)
    for _ in range(100):
        optimizer.zero_grad()
        peer.dist2(point, torch.tensor(target)).sum().backward()
        optimizer.step()
        change, state = rule.update(slopes(x), state, x)
        x = x + change
    assert_allclose(x, point.detach(), rtol=0, atol=1e-6)


def test_in_float32_the_ball_is_nowhere_less_accurate():
    assert (
        runpy.run_path(Path(__file__).parents[2] / "benchmarks/geometry_accuracy.py")["main"]() == 0
    )
