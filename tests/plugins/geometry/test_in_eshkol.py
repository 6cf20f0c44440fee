import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import Ball
from eshkol_lang.data import Tensor
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, registry

START = """(require eshkol/xla eshkol/geometry eshkol/testing)
           (define mixed (product-manifold [(poincare-ball -2) 3] [(sphere) 3] [(lorentz) 3]
                                           [(euclidean) 3]))"""


@pytest.fixture
def geometry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(START + text)


every_op = pytest.mark.parametrize(
    "body",
    [
        pytest.param(
            """(let* ([a (project mixed x)] [b (project mixed (flip x 0))] [v (log-map mixed a b)])
             [(transport mixed a b v) (exp-map mixed a (* 0.5 v)) (retract mixed a v)
              (inner mixed a v (to-tangent mixed a x)) (riemannian-gradient mixed a x)
              (distance mixed a b) (pairwise-distance mixed a b) (on-manifold? mixed a)])""",
            marks=pytest.mark.full,
        ),
        pytest.param(
            """[(mobius-add x (mobius-matmul x (eye 12) -1) -1)
            (lorentz->ball (ball->lorentz x -1) -1)
            (saturated? (poincare-ball) (* 9 x)) (project (stiefel) (reshape x [(shape x 0) 4 3]))
            (frechet-mean (poincare-ball) x :iterations 7)]""",
            marks=pytest.mark.full,
        ),
        pytest.param(
            """[(project-to-ball (* 9 x) -2 :faithful #t)
            (poincare-distance x (- x) -1 :faithful #t)
            (project-to-tangent x x -1 :faithful #t) (geodesic-attention x x x -1 :faithful #t)]""",
            marks=pytest.mark.full,
        ),
        """[(geodesic-attention x (* 9 x) x -1 :causal #t :heads 2)
            (geodesic-attention x x x -1 (abs (matmul x (transpose x))))
            (gradient (lambda (x) (sum (sin (geodesic-attention x x x -0.5)))) x)]""",
    ],
    ids=["maps", "ball", "faithful", "attention"],
)


@every_op
def test_every_op_exports_to_standard_onnx(body, geometry, rng):
    f = geometry(f'(define (f [x : (Tensor f32 [n 12])]) {body}) (export-onnx f "f.onnx") (jit f)')
    onnx.checker.check_model("f.onnx", full_check=True)
    assert {node.domain for node in onnx.load("f.onnx").graph.node} == {""}
    x = np.float32(0.1 * rng.normal(size=(5, 12)))
    session = onnxruntime.InferenceSession("f.onnx", providers=["CPUExecutionProvider"])
    for ours, theirs in zip(machine.call(f, Tensor(x)), session.run(None, {"x": x}), strict=True):
        assert_allclose(np.float32(theirs), np.float32(ours.array), rtol=2e-4, atol=2e-5)


@pytest.mark.full
@every_op
@pytest.mark.usefixtures("quickly_compiled")
def test_every_op_has_its_gradient_in_reverse_mode(body, geometry):
    with jax.enable_x64(True):
        ours, theirs = geometry(
            f"""(require eshkol/reverse-mode)
            (define (loss x) (for/sum ([y {body}]) (sum (sin (cast y f64)))))
            (define x (* 0.1 (randn [5 12] :dtype f64)))
            [(reverse-mode loss x) (gradient loss x)]""".replace("(eye 12)", "(eye 12 :dtype f64)")
        )
    assert_allclose(ours.array, theirs.array, 0, 1e-9 * abs(theirs.array).max(), equal_nan=False)


