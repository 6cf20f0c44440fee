import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.interpreter import Interpreter
from eshkol_port.registry import installed

POINTS = {
    "euclidean": "(define a #(1 2 3)) (define b #(0 -1 5))",
    "hyperbolic": "(define a #(0.1 0.2 0)) (define b #(-0.3 0.4 0.5))",
    "spherical": "(define a #(0 0.6 0.8)) (define b #(-0.8 0 -0.6))",
}


@pytest.fixture
def on():
    def run(space, text):
        source = f"(define m (make-{space}-manifold 3)) {POINTS[space]} (tensor {text})"
        return np.asarray(Interpreter(installed()).evaluate(source).array)

    with jax.enable_x64(True):
        yield run


def test_every_file_has_the_names_of_the_module():
    exported = Interpreter(installed()).exports_of("core/manifold", Source("<test>", ""))
    assert set(exported) == set(installed().find("module", "core/manifold").prelude)


@pytest.mark.parametrize(
    ("space", "distance"),
    [
        ("euclidean", np.sqrt(14)),
        ("hyperbolic", np.arccosh(1 + 2 * 0.45 / (0.95 * 0.5))),
        ("spherical", np.arccos(-0.48)),
    ],
)
def test_the_maps_undo_each_other_and_follow_a_geodesic(space, distance, on):
    miss, whole, part, near = on(
        space,
        """(let* ([v (manifold-log-map m a b)]
                  [along (lambda (t) (manifold-exp-map m a (* t v)))])
             [(norm (- (along 1) b))
              (manifold-distance m a b)
              (manifold-distance m (along 0.25) b)
              (/ (norm (manifold-log-map m a (along 1e-4))) (norm v))])""",
    )
    assert miss < 1e-14
    assert_allclose([whole, part, near], [distance, 0.75 * distance, 1e-4], rtol=1e-11)


@pytest.mark.parametrize("space", ["hyperbolic", "spherical"])
def test_gradients_are_right_at_equal_points(space, on):
    slopes = on(
        space,
        """[(gradient (lambda (p) (manifold-distance m p a)) a)
            (gradient (lambda (v) (vref (manifold-exp-map m a v) 0)) (zeros 3))
            (gradient (lambda (p) (vref (manifold-log-map m a p) 0)) a)]""",
    )
    assert_allclose(slopes, [[0, 0, 0], [1, 0, 0], [1, 0, 0]], atol=1e-14)


def test_the_curvature_of_the_ball_follows_from_its_metric(on):
    factor, slopes = 2 / 0.95, 2 * np.array([0.1, 0.2, 0]) / 0.95
    delta = np.eye(3)
    spread = np.einsum("ki,j->kij", delta, slopes)
    expected = spread + spread.mT - np.einsum("ij,k->kij", delta, slopes)
    assert_allclose(on("hyperbolic", "(manifold-christoffel m a)"), expected, atol=1e-15)
    assert_allclose(on("hyperbolic", "(manifold-ricci m a)"), -2 * factor**2 * delta)
    assert_allclose(on("hyperbolic", "(riemann-component m a 0 1 0 1)"), [-(factor**4)])


@pytest.mark.parametrize(
    ("space", "text", "expected"),
    [
        ("hyperbolic", "(manifold-distance m a #(1 0 0))", "inside the unit ball"),
        ("spherical", "(manifold-log-map m a (- a))", "opposite points"),
        ("euclidean", "(manifold-distance m a #(1))", "one shape"),
        ("euclidean", "(metric-component m a 0 3)", "axes"),
    ],
)
def test_what_has_no_answer_is_an_error(space, text, expected, on):
    with pytest.raises(EshkolError, match=expected):
        on(space, text)
