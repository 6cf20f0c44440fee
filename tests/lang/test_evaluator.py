import tracemalloc

import pytest

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(let* ([x 1] [x (+ x 1)]) [x (* x 1/4)])", "(2 1/2)"),
        ("(define (f a [b 2] :by [c 3] . rest) [a b c rest]) (f 1 :by 9)", "(1 2 9 ())"),
        ("(define r (record :layers [(record :w 5)])) r.layers.0.w", "5"),
        ("(define (f) (define a 1) (set! a (+ a 1)) (define b (* a 2)) b) (f)", "4"),
        ("(let ([x 2]) `(a ,x ,@[x x] . ,x))", "(a 2 2 2 . 2)"),
        ("(call-with-values (lambda () (values 1 2)) -)", "-1"),
        ("(+ 1 (call/cc (lambda (k) (* 10 (k 2)))))", "3"),
        ("(with-exception-handler (lambda (e) 10) (lambda () (+ 1 (raise-continuable 0))))", "11"),
        ("(module m (provide f) (define hidden 3) (define (f) hidden)) (f)", "3"),
        ("(define-macro (twice x) `(* 2 ,x)) (twice 21)", "42"),
        ("(let ([value 5] [if list]) (or #f value))", "5"),
        (
            """(define-syntax swap! (syntax-rules () [(_ a b) (let ([t a]) (set! a b) (set! b t))]))
               (let ([t 1] [u 2]) (swap! t u) [t u])""",
            "(2 1)",
        ),
        (
            """(let ([trail '()] [again #f])
                 (define (note x) (set! trail (cons x trail)))
                 (dynamic-wind (lambda () (note 'in))
                               (lambda () (call/cc (lambda (k) (set! again k))))
                               (lambda () (note 'out)))
                 (if (< (length trail) 4) (again #f) (reverse trail)))""",
            "(in out in out)",
        ),
    ],
)
def test_a_program_has_its_value(text, expected, evaluate):
    assert write(evaluate(text)) == expected


def test_a_tail_call_takes_no_memory(evaluate):
    evaluate("1")
    tracemalloc.start()
    assert evaluate("(let loop ([i 0]) (cond [(= i 100000) i] [else (loop (+ i 1))]))") == 100_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_recursion_goes_deep_and_runaway_recursion_ends(evaluate):
    count = "(define (count n) (if (= n 0) 0 (+ 1 (count (- n 1)))))"
    assert evaluate(f"{count} (count 100000)") == 100_000
    with pytest.raises(EshkolError, match="recursion is too deep"):
        evaluate(f"{count} (count -1)")


def test_an_error_shows_the_form_the_shapes_the_callers_and_a_hint(evaluate):
    with pytest.raises(EshkolError) as caught:
        evaluate(
            "(require eshkol/xla)\n"
            "(define (f x w) (relu (matmul x w)))\n"
            "(sum (f (ones 2 784) (ones 128 784)))"
        )
    assert str(caught.value).splitlines() == [
        "error[shape-mismatch]: matmul needs equal inner sizes, got 784 and 128",
        "  --> <text>:2:23",
        " 2 | (define (f x w) (relu (matmul x w)))",
        "   |                       ^^^^^^^^^^^^ a is f32 [2 784], b is f32 [128 784]",
        "  called from <text>:3:6: (f (ones 2 784) (ones 128 784))",
        "hint: the second operand looks transposed; try (transpose …) on it",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(let ([hidden 1]) hiden)", "did you mean hidden"),
        ("(jit car)", r"add \(require eshkol/xla\)"),
        ("((lambda (a) a) 1 2)", "takes 1 argument, got 2"),
        ("(car 5)", "car needs a pair, got 5"),
        ("(/ 1 0)", "divisor of 0"),
        ("(let ([x]) x)", "expected a name"),
        ("(module m (provide f) (define g 3) (define (f) g)) g", "g is not defined"),
    ],
)
def test_a_mistake_gets_a_message(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(text)
