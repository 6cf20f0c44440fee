"""The public compiler's `ml`, `math` and `tensor` modules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

BOWL = "(lambda (v) (+ (square (- (vref v 0) 3)) (* 2 (square (- (vref v 1) 5)))))"
SPRING = "(lambda (t y) (vector (vref y 1) (- (vref y 0))))"
DATA = [3, 1, 4, 1, 5, 9]

CASES = {
    "ml.optimization": {
        f"(gradient-descent {BOWL} (vector 0 0) 0.1)": [3, 5],
        f"(adam {BOWL} #(0 0) 0.1)": [3, 5],
        f"(l-bfgs {BOWL} #(0 0))": [3, 5],
        f"(conjugate-gradient {BOWL} #(0 0))": [3, 5],
    },
    "ml.activations": {
        "[(sigmoid-scalar -1000) (softplus-scalar 1000)]": [0, 1000],
        "(normalize-minmax #(1 2 5))": [0, 0.25, 1],
    },
    "tensor.utils": {
        "(hstack (eye 2) (unsqueeze-last #(5 6)))": [[1, 0, 5], [0, 1, 6]],
        "(broadcast-to (tensor-tail #(0 1 2)) '(2 2))": [[1, 2], [1, 2]],
    },
    "math": {
        "[pi e]": [np.pi, np.e],
        "(solve #(2 1 1 3) #(3 5) 2)": [0.8, 1.4],
        "(if (inv #(1 2 2 4) 2) 0 (det #(4 3 6 3) 2))": -6,
        "(normalize (cross #(3 0 0) #(0 2 0)))": [0, 0, 1],
        "(power-iteration #(2 1 1 2) 2 100 1e-12)": 3,
        "(integrate sin 0 1 100)": 1 - np.cos(1),
        "(newton (lambda (x) (- (* x x) 2)) (lambda (x) (* 2 x)) 1.0 1e-12 50)": np.sqrt(2),
    },
    "math.statistics": {
        "(quartiles '(3 1 (4 1) 5 9))": np.percentile(DATA, [25, 50, 75]),
        "(map cdr (histogram #(3 1 4 1 5 9) 4))": np.histogram(DATA, 4)[0],
        "(zscore #(3 1 4 1 5 9))": (DATA - np.mean(DATA)) / np.std(DATA),
    },
    "math.special": {
        "[(gamma 0.5) (gamma -1.5) (gamma -0.5) (beta 2 3) (factorial 10) (normcdf 1.96)]": [
            *special.gamma([0.5, -1.5, -0.5]),
            *(1 / 12, 3628800, special.ndtr(1.96)),
        ],
        "[(besseljn 3 5.0) (besselj1 -7.0)]": special.jv([3, 1], [5, -7]),
        "[(gammainc-lower 2.5 1) (gammainc-upper 2.5 9)]": special.gamma(2.5)
        * np.array([special.gammainc(2.5, 1), special.gammaincc(2.5, 9)]),
        "[(expint-e1 0.5) (expint-e1 1) (zeta 1.5)]": [*special.exp1([0.5, 1]), special.zeta(1.5)],
    },
    "math.ode": {
        f"(rk4-final {SPRING} 0 #(1 0) 1 0.015)": [np.cos(1), -np.sin(1)],
        f"(rk45-final {SPRING} 0 (vector 1 0) 1 0.5 1e-10)": [np.cos(1), -np.sin(1)],
        "(backward-euler (lambda (t y) (* -100 y)) 0 1 1 0.5)": [
            [0, 1],
            [0.5, 1 / 51],
            [1, 51**-2],
        ],
    },
}


@pytest.mark.parametrize(("module", "text"), [(m, text) for m in CASES for text in CASES[m]])
def test_a_result_agrees_with_scipy_or_a_closed_form(module, text, run):
    assert_allclose(run(f"(require {module}) {text}"), CASES[module][text], rtol=1e-7)


def test_draws_have_the_mean_of_their_distribution(run):
    means = run(
        """(require random)
           (map (lambda (draw) (tensor-mean (map (lambda (_) (draw)) (range 200))))
                [(lambda () (poisson 2)) (lambda () (geometric 1/3)) (lambda () (random-int 1 3))
                 (lambda () (square (normal 1 1))) (lambda () (weighted-choice [0 3] [1 2]))])"""
    )
    assert_allclose(means, 2, rtol=0.2)


def test_the_minimisers_need_no_require(run):
    assert run("(line-search (lambda (v) (square (vref v 0))) #(1) #(-4) #(2))") == 0.25


def test_a_generator_of_its_own_draws_what_drand48_does(run):
    text = "(define p (make-prng 42)) [(prng-random p) (prng-random p) (prng-random-integer p 100)]"
    assert run(text) == [0.7445250000610066, 0.342701478718908, 11]  # From glibc.


def test_a_seed_repeats_the_draws(run):
    draw = "(begin (set-random-seed! 7) (normal 0 1))"
    assert run(f"(require random.random) (randomize!) (= {draw} {draw})")
