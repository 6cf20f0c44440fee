"""Compiled branches and loops give what the interpreter gives, and do compile."""

import jax
import numpy as np
import pytest

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.transforms import staging

HALVE = "(let loop ([x x]) {} (if (< x 1) x (loop (/ x 2))))"


@pytest.mark.parametrize(
    ("body", "argument", "expected"),
    [
        ("(if (> (sum x) 0) (* 2 x) (- x))", "v", "#(2 4 6)"),
        ("(cond [(< x 0) -1] [(< x 1) 0.5] [else (* x x)])", "0.25", "0.5"),
        ("(and (> x 0) (not (> x 5)))", "7.0", "#f"),
        ("(let ([y 0]) (when (> x 0) (set! y x)) (unless (> x 0) (set! y 9)) y)", "2.0", "2"),
        (
            "(let ([t (zeros 2)]) (if (> x 0) (tensor-set! t 0 x) (tensor-set! t 1 x)) t)",
            "3.0",
            "#(3 0)",
        ),
        ("(let loop ([x x] [n 0]) (if (< x 1) [n x] (loop (/ x 2) (+ n 1))))", "5.0", "(3 0.625)"),
        ("(let ([n 0]) (while (> (sum x) 1) (set! x (/ x 2)) (set! n (+ n 1))) n)", "v", "3"),
        ("(do ([y x (* y y)] [n 0 (+ n 1)]) ((> y 1000) n))", "2.0", "4"),
        ("(define (down x) (if (< x 1) x (down (- x 1)))) (down x)", "3.5", "0.5"),
        ("(for/fold ([y x]) ([i (range 100)]) (+ y i))", "v", "#(4951 4952 4953)"),
        ("(for/sum ([row (stack [x x])]) row)", "v", "#(2 4 6)"),
        ("(do ([i 0 (+ i 1)] [y x (+ y (list-ref (iota 30) i))]) ((= i 30) y))", "1.0", "436"),
        (
            """(let loop ([ks '(1 2 3 4 5)] [y x])
                 (cond [(null? ks) y] [(> y 20) (- y)] [else (loop (cdr ks) (* y (car ks)))]))""",
            "4.0",
            "-24",
        ),
        (
            """(let outer ([x x] [n 0])
                 (if (= n 2) x (let inner ([y x])
                                 (if (< y 100) (inner (* y 4)) (outer (/ y 8) (+ n 1))))))""",
            "1.0",
            "16",
        ),
        ('(when (< x 0) (error "negative")) (sqrt x)', "4.0", "2"),
        (f"(gradient (lambda (x) {HALVE.format(':max-steps 9')}) x)", "5.0", "0.125"),
        (f"(derivative (lambda (x) {HALVE.format('')}) x)", "5.0", "0.125"),
        (
            """(gradient (lambda (x) (do ([i 0 (+ i 1)] [x x (/ x 2)]) ((or (= i 50) (< x 1)) x)))
                         x)""",
            "10.0",
            "0.0625",
        ),
    ],
)
def test_compiles_and_agrees_with_the_interpreter(body, argument, expected, shown):
    results = shown(
        f"(define (f x) {body}) (let ([x {argument}]) [(f x) ((jit f) x) (why-interpreted f x)])"
    )
    assert results == f"({expected} {expected} #f)"


@pytest.mark.parametrize(
    ("body", "expected", "reason"),
    [
        ("(define (up x) (if (< x 1) 1.0 (* x (up (- x 1))))) (up x)", "24", "a recursion"),
        ("(if (> x 0) (ones 2) (ones 3))", "#(1 1)", "one path gives"),
        ("(sum (if (> x 0) (tensor 1) (ones 3)))", "1", "one path gives"),
        ("(call/cc (lambda (k) (when (> x 0) (k 'up)) 'down))", "up", "a continuation leaves"),
        (f"(gradient (lambda (x) {HALVE.format('')}) x)", "0.125", "no known count"),
        (
            "(let* ([a (zeros 1)] [b (if (> x 0) a (ones 1))]) (tensor-set! b 0 x) a)",
            "#(4)",
            "was copied",
        ),
    ],
)
def test_what_cannot_compile_is_interpreted_and_says_why(body, expected, reason, xla, shown):
    assert shown(f"(define (f x) {body}) ((jit f) 4.0)") == expected
    assert reason in str(xla(f"(define (f x) {body}) (why-interpreted f 4.0)"))


def test_an_effect_in_a_branch_or_a_loop_happens_as_often_as_it_is_reached(shown, capsys):
    count = shown(
        """(define count 0)
           (define f (jit (lambda (x)
                            (while (> x 1)
                              (display "turn ") (set! count (+ count 1)) (set! x (/ x 2)))
                            (if (> x 0) (display "up ") (display "down ")))))
           (f 4.0) (f -1.0) (f 2.0) count"""
    )
    assert (count, capsys.readouterr().out) == ("3", "turn turn up down turn up ")


def test_an_older_tensor_is_written_on_each_call_and_only_on_the_path_taken(shown):
    assert (
        shown(
            """(define (bump x) (when (> x 0) (tensor-set! v 0 (+ (vref v 0) 1))))
           (for-each (jit bump) [1.0 -1.0 1.0])
           [(why-interpreted bump 1.0) v]"""
        )
        == "(#f #(3 2 3))"
    )


