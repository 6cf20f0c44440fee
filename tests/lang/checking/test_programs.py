"""`check` on programs: what it finds, and what it lets pass."""

import json
import re
from pathlib import Path

import pytest

from eshkol_lang.checking import checker
from support.models import SHARED, listing, needs_shared

ROOT = Path(__file__).parents[3]
SETUP = """(require eshkol/xla eshkol/nn eshkol/effects eshkol/types) \
(define-type (T n) (Tensor f32 [n])) (define-type (M m n) (Tensor f32 [m n])) \
(define (eat [x : (Owned Tensor)]) (tensor-set! x 0 9) x) (define coin (> (sum (randn 1)) 0)) """


@pytest.fixture
def check(cli):
    def run(text, setup=SETUP):
        Path("program.esk").write_text(setup + text, encoding="utf-8")
        outcome = cli("check --json program.esk")
        found = json.loads(outcome.out)
        assert outcome.status == bool(found["errors"])
        return found

    return run


def said(findings):
    return "\n".join(f"{x['code']}: {x['message']} {x['values']}" for x in findings)


FAULTS = [
    (
        "(matmul (zeros 32 784) (zeros 100 10))",
        r"784 and 100 a is f32 \[32 784\], b is f32 \[100 10\]",
    ),
    ("(+ (zeros 2) (zeros 2 :dtype f16))", "dtype-mismatch"),
    ("(define (f [x : (M b 3)]) (+ x (ones 4)))", r"cannot broadcast \[b 3\] with \[4\]"),
    (
        """(define (f [x : (T n)]) (- (concat [x (ones 1)]) (stack [x x] 1))
             (stack [x (concat [x (ones 1)])]))""",
        r"n and n\+1",
    ),
    (
        "(define (f [x : (M m n)]) : (M m n) (transpose x))",
        "must have m where it has n|n where it has m",
    ),
    ("(define (f [x : (T n)]) : (T (* 2 n)) (concat [x x x]))", r"2\*n"),
    ("(define (f [x : (T n)]) : (Tensor i64 [n]) x)", "f's result must be i64"),
    ("(define (f [x : (Tensor f32 [... 3])]) (matmul x (ones 4 2)))", "3 and 4"),
    ("(define (f [x : (M b n)]) (matmul x (ones 4 2)) (matmul x (ones 5 2)))", "4 and 5"),
    ("(define (f [x : (T n)] [y : (T m)]) :where (= m (+ n 1)) (stack [x y]))", "sizes on axis 0"),
    ("(define (f [x : (T n)]) :where (even? n) x) (f (ones 3))", r"needs \(even\? n\), but n is 3"),
    ("(define (f [p : (Record [w : (M 3 2)])] [x : (T 4)]) (matmul x p.w))", "4 and 3"),
    ("(define (f [p : (Record [weight : (M 3 2)])]) p.wieght)", "no field wieght"),
    (
        "(define-type-function (twice n) (* 2 n)) (define (f [x : (T n)]) : (T (twice n)) x)",
        "result",
    ),
    (
        """(define (f [a : (Tensor t s)] [b : (Tensor t r)]) : (Tensor t (broadcast-shape s r)) a)
           (f (ones 1 3) (ones 2 1))""",
        r"is \[2 3\]",
    ),
    ("(define (f [g : (-> (T 3) (T 2))]) (g (ones 4)))", "argument 1 of g must be"),
    ("(define (f [g : (-> (T n) (T 2))]) (+ (g (ones 4)) (ones 4)))", "cannot broadcast"),
    ("(define (f [g : (-> (T 3) (T 2))]) 0) (f relu)", r"the result of f's g must be f32 \[2\]"),
    ("((vmap (lambda (r) (matmul r (ones 4 2)))) (ones 5 3))", "3 and 4"),
    ("(+ ((vmap sum) (ones 5 3)) (ones 3))", r"\[5\] with \[3\]"),
    ("((vmap +) (ones 5 3) (ones 4 3))", "5 and 4"),
    ("(gradient (lambda (x) (* x x)) (ones 3))", "returns one float"),
    ("(define (f [x : (M m 3)]) (matmul (gradient sum x) (ones 2 2)))", "3 and 2"),
    ("(+ (reverse-mode sum (ones 3)) (ones 2))", "cannot broadcast"),
    ("(+ (jacobian (lambda (x) (concat [x x])) (ones 3)) (ones 3 6))", r"\[6 3\]"),
    ("(if coin 0 (reshape (ones 6) [4]))", "reshape"),
    ("(+ (if coin (ones 2) (zeros 2)) (ones 3))", "cannot broadcast"),
    (
        "(define x (ones 2)) (while (> (sum x) 1) (set! x (/ x 2))) (+ x (ones 3))",
        "cannot broadcast",
    ),
    ("(let loop ([x (ones 4)]) (when (> (sum x) 1) (loop (matmul x (ones 4 5)))))", "5 and 4"),
    ("(+ (for/fold ([x (ones 2)]) ([i 100000]) (sin x)) (ones 3))", "cannot broadcast"),
    ("(fold (lambda (x w) (matmul x w)) (ones 2) [(ones 2 3) (ones 4 5)])", "3 and 4"),
    ("(scan (lambda (s r) [(matmul s (ones 3 3))]) [(ones 2)] [(ones 9 2)])", "2 and 3"),
    ("(+ (fixpoint cos (ones 2)) (ones 3))", "cannot broadcast"),
    ("(define (main) (display 1) (sum (ones 2) 3))", "no axis 3"),
    ("(define (f x) (rleu x))", "rleu is not defined"),
    ("(define (f x y) x) (define (g x) (f x))", "f takes 2 arguments"),
    ("(multi-head-attention (ones 2 6) (make-attention 6) 4)", "heads that divide"),
    ("(if)", "malformed"),
    # Effects
    ("(get)", "nothing handles get"),
    ("(define (f) (put 1)) (when coin (f))", "nothing handles put"),
    (
        "(define (f [x : (T n)]) : {} (T n) (dropout x 0.5))",
        r"f performs Random, but its row is \{\}",
    ),
    ("(define (f x) : {State} (put (randn (shape x))))", "f performs Random"),
    ("(define (f x) : Any !{Random, Exception} (put x))", "f performs State"),
    (
        "(define (g) (yield 1)) (define (f xs) : {} (for-each (lambda (x) (g)) xs))",
        "performs Yield",
    ),
    ("(define (g) : {State} 0) (define (f) : {} (g))", "f performs State"),
    ("(define (f) : {} (with-handler (handler [(get) k (k (randn 1))]) (get)))", "performs Random"),
    (
        "(define (f [g : (-> {Random} Any)]) (g)) (with-handler (state 0) (f get))",
        "g performs State",
    ),
    ("(define (f [g : (-> {e} Any)]) : {} (g))", "the effects e of its argument"),
    ("(define (f [g : (-> {e} Any)]) : {e} (put (g)))", "f performs State"),
    ("(define (f [g : (-> {e} Any)]) : {e} (g)) (define (h) : {} (f get))", "h performs State"),
    ("(define (f on) : {(if on Stateful Pure)} (get)) (with-handler (state 0) (f #f))", "State"),
    ("(define (f x) : {} (checkpoint x))", "performs Checkpoint"),
    # Ownership
    ("(define x (ones 2)) (eat x) (+ x 1)", "moved to eat"),
    ("(define (f [x : (T n)]) (let ([same x]) (eat x) same) (eat x))", "moved to eat"),
    ("(define (f [w : (Owned (T n))] [k : Nat]) (for/fold ([v w]) ([i k]) (eat w)))", "moved to"),
    ("(define x (ones 2)) (when coin (eat x)) (display x)", "moved to eat"),
    ("(define x (ones 2)) (for ([i 2]) ((jit eat) x))", "moved to eat"),
    ("(define p (record :w (ones 2))) ((lambda ([p : Owned]) 0) p) (sum p.w)", "moved to lambda"),
    ("(gradient (lambda (x) (tensor-set! x 0 1) (sum x)) (ones 2))", "does not own"),
    (
        "(define y (ones 2)) (reverse-mode (lambda (x) (tensor-set! y 0 1) (sum x)) (ones 2))",
        "not own",
    ),
]


