"""Expected values are closed forms. `(display "")` forces JAX, where a tape would otherwise do."""

import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eshkol_lang.errors import EshkolError
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.writer import display

pytestmark = pytest.mark.usefixtures("quickly_compiled")

both_ways = pytest.mark.parametrize("effect", ["", '(display "")'], ids=["tape", "jax"])


@both_ways
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(derivative (lambda (x) ! (vector (* x x) 3)) 4.0)", "#(8 0)"),
        ("(derivative (lambda (x) (* x (derivative (lambda (y) ! (+ x y)) 1.0))) 1.0)", "1"),
        ("(derivative (lambda (x) ! (abs x)) 0.0)", "0"),
        ("(gradient (lambda (x y) ! (* x x y)) 3 4)", "#(24 9)"),
        ("((gradient (lambda (v) ! (* (vref v 0) (vref v 1)))) #(2 5))", "#(5 2)"),
        (
            "(gradient (lambda (v) ! (vector-set! v 0 (* 3 (vref v 1))) (vref v 0)) (vector 1 2))",
            "#(0 3)",
        ),
        ("(gradient (lambda (x) ! (* x (stop-gradient x))) 3.0)", "3"),
        ("(jacobian (lambda (x y) ! (list (* x y) 3)) '(2 5))", "#((5 2) (0 0))"),
        ("(jacobian (lambda (x y) ! (* x y)) '(2 5))", "#((5 2))"),
        ("(hessian (lambda (x y) ! (* x x y)) (vector 1 2))", "#((4 2) (2 0))"),
        ("(hessian (lambda (x) ! (* x x x)) 2.0)", "12"),
        ("(laplacian (lambda (x y) ! (* x x y y)) #(1 2))", "10"),
        ("(divergence (lambda (x y) ! (vector (* x x) (* x y))) #(3 4))", "9"),
        ("(curl (lambda (x y) ! (vector (- y) x)) #(1 1))", "#(0 0 2)"),
        ("(directional-derivative (lambda (x y) ! (* x y)) (vector 2 3) #(1 10))", "23"),
        ("(gradient (lambda (p) (laplacian (lambda (x y) ! (* x x x y)) p)) #(1 2))", "#(12 6)"),
        ("(taylor (lambda (x) ! (/ 1 (- 1 x))) 0.5 3)", "(2 4 8 16)"),
        ("(derivative-n (lambda (x) ! (expt x 4)) 0.0 4)", "24"),
        ("(taylor (lambda (x) ! (expt 0.0 x)) 2.0 1)", "(0 0)"),
        ("(let ([n 0]) (taylor (lambda (x) ! (set! n (+ n 1)) x) 1.0 3) n)", "1"),
        ("(D (lambda (a) (let ([c 0]) (D (lambda (b) ! (set! c (* a b)) b) 2.0) c)) 3.0)", "2"),
        ("(D (lambda (a) (call/cc (lambda (k) (D (lambda (b) ! (k (* a b))) 2.0)))) 3.0)", "2"),
    ],
)
def test_derivatives_of_numbers(text, expected, effect, evaluate):
    assert display(evaluate(text.replace(" ! ", f" {effect} "))).replace("-0.0", "0") == expected


def test_derivatives_at_an_exact_number_are_exact(evaluate):
    assert evaluate("(hessian (lambda (x) (expt x 4)) 1/3)") == Fraction(4, 3)
    assert evaluate("(derivative-n (lambda (x) (/ 1 (- 1 x))) 0 30)") == math.factorial(30)


