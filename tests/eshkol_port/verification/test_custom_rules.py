"""Gradients written by hand, with two mistakes that have been published."""

import numpy as np
import pytest

from eshkol_port import load
from eshkol_port.testing import assert_gradients
from support.models import handwritten, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

DISTANCE = """
(define (squares x) (sum (square x) -1 :keepdim #t))
(define (cosh-of x y) (+ 1 (/ (* 2 (squares (- x y))) (- 1 (squares x)) (- 1 (squares y)))))
(define (distance x y curvature) (acosh (cosh-of x y)))
(define (toward x y g)
  (let* ([room (- 1 (squares x))]
         [factor (/ (* 4 g) room (- 1 (squares y)) (sqrt (- (square (cosh-of x y)) 1)))])
    (/ (* factor (+ (- x y) (/ (* (squares (- x y)) x) room))) MISTAKE)))
(xla/defvjp distance (lambda (x y curvature g) [(toward x y g) (toward y x g) #f]))
(define (forward p [x : (Tensor f32 [n 3])])
  (distance (expand p.w [n 3]) (* 0.3 (tanh x)) -1.0))
"""
LAYER_NORM = """
(define (average x) (mean x -1 :keepdim #t))
(define (spread x) (sqrt (+ (average (square (- x (average x)))) 1e-5)))
(define (standard x) (/ (- x (average x)) (spread x)))
(xla/defvjp standard
  (lambda (x g)
    [(/ (- g (average g) (* (/ (standard x) MISTAKE) (average (* g (standard x))))) (spread x))]))
(define (forward p [x : (Tensor f32 [n 3])]) (standard (* p.w x)))
"""
W = np.float32([0.5, 0.3, -0.2])


@pytest.mark.parametrize("source", [DISTANCE, LAYER_NORM], ids=["distance", "layer norm"])
def test_the_corrected_rule_passes(source, tmp_path):
    report = assert_gradients(handwritten(tmp_path, source.replace("MISTAKE", "1"), w=W))
    statuses = {check.kind: check.status for check in report.checks}
    assert statuses == {"value": "not checked", "gradient": "pass", "rule": "pass", "mode": "pass"}


@pytest.mark.parametrize(
    ("source", "mistake", "line"),
    [(DISTANCE, "room", 10), (LAYER_NORM, "(spread x)", 7)],
    ids=["distance", "layer norm"],
)
def test_the_wrong_rule_fails_and_is_named(source, mistake, line, tmp_path, cli):
    folder = handwritten(tmp_path, source.replace("MISTAKE", mistake), w=W)
    outcome = cli("verify --gradients", folder)
    assert (outcome.status, "is not the gradient of that function" in outcome.out) == (1, True)
    assert f"model.esk:{line}\n" in outcome.out


def test_a_rule_that_gives_another_shape_fails(tmp_path):
    source = "(define (f x) (sin x)) (xla/defvjp f (lambda (x g) [(ones 2 7)]))"
    folder = handwritten(tmp_path, f"{source} (define (forward p x) (f (* p.w x)))", w=W)
    with pytest.raises(AssertionError, match="Differentiation stops here"):
        assert_gradients(load(folder), inputs={"x": normal(3)})