@pytest.mark.parametrize(("text", "expected"), FAULTS)
def test_a_fault_is_found_once(text, expected, check):
    errors = check(text)["errors"]
    assert re.search(expected, said(errors))
    assert len(errors) == 1
    assert errors[0]["line"] <= 1 + text.count("\n")


SOUND = [
    "(define (f [x : (M b n)]) : (M n b) (transpose x)) (f (ones 2 3))",
    "(define (f [x : (T n)] [y : (T (* 2 n))]) : (T (* 3 n)) (concat [x y]))",
    "(define (f [x : (T n)] [y : (T m)]) : (T n) :where (= m n) y)",
    "(define (f [n : Nat] [x : (T n)]) : (M n n) (* x (ones n n)))",
    "(define (f [x : (M b (* h 4))] [h : Nat]) : (Tensor f32 [b h 4]) (reshape x [b h 4]))",
    """(define (f [a : (Tensor t [... m k])] [b : (Tensor t [... k n])])
         : (Tensor t [... m n]) (matmul a b))""",
    "(define (f [x : (Tensor t s)] [ids : (Tensor u [n])]) (gather x ids))",
    "(define (f [x : (Tensor f32 [...])]) (softmax x -1))",
    "(define (f [w : (Owned (T n))] [k : Nat]) (for/fold ([w w]) ([i k]) (eat w)))",
    "(define (f [x : (T n)]) : (T (ceiling (/ n 2))) (car (split x 2)))",
    "(define width 4) (define (f [x : (T width)]) (matmul x (ones 4 2)))",
    "(define (f [x : (M b n)]) : (T b) ((vmap sum) x))",
    "(define (f [x : (T n)]) : (M n n) (hessian (lambda (x) (sum (* x x))) x))",
    "(define (f [x : (T n)]) (if (= n 3) (+ x (ones 3)) (if (= n 4) (+ x (ones 4)) x)))",
    "(define (f [g : (-> (T n) (T n))] [x : (T m)]) : (T m) (g (g x))) (f relu (ones 2))",
    "(guard (e [#t 'expected]) (matmul (ones 2 3) (ones 2 3)))",
    '(define (die [code : Int]) (error "stop" code)) (when coin (die 1))',
    "(define m #f) (define (init!) (set! m (ones 2 2))) (define (f [x : (T 2)]) (matmul x m))",
    """(let loop ([x (ones 2)] [all '()])
         (if (< (sum x) 1) (stack all) (loop (/ x 2) (cons x all))))""",
    "(define n 0) (while (> (sum (randn 1)) 0) (set! n (+ n 1))) (+ (ones n) (ones 7))",
    "(define v (vector 0)) (vector-set! v 0 (read)) (car (vector-ref v 0))",
    '(define (f x) (cond [(pair? x) (car x)] [(tensor? x) (sum x)] [else (error "no" x)]))',
    "(define (spin) (spin)) (define (deep n) (+ 1 (deep n)))",
    "(match (read) [(list a b) (+ a b)] [x x])",
    "(+ 1 (call/cc (lambda (k) (when coin (k 1)) #f)))",
    "(define (f) : {Random State Yield} (put (randn 1))) (with-handler (state 0) (f))",
    "(define (f) : {} (with-handler (state 0) (put 1) (get)))",
    "(define (f) : {} (with-handler (seeded 1) (dropout (rand 3) 0.5) (make-linear 2 2)))",
    "(define (f x) : {} (with-handler inference-mode (dropout x 0.5))) (f (ones 2))",
    "(define (f x) : {} (gradient sum (randn 2 :key (random-key 1))))",
    "(define (f [g : (-> {State e} Any)]) : {e} (with-handler (state 0) (g))) (f randn)",
    "(define (f [g : (-> Any !{Random, State})]) (g)) (f (lambda () (randn 1)))",
    "(define (f x) : {} (run-state x (lambda () (put (get)))))",
    "(with-handler all-choices (if coin (choose [1 2]) 0))",
    "(with-handler (catching list) (when coin (throw 1)) (ones 2))",
    '(with-handler (on-device "cuda:7") (+ (ones 2) 1))',
    "(gradient (lambda (p) (with-handler score-function (sample (bernoulli p)))) 0.5)",
    "(define x (ones 2)) (for ([i 200]) (set! x (eat x))) (eat (tensor-copy x)) (+ x 1)",
    "(gradient (lambda ([x : (Owned (T n))]) (tensor-set! x 0 1) (sum x)) (ones 2))",
    "(gradient (lambda (x) (let ([y (* x 2)]) (tensor-set! y 0 1) (sum y))) (ones 2))",
]


