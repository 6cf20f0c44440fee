"""Densities against SciPy, and posteriors against closed forms and NumPyro."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from eshkol_port import EshkolError
from support.hosted import EXAMPLES, figures, runner

run = runner("eshkol/effects eshkol/probability")
pytestmark = pytest.mark.usefixtures("quickly_compiled")
full, exhaustive = pytest.mark.full, pytest.mark.exhaustive

FAMILIES = {
    "normal two 3": stats.norm(2, 3),
    "uniform two 5": stats.uniform(2, 3),
    "bernoulli (/ two 5)": stats.bernoulli(0.4),
    "gamma two 3": stats.gamma(2, scale=1 / 3),
    "binomial 7 (/ two 5)": stats.binom(7, 0.4),
    "log-normal two 0.5": stats.lognorm(0.5, scale=np.exp(2)),
    "half-normal two": stats.halfnorm(scale=2),
    "cauchy two 3": stats.cauchy(2, 3),
    "half-cauchy two": stats.halfcauchy(scale=2),
    "student-t 5 two 3": stats.t(5, 2, 3),
    "laplace two 3": stats.laplace(2, 3),
    "logistic two 3": stats.logistic(2, 3),
    "gumbel two 3": stats.gumbel_r(2, 3),
    "exponential two": stats.expon(scale=0.5),
    "inverse-gamma 5 two": stats.invgamma(5, scale=2),
    "beta two 3": stats.beta(2, 3),
    "bernoulli-logits two": stats.bernoulli(1 / (1 + np.exp(-2))),
    "geometric (/ two 5)": stats.geom(0.4, loc=-1),
    "poisson two": stats.poisson(2),
    "negative-binomial two 3": stats.nbinom(3, 3 / 5),
}


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[exhaustive] * (n > 3)) for n, x in enumerate(FAMILIES)]
)
def test_densities_and_draws_are_scipys(family):
    judge, x = FAMILIES[family], np.array([-1, 0.25, 1, 3, 8])
    text = f"((jit (lambda (two) [(log-prob ({family}) x) (sample ({family}) [4000])])) two)"
    densities, draws = run(text, two=np.array(2.0), x=x)
    assert_allclose(densities, (judge.logpdf if hasattr(judge, "pdf") else judge.logpmf)(x), 1e-9)
    quartiles = judge.ppf([0.25, 0.5, 0.75])
    shares = (draws[:, None] <= quartiles).mean(0)
    assert_allclose(shares, judge.cdf(quartiles), atol=4 * 0.5 / 4000**0.5)


def test_float32_keeps_its_digits_where_terms_cancel():
    found = run("[(log-prob (negative-binomial 3 1e8) 2) (log-prob (log-normal 0 1) 0)]")
    assert_allclose(found, [stats.poisson(3).logpmf(2), -np.inf], 1e-6)


@exhaustive
def test_vectors_have_one_density_each():
    alpha, x, covariance = np.array([1, 2, 4.0]), np.array([0.2, 0.3, 0.5]), np.eye(3) + 0.4
    text = """[(log-prob (dirichlet a) x) (log-prob (multivariate-normal a c) x)
               (sample (dirichlet a) [5])]"""
    first, second, draws = run(text, a=alpha, x=x, c=covariance)
    assert first == pytest.approx(stats.dirichlet(alpha).logpdf(x))
    assert second == pytest.approx(stats.multivariate_normal(alpha, covariance).logpdf(x))
    assert_allclose(draws.sum(1), np.ones(5))


@exhaustive
@pytest.mark.parametrize(
    ("loss", "slope", "spread"),
    [
        ("(mean (rsample (gamma a 2) [20000]))", 0.5, 0.2),
        ("(with-handler score-function (sum (sample (poisson a))))", 1, 4),
    ],
)
def test_gradients_of_draws_are_unbiased(loss, slope, spread):
    count = 1 if "rsample" in loss else 20000
    found = run(
        f"((jit (vmap (lambda (a) (gradient (lambda (a) {loss}) a)))) a)", a=np.full(count, 3.0)
    )
    assert found.mean() == pytest.approx(slope, abs=4 * spread / 20000**0.5)


Y = np.array([2.1, 3.4, 1.7, 2.9, 3.8])
MEAN = """(define (model y)
  (let ([mu (sample (normal (cast 1 f64) 2))]) (observe (normal mu 1.5) y) mu))"""
PRECISION = 1 / 4 + len(Y) / 1.5**2
POSTERIOR = stats.norm((1 / 4 + Y.sum() / 1.5**2) / PRECISION, PRECISION**-0.5)


def test_the_joint_density_is_the_posteriors_but_for_a_constant():
    found = run(f"{MEAN} (map (lambda (mu) (log-prob (joint model [y]) mu)) [0 2 3])", y=Y)
    assert_allclose(np.diff(found), np.diff(POSTERIOR.logpdf([0, 2, 3])))


def test_the_bound_is_the_evidence_when_the_guide_is_the_posterior():
    guide = f"(normal (cast {POSTERIOR.mean()} f64) {POSTERIOR.std()})"
    evidence = stats.multivariate_normal(np.ones(5), 4 + 1.5**2 * np.eye(5)).logpdf(Y)
    assert run(f"{MEAN} (elbo model [y] [{guide}])", y=Y) == pytest.approx(evidence)


def assert_recovers(draws, sizes, judge):
    """The mean and the variance are within four Monte Carlo standard errors."""
    for moments, size, exact in zip(
        (draws, (draws - judge.mean()) ** 2), sizes, (judge.mean(), judge.var()), strict=True
    ):
        assert abs(moments.mean() - exact) < 4 * moments.std() / size**0.5


def effective_sizes(draws, chains, judge):
    from numpyro.diagnostics import effective_sample_size

    return [
        effective_sample_size(x.reshape(chains, -1)) for x in (draws, (draws - judge.mean()) ** 2)
    ]


@pytest.mark.parametrize(
    "method",
    [
        *(pytest.param(x, marks=full) for x in (":hmc", "'vi")),
        *(pytest.param(x, marks=exhaustive) for x in ("'nuts", "'full-rank-vi")),
    ],
)
def test_a_conjugate_posterior_is_recovered(method, capsys):
    found = run(f"{MEAN} (infer model [y] :method {method})", y=Y)
    sizes = effective_sizes(found["values"], found["chains"], POSTERIOR)
    assert_recovers(found["values"], sizes, POSTERIOR)
    assert "warning" not in capsys.readouterr().err


@exhaustive
def test_constrained_latents_get_their_jacobians():
    model = """(lambda ()
      (let ([p (sample (beta 2 3))] [rate (sample (gamma 2 1))] [u (sample (uniform 1 4))]
            [shares (sample (dirichlet (tensor [1 2 3])))])
        (observe (binomial 10 p) 7)
        (observe (poisson rate) [3 5])
        (observe (categorical (log shares)) [0 0 2])
        [p rate u (gather shares 0)]))"""
    judges = stats.beta(9, 6), stats.gamma(10, scale=1 / 3), stats.uniform(1, 3), stats.beta(3, 6)
    for draws, judge in zip(run(f"(infer {model})")["values"], judges, strict=True):
        assert_recovers(draws, effective_sizes(draws, 4, judge), judge)


@exhaustive
def test_eight_schools_agrees_with_numpyro(cli):
    import numpyro
    from numpyro import distributions as of
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS

    def schools():
        mu, tau = numpyro.sample("mu", of.Normal(0, 5)), numpyro.sample("tau", of.HalfCauchy(5))
        theta = mu + tau * numpyro.sample("z", of.Normal().expand([8]))
        errors, effects = np.array([[15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
        numpyro.deterministic("theta[0]", theta[0])
        numpyro.sample("y", of.Normal(theta, errors), obs=effects)

    sampler = MCMC(
        NUTS(schools, target_accept_prob=0.95), num_warmup=500, num_samples=8000, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    printed = cli("run", EXAMPLES / "eight_schools.esk").out
    for name in "mu", "tau", "theta[0]":
        theirs, (mean, spread, _, _, error, *_) = (
            np.asarray(sampler.get_samples()[name]),
            figures(printed, name),
        )
        own = theirs.std() / effective_sample_size(theirs[None]) ** 0.5
        assert abs(mean - theirs.mean()) < 4 * np.hypot(error, own)
        assert spread == pytest.approx(theirs.std(), rel=0.1)


@exhaustive
def test_a_last_layer_on_a_port_is_less_certain_far_from_its_data(cli, tmp_path, rng):
    from support.models import normal, parse, port

    graph = "(float[n, 2] x) => (float[n, 12] h) { a = Gemm(x, w, b) h = Tanh(a) }"
    features = port(parse(graph, w=normal(2, 12), b=normal(12)), tmp_path)
    x = (0.3 * rng.normal(size=(60, 2))).astype("float32")
    queries = np.concatenate([x[:20], 4 + x[:20]])
    text = """(define features (load-model "port"))
      (define (model x) (normal (matmul (features x) (sample (normal (zeros [12]) 1))) 0.1))
      (posterior-predictive (infer model [x y]) model queries)"""
    spreads = run(text, x=x, y=np.sin(x.sum(1)), queries=queries).std(0)
    h, q = (features({"x": each})["h"] for each in (x, queries))
    variances = np.sum(q @ np.linalg.inv(np.eye(12) + h.T @ h / 0.01) * q, 1) + 0.01
    assert_allclose(spreads, variances**0.5, rtol=0.1)
    assert spreads[20:].min() > 5 * spreads[:20].max()


@exhaustive
@pytest.mark.parametrize(
    ("model", "options", "warnings"),
    [
        ("(sample (normal 0 (exp (sample (normal 0 3)))) [9])", "", ["diverged", "effective"]),
        ("(observe (normal (square (sample (normal 0 9))) 0.1) 4)", ":chains 8", ["R-hat"]),
        ("(observe (normal (sample (normal 0 1e4)) 1) 3000)", ":method 'vi", ["Pareto's k"]),
    ],
)
def test_draws_that_cannot_be_trusted_come_with_a_warning(model, options, warnings, capsys):
    run(f"(infer (lambda () {model}) {options})")
    told = capsys.readouterr().err
    assert all(text in told for text in warnings), told


@exhaustive
def test_inference_is_batched_and_compiled():
    mean = "(mean (record-ref (infer model [y] :method 'vi :quiet #t) 'values))"
    found = run(f"{MEAN} ((jit (vmap (lambda (y) {mean}))) ys)", ys=np.stack([Y, Y + 1]))
    shift = len(Y) / 1.5**2 / PRECISION
    assert_allclose(
        found, POSTERIOR.mean() + np.array([0, shift]), atol=4 * POSTERIOR.std() / 1000**0.5
    )


@exhaustive
def test_latents_may_be_drawn_in_a_loop():
    walk = "(let loop ([i 0] [x 0.0]) (if (= i 3) x (loop (+ i 1) (sample (normal x 1)))))"
    found, judge = run(f"(infer (lambda () {walk}))")["values"], stats.norm(0, 3**0.5)
    assert_recovers(found, effective_sizes(found, 4, judge), judge)


@exhaustive
def test_the_diagnostics_know_an_autoregression(rng):
    from scipy.signal import lfilter

    draws = lfilter([1], [1, -0.6], rng.normal(size=(4, 5000)))
    text = "[(effective-sample-size x) (r-hat x) (r-hat (+ x apart))]"
    size, ratio, apart = run(text, x=draws, apart=np.arange(4.0)[:, None])
    assert size == pytest.approx(20000 * 0.4 / 1.6, rel=0.1)
    assert ratio < 1.01 < 1.2 < apart


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(gamma -1 1)", "concentration|parameter 1"),
        ("(rsample (poisson 2))", "cannot be reparameterised"),
        ("(infer (lambda () (sample (bernoulli 0.5))))", "continuous latents"),
        ("(infer (lambda () (randn [2])))", "has no density"),
        ("(infer (lambda () 1))", "no latent"),
        ("(infer model [y] :method 'gibbs)", "has the methods"),
        ("(infer model [y] :chains 0)", ":chains"),
        ("(gradient (lambda (y) (sum (record-ref (infer model [y]) 'values))) y)", "no gradient"),
        ("(log-prob (joint model [(/ y 0.0)]) 1)", "NaN or infinite"),
        ("(log-prob (joint (lambda () (observe (bernoulli 0.5) 2))) '())", "impossible"),
        (
            "(log-prob (joint (lambda () (observe (normal (unsqueeze y 1) 1) y))) '())",
            "more normal",
        ),
        ("(log-prob (joint model [y]) [1 2])", "fewer draws"),
        ("(elbo (lambda () (sample (normal 0 1) [3])) '() [(normal 1 1)])", "another shape"),
        ("(forward-with-params model y [y])", "another shape"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(EshkolError, match=message):
        run(f"{MEAN} {text}", y=Y)
