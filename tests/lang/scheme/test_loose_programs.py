"""What the public compiler lets a program do, beyond R7RS."""

from pathlib import Path

import pytest

from eshkol_lang.errors import EshkolError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(define a (f 3)) (define (g x) (* x x)) (define f (lambda (x) (g x))) a", "9"),
        ("(define (f) (define y (g 2)) (define (g x) (- x)) y) (f)", "-2"),
        ("(let loop ([n 1]) (define y (g)) (: g (-> int)) (define (g) n) y)", "1"),
        ("(define a (f)) (define (f) 1) (define b (f)) (define (f) 2) [a b (f)]", "(1 1 2)"),
        ("(define plain abs) (define (abs x) [(plain x)]) (abs -1)", "(1)"),
        (
            """(define later (delay (f)))
               (define-syntax one (syntax-rules () [(_) 1]))
               (define (f) (one))
               (force later)""",
            "1",
        ),
    ],
)
def test_a_call_may_come_before_the_definition(text, expected, written):
    assert written(text) == expected


def test_a_value_is_not_computed_early(evaluate):
    with pytest.raises(EshkolError, match="k is used before its definition"):
        evaluate("(f) (define k 1) (define (f) k)")


def test_a_tensor_type_still_sees_the_sizes_defined_before_it(evaluate):
    with pytest.raises(EshkolError, match="n is 3"):
        evaluate(
            """(require eshkol/xla)
               (define later (delay f))
               (define n 3)
               (define (f [x : (Tensor f32 [n])]) x)
               (f (ones 2))"""
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("((lambda (x : Real y : (list real)) : Real (cons x y)) 1 '())", "(1)"),
        ("(let (((x : real) 2)) x)", "2"),
        ("((lambda ((a : (Tensor real)) (b : (Tensor float64 (2 3)))) b) 1 2)", "2"),
        (
            "[(range 0.5 3) (range 2.5) (range 1 0 -1/2) (range 1.0 3)]",
            "((0.5 1.5 2.5) (0 1 2) (1 1/2) (1 2))",
        ),
        ("(diff (lambda (x) (* x x x)) 'y)", "(lambda (x) 0)"),
        ("(diff (lambda (x) (sin x)) 'x)", "(lambda (x) (cos x))"),
        ("(map describe [1/2 '(a b) #(1)])", '("rational: 1/2" "pair (length 2)" "vector[1]")'),
        ("""(sexp->string '("a" . #\\b))""", '"(a . b)"'),
        ("""(sexp->canonical-string '("a"))""", r'"(\"a\")"'),
        ('(load "math/statistics.esk") (median [1 2 9])', "2.0"),
    ],
)
def test_an_expression_has_its_value(text, expected, written):
    assert written(text) == expected


def test_load_prefers_a_file_to_a_built_in_module(printed):
    Path("math.esk").write_text("(display 'own)")
    assert printed('(load "math.esk")') == "own"


def test_a_cache_forgets_what_was_used_least_recently(written):
    text = """(require core.cache)
              (define calls '())
              (define f (memoize/cap (lambda (x) (set! calls (cons x calls)) #f) 2))
              (for-each f '(a b a c a b))
              (reverse calls)"""
    assert written(text) == "(a b c b)"


@pytest.mark.parametrize(("compare", "sign"), [("", 1), ("(flip -)", -1)])
def test_a_priority_queue_sorts(compare, sign, evaluate, rng):
    keys = rng.integers(0, 20, 40).tolist()
    popped = evaluate(
        f"""(require core.collections)
            (define queue (make-pq {compare}))
            (for ([key [{" ".join(map(str, keys))}]]) (pq-push! queue key 'item))
            (for/list ([_ (pq-size queue)]) (car (pq-pop! queue)))"""
    )
    assert list(popped) == sorted(keys, key=lambda key: sign * key)


def test_sets_and_deques_hold_what_was_put_in(written):
    text = """(require core.collections)
              (define-values (a b line) (values (make-set) (make-set) (make-deque)))
              (for ([x 3]) (set-add! a x) (set-add! b (* 2 x)) (deque-push-back! line x))
              (let* ([front (deque-pop-front! line)] [back (deque-pop-back! line)])
                [(map (lambda (f) (set->list (f a b))) [set-union set-intersect set-difference])
                 front back (deque-peek-back line) (deque->list line)])"""
    assert written(text) == "(((0 1 2 4) (0 2) (1)) 0 2 1 (1))"


def test_a_run_of_tests_counts_checks_and_goes_on_after_an_error(printed):
    report = printed(
        """(require core.testing)
           (register-test "raises" (lambda () (check-approx 1 2 0.5) (car 0)))
           (register-test "holds" (lambda () (check-equal? 2.0 2) (check-raises car)))
           (display (run-tests))
           (reset-tests!)"""
    )
    assert "FAIL (2 check(s))\n  [test] holds … OK\n" in report
    assert report.endswith("Passed: 2\n  Failed: 2\n  RESULT: FAILURES\n#f")