def test_a_failure_in_compiled_code_reaches_the_handler_around_it(shown):
    assert (
        shown(
            """(define f (jit (lambda (i) (guard (e [#t (tensor -1)]) (gather v i)))))
           [(f (tensor 1 :dtype i64)) (f (tensor 7 :dtype i64))]"""
        )
        == "(2 -1)"
    )


def test_an_exact_integer_does_not_wrap_in_a_compiled_loop(xla):
    power = "(lambda (x) (let loop ([x x] [p 1]) (if (< x 1) p (loop (- x 1) (* p 1000)))))"
    assert xla(f"((jit {power}) 10.0)") == 1000**10
    with pytest.raises(EshkolError, match="outgrew"):
        xla(f"((vmap {power}) (tensor [10]))")


@pytest.mark.parametrize("wrap", ["values", "jit", "vmap"])
def test_a_loop_that_passes_its_max_steps_is_an_error(wrap, xla):
    loop = "(lambda (x) (while (> x 1) :max-steps 3 (set! x (/ x 2))) x)"
    assert float(xla(f"(sum (({wrap} {loop}) (tensor [8])))").array) == 1
    with pytest.raises(EshkolError, match="not ended after"):
        xla(f"(({wrap} {loop}) (tensor [9]))")


def test_a_long_counted_loop_is_one_scan_with_a_gradient(xla):
    decay = xla("(lambda (x) (do ([i 0 (+ i 1)] [y x (* y 0.9999)]) ((= i 10000) y)))")

    def traced(x):
        with places.tracing("compiled", staged=True):
            return machine.call(decay, Tensor(x)).array

    jaxpr = str(jax.make_jaxpr(traced)(1.0))
    assert jaxpr.count("scan[") == 1
    assert len(jaxpr) < 5000
    np.testing.assert_allclose(jax.jit(jax.grad(traced))(1.0), 0.9999**10000, rtol=1e-9)


def test_random_draws_differ_in_each_call_turn_and_lane_as_they_do_interpreted(xla):
    draws = "(lambda () (for/fold ([t (zeros 20)]) ([i 20]) (+ t (* (randn []) (one-hot i 20)))))"
    plain, first, second, lanes = (
        np.asarray(each.array)
        for each in xla(
            f"""(define (seeded f) (random-seed! 7) (f))
                [(seeded {draws}) (seeded (jit {draws})) ((jit {draws}))
                 ((vmap (lambda (x) (+ x (randn [])))) (zeros 20))]"""
        )
    )
    np.testing.assert_allclose(first, plain, atol=1e-6)
    assert len({*first, *second, *lanes}) == 60


def test_compiled_code_sees_a_change_to_a_table_or_a_vector(shown):
    assert (
        shown(
            """(define table (make-hash-table))
           (define factors (vector 1))
           (hash-set! table 'k 2)
           (define f (jit (lambda (x) (* x (hash-ref table 'k) (vector-ref factors 0)))))
           (let ([before (f 1.0)])
             (hash-set! table 'k 3) (vector-set! factors 0 10) [before (f 1.0)])"""
        )
        == "(2 30)"
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(for/fold ([s x]) ([i 30]) (if (<= (* i 1/10) 3/10) (+ s x) s))", "5"),
        ("(for/fold ([s x]) ([i 100]) (+ s (floor (* 49 (/ i 49)))))", "4951"),
        ("(guard (e [#t 'zero]) (for/fold ([s x]) ([i 30]) (+ s (/ 1 (- i 20)))))", "zero"),
        ("(/ (if (> x 0) 1 2) 3)", "1/3"),
        ("(sqrt (if (> x 0) -4 4))", "0+2i"),
        ("(exact? (if (> x 0) 1 2.5))", "#t"),
        ("(* (if (> x 0) 1e-9 (tensor 1 :dtype f16)) 1e9)", "1"),
        ("(guard (e [#t 'wide]) (* (if (> x 0) 300 1) (ones 1 :dtype i8)))", "wide"),
        ('(string-length (format "~a" x))', "1"),
        ("(apply eq? ((jit (lambda () (let ([v (vector x)]) [v v])))))", "#t"),
        (
            '(guard (e [#t 0]) (when (> x 0) (error "!")) (let up ([y 0]) (if (> y x) y (up y))))',
            "0",
        ),
        (
            "(do ([i 0 (+ i 1)] [x x (/ x 2)]) ((or (= i 10000000000) (< x 1)) x))",
            "0.5",
        ),
    ],
)
def test_compiled_code_keeps_what_is_exact_and_what_is_shared(body, expected, shown):
    assert shown(f"(define (f x) {body}) [(f 1.0) ((jit f) 1.0)]") == f"({expected} {expected})"


def test_finding_a_loops_count_draws_nothing(shown):
    assert (
        shown(
            """(define (f x) (do ([i 0 (+ i 1)] [x x (+ x 1)]) ((> i (sum (rand 8))) x)))
           (define (seeded f) (random-seed! 0) [(f 0.0) (random)])
           (equal? (seeded f) (seeded (jit f)))"""
        )
        == "#t"
    )


def test_a_counter_that_keeps_changing_stops_causing_compilation(xla):
    step = "(jit (lambda (batch rate) (if (= (mod batch.index 2) 0) (* rate batch.x) batch.x)))"
    staging._programs.clear()
    total = xla(f"(define f {step}) (for/sum ([i 20]) (vref (f (record :index i :x v) (+ i 1)) 0))")
    assert total == sum(i + 1 if i % 2 == 0 else 1 for i in range(20))
    assert len(staging._programs) <= 4
