"""float32 where the textbook's formulas give NaN, or lose their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import (
    Ball,
    Euclidean,
    Lorentz,
    Product,
    Sphere,
    Stiefel,
    frechet_mean,
    geodesic_attention,
)
from eshkol_port import EshkolError

UNIT = np.float32([0.6, 0.0, -0.8])
RADII = [0, 1e-30, 1e-10, 0.5, 1 - 1e-6, 1, 1 + 1e-6, 2, 1e6, 1e30]
RAW = np.float32([r * sign * UNIT for r in RADII for sign in (1, -1)])


@pytest.fixture(params=["small", "large"])
def at_any_size(request, monkeypatch):
    """Distances of many points are taken in another way."""
    if request.param == "large":
        monkeypatch.setattr("eshkol_geometry.gaps._FEW", 0)
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kind", "curvatures"),
    [
        (Ball, [-1, -4, -1e-6, -1e-20, 0]),
        (Lorentz, [-1, -1e-6, -1e-12]),
        (Sphere, [1, 1e-6, 1e-12]),
    ],
    ids=["ball", "lorentz", "sphere"],
)
@pytest.mark.full
def test_values_and_gradients_are_finite_at_every_pair_of_awkward_points(kind, curvatures):
    @jax.jit
    def results(curvature, x, y, v):
        def maps(curvature, x, y, v):
            space = kind(curvature)
            if kind is not Ball:
                x, y = space.project(x), space.project(y)
            v = space.to_tangent(x, v)
            return [
                *(f(x, y) for f in (space.distance, space.squared_distance, space.log_map)),
                *(f(x, v) for f in (space.exp_map, space.retract, space.riemannian_gradient)),
                space.transport(x, y, v),
                space.inner(x, v, v),
                space.pairwise_distance(x[:, 0], y[0]),
                *([space.mobius_add(x, y), space.log_map0(x)] if kind is Ball else []),
            ]

        values, pull = jax.vjp(maps, curvature, x, y, v)
        return values, pull([jnp.ones_like(value) for value in values])

    for curvature in curvatures:
        raw = RAW if curvature == -1 or kind is Sphere else RAW[:-2]
        for v in (0 * UNIT, np.float32([0.3, 2.0, 0.1])):
            found = results(np.float32(curvature), raw[:, None], raw[None], v)
            bad = [n for n, x in enumerate(jax.tree.leaves(found)) if not np.isfinite(x).all()]
            assert not bad, (curvature, v)
            assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype("float32")}


@pytest.mark.parametrize("space", [Ball(), Sphere()], ids=repr)
def test_the_distance_has_a_finite_gradient_at_awkward_points(space):
    x = RAW if isinstance(space, Ball) else np.float32([UNIT, -UNIT])
    assert np.isfinite(jax.jit(jax.grad(lambda x: space.distance(x[:, None], x).sum()))(x)).all()


def test_at_antipodes_exp_undoes_log_and_transport_keeps_lengths():
    sphere, v = Sphere(), np.float32([0.8, 1.0, 0.6])
    assert_allclose(sphere.exp_map(UNIT, sphere.log_map(UNIT, -UNIT)), -UNIT, atol=1e-6)
    assert_allclose(np.linalg.norm(sphere.transport(UNIT, -UNIT, v)), np.sqrt(2), rtol=1e-6)


def textbook_distances(x, y):
    x, y = np.float64(x)[..., :, None, :], np.float64(y)[..., None, :, :]
    rooms = (1 - (x * x).sum(-1)) * (1 - (y * y).sum(-1))
    return 2 * np.arcsinh(np.sqrt(((x - y) ** 2).sum(-1) / rooms))


@pytest.mark.parametrize(
    "copies", [1, pytest.param(3, marks=pytest.mark.full)], ids=["one near key", "several"]
)
@pytest.mark.usefixtures("at_any_size")
def test_pairwise_distances_and_their_gradients_are_accurate_for_near_points(copies, rng):
    x = rng.normal(size=(2, 12, 32))
    x *= rng.choice([0.5, 0.9, 0.999], (2, 12, 1)) / np.linalg.norm(x, axis=-1, keepdims=True)
    gaps = 10.0 ** rng.uniform(-7, -4, (2, 12 * copies, 1))
    x, y = (
        np.float32(x),
        np.float32(x.repeat(copies, 1) + gaps * rng.normal(size=(2, 12 * copies, 32))),
    )
    assert_allclose(Ball().pairwise_distance(x, y), textbook_distances(x, y), rtol=2e-5)
    ours = jax.jit(jax.grad(lambda y: Ball().pairwise_distance(x, y).sum()))(y)
    wide = jax.grad(lambda y: Ball().distance(np.float64(x)[:, :, None], y[:, None]).sum())(
        np.float64(y)
    )
    assert (np.linalg.norm(ours - wide, axis=-1) < 1e-4 * np.linalg.norm(wide, axis=-1)).all()


@pytest.mark.full
@pytest.mark.parametrize(
    "function", [geodesic_attention, lambda x, y, _: Euclidean().pairwise_distance(x, y)]
)
def test_memory_does_not_grow_with_the_width(function):
    def matrices(width):
        x = jax.ShapeDtypeStruct((2, 512, width), "float32")
        slopes = jax.jit(jax.grad(lambda *xs: function(*xs).sum(), (0, 1)))
        return slopes.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes / (8 * 512**2)

    assert matrices(64) < 16


@pytest.mark.usefixtures("at_any_size")
def test_attention_is_the_softmax_of_distances_with_masks_and_heads(rng):
    q, k, v = 0.2 * rng.normal(size=(3, 2, 5, 6))
    mask = np.array([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]])[:, None]
    kept = (mask == 1) & np.tri(5, dtype=bool)
    heads = []
    for part in (slice(0, 3), slice(3, 6)):
        shares = np.exp(-2 * textbook_distances(q[..., part], k[..., part])) * kept
        heads.append(shares / np.maximum(shares.sum(-1, keepdims=True), 1e-300) @ v[..., part])
    ours = geodesic_attention(q, k, v, -1.0, mask, causal=True, heads=2, scale=2)
    assert_allclose(ours, np.concatenate(heads, -1), atol=1e-12)


def test_attention_has_finite_gradients_for_large_equal_and_hidden_points(rng):
    x = np.float32(rng.normal(size=(4, 16)) * [[0], [1], [1e3], [1e3]])
    slopes = jax.grad(lambda x, k: geodesic_attention(x, x, x, k, np.tri(4, k=-1)).sum(), (0, 1))
    slopes = jax.jit(slopes)
    assert all(np.isfinite(each).all() for each in slopes(x, np.float32(-1)))


def test_an_additive_mask_is_refused():
    x, mask = np.zeros((2, 2)), np.array([0, -np.inf])
    with pytest.raises(EshkolError, match="cannot be negative"):
        geodesic_attention(x, x, x, -1.0, mask)
    assert np.isnan(jax.jit(geodesic_attention)(x, x, x, -1.0, mask)).all()


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e30])
@pytest.mark.usefixtures("at_any_size")
def test_a_wild_key_spoils_only_its_column(wild, rng):
    x = np.float32(rng.normal(size=(4, 16)))
    found = Euclidean().pairwise_distance(x, np.float32([*x, np.full(16, wild)]))
    assert_allclose(found[:, :4], np.linalg.norm(x[:, None] - x, axis=-1), rtol=1e-5)
    assert not np.isfinite(found[:, 4]).any()


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.full), "bfloat16"])
@pytest.mark.parametrize(
    "space",
    [Product((Ball(), 2), (Sphere(), 2), (Lorentz(), 2)), Stiefel()],
    ids=["product", "stiefel"],
)
def test_a_projected_point_is_on_its_manifold_in_16_bits(space, dtype, rng):
    x = space.project(np.array(3 * rng.normal(size=(200, 6)), jnp.dtype(dtype)))
    assert space.contains(x).all()
    assert not space.contains(np.asarray(x) * np.array(1.1, x.dtype)).all()


def test_the_balls_margin_follows_the_stored_type():
    x = Ball().project(np.array([3, 0], jnp.bfloat16))
    assert x.tolist() == [1 - 2**-7, 0]
    assert Ball().is_saturated(x)


@pytest.mark.parametrize(("dtype", "room"), [("float32", 3e-4), ("float64", 1e-11)])
def test_a_step_crosses_the_whole_ball(dtype, room):
    x = np.array([[1 - room, 0], [1, 0]], dtype)
    edge = float(x[0, 0])
    v = np.array([[-2 * np.arctanh(edge) * (1 - edge) * (1 + edge), 0], [-0.001, 0]], dtype)
    found = Ball().exp_map(x, v)
    assert_allclose(1 + found[0, 0], 1 - edge, rtol=2e-3)
    assert -1 < found[1, 0] <= room - 1


@pytest.mark.parametrize("space", [Ball(), Euclidean()], ids=repr)
def test_the_hessian_of_the_distance_is_right_at_tiny_gaps(space):
    hessian = jax.jit(jax.hessian(lambda y: space.distance(np.zeros(2, "f"), y)))
    for gap in (1e-13, 1e-18):
        wanted = np.diag([0, 2 if isinstance(space, Ball) else 1])
        assert_allclose(gap * np.float64(hessian(np.float32([gap, 0]))), wanted, atol=1e-5)


def test_near_antipodes_transport_keeps_lengths_and_agrees_with_log():
    x = np.float32([[1, 0, 0], [1, 0, 0], UNIT])
    y = np.float32([[-1.0000001, 5e-7, 0], -1.00001 * x[1], -1.00001 * UNIT])
    heading = np.asarray(Sphere().log_map(x, y)) / np.float32(np.pi)
    assert_allclose(np.linalg.norm(heading, axis=-1), 1, atol=1e-5)
    assert_allclose(Sphere().transport(x, y, heading), -heading, atol=1e-5)


def test_far_out_the_hyperboloid_tells_near_points_apart():
    x, y = (np.float32([np.cosh(r), np.sinh(r), 0]) for r in (8, 8.0001))
    wanted = np.arcsinh(float(y[1])) - np.arcsinh(float(x[1]))
    assert_allclose(Lorentz().distance(x, y), wanted, rtol=1e-3)


def test_stiefel_projects_dependent_columns_with_a_finite_gradient():
    x = np.float32([np.zeros((3, 2)), np.ones((3, 2)), [[0, 1], [0, 2], [0, 3]]])
    q, slopes = jax.jit(lambda x: (out := jax.vjp(Stiefel().project, x))[:1] + out[1](x + 1))(x)
    assert_allclose(np.asarray(q).mT @ q, [np.eye(2)] * 3, atol=1e-6)
    assert np.isfinite(slopes).all()


def test_the_mean_of_integer_points_keeps_its_weights():
    assert_allclose(frechet_mean(Euclidean(), [[0, 0], [4, 8]], [1.5, 0.5]), [1, 2])


def test_arguments_may_be_named():
    for space in (Ball(), Product((Ball(), 2))):
        assert_allclose(space.log_map(y=[0.5, 0], x=[0.0, 0]), [np.arctanh(0.5), 0])


def test_an_empty_batch_has_no_distances():
    assert Euclidean().pairwise_distance(np.ones((0, 100, 16)), np.ones((100, 16))).size == 0