def exported(geometry, body, x):
    kind = f"(Tensor f{8 * x.itemsize} [n {x.shape[1]}])"
    geometry(f'(define (f [x : {kind}]) {body}) (export-onnx f "f.onnx")')
    session = onnxruntime.InferenceSession("f.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


def test_a_float64_file_keeps_its_digits(geometry):
    x = np.array([[1 - 1e-9, 0], [1 - 1e-9, 1e-9], [-0.5, 0]])
    found = exported(geometry, "(pairwise-distance (poincare-ball) x x)", x)
    assert_allclose(found[0, 1], 2 * np.arcsinh(0.5), rtol=1e-6)
    angles = np.array([0, 0.1, 1.5, 3])
    x = np.stack([np.cos(angles), np.sin(angles)], -1)
    body = "(pairwise-distance (sphere) (exp-map (sphere) x (* 0 x)) x)"
    assert_allclose(exported(geometry, body, x), np.abs(angles[:, None] - angles), atol=1e-14)


def test_a_file_projects_dependent_columns_to_orthonormal_ones(geometry):
    x = np.float32([[0] * 6, [1] * 6, [0, 1, 0, 2, 0, 3], [1e-30, 0, 0, 1e30, 0, 0]])
    q = exported(geometry, "(project (stiefel) (reshape x [(shape x 0) 3 2]))", x)
    assert_allclose(q.mT @ q, [np.eye(2)] * 4, atol=1e-6)


def test_in_a_file_a_wild_key_spoils_only_its_column(geometry):
    x = np.float32([[0] * 9, [1] * 9, [np.nan] * 9, [1e12] * 9])
    found = exported(geometry, "(pairwise-distance (euclidean) x x)", x)
    assert_allclose(found[0], [0, 3, np.nan, 3e12], rtol=1e-6)


def test_each_point_may_have_its_own_mobius_factor(geometry):
    x, factors = np.float32([[0.3, 0.4], [0, 0.5]]), np.float32([2, 3])
    wanted = x / 0.5 * np.tanh(factors * np.arctanh(0.5))[:, None]
    assert_allclose(Ball().mobius_scale(factors, x), wanted, rtol=1e-6)
    assert Ball().mobius_scale(2.0, x).dtype == x.dtype
    each, both = geometry(
        """(define x (tensor [[0.3 0.4] [0 0.5]]))
           [(mobius-scale (tensor [2.0 3.0]) x -1) (mobius-scale 2 x -1)]"""
    )
    assert_allclose(each.array, wanted, rtol=1e-6)
    assert_allclose(both.array, 1.6 * x, rtol=1e-6)


@pytest.mark.full
def test_a_curvature_is_differentiated_as_any_tensor_is(geometry):
    error = geometry(
        """(define y (tensor [[0.5 0]] :dtype f64))
           (check-gradient (lambda (p) (sum (hyperbolic-distance p.x y p.k)))
                           (record :x (tensor [[0.1 0.2] [-0.3 0.4]]) :k (tensor -0.8)))"""
    )
    assert error < 1e-7


def test_projected_distances_keep_their_digits_at_the_margin(geometry, rng):
    x, y = np.float32(5 * rng.normal(size=(2, 20, 12)))
    radius = 1 - 2.0**-12
    a, b = (radius * p / np.linalg.norm(p, axis=1, keepdims=True) for p in np.float64([x, y]))
    ratios = np.square(a[:, None] - b).sum(-1) / (1 - radius**2) ** 2
    f = geometry("(lambda (x y) (projected-distance x y -1))")
    assert_allclose(machine.call(f, Tensor(x), Tensor(y)).array, np.arccosh(1 + 2 * ratios), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(poincare-ball 1.0)", "must be 0 or less, got 1.0"),
        ("(sphere -1)", "must be positive"),
        ("(lorentz 0)", "must be negative"),
        ("(poincare-ball (ones 2))", "one real number"),
        ("((jit (lambda (k) (project-to-ball (ones 2) k))) (tensor 2))", "0 or less, got 2"),
        ("(geodesic-attention (ones 2 2) (ones 2 2) (ones 2 2) 1)", "0 or less"),
        ("(make-riemannian-adam 0.1 :curvature 1)", "0 or less"),
        ("(make-riemannian-adam 0.1 :beta1 1)", "beta1 must be from 0 to just below 1, got 1"),
        ("(make-riemannian-adam 0.1 :beta2 #t)", "beta2 is a number"),
        ("(make-riemannian-adam 0.1 :eps 0)", "eps must be more than 0"),
        ("(make-riemannian-adam 0.1 :clip 0)", "clip must be more than 0"),
        ("(make-riemannian-adam 0.1 :curvature -1 :on-ball 3)", "list"),
        ("(make-riemannian-sgd -0.1)", "learning rate must be 0 or more"),
        ("(make-riemannian-sgd 0.1 :weight-decay +nan.0)", "weight decay must be 0 or more"),
        ("(optimizer-step (make-riemannian-sgd (lambda (n) -1)) 1.0 1.0)", "must be 0 or more"),
        ("((jit (lambda (x) (geodesic-attention x x x -1 (- x)))) (eye 2))", "cannot be negative"),
        ("(poincare-distance (ones 2) (ones 3) -1)", "equal dimensions, got 2 and 3"),
        ("(project mixed (ones 5))", "needs 12 coordinates"),
        ("(geodesic-attention (ones 2 3) (ones 2 3) (ones 2 3) -1 :heads 2)", "2 heads divide"),
        ("(log-map (stiefel) (eye 2) (eye 2))", "has no log-map"),
        ("(distance -1 (ones 2) (ones 2))", "expected a manifold"),
        ("(make-manifold 'torus)", "no manifold named torus"),
    ],
)
def test_a_mistake_gets_a_message(text, message, geometry):
    with pytest.raises(EshkolError, match=message):
        geometry(text)


def test_under_jax_jit_a_wrong_curvature_gives_nan():
    assert np.isnan(jax.jit(lambda k: Ball(k).distance(np.zeros(2), np.full(2, 0.1)))(1.0))