@pytest.mark.parametrize("text", SOUND)
def test_sound_code_passes(text, check):
    found = check(text)
    assert not said(found["errors"] + found["warnings"])


def test_every_error_is_reported_with_its_line_and_none_that_follows_from_one(check):
    found = check("""
        (define a (matmul (ones 2 3) (ones 4 5)))
        (define b (+ a (ones 7)))
        (define (f [x : (T n)]) : (T 2) (reshape (ones 3) [2]))
        (+ (f b) (ones 3))
        (list (undefined 1) (sum (ones 1) 4))""")
    assert [error["line"] for error in found["errors"]] == [2, 4, 5, 6, 6]


def test_nothing_is_printed_written_or_computed(cli):
    text = '(display "hello") (tensor-save "out.eskt" (ones 2)) (sum (ones 100000 100000)) (exit 3)'
    Path("program.esk").write_text(SETUP + text)
    outcome = cli("check program.esk --limit tensor=1e11")
    assert (outcome.status, outcome.err) == (0, "")
    assert "hello" not in outcome.out
    assert not Path("out.eskt").exists()


def test_rows_are_inferred(check):
    found = check("""(define (noisy x) (+ x (randn 1)))
                     (define (both x) (put (noisy x)))
                     (define (tamed x) (with-handler (state 0) (both x)))
                     (define (pure x) x)""")
    assert found["effects"] == {
        "noisy": ["Random"],
        "both": ["Random", "State"],
        "tamed": ["Random"],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(define (f x) (relu x))", "f's x has no type"),
        ("(define (f [x : (Tensr f32 [3])]) x)", "Tensr, which is not defined"),
        ('(relu (tensor-load "x.eskt"))', "what .* gives"),
        ("(define (f [x : (T n)] [y : (T m)]) (matmul x y))", "works only if m = n"),
        ("(define (f [x : (T n)]) :where (even? n) x) (define (g [x : (T m)]) (f x))", "even"),
        ("(define i 0) (while #t (set! i (+ i 1)))", "after [0-9,]+ calls"),
    ],
)
def test_what_could_not_be_checked_is_listed(text, expected, check, monkeypatch):
    monkeypatch.setattr(checker, "MOST_STEPS", 2000)
    found = check(text)
    assert not found["errors"]
    assert re.search(expected, said(found["unchecked"]))


