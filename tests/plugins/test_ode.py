"""Solutions against closed forms and SciPy, and gradients against central differences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from eshkol_port import EshkolError, load
from support.hosted import EXAMPLES, figures, runner
from support.models import handwritten, normal

run = runner("eshkol/ode")
pytestmark = pytest.mark.usefixtures("quickly_compiled")
full, exhaustive = pytest.mark.full, pytest.mark.exhaustive

A, Y = np.array([[-0.3, 2.0], [-1.5, 0.1]]), np.array([1.0, -0.5])
PREY = "(lambda (s t) (record :x (* s.x (- 1.5 s.y)) :y (* s.y (- s.x 3))))"
ROBERTSON = """(lambda (y t) (let ([[a b c] y])
  [(- (* 1e4 b c) (* 0.04 a)) (- (* 0.04 a) (* 1e4 b c) (* 3e7 b b)) (* 3e7 b b)]))"""


def by_scipy(rates, times, start, method="DOP853"):
    return solve_ivp(
        rates, times[:: len(times) - 1], start, method, times, rtol=1e-12, atol=1e-14
    ).y


@pytest.mark.parametrize(
    "method",
    [
        "dopri5",
        *(pytest.param(x, marks=exhaustive) for x in ("dopri8", "tsit5", "bosh3", "kvaerno5")),
    ],
)
def test_a_linear_system_is_solved_to_the_tolerance_asked(method):
    tolerances = [1e-3, 1e-6, 1e-9]
    solve = f"(ode-solve (lambda (y t) (matmul A y)) y [0 3] '{method} :rtol e :atol e)"
    found = run(f"(map (lambda (e) {solve}) es)", A=A, y=Y, es=tolerances)
    for y, tolerance in zip(found, tolerances, strict=True):
        assert_allclose(y, expm(3 * A) @ Y, tolerance, tolerance)


@exhaustive
def test_a_trajectory_of_records_agrees_with_scipy():
    times = np.linspace(0, 5, 6)
    found = run(f"(ode-trajectory {PREY} (record :x 1 :y 1) ts :rtol 1e-7)", ts=times)
    expected = by_scipy(lambda _, s: [s[0] * (1.5 - s[1]), s[1] * (s[0] - 3)], times, [1, 1])
    assert_allclose([found["x"], found["y"]], expected, 1e-7, 1e-9)


@exhaustive
def test_a_stiff_problem_needs_and_gets_an_implicit_method():
    def rates(_, y):
        a, b, c = y
        return [1e4 * b * c - 0.04 * a, 0.04 * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b]

    found = run(f"(ode-solve {ROBERTSON} [1 0 0] [0 100] 'kvaerno5 :rtol 1e-6 :atol 1e-10)")
    assert_allclose(found, by_scipy(rates, [0, 100], [1, 0, 0], "Radau")[:, -1], 1e-6, 1e-10)
    with pytest.raises(EshkolError, match="if it is stiff"):
        run(f"(ode-solve {ROBERTSON} [1 0 0] [0 100])")


@exhaustive
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(ode-solve (lambda (y t) (* t y)) 1.0 (cons 1 0))", np.exp(-0.5)),
        ("(ode-solve (lambda (y t) y) 2.0 [1 1])", 2),
        ("(ode-solve (lambda (y t) y) 1.0 [0 1] 'euler :step 1/4)", 1.25**4),
        ("(ode-solve (lambda (y t) y) 1.0 [1 0] 'euler :step 1/4)", 0.75**4),
        ("(ode-solve (lambda (y t) (- y)) 1.0 [0 1] 'kvaerno5 :step 0.01)", np.exp(-1)),
        ("(derivative (lambda (k) (ode-solve (lambda (y t) (* k y)) 1.0 [0 2])) 0.5)", 2 * np.e),
        ("(ode-solve (lambda (y t) (exp (- (square (- t 50))))) 0.0 [0 100])", np.pi**0.5),
        (
            "(ode-solve (lambda (y t) (- y)) (tensor [1]) [1700000000 1700000001] :rtol 1e-5)",
            1 / np.e,
        ),
        ("(derivative (lambda (u) (ode-solve (lambda (y t) (- u y)) 0.0 [0 1000])) 0.0)", 1),
        ("(gradient (lambda (y) (ode-solve (lambda (y t) (- y)) y [0 3])) 0.0)", np.exp(-3)),
        ("(gradient (lambda (t0) (ode-solve (lambda (y t) t) 0.0 [t0 3])) 1.0)", -1),
        ("(gradient (lambda (T) (ode-solve (lambda (y t) y) 1.0 [0 T])) 1.0)", np.e),
        (
            "(hessian (lambda (k) (sum (ode-solve (lambda (y t) (* k y)) one [0 2]))) one)",
            4 * np.e**2,
        ),
        ("((vmap (lambda (k) (ode-solve (lambda (y t) (* k y)) one [0 1]))) one)", np.e),
    ],
)
def test_closed_forms(text, expected):
    assert_allclose(run(text, one=np.ones(1)), expected, 1e-6)


@full
def test_a_state_at_rest_has_the_right_gradient():
    text = "(gradient (lambda (u) (ode-solve (lambda (y t) (- u y)) 0.0 [0 1000])) 0.0)"
    assert run(text) == pytest.approx(1, 1e-6)


NEURAL = """(define (loss w . options)
  (sum (square (apply ode-solve (lambda (y t) (tanh (+ (matmul w y) t))) y [0 2] options))))"""


@pytest.mark.parametrize("adjoint", ["checkpointed", pytest.param("backsolve", marks=exhaustive)])
@full
def test_adjoint_gradients_match_central_differences(adjoint):
    def loss(w):
        return np.sum(by_scipy(lambda t, y: np.tanh(w @ y + t), [0, 2], Y)[:, -1] ** 2)

    steps = 1e-5 * np.eye(4).reshape(4, 2, 2)
    expected = np.reshape([(loss(A + step) - loss(A - step)) / 2e-5 for step in steps], (2, 2))
    found = run(f"{NEURAL} (gradient (lambda (w) (loss w :adjoint '{adjoint})) A)", A=A, y=Y)
    assert_allclose(found, expected, 1e-4)


@pytest.mark.parametrize("adjoint", ["checkpointed", "backsolve"])
@exhaustive
def test_the_memory_of_a_gradient_does_not_grow_with_the_steps(adjoint, tmp_path):
    def needed(steps):
        options = f":step {1 / steps} :max-steps {steps} :adjoint '{adjoint}"
        body = f"(ode-solve (lambda (y t) (tanh (matmul y p.w))) x [0 1] {options})"
        (folder := tmp_path / str(steps)).mkdir()
        source = f"(require eshkol/ode) (define (forward p [x : (Tensor f32 [8 64])]) {body})"
        model, feed = load(handwritten(folder, source, w=normal(64, 64))), {"x": normal(8, 64)}
        slope = jax.jit(jax.grad(lambda p: model.apply(p, feed)["output"].sum()))
        return slope.lower(model.params).compile().memory_analysis().temp_size_in_bytes

    assert needed(16384) - needed(64) < 8 * 64 * 4  # That is less than one more state.


@exhaustive
def test_a_backward_solve_that_fails_gives_no_plausible_gradient():
    """Backwards, the rounding of a state that has settled grows without bound."""
    solve = "(ode-solve (lambda (y t) (- 1 (* y y y))) y [0 30] :adjoint 'backsolve)"
    value, slope = run(f"(value-and-gradient (lambda (y) (sum {solve})) y)", y=np.full(1, 2.0))
    assert value == pytest.approx(1)
    assert np.isnan(slope)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("(ode-solve (lambda (y t) (* y y)) 1.0 [0 2])", "blow up", marks=full),
        pytest.param(
            "((vmap (lambda (y) (ode-solve (lambda (y t) (* y y)) y [0 2]))) (tensor [0.1 1]))",
            "blow up",
            marks=exhaustive,
        ),
        pytest.param("(ode-trajectory * 1.0 [0 2 1])", "all rise or all fall", marks=exhaustive),
        pytest.param("(ode-solve * (ones 2) [0 1] :rtol 1e-9)", "in float32", marks=exhaustive),
        ("(ode-solve (lambda (y t) (sum y)) (ones 2) [0 1])", "the like of the state"),
        ("(ode-solve * 1.0 [0 1] 'rk99)", "has no method rk99"),
        ("(ode-solve * 1.0 [0 1] 'euler)", "cannot choose its steps"),
        ("(ode-solve * (ones 2 :dtype i64) [0 1])", "all f32 or all f64"),
        ('(ode-solve * 1.0 [0 1] :rtol "a")', "a number as its :rtol"),
        ('(ode-solve (lambda (y t) "a") 1.0 [0 1])', "gives tensors or numbers"),
        ("(ode-solve * 1.0 3)", "the times must be"),
    ],
)
def test_faults_are_errors(text, message):
    with pytest.raises(EshkolError, match=message):
        run(text)


@exhaustive
def test_a_linear_flow_has_the_density_of_its_normal(rng):
    x, covariance = rng.normal(size=(5, 2)), expm(-A) @ expm(-A).T
    density = "(cnf-log-likelihood x (lambda (z t) (matmul A z)) [0 1] {})"
    exact, estimate = run(f"[{density.format('')} {density.format(':probes 2000')}]", x=x, A=A)
    assert_allclose(exact, stats.multivariate_normal(cov=covariance).logpdf(x), 1e-6)
    assert 0 < np.abs(estimate - exact).max() < 4 * abs(A[0, 1] + A[1, 0]) / 2000**0.5


@exhaustive
def test_samples_are_noise_carried_back(rng):
    noise = rng.normal(size=(3, 2))
    found = run("(cnf-sample z (lambda (z t) (matmul A z)) [0 1])", z=noise, A=A)
    assert_allclose(found, noise @ expm(-A).T, 1e-6)


@exhaustive
def test_a_ported_model_serves_as_dynamics(cli, tmp_path):
    source = "(define (forward p [y : (Tensor f64 [2])]) (matmul p.a y))"
    handwritten(tmp_path, source, a=A)
    loss = "(lambda (p) (sum (ode-solve (lambda (y t) ((set-params m p) y)) y [0 1])))"
    found = run(f'(define m (load-model "handwritten")) (gradient {loss} (get-params m))', y=Y)
    steps = 1e-6 * np.eye(4).reshape(4, 2, 2)
    expected = [np.sum((expm(A + step) - expm(A - step)) @ Y) / 2e-6 for step in steps]
    assert_allclose(found["a"].ravel(), expected, 1e-4)


@exhaustive
def test_a_trained_flow_integrates_to_one(cli):
    printed = cli("run", EXAMPLES / "flow_density.esk").out
    assert figures(printed, "Negative log-likelihood:")[0] < 2.1
    assert figures(printed, "Integral:")[0] == pytest.approx(1, abs=0.01)
