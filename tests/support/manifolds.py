"""Manifolds with seeded points and tangents."""

import numpy as np
import pytest

from eshkol_geometry import Ball, Euclidean, Lorentz, Product, Sphere

SIZE = 7
SPACES = {
    "euclidean": Euclidean(),
    "ball": Ball(-0.7),
    "lorentz": Lorentz(-1.6),
    "sphere": Sphere(0.6),
    "product": Product((Ball(), 2), (Sphere(), 2), (Lorentz(), 3)),
}
each_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def points(space, rng, count=50, spread=0.2):
    return np.asarray(space.project(spread * rng.normal(size=(count, SIZE))))


def tangents(space, x, rng):
    """Their lengths are below 1.5, well short of half the sphere's circumference."""
    v = np.asarray(space.to_tangent(x, rng.normal(size=x.shape)))
    return v * (rng.uniform(0, 1.5, len(x)) / np.sqrt(space.inner(x, v, v)))[:, None]
