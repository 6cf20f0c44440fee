"""Annotations, as they are enforced while a program runs."""

import numpy as np
import pytest

from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import procedures
from eshkol_lang.evaluator.machine import call
from eshkol_lang.syntax.writer import display
from support.models import listing, needs_shared

SETUP = """(require eshkol/xla eshkol/types)
  (define-type (Matrix m n) (Tensor f32 [m n]))
  (define-type Batch (Tensor f32 [n 2]))
  (define-type Even (Tensor f32 [n]) :where (even? n))
  (define-type Dense (Record [w : (Tensor f32 [m n])] [b : (Tensor f32 [n])] [k : Nat 3]))
  (define-type-function (halved n) (quotient n 2))
  (define (join [a : (Tensor t [m])] [b : (Tensor t [n])]) : (Tensor t [(+ m n)]) (concat [a b]))
  (define (add [a : (Tensor t s)] [b : (Tensor t r)]) : (Tensor t (broadcast-shape s r)) (+ a b))
  (define (heads [x : (Tensor f32 [... d])] [h : Nat]) : (Tensor f32 [... h ?])
    :where (= (modulo d h) 0)
    (reshape x (append (drop-right (shape x) 1) [h -1])))
  (define (eat [x : (Owned (Tensor f32 [n]))]) (tensor-set! x 0 9) x)"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(shape (join (ones 2) (ones 3)))", "(5)"),
        ("(shape (add (ones 2 1) (ones 3)))", "(2 3)"),
        ("(shape (heads (ones 5 6) 2))", "(5 2 3)"),
        ("((lambda ([a : Batch] [b : Batch]) 1) (ones 1 2) (ones 5 2))", "1"),
        ("((lambda ([a : (Matrix r c)]) [r c]) (ones 1 2))", "(1 2)"),
        (
            "((lambda ([a : (Tensor kind [rest... n])]) [kind rest n]) (ones 1 2 3))",
            "(f32 (1 2) 3)",
        ),
        ("((lambda ([x : (Tensor dtype shape)]) (shape x)) (ones 2))", "(2)"),
        ("((lambda ([p : Dense]) p.b) (record :w (ones 2 1) :b (ones 1) :more 0))", "#(1)"),
        (
            """((lambda ([x : (Tensor f32 [(halved n)])] [y : (Tensor f32 [n])]) n)
                (ones 2) (ones 5))""",
            "5",
        ),
        ("((lambda ([mask : (Tensor bool [n]) #f]) mask))", "#f"),
        ("((lambda (x) : {Random} (+ x 1)) 1)", "2"),
        ("((lambda (x) : Int !{Random, State} (+ x 1)) 1)", "2"),
        ("((lambda ([x : Mystery]) : (Other a) x) 1)", "1"),
        (
            """(define (halve [x : (Tensor f32 [n])]) : (Tensor f32 [n])
                 (if (> (sum x) 1) (halve (/ x 2)) x))
               [((jit halve) (tensor [8])) (why-interpreted halve (tensor [8]))]""",
            "(#(1) #f)",
        ),
        ("(let* ([x (ones 2)] [copy (tensor-copy x)]) [((jit eat) x) copy])", "(#(9 1) #(1 1))"),
        (
            """(define own (jit (lambda ([w : (Owned Tensor)]) (* w w))))
               (own (ones 2))
               (gradient (lambda (x) (sum (own (* x 2)))) (ones 2))""",
            "#(8 8)",
        ),
        ("(gradient (lambda (x) (sum (eat x))) (ones 2))", "#(0 1)"),
    ],
)
def test_values(text, expected, evaluate):
    assert display(evaluate(f"{SETUP} {text}")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(join (ones 2) (ones 3 :dtype f16))", "got f16, but t is f32 in join's a"),
        ("(heads (ones 5 6) 4)", r"needs \(= \(modulo d h\) 0\), but d is 6"),
        ("(heads (ones 5 6) -2)", "h must be a whole number from 0"),
        (
            "((lambda ([x : (Tensor f32 [n])]) : (Tensor f32 [(* 2 n)]) x) (ones 3))",
            r"\(\* 2 n\) is 6",
        ),
        (
            "((lambda ([x : (Tensor f32 [... n])]) : (Tensor f32 [... n]) (sum x 0)) (ones 2 3))",
            r"\.\.\. is \[2\]",
        ),
        ("((lambda ([x : (Tensor f32 [m ... n])]) 0) (ones 2))", r"got shape \[2\]"),
        ("((lambda ([x : Even]) 0) (ones 3))", "n is 3"),
        ("((lambda ([x : Nat :where (> x 2)]) 0) 1)", "does not hold"),
        ("((jit (lambda ([x : Float :where (> x 2)]) x)) 1.0)", "does not hold"),
        ("((lambda ([p : Dense]) 0) (record :w (ones 2 1) :b (ones 2)))", "p.b must be"),
        ("((lambda ([p : Dense]) 0) (record :w (ones 2 1)))", "p has no field b"),
        ("((lambda ([xs : (List Batch)]) 0) [(ones 1 2) (ones 1 3)])", "xs.1 must be"),
        ("((lambda ([f : (-> Int Int)]) 0) (lambda (a b) a))", "a procedure of 1 argument"),
        ("((lambda () : (Values Int Int) (values 1 2.5)))", "result.1 must be a whole number"),
        ("(define x : (Tensor f32 [3]) (ones 2))", r"x must be f32 \[3\], got shape \[2\]"),
        ("(let ([x : Batch (ones 2)]) x)", "x must be"),
        ("(: f (-> Nat Nat Nat)) (define (f a) a)", "f has 1 parameter, unlike its type"),
        ("(define x : Batch)", "has a type but no value"),
        ("(: f (-> Batch Int)) (define (f x) 0.5) (f (ones 1 2))", "f's result must be"),
        ("(define (f x) : {} (-> Batch Int) 0) (f (ones 2))", "f's x must be"),
        ("(lambda ([x : (Matrix 1)]) x)", "takes 2 arguments"),
        ("(lambda ([x : (Tensor n [n])]) x)", "n is a size elsewhere"),
        ("((lambda ([x : (Tensor f32 [(list 1)])]) x) (ones 1))", "must give a size"),
        ("(let ([x (ones 2)]) (eat x) (+ x 1))", "moved to eat"),
        ("(let ([x (ones 2)]) ((jit eat) x) (display x))", "moved to eat"),
        ("(let ([x (ones 2)]) (eat x) ((jit (lambda () (+ x 1)))))", "moved to eat"),
    ],
)
def test_errors(text, message, evaluate):
    with pytest.raises(EshkolError, match=message):
        evaluate(f"{SETUP} {text}")


def test_a_checked_result_leaves_a_tail_call_one(evaluate, monkeypatch):
    monkeypatch.setattr(procedures, "MAX_DEPTH", 50)
    text = """(define (even [n : Int]) : Bool (or (= n 0) (odd (- n 1))))
              (define (odd [n : Int]) : Bool (and (> n 0) (even (- n 1))))"""
    assert evaluate(f"(require eshkol/xla) {text} (even 500)") is True


def test_without_xla_a_wrong_tensor_only_warns_and_once(evaluate, capsys):
    assert (
        evaluate("(define (f [x : (Tensor f64 [3])] [n : int]) n) (f #(1 2) 0) (f #(1) 0.5)") == 0.5
    )
    assert capsys.readouterr().err.count("warning[shape-mismatch]: f's x must be f64 [3]") == 1


@pytest.mark.parametrize(("type_", "is_donated"), [("(Owned Tensor)", True), ("Tensor", False)])
def test_a_compiled_call_puts_its_result_in_an_owned_buffer(type_, is_donated, evaluate):
    step, x = evaluate(
        f"(require eshkol/xla) [(jit (lambda ([x : {type_}]) (* x 2))) (+ (ones 999) 1)]"
    )
    buffer = x.array.unsafe_buffer_pointer()
    result = call(step, x).array
    assert (result.unsafe_buffer_pointer() == buffer) == is_donated
    np.testing.assert_array_equal(result, np.full(999, 4))


@needs_shared
def test_the_listed_type_function_runs(evaluate):
    text = listing("000", "6.1.3 Broadcasting")
    use = "(shape (add (ones 1 3) (ones 2 1)))"
    assert display(evaluate(f"(require eshkol/xla eshkol/types) {text} {use}")) == "(2 3)"