UNARY = ["exp", "log", "sqrt", "abs", "square", "negate"]
UNARY += [a + f + h for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")]
UNARY.remove("acosh")
BINARY = ["+", "-", "*", "/", "expt", "max", "min", "modulo", "remainder", "atan"]


@pytest.mark.parametrize(
    "body",
    [*(f"({f} x)" for f in UNARY), "(acosh (+ x 1))", *(f"({f} (exp x) (* 3 x))" for f in BINARY)],
)
def test_both_tapes_agree_with_jax(body, evaluate):
    first, second, series, by_jax = evaluate(
        f"""(define (f x) {body})
            (define (g x) (display "") (f x))
            [(derivative f 0.4) (hessian f 0.4) (taylor f 0.4 2)
             [(gradient g 0.4) (hessian g 0.4)]]"""
    )
    _, linear, quadratic = series
    assert [first, second, linear, 2 * quadratic] == pytest.approx([*by_jax, *by_jax], rel=1e-12)


@settings(max_examples=30)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=6), st.fractions(-3, 3, max_denominator=9))
def test_a_polynomial_has_its_closed_form_derivatives(coefficients, x):
    horner = (
        f"(lambda (x) (fold (lambda (t c) (+ (* t x) c)) 0 '({' '.join(map(str, coefficients))})))"
    )
    found = Interpreter().evaluate(f"[(derivative {horner} {x}) (derivative-n {horner} {x} 3)]")
    powers = list(enumerate(reversed(coefficients)))
    assert list(found) == [
        sum(c * math.perm(n, k) * x ** (n - k) for n, c in powers if n >= k) for k in (1, 3)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(hessian (lambda (x) (sum (* x x x))) (tensor [1 2]))", "#((6 0) (0 12))"),
        ("(shape (jacobian (lambda (m) (matmul m v)) (ones 2 3)))", "(2 2 3)"),
        (
            "(gradient (checkpoint (lambda (x) (guard (e [#t x]) (if (> x 0) (raise 1) 0)))) 1.0)",
            "1",
        ),
        ("(guard (e [(eq? e 'oops) 1]) ((vmap (lambda (x) (if (> x 0) (raise 'oops) x))) v))", "1"),
        ("(jvp square v (ones 3))", "#(1 4 9) #(2 4 6)"),
        ("(vjp square v (tensor [1 0 2]))", "#(1 4 9) #(2 0 12)"),
        ("(let-values ([(y pull) (vjp sin 0.0)]) [(pull 2) (pull 3)])", "(2 3)"),
        (
            "(gradient (lambda (p) (* p.k p.rate (sum p.w))) (record :k 3 :rate 2.0 :w v :tag 'a))",
            "(record :k #f :rate 18 :w #(6 6 6) :tag a)",
        ),
        ("(gradient (lambda (x) (if (> (sum x) 0) (sum (* x x)) 0)) v)", "#(2 4 6)"),
        (
            "(gradient (lambda (x) (while (> (sum x) 1) (set! x (/ x 2))) (sum x)) (tensor [3]))",
            "#(0.25)",
        ),
        ("((vmap (gradient (lambda (x) (* x x x)))) v)", "#(3 12 27)"),
        ("(gradient (lambda (x) (sum ((vmap square) x))) v)", "#(2 4 6)"),
        ("((vmap (hessian (checkpoint (lambda (x) (* x x x))))) v)", "#(6 12 18)"),
        ("(jvp (lambda (x) (checkpoint ((vmap square) x))) v v)", "#(1 4 9) #(2 8 18)"),
        ("((jit (hessian (jit (lambda (x) (* x x x))))) 2.0)", "12"),
        ("((vmap (vmap square) :in-axes 1) (tensor [[1 2] [3 4]]))", "#((1 9) (4 16))"),
        ("((vmap * :in-axes [0 #f] :out-axes 1) (tensor [1 10]) v)", "#((1 10) (2 20) (3 30))"),
        ("(xla/map (lambda (x) (+ x 1)) v :dimensions [0])", "#(2 3 4)"),
        ("((vmap (lambda (x) (do ([x x (/ x 2)] [n 0 (+ n 1)]) ((< x 1) n)))) v)", "#(1 2 2)"),
        (
            """(gradient (lambda (x) (sum ((vmap (lambda (x) (if (> x 0) (sqrt x) x))) x)))
                         (tensor [-1 4]))""",
            "#(1 0.25)",
        ),
    ],
)
def test_transformations_of_tensors_compose(text, expected, shown):
    assert shown(text) == expected


def test_a_value_stored_during_differentiation_is_an_ordinary_one_afterwards(shown):
    assert (
        shown(
            """(define last 0) (define history '())
           (gradient (lambda (x) (set! last (* x x)) last) 3.0)
           (gradient (lambda (x) (set! history (cons (* 2 x) history)) (sum x)) v)
           [(+ last 1) (* 1 (car history))
            (+ 1 (call/cc (lambda (k) (gradient (lambda (x) (k (* 2 x))) 3.0))))]"""
        )
        == "(10 #(2 4 6) 7)"
    )


