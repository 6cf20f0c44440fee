"""float32 where the textbook's formulas give NaN, or lose their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import Ball, Euclidean, Lorentz, Sphere, geodesic_attention

UNIT = np.float32([0.6, 0.0, -0.8])
RADII = [0, 1e-30, 1e-10, 0.5, 1 - 1e-6, 1, 1 + 1e-6, 2, 1e6, 1e30]
RAW = np.float32([r * sign * UNIT for r in RADII for sign in (1, -1)])


@pytest.mark.parametrize(
    ("kind", "curvatures"),
    [
        (Ball, [-1, -4, -1e-6, -1e-20, 0]),
        (Lorentz, [-1, -1e-6, -1e-12]),
        (Sphere, [1, 1e-6, 1e-12]),
    ],
    ids=["ball", "lorentz", "sphere"],
)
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


def test_at_antipodes_exp_undoes_log_and_transport_keeps_lengths():
    sphere, v = Sphere(), np.float32([0.8, 1.0, 0.6])
    assert_allclose(sphere.exp_map(UNIT, sphere.log_map(UNIT, -UNIT)), -UNIT, atol=1e-6)
    assert_allclose(np.linalg.norm(sphere.transport(UNIT, -UNIT, v)), np.sqrt(2), rtol=1e-6)


def textbook_distances(x, y):
    x, y = np.float64(x)[..., :, None, :], np.float64(y)[..., None, :, :]
    rooms = (1 - (x * x).sum(-1)) * (1 - (y * y).sum(-1))
    return 2 * np.arcsinh(np.sqrt(((x - y) ** 2).sum(-1) / rooms))


@pytest.mark.parametrize("copies", [1, 3], ids=["one near key", "several"])
def test_pairwise_distances_and_their_gradients_are_accurate_for_near_points(copies, rng):
    x = rng.normal(size=(2, 12, 32))
    x *= rng.choice([0.5, 0.9, 0.999], (2, 12, 1)) / np.linalg.norm(x, axis=-1, keepdims=True)
    gaps = 10.0 ** rng.uniform(-7, -4, (2, 12 * copies, 1))
    x, y = (
        np.float32(x),
        np.float32(x.repeat(copies, 1) + gaps * rng.normal(size=(2, 12 * copies, 32))),
    )
    assert_allclose(Ball().pairwise_distance(x, y), textbook_distances(x, y), rtol=2e-5)
    ours = jax.grad(lambda y: Ball().pairwise_distance(x, y).sum())(y)
    wide = jax.grad(lambda y: Ball().distance(np.float64(x)[:, :, None], y[:, None]).sum())(
        np.float64(y)
    )
    assert (np.linalg.norm(ours - wide, axis=-1) < 1e-4 * np.linalg.norm(wide, axis=-1)).all()


@pytest.mark.parametrize(
    "function", [geodesic_attention, lambda x, y, _: Euclidean().pairwise_distance(x, y)]
)
def test_memory_does_not_grow_with_the_width(function):
    def matrices(width):
        x = jax.ShapeDtypeStruct((2, 512, width), "float32")
        slopes = jax.jit(jax.grad(lambda *xs: function(*xs).sum(), (0, 1)))
        return slopes.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes / (8 * 512**2)

    assert matrices(64) < 16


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
    assert all(np.isfinite(each).all() for each in slopes(x, np.float32(-1)))
