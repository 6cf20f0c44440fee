import pytest

from eshkol_lang.errors import EshkolError

POINT = "(define-record-type point (make-point y x) point? (x px set-px!) (y py))"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(case (* 2 3) [(2 3 5) 'prime] [(4 6) 'composite])", "composite"),
        ("(case 'c [(a e) 'vowel] [else => list])", "(c)"),
        ("(case 5 [(5) => -] [else 0])", "-5"),
        ("(let ([a 1]) (let ([[a _ b] [2 3 a]] [c a]) [a b c]))", "(2 1 1)"),
        ("(let* ([[a b] [1 2]] [[b a] [a b]] [[n : Int] 3]) [a b n])", "(2 1 3)"),
        ("(guard (e [#t 'refused]) (let ([[a b] [1 2 3]]) a))", "refused"),
        ("(fold-map (lambda (sum a b) [(+ sum a) (* sum b)]) 1 [1 2] [5 6])", "(4 (5 12))"),
        ("(guard (e [#t 'refused]) (fold-map (lambda (t a b) [t a]) 0 [1 2] [3]))", "refused"),
        ("(numbered (record :h10 'b :norm 0 :h9 'a :h 0) 'h)", "(a b)"),
        ("(let ([a 1] [b 2]) (let-values ([(a b) (values b a)] [(c) a]) [a b c]))", "(2 1 1)"),
        ("(let*-values ([(a . b) (values 1 2 3)] [all (values a b)]) all)", "(1 (2 3))"),
        ("(define-values (a b . c) (values 1 2 3)) [a b c]", "(1 2 (3))"),
        (
            "(let () (define-values (q r) (floor/ -7 2)) (define-values () (values)) [q r])",
            "(-4 1)",
        ),
        ("(define f (case-lambda [(a) 1] [(a b) 2] [all all])) [(f 0) (f 0 0) (f)]", "(1 2 ())"),
        (f"{POINT} (let ([p (make-point 1 2)]) (set-px! p 5) [p (py p)])", "(#(point 5 1) 1)"),
        (f"(let () {POINT} (map point? [(make-point 1 2) (vector 1 2 3) 5]))", "(#t #f #f)"),
        ("(define (f r) (last r)) (define-record-type t (t a) #f (a last)) (f (t 7))", "7"),
        ("(cond-expand [(and r7rs (not other) (library (scheme base))) 1] [else 2])", "1"),
        ("(cond-expand [(library (no such)) (define x 1)] [else (define x 2)]) x", "2"),
        ('(let ([n 2]) "n=~{n}, next=~{(+ n 1)} ~~{")', r'"n=2, next=3 ~\x7b;"'),
        (
            "(with-region ('scratch 64) (define x (owned [1])) (borrow x (the list (move x))))",
            "(1)",
        ),
        ("(eval '(* 7 3) (environment '(scheme base)))", "21"),
        ("(define-macro (dup x) (let ([g (gensym)]) `(let ([,g ,x]) [,g ,g]))) (dup 1)", "(1 1)"),
    ],
)
def test_a_form_has_its_value(text, expected, written):
    assert written(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(guard (e [(assq 'a e) => cdr] [(assq 'b e)]) (raise '((a . 42))))", "42"),
        ("(guard (e [(assq 'a e) => cdr] [(assq 'b e)]) (raise '((b . 23))))", "(b . 23)"),
        ("(guard (e [else ['outer e]]) (guard (e [(string? e) 0]) (raise 1)))", "(outer 1)"),
        ("(call-with-values (lambda () (guard (e [#f 0]) (values 1 2))) list)", "(1 2)"),
        (
            """(guard (e [(error? e) (cons (error-object-message e) (error-object-irritants e))])
                 (error "bad" 1 'x))""",
            '("bad" 1 x)',
        ),
        (
            """(with-exception-handler (lambda (e) 10)
                 (lambda () (guard (e [#f 0]) (+ 1 (raise-continuable 0)))))""",
            "11",
        ),
        ("(guard (e [#t e]) (car 0))", "#<exception>"),
        ("(guard (e [#t 'caught]) (gradient (lambda (x) (raise 'up)) 1.0))", "caught"),
        (
            """(define p (make-parameter 1 (lambda (x) (* 10 x))))
               [(p) (parameterize ([p 2]) (p))
                (guard (e [#t (p)]) (parameterize ([p 3]) (raise 0)))]""",
            "(10 20 10)",
        ),
        (
            """(define n 0)
               (define p (delay (begin (set! n (+ n 1)) (if (> n 5) n (force p)))))
               [(force p) (force p) (force (make-promise 1))
                (promise? (force (delay (delay 1))))]""",
            "(6 6 1 #t)",
        ),
        (
            """(define (wait n) (if (= n 0) (delay 0) (delay-force (wait (- n 1)))))
               (force (wait 20000))""",
            "0",
        ),
    ],
)
def test_control_goes_where_the_standard_says(text, expected, written):
    assert written(text) == expected


@pytest.mark.parametrize(
    ("pattern", "template", "expected"),
    [
        ("(a b ...) ...", "(a ... (b ... ...))", "(1 4 (2 3 5))"),
        ("(a b ...) ...", "(((a b) ...) ...)", "(((1 2) (1 3)) ((4 5)))"),
        ("(a ...) (b ...)", "((a b ...) ...)", "((1 4 5) (2 4 5) (3 4 5))"),
        ("(a ... z) . rest", "(z (... ...) . rest)", "(3 ... (4 5))"),
    ],
)
def test_an_ellipsis_repeats_what_it_follows(pattern, template, expected, written):
    macro = f"(define-syntax m (syntax-rules () [(_ {pattern}) '{template}]))"
    assert written(f"{macro} (m (1 2 3) (4 5))") == expected


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(* x x)", "(* 2 x)"),
        ("(+ (* x x) (* 3 x) y)", "(+ (* 2 x) 3)"),
        ("(sin (* 2 x))", "(* 2 (cos (* 2 x)))"),
        ("'(expt x 3)", "(* 3 (expt x 2))"),
    ],
)
def test_diff_gives_a_tidy_formula(formula, expected, written):
    assert written(f"(diff {formula} x)") == expected


