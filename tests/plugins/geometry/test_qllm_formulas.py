"""The public compiler's Jacobians, and the C's formulas written out in NumPy."""

import json

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import Ball, Sphere, faithful
from eshkol_optim import adam
from eshkol_port import EshkolError
from support.models import SHARED, needs_shared

GOLDEN = SHARED / "eshkol/fixtures/golden"
MAPS = {
    "poincare_exp_map_origin": {"out": lambda c, v: Ball(-c).exp_map0(v)},
    "poincare_log_map_origin": {"out": lambda c, y: Ball(-c).log_map0(y)},
    "poincare_project": {"out": lambda c, x, grad: Ball(-c).riemannian_gradient(x, grad)},
    "poincare_retract": {"out": lambda c, x, step: Ball(-c).retract(x, step)},
    "poincare_exp_log_basepoint": {
        "expx": lambda c, x, v, y: Ball(-c).exp_map(x, v),
        "logx": lambda c, x, v, y: Ball(-c).log_map(x, y),
    },
    "sphere_project": {"out": lambda c, x, grad: Sphere().to_tangent(x, grad)},
    "sphere_retract": {"out": lambda c, x, step: Sphere().retract(x, step)},
}
MISROUNDED = "poincare_exp_log_basepoint.d2.c1.base0p99"
CLAMPS = "artanh_clamped", "conf_clamped", "clipped", "eps_guard_taken", "tanh_saturated_f64"


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        name if name == "sphere_project" else pytest.param(name, marks=pytest.mark.full)
        for name in MAPS
    ],
)
def test_jacobians_match_the_golden_ones_away_from_their_clamps(name):
    cases = json.loads((GOLDEN / f"{name}.json").read_text())["cases"]
    compared = 0
    for case in (case for case in cases if not any(map(case.get, CLAMPS))):
        inputs = {key: np.float64(value) for key, value in case["inputs"].items()}
        for output, function in MAPS[name].items():
            if output == "logx" and case["id"] == MISROUNDED:
                continue
            curvature = case.get("curvature")
            found = jax.jacfwd(lambda xs, f=function, c=curvature: f(c, **xs))(inputs)
            for key, ours in found.items():
                if (golden := case["gradients"].get(f"d_{output}_d_{key}")) is not None:
                    scale = max(1, np.abs(golden).max())
                    assert_allclose(ours, golden, rtol=0, atol=1e-9 * scale, err_msg=case["id"])
                    compared += 1
    assert compared >= 6


@pytest.mark.full
@needs_shared
def test_where_the_golden_jacobian_is_itself_rounded_ours_is_right():
    cases = json.loads((GOLDEN / "poincare_exp_log_basepoint.json").read_text())["cases"]
    case = next(case for case in cases if case["id"] == MISROUNDED)
    x, y = (case["inputs"][name] for name in "xy")

    def log_map(*parts):  # In the plane, Möbius addition is a ratio of complex numbers.
        a, b = mpmath.mpc(*parts[:2]), mpmath.mpc(*parts[2:])
        w = (b - a) / (1 - mpmath.conj(a) * b)
        return (1 - abs(a) ** 2) * mpmath.atanh(abs(w)) * w / abs(w)

    with mpmath.workdps(50):
        slopes = [
            complex(mpmath.diff(log_map, (*x, *y), tuple(n))) for n in np.eye(4, dtype=int).tolist()
        ]
    exact = np.array([np.real(slopes), np.imag(slopes)])
    ours = np.hstack(jax.jacfwd(Ball().log_map, (0, 1))(np.array(x), np.array(y)))
    assert_allclose(ours, exact, rtol=1e-11)
    assert np.abs(case["gradients"]["d_logx_d_y"] / exact[:, 2:] - 1).max() > 1e-9


@pytest.mark.parametrize("size", [pytest.param(8, marks=pytest.mark.full), 128])
def test_the_faithful_distances_are_the_cs(size, rng):
    x, y = rng.normal(size=(2, 3, size)) * np.array([[0.3], [0.6], [2.0]]) / np.sqrt(size)
    gaps, xs, ys = ((x[:, None] - y) ** 2).sum(-1), (x * x).sum(-1)[:, None], (y * y).sum(-1)
    damping, margin = 1 / (1 + 0.001 * np.log(size)), 1e-6 + 1e-8 * np.sqrt(size)
    rooms = (1 - np.minimum(xs, (1 - margin) ** 2)) * (1 - np.minimum(ys, (1 - margin) ** 2))
    scores = 2 * np.arccosh(1 + 2 * gaps / np.maximum(rooms, margin) * damping) / np.sqrt(2)
    assert_allclose(faithful.pairwise_distance(x, y, -2.0), scores, rtol=1e-9)
    ratios = gaps[:2, :2] / ((1 - xs) * (1 - ys))[:2, :2] * (damping if size >= 100 else 1)
    assert_allclose(
        faithful.distance(x[:2, None], y[:2], -4.0), np.arccosh(1 + 2 * ratios), rtol=1e-9
    )


@pytest.mark.parametrize(("size", "margin"), [(4, 0.02), (100, 0.08), (1600, 0.28)])
def test_the_faithful_projection_has_the_cs_margin(size, margin):
    assert_allclose(np.linalg.norm(faithful.project(np.ones(size), -4.0)), (1 - margin) / 2)


def test_a_dimension_that_leaves_the_c_no_radius_is_refused():
    assert np.linalg.norm(faithful.project(np.ones(33_855), -1.0)) > 0
    with pytest.raises(EshkolError, match="33,856"):
        faithful.project(np.ones(33_856), -1.0)


@pytest.mark.parametrize(
    "space", [pytest.param(Ball(), marks=pytest.mark.full), Sphere()], ids=repr
)
def test_faithful_adam_reads_the_first_row_and_transports_nothing(space, rng):
    ours = x = np.asarray(space.project(0.3 * rng.normal(size=(3, 4))))
    rule, mean, square = adam(0.05, space, faithful=True), 0, 0
    state = rule.init(x)
    for step, g in enumerate(rng.normal(size=(5, 3, 4)), 1):
        change, state = rule.update(g, state, ours)
        ours = ours + change
        on_ball = g * min((2 / (1 - x[0] @ x[0])) ** 2, 100) if isinstance(space, Ball) else None
        g = g - (g[0] @ x[0]) * x if on_ball is None else on_ball
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        move = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        x = np.asarray(space.exp_map(x, -0.05 * move))
    assert_allclose(ours, x, atol=1e-12)
