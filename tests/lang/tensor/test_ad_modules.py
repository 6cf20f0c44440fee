"""The public compiler's `core.ad` modules, against closed forms and the `gradient` operator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.errors import EshkolError

FORMULAS = {
    **{name: f"({name} x)" for name in ("sqrt", "sin", "cos", "exp", "log", "tanh", "abs")},
    "neg": "(- x)",
    "relu": "(max x 0)",
    "sigmoid": "(/ (+ 1 (exp (- x))))",
    **{name: f"({name} x y)" for name in ("add", "sub", "mul", "div", "pow")},
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_step_on_a_tape_agrees_with_gradient(name, run):
    formula = FORMULAS[name]
    taped, expected = run(
        f"""(define (f x y) (* x {formula}))
            (define t (ad-tape-new))
            (define-values (x y) (values (ad-var t 0.7) (ad-var t 3)))
            (define z (ad-mul t x (ad-{name} t x {"y" * formula.endswith("y)")})))
            (ad-backward t z)
            (ad-backward t z)
            [[(ad-value t z) (ad-gradient t x) (ad-gradient t y)]
             (cons (f 0.7 3.0) (tensor->list (gradient f #(0.7 3))))]"""
    )
    assert_allclose(taped, expected, rtol=1e-12)


def on_tape(value, body):
    return f"""(with-tape "test" (lambda ()
                 (let* ([t (current-tape)] [x (tape-input t {value})]) {body})))"""


CASES = {
    "core.ad.tape": {
        on_tape(3, "(tape-log t (tape-const t 0.0)) (tape-gradient t (tape-pow t x 3) [x])"): [27],
        on_tape(3, "(tape-gradient t (tape-mul t x (tape-const t (vector 1 2))) [x])"): [3],
        on_tape(2, "(tape-gradient t (record-fd-op! t [x x] (partial apply *)) [x])"): [4],
        on_tape(2, "(let ([old (tape-snapshot t)]) (vector-set! x 0 9) (tape-restore t old) x)"): [
            2,
            0,
        ],
    },
    "core.ad.tape core.ml.gradient_estimators": {
        on_tape(2.4, "(tape-gradient t (tape-square t (straight-through-round t x)) [x])"): [4],
        on_tape(
            "(vector 1 0)",
            """(let ([hard (straight-through-onehot t (gumbel-softmax-det t x 2 (vector 0 1)))])
                 (tape-gradient t (tape-mul t hard (tape-const t (vector 8 0))) [x]))""",
        ): [[1, -1]],
    },
    "core.ad.guw": {
        "(mixed-partial (lambda (v) (exp (* (vref v 0) (vref v 1)))) #(1 2) [1 0 1])": 4 * np.e**2,
        "(map cdr (gradient-n (lambda (v) (* (vref v 0) (square (vref v 1)))) #(5 7) 3))": [
            *(0, 2, 0, 0)
        ],
        "(taylor-propagate (lambda (v) (* (vref v 0) (vref v 1))) #(1 2) [1 3] 3)": [2, 5, 3, 0],
    },
    "core.ad.taylor_numerics": {
        "(taylor-ode-solve * 1.0 0.0 1.0 8 5)": np.exp(0.5),
        "[(taylor-root cos 1 1) (taylor-root cos 1 3)]": [np.pi / 2] * 2,
        "(taylor-inverse-series exp 0.0 4)": [0, 1, -1 / 2, 1 / 3, -1 / 4],
    },
    "core.ad.tensor_tower": {
        "(tt-sum (tt-tanh (tt-from-scalar-series #(1) [0 1 0 0])))": [0, 1, 0, -1 / 3],
        "(tt-sum (tt-sigmoid (tt-from-scalar-series #(2) [0 1 0 0])))": [1 / 2, 1 / 2, 0, -1 / 6],
        """(let ([a (tt-from-scalar-series (ones 2 2) (taylor exp 0 3))])
             (map (lambda (f) (tt-nth-derivative (tt-sum (f a a)) 3))
                  [tt-matmul-cauchy tt-conv2d-cauchy]))""": [64, 32],
    },
}


@pytest.mark.parametrize(("module", "text"), [(m, text) for m in CASES for text in CASES[m]])
def test_a_result_agrees_with_a_closed_form(module, text, run):
    assert_allclose(run(f"(require {module}) {text}"), CASES[module][text], rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(("start", "message"), [(0, "slope is 0"), (0.3, "found no root")])
def test_a_root_that_does_not_exist_is_an_error(start, message, run):
    with pytest.raises(EshkolError, match=message):
        run(f"(require core.ad.taylor_numerics) (taylor-root (lambda (x) (+ 1 (* x x))) {start} 1)")
