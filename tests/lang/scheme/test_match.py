import pytest

from eshkol_lang.data import Record
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine


@pytest.mark.parametrize(
    ("subject", "pattern", "body", "expected"),
    [
        ("5", "5", "1", "1"),
        ("5", "5.0", "1", "no"),
        ("(string #\\a)", '"a"', "1", "1"),
        (":he", ":he", "1", "1"),
        ("'(a b)", "'(a b)", "1", "1"),
        ("'()", "()", "1", "1"),
        ("[1 2]", "(list a b)", "[b a]", "(2 1)"),
        ("[1 2 3]", "[a b]", "a", "no"),
        ("[1]", "[a b]", "a", "no"),
        ("[1 2 3]", "(a b . c)", "c", "(3)"),
        ("[1 2 3]", "(list* a b)", "b", "(2 3)"),
        ('"ab"', "(cons a d)", "a", "no"),
        ("[1 2 3 4]", "(list a b ... c)", "[a b c]", "(1 (2 3) 4)"),
        ("[1]", "(list a b ... c)", "a", "no"),
        ("'((a 1 2) (b))", "[[k v ...] ...]", "[k v]", "((a b) ((1 2) ()))"),
        ("[1 'x]", "[(? number? n) ...]", "n", "no"),
        ("(vector 1 2)", "(vector a b)", "b", "2"),
        ("#(1 2 3)", "#(a b ...)", "b", "(2.0 3.0)"),
        ("4", "(and n (? even?) (not 2))", "n", "4"),
        ("[1 2]", "(or [x 1] [1 x])", "x", "2"),
        ("[1 2]", "[a a]", "a", "no"),
        ("['+ 1 2 3]", "`(+ ,a . ,rest)", "[a rest]", "(1 (2 3))"),
        ("['f (vector 'v 1) 2 3]", "`(f #(v ,a) ,@rest)", "[a rest]", "(1 (2 3))"),
        ("3", "n :when (> n 5)", "n", "no"),
        ("7", "n (when (> n 5))", "n", "7"),
        ("(make-box [1 2])", "(box [a b])", "b", "2"),
        ("(make-box 1)", "(make-box a)", "a", "1"),
        ("(vector 'Other 1)", "(box a)", "a", "no"),
        ("([1] [2])", "((cons a _) (cons b _))", "[a b]", "(1 2)"),
        ("(reverse [1 2])", "(a b)", "a", "2"),
    ],
)
def test_a_pattern_fits_what_it_describes(subject, pattern, body, expected, written):
    program = f"""(define (go) (match {subject} [{pattern} {body}] [_ 'no]))
                  (define-record-type <box> (make-box content) box? (content unbox))
                  (go)"""
    assert written(program) == expected


def test_a_constructor_pattern_takes_a_named_record_apart(evaluate):
    f = evaluate("(lambda (e) (match e [(Num n) n] [(App '+ x) (- x)] [(App _ x) x]))")
    assert machine.call(f, Record({"operator": evaluate("'+"), "x": 3}, "App")) == -3


def test_a_failed_clause_leaves_no_binding_behind(written):
    assert written("(let ([a 0]) (match [1 2] [[a 9] a] [(or [a 8] [_ 2]) a]))") == "0"


def test_a_clause_is_in_tail_position(evaluate, monkeypatch):
    monkeypatch.setattr("eshkol_lang.evaluator.procedures.MAX_DEPTH", 50)
    text = "(define (f xs) (match xs [[] 0] [(cons (? number?) rest) (f rest)])) (f (range 1000))"
    assert evaluate(text) == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(match [1 2] [[a] a])", r"no clause of this match fits \(1 2\)"),
        ("(match 1 [(cons a) a])", "this cons pattern is malformed"),
        ("(match 1 [[a ... b ...] a])", "one ellipsis"),
        ("(match 1 [x])", "needs a body"),
        ("(define-record-type P (p x) p? (x px)) (match (p 1) [(P a b) a])", "P has 1 field"),
    ],
)
def test_a_mistake_gets_a_message(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(text)