def test_a_checkpoint_keeps_less_for_the_backward_pass(xla):
    def kept(wrap):
        chain = f"(lambda (x) ({wrap} (sin (sin (sin (sin x))))))"
        return len(xla(f"(let-values ([(y pull) (vjp {chain} v)]) pull)").settings)

    assert kept("checkpoint") == kept("values") - 3


DOUBLED = "(define (f x) (* x x x)) "
RULES = [
    "(xla/defvjp f (lambda (x g) [(* g 6 x x)]))",
    "(xla/defjvp f (lambda (x dx) (* dx 6 x x)))",
]


@pytest.mark.parametrize("rule", RULES)
def test_a_custom_rule_holds_under_every_transformation(rule, shown):
    assert (
        shown(
            f"""{DOUBLED} {rule}
            [(f 2.0) (gradient f 2.0) (derivative f 2.0) (hessian f 2.0) (derivative-n f 2.0 3)
             ((vmap (gradient f)) v) ((jit (gradient f)) 2.0) (gradient (checkpoint f) 2.0)]"""
        )
        == "(8 24 24 24 12 #(6 24 54) 24 24)"
    )


CLIPPED = "(custom-vjp identity (lambda (x g) [(clip g -1 1)]))"
CLOSED = "(lambda (a) (({} (lambda (x) (* a x)) (lambda (x g) {})) a))"


def test_a_pullback_need_not_be_linear(shown):
    assert shown(f"(gradient (lambda (x) (sum (* 5 ({CLIPPED} x)))) v)") == "#(1 1 1)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(gradient sum (tensor [1] :dtype i64))", "the embedding"),
        ("(gradient square v)", "returns one float"),
        ("(derivative square v)", "needs a number"),
        ("(jvp square v (ones 2))", r"tensor \[3\]"),
        ("(divergence (lambda (x) (concat [x x])) v)", "keeps its shape"),
        (f"(jvp {CLIPPED} v v)", "not linear"),
        ("(gradient (custom-vjp sum (lambda (x g) [g])) v)", r"tensor \[3\]"),
        (f"(gradient {CLOSED.format('custom-vjp', '[g]')} 2.0)", "uses another variable"),
        (f"(gradient {CLOSED.format('custom-jvp', 'g')} 2.0)", "uses another variable"),
        (f"((jit (gradient {CLOSED.format('custom-jvp', 'g')})) 2.0)", "uses another variable"),
        ("((vmap (lambda (x) (display x) x)) v)", "display has an effect"),
        ("(define n 0) ((vmap (lambda (x) (set! n 1) x)) v)", "set! changes"),
        ("((vmap (lambda (x) (tensor-set! x 0 1) x)) (ones 2 2))", "changes something"),
        (
            "(gradient (lambda (x) (tensor-set! (checkpoint (if (> (sum x) 0) x v)) 0 0) 1) v)",
            "copied",
        ),
        ("(gradient (custom-vjp (lambda (x) (tensor-set! x 0 9) (sum x)) list) v)", "copied"),
        ("(gradient (lambda (x) (imag-part (sqrt x))) -4)", "complex"),
        ("(define (f x) :max-steps 3 x)", "belongs to"),
        ("((vmap +) v (ones 2))", "one batch size"),
        ("((vmap (lambda (i) (gather v i))) (tensor [0 5] :dtype i64))", "index 5"),
    ],
)
def test_what_has_no_right_answer_is_an_error(text, message, xla):
    with pytest.raises(EshkolError, match=message):
        xla(text)


def test_a_gradient_that_is_taken_often_still_sees_each_change(shown):
    assert (
        shown(
            """(define k 2) (define calls (zeros 1))
           (define (f x) (tensor-set! calls 0 (+ (vref calls 0) 1)) (* k (sum x)))
           (for ([_ 23]) (gradient f v))
           (set! k 14)
           (let ([slopes (gradient f v)]) [(vref calls 0) slopes])"""
        )
        == "(24 #(14 14 14))"
    )