def test_a_named_size_that_can_have_one_value_only_is_a_warning(check, cli):
    found = check("(define (f [x : (M b n)]) (matmul x (ones 784 2)))")
    assert "works only if n = 784" in said(found["warnings"])
    assert [cli("check program.esk").status, cli("check --strict program.esk").status] == [0, 1]


def test_without_xla_annotations_warn(check):
    text = """(define (f [x : (Tensor f64 [3])] [n : int]) : {} string (random))
              (f #(1 2) 0) (f #(1 2 3) 0.5)"""
    found = check(text, setup="")
    assert not found["errors"]
    assert {each["code"] for each in found["warnings"]} == {
        "shape-mismatch",
        "wrong-type",
        "undeclared-effect",
    }


@needs_shared
def test_the_listed_example_is_refused(cli):
    Path("program.esk").write_text(
        "(require eshkol/xla)\n" + listing("000", "6.1.2 Shape-Polymorphic")
    )
    outcome = cli("check program.esk")
    assert outcome.status == 1
    assert re.search(
        r"got shape \[32 100\], but k is 784 .*\n.*\n.*\(matmul x y\)(?s:.*)1 error", outcome.out
    )


LIBRARY = [
    path
    for folder in ("lang", "plugins", "qllm")
    for path in sorted((ROOT / folder).rglob("*.esk"))
]
PROGRAMS = [
    *sorted((ROOT / "examples").glob("*.esk")),
    *sorted(SHARED.glob("eshkol/programs/*.esk")),
]


@pytest.mark.parametrize("path", LIBRARY + PROGRAMS, ids=lambda path: path.name)
def test_the_library_and_the_examples_pass(path, cli):
    outcome = cli("check --strict --json", path)
    assert outcome.status == 0, outcome.out
    for name, effects in json.loads(outcome.out)["effects"].items() if path in LIBRARY else ():
        row = re.search(
            rf"\(define \({re.escape(name)}(?=[ )])(?:(?!\n\()(?s:.))*?\)\s+: {{(.*?)}}",
            path.read_text("utf-8"),
        )
        assert name.startswith("%") or set(effects) == set(row[1].split()), name


def test_the_helpers_of_a_portable_export_pass(check):
    helpers = sorted((ROOT / "exporters").rglob("helpers/*.esk"))
    assert not said(check("".join(path.read_text("utf-8") for path in helpers), setup="")["errors"])
