"""`fixpoint`, judged by closed forms and by the gradient of its turns written out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from support.staging import numbers, temporary_bytes

pytestmark = pytest.mark.usefixtures("quickly_compiled")

START = """
(require eshkol/xla eshkol/reverse-mode)
(define x (tensor [0.3 -0.7 1.1] :dtype f64))
(define w (tensor [[0.5 -0.2 0.1] [0.4 0.3 -0.3] [-0.2 0.2 0.4]] :dtype f64))
(define (unrolled f z) (do ([i 0 (+ i 1)] [z z (f z)]) ((= i 80) z)))
(define (layer w x) (lambda (z) (tanh (+ (matmul w z) x))))
(define (loss solve) (lambda (w x) (sum (sin (solve (layer w x) (* 0 x))))))
(define (root a) (fixpoint (lambda (z) (/ (+ z (/ a z)) 2)) 1.0))
"""
DERIVATIVES = {
    "gradient": "(gradient (loss solve) [w x])",
    "reverse-mode": "(reverse-mode (loss solve) [w x])",
    "compiled": "((jit (gradient (loss solve))) [w x])",
    "compiled-reverse-mode": "((jit (reverse-mode (loss solve))) [w x])",
    "forward": "(call-with-values (lambda () (jvp (loss solve) [w x] [w x])) list)",
    "hessian": "(hessian (lambda (x) ((loss solve) w x)) x)",
    "vmap": "((vmap (gradient (lambda (x) ((loss solve) w x)))) w)",
    "of-vmap": "(gradient (lambda (w) (sum ((vmap (lambda (x) ((loss solve) w x))) w))) w)",
    "pair": """(gradient (lambda (x) (sum (apply * (solve (lambda (z) [((layer w x) (cadr z))
                                                                    (* 0.5 (cos (car z)))])
                                                     [x x])))) x)""",
    "closed-over": "(gradient (lambda (x) (sum (solve (layer w (solve (layer w x) x)) x))) x)",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.full] * (x != "gradient")) for x in DERIVATIVES],
)
def test_a_derivative_is_that_of_the_unrolled_turns(name, evaluate):
    text = f"{START} (map (lambda (solve) {DERIVATIVES[name]}) [fixpoint unrolled])"
    implicit, unrolled = map(numbers, evaluate(text))
    assert_allclose(implicit, unrolled, rtol=0, atol=1e-11)


def test_a_square_root_has_its_closed_forms(evaluate):
    found = evaluate(f"{START} [(root 2) (derivative root 2.0) (derivative (derivative root) 2.0)]")
    assert_allclose(numbers(found), [2**0.5, 2**-0.5 / 2, -(2**-1.5) / 4], rtol=1e-12)


@pytest.mark.full
def test_a_solve_inside_another_has_its_closed_form(evaluate):
    text = """(define (inner y a) (fixpoint (lambda (z) (+ (* 0.5 z) (* 0.1 y) (* a a))) 0.0))
              (derivative (lambda (a) (fixpoint (lambda (y) (inner y a)) 0.0)) 3.0)"""
    assert_allclose(numbers(evaluate(START + text)), 2.5 * 2 * 3, rtol=1e-11)


def test_the_start_has_no_gradient(evaluate):
    assert evaluate(f"{START} (derivative (lambda (a) (fixpoint cos a)) 0.5)") == 0


def test_the_memory_of_a_gradient_does_not_grow_with_the_turns(evaluate):
    def bytes_for(solve, options=""):
        turn = "(lambda (z) (+ x (* 0.999 (sin z))))"
        step = evaluate(f"{START} (gradient (lambda (x) (sum ({solve} {turn} x {options}))))")
        return temporary_bytes(step, Tensor(np.ones(1000)))

    few, many = (bytes_for("fixpoint", f":max-steps {n}") for n in (100, 100_000))
    assert few == many < bytes_for("unrolled") / 5


@pytest.mark.parametrize("way", ["{}", "(jit {})", "(gradient {})", "(jit (reverse-mode {}))"])
@pytest.mark.parametrize("turn", ["(+ z x)", "(- x z)", "(* z (+ 2 (* x x)))", "(sqrt (- z x x))"])
def test_a_solve_that_does_not_converge_is_an_error(turn, way, evaluate):
    solve = f"(lambda (x) (sum (fixpoint (lambda (z) {turn}) x :max-steps 20)))"
    with pytest.raises(EshkolError, match=r"fixpoint has not converged .* 20"):
        evaluate(f"{START} ({way.format(solve)} x)")


def test_a_point_that_repels_has_a_value_but_no_gradient(evaluate):
    at = "(lambda (a) (fixpoint (lambda (z) (- (* 3 z) (* 2 a))) a))"
    assert evaluate(f"{START} ({at} 2.0)") == 2
    with pytest.raises(EshkolError, match="does not attract"):
        evaluate(f"{START} (derivative {at} 2.0)")


def test_float32_converges_at_its_own_precision(evaluate):
    found = evaluate(f"{START} (fixpoint cos (ones [2]))").array
    assert found.dtype == np.float32
    assert_allclose(found, 0.7390851332151607, rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "expected", "tolerance"),
    [
        ("(fixpoint (lambda (z) (+ (* 0.9 z) 0.1)) (tensor 0.0 :dtype f16))", [1], 0.02),
        ("(fixpoint (lambda (z) (+ (* 0.98 z) 0.02)) (tensor 0.0))", [1], 1e-4),
        ("(fixpoint (lambda (z) [1e6 (+ (/ (cadr z) 2) 1)]) [(tensor 1e6) 0.0])", [1e6, 2], 1e-5),
        ("(fixpoint (lambda (z) (/ (+ z (/ 1e-12 z)) 2)) (tensor 1.0))", [1e-6], 1e-5),
        ("(+ 1 (fixpoint (lambda (z) (* z -0.5)) (ones 1)))", [1], 1e-9),
        ("(fixpoint (lambda (z) [(car z) 3.0]) [(ones 0) 1.0])", [3], 0),
    ],
)
def test_it_stops_near_the_point_at_any_scale(text, expected, tolerance, evaluate):
    assert_allclose(numbers(evaluate(START + text)), expected, rtol=tolerance)


def test_a_slow_drift_is_no_fixed_point(evaluate):
    with pytest.raises(EshkolError, match="has not converged"):
        evaluate(f"{START} (fixpoint (lambda (z) (+ z 1)) (tensor 200000.0) :max-steps 40)")


def test_a_turn_must_keep_the_shape(evaluate):
    with pytest.raises(EshkolError, match=r"fixpoint.*\[3\].*\[3 3\]"):
        evaluate(f"{START} (fixpoint (lambda (z) (* w z)) x)")


def test_a_start_of_integers_is_refused(evaluate):
    with pytest.raises(EshkolError, match="a start that holds floats"):
        evaluate(f"{START} (fixpoint abs (ones 2 :dtype i32))")