@pytest.mark.parametrize(
    "formula",
    [
        *(f"({name} (* 1/2 x x))" for name in ("sin", "cos", "tan", "asin", "acos", "atan")),
        *(f"({name} (- 2 x x))" for name in ("sinh", "cosh", "tanh", "exp", "log", "sqrt")),
        *("(abs (- x))", "(square (/ x))", "(/ x (+ x 1) 3)", "(/ x 3)", "(* x x x)", "(expt x x)"),
    ],
)
def test_diff_agrees_with_a_central_difference(formula, evaluate):
    slope, estimate = evaluate(
        f"""(define (f x) {formula})
            [((eval `(lambda (x) ,(diff {formula} x))) 0.7)
             (/ (- (f 0.700001) (f 0.699999)) 2e-6)]"""
    )
    assert slope == pytest.approx(estimate, rel=1e-7)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(let-values ([(a b) (values 1 2 3)]) a)", "names for 2 values, but got 3"),
        ("(define-values (a b . c) 1)", "at least 2 values, but got 1"),
        ("((case-lambda [(a) 1]) 1 2)", "no clause of this case-lambda takes 2 arguments"),
        (f"{POINT} (px 5)", "px needs a record of the type point, got 5"),
        (f"{POINT} (make-point 1)", "make-point takes 2 arguments, got 1"),
        ("(define-record-type t (make z) t? (x tx))", "t has no field z"),
        ("(case 1 [1 2])", r"a clause of case is .*, not \[1 2\]"),
        ("(cond [else 1] [#t 2])", "else clause must be the last"),
        ("(parameterize ([car 1]) 2)", "parameterize needs a parameter"),
        ("(assert (< 2 1))", r"this assertion failed: \(< 2 1\)"),
        ("(diff (floor x) x)", "no rule for this use of floor"),
        ("(define (f x) x) (diff f x)", "not a procedure"),
        ("(%site)", "%site is not defined"),
        ("(vector-lenght #(1))", "did you mean vector-length"),
    ],
)
def test_a_mistake_gets_a_message(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(text)


def test_what_a_guard_declines_is_reported_where_it_was_raised(evaluate):
    with pytest.raises(EshkolError) as caught:
        evaluate("(define (f) (raise 'up))\n(guard (e [(string? e) 0])\n  (list (f)))")
    assert caught.value.span.text == "(raise 'up)"
    assert caught.value.callers[0] == "called from <text>:3:9: (f)"
