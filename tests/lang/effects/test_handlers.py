"""Effects and their handlers, interpreted and across barriers."""

import gc
import itertools
import random
import sys

import pytest

from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.machine import call
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.syntax.writer import display
from eshkol_lang.transforms import staging
from support.models import listing, needs_shared

SETUP = """(require eshkol/xla eshkol/effects)
           (define-effect Ask)
           (define-effect Log (log! text) [(level) 'quiet])
           (define-handler (answering n) [(Ask) resume (resume n)])
           (define-handler twice [(Ask) resume (+ (resume 1) (resume 2))])
           (define-handler refusing [(Ask) resume 'refused])
           (define-handler logging :state [lines '()]
             [(log! text) resume (resume (void) (cons text lines))]
             [(return value) [value (reverse lines)]])"""


@pytest.fixture
def shown(evaluate):
    return lambda text: display(evaluate(f"{SETUP} {text}"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(with-handler (answering 3) (+ (perform Ask) (perform (Ask))))", "6"),
        ("(with-handler refusing (+ 1 (perform Ask)))", "refused"),
        ("(with-handler twice (* (perform Ask) (+ 10 (perform Ask))))", "69"),
        ("(with-handler logging (log! 1) (perform log! 2) (level))", "(quiet (1 2))"),
        ("(with-handler logging (apply perform [log! 1]) 0)", "(0 (1))"),
        ("(with-handler (answering 1) (with-handler (answering 2) (perform Ask)))", "2"),
        ("(with-handler (handler [Ask -> (lambda (a b) (- a b))]) (perform Ask 5 3))", "2"),
        ("(with-handler (handler [(Ask . all) k (k all)]) (perform Ask 1 2))", "(1 2)"),
        (
            """(with-handler (answering 1)
                 (with-handler (handler [(Ask) k (k (+ 10 (perform Ask)))]) (perform Ask)))""",
            "11",
        ),
        ("(with-handler (handler [(Ask x) k (if x (k 1) 'no)]) (+ 1 (perform Ask #f)))", "no"),
        ("(call-with-values (lambda () (run-state 1 (lambda () (put 5) 'v))) list)", "(v 5)"),
        ("(with-handler (catching list) (+ 1 (throw 'oops)))", "(oops)"),
        ("(with-handler collecting (for-each yield [1 2 3]))", "(1 2 3)"),
        ("(let ([g (generator (lambda () (yield 1) (yield 2)))]) [(g) (g) (g)])", "(1 2 #<eof>)"),
        ("(with-handler all-choices [(choose [1 2]) (choose '(a))])", "((1 a) (2 a))"),
        (
            "(run-replicas 3 (lambda () (+ (replica-count) (all-reduce (replica-index)))))",
            "(6 6 6)",
        ),
        ("[(replica-count) (all-reduce 2) (tracking-gradients?)]", "(1 2 #t)"),
        # A handler that is written as a function of the state.
        (
            """((with-handler (handler [(get) k (lambda (s) ((k s) s))]
                                       [(put v) k (lambda (s) ((k #f) v))]
                                       [(return v) (lambda (s) [v s])])
                  (put (+ (get) 1))
                  (* 2 (get)))
                20)""",
            "(42 21)",
        ),
        # A resumption brings its own handlers, and has those of the place where it is called.
        (
            """(let ([k (with-handler (handler [(yield _) k k])
                          (with-handler (state 1) (yield 0) (put (+ (get) (perform Ask))) (get)))])
                 [(with-handler (answering 10) (k #f)) (with-handler (answering 20) (k #f))])""",
            "(11 21)",
        ),
    ],
)
def test_values(text, expected, shown):
    assert shown(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            """(let ([g (generator (lambda () (guard (e [#t (yield 'caught)]) (yield 1) (error "x"))
                                              (yield 3)))])
                 [(g) (g) (g)])""",
            "(1 caught 3)",
        ),
        (
            "(with-handler all-choices (call/cc (lambda (k) (+ 100 (k (choose [1 2]))))))",
            "(1 2)",
        ),
        (
            """(guard (e [#t 'outer])
                 (with-handler (handler [(Ask) k (k (error "in the clause"))])
                   (guard (e [#t 'inner]) (perform Ask))))""",
            "outer",
        ),
        (
            """(with-handler logging
                 (with-handler twice
                   (dynamic-wind (lambda () (log! 'in)) (lambda () (perform Ask))
                                 (lambda () (log! 'out)))))""",
            "(3 (in out in out in out))",
        ),
        (
            """(define p (make-parameter 0))
               (let ([g (generator (lambda () (parameterize ([p 1]) (yield (p)) (yield (p)))))])
                 [(g) (p) (g) (p)])""",
            "(1 0 1 0)",
        ),
        (
            """(with-handler (answering 1)
                 (call/cc (lambda (k) (with-handler (answering 2) (k 0))))
                 (guard (e [#t 0]) (with-handler (answering 3) (error "x")))
                 (perform Ask))""",
            "1",
        ),
        (
            """(with-handler (answering 1)
                 (define again #f)
                 (define seen '())
                 (with-handler (answering 2)
                   (call/cc (lambda (k) (set! again k)))
                   (set! seen (cons (perform Ask) seen)))
                 (if (< (length seen) 2) (again #f) (cons (perform Ask) seen)))""",
            "(1 2 2)",
        ),
    ],
)
def test_handlers_agree_with_the_other_forms_of_control(text, expected, shown):
    assert shown(text) == expected


def modelled(program, order):
    """Return what Python makes of a list of steps, under handlers given from the outermost."""

    def body(steps, total=0):
        if not steps:
            return "return", total
        name, number = steps[0]
        if name == "throw":
            return (name, total, None) if total % number == 0 else body(steps[1:], total)
        argument = {"get": None, "choose": [number, 1]}.get(name, total + number)
        return name, argument, lambda x: body(steps[1:], total + (x or 0))

    def under(name, step, held):
        kind, value, *rest = step

        def then(step, use):
            if step[0] == "return":
                return use(step[1])
            return *step[:2], lambda x: then(step[2](x), use)

        if kind == "return":
            results = {"all-choices": [value], "collecting": held}
            return kind, results.get(name, value)
        if name == "(state 3)" and kind in ("get", "put"):
            return under(
                name, rest[0](held if kind == "get" else None), held if kind == "get" else value
            )
        if (name, kind) == ("collecting", "yield"):
            return under(name, rest[0](None), [*held, value])
        if (name, kind) == ("(catching list)", "throw"):
            return "return", [value]
        if (name, kind) == ("all-choices", "choose"):
            first, second = (lambda x=x: under(name, rest[0](x), held) for x in value)
            return then(first(), lambda a: then(second(), lambda b: ("return", a + b)))
        return kind, value, lambda x: under(name, rest[0](x), held)

    step = body(program)
    for name in reversed(order):
        step = under(name, step, 3 if "state" in name else [])
    return str(step[1]).replace("[", "(").replace("]", ")").replace(",", "")


STEPS = {
    "get": "(+ t (get))",
    "put": "(begin (put (+ t {})) t)",
    "yield": "(begin (yield (+ t {})) t)",
    "choose": "(+ t (choose [{} 1]))",
    "throw": "(if (= 0 (modulo t {})) (throw t) t)",
}


def test_the_library_s_effects_compose_in_any_order(shown):
    draw = random.Random(0)
    for order in itertools.permutations(
        ["(state 3)", "collecting", "all-choices", "(catching list)"]
    ):
        for _ in range(3):
            program = [(draw.choice([*STEPS]), draw.randint(2, 7)) for _ in range(7)]
            steps = " ".join(f"[t {STEPS[name].format(number)}]" for name, number in program)
            text = f"(let* ([t 0] {steps}) t)"
            for handler in reversed(order):
                text = f"(with-handler {handler} {text})"
            assert shown(text) == modelled(program, order), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(perform Ask)", "nothing handles the effect Ask"),
        ("(with-handler twice (get))", "nothing handles get, of the effect State"),
        ("(perform State)", "name one of its operations: get, put"),
        ("(perform car)", "is no operation"),
        ("(with-handler logging (log!))", "log! takes 1 argument, got 0"),
        ("(with-handler answering 1)", r"call it: \(answering …\)"),
        ("(handler [(put) k (k)])", "put has 1 argument, but this clause takes 0"),
        ("(handler [(get) k 1] [(get) k 2])", "two clauses for get"),
        ("(handler [(get) 1])", "this clause is malformed"),
        ("(handler [State -> twice])", "does not handle"),
        ("(custom-gradient (lambda (x) (floor x)) list)", "needs an op"),
        ("(custom-gradient car list)", "needs an op, but car is none"),
        ("(on-device 'cpu)", "on-device's name must be a string"),
        ("(define-effect E 5)", "malformed"),
        ("(with-handler twice (gradient (lambda (x) (* x (perform Ask))) 1.0))", "once, in tail"),
        (
            "(with-handler twice ((vmap (lambda (x) (* x (perform Ask)))) (ones 2)))",
            "once, in tail",
        ),
        ("(with-handler refusing ((vmap (lambda (x) (perform Ask))) (ones 2)))", "does not resume"),
        ("(with-handler (state 0) ((vmap put) (ones 2)))", "the handler state changes"),
        ('(with-handler (on-device "abacus:0") 1)', "no device abacus:0(?s:.*)cpu:0"),
    ],
)
def test_errors(text, message, shown):
    with pytest.raises(EshkolError, match=message):
        shown(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "(with-handler (answering 3) (gradient (lambda (x) (* x (perform Ask))) (ones 1)))",
            "#(3)",
        ),
        ("(gradient (lambda (x) (with-handler twice (* x (perform Ask)))) (ones 1))", "#(3)"),
        ("((vmap (lambda (x) (with-handler twice (* x (perform Ask))))) (ones 2))", "#(3 3)"),
        (
            "(with-handler (catching list) (gradient (lambda (x) (throw (* x 2))) (ones 1)))",
            "(#(2))",
        ),
        ("(with-handler (state 0) (gradient (lambda (x) (put (* x 5)) x) (ones 1)) (get))", "#(5)"),
        (
            """(define (pass k x) (k x))
               (with-handler (handler [(Ask) k (pass k 3)])
                 (gradient (lambda (x) (* x (perform Ask))) (ones 1)))""",
            "#(3)",
        ),
        # These cannot be compiled, so they are interpreted.
        ("(with-handler twice ((jit (lambda (x) (* x (perform Ask)))) (ones 1)))", "#(3)"),
        ("(with-handler (catching list) ((jit (lambda (x) (throw (+ x 1)))) (ones 1)))", "(#(2))"),
        (
            """(define (f x) x)
               (xla/defvjp f (lambda (x g) [(* g (perform Ask))]))
               (with-handler (answering 1)
                 (gradient (lambda (x) (with-handler (answering 7) (f x))) (ones 1)))""",
            "#(7)",
        ),
        (
            """(with-handler (handler :state [n 0]
                                      [(tensor-op op xs) k (k (apply op xs) (+ n 1))]
                                      [(return _) n])
                 ((jit (lambda (x) (sum (relu (* x x))))) (tensor [1 2])))""",
            "3",
        ),
        (
            """(define straight (custom-gradient round (lambda (x g) [g])))
               (define (f x) (round (* 3 x)))
               [(with-handler straight (gradient f 1.0)) (with-handler straight (derivative f 1.0))
                (gradient (lambda (x) (with-handler straight (f x))) 1.0)]""",
            "(3 3 3)",
        ),
        ("(gradient (lambda (x) (+ x (with-handler no-gradient (* x x)))) (ones 1))", "#(1)"),
        (
            "(gradient (lambda (x) (with-handler no-checkpoints (checkpoint (* x x)))) (ones 1))",
            "#(2)",
        ),
    ],
)
def test_operations_cross_barriers(text, expected, shown):
    assert shown(text) == expected


def test_a_changed_handler_changes_a_compiled_function_s_result(shown):
    text = """(define f (jit (lambda (x) (* x (perform Ask)))))
              (define (under handler)
                (with-handler handler [(f (ones 1)) (why-interpreted f (ones 1))]))
              (define-handler doubling [(tensor-op op xs) k (k (+ 0.5 (apply op xs)))])
              [(under (answering 2)) (under (answering 3)) (under (answering (tensor [4])))
               (with-handler doubling (under (answering 2))) (under (answering 2))
               (guard (e [#t 'unhandled]) (f (ones 1)))]"""
    assert shown(text) == "((#(2) #f) (#(3) #f) (#(4) #f) (#(3.5) #f) (#(2) #f) unhandled)"


def test_a_handler_s_state_is_threaded_through_compiled_branches_and_loops(shown):
    text = """(define f (jit (lambda (x)
                               (while (> (sum x) 1)
                                 (when (> (sum x) 4) (put (+ (get) 1)))
                                 (set! x (/ x 2)))
                               x)))
              (with-handler (state 0)
                (for ([x [32 8 2 64]]) (f (tensor [x])))
                [(get) (why-interpreted f (tensor [1]))])"""
    assert shown(text) == "(8 #f)"


def test_a_handler_that_a_call_does_not_use_does_not_compile_it_again(evaluate):
    staging._programs.clear()
    evaluate(f"""{SETUP} (define f (jit (lambda (x) (* x x))))
                 (with-handler logging (for ([i 9]) (log! i) (f (ones 1))))""")
    assert len(staging._programs) == 1


@pytest.mark.parametrize(
    "turn",
    [
        "(with-handler (state i) (with-handler twice (put (+ (get) (perform Ask))) (get)))",
        "(next)",
    ],
)
@pytest.mark.parametrize("runs", [3000, pytest.param(100_000, marks=pytest.mark.full)])
def test_memory_stays_flat_over_many_handler_runs(turn, runs, evaluate):
    loop = evaluate(f"""{SETUP} (define next (generator (lambda () (while #t (yield 1)))))
                        (lambda (n at-end) (do ([i 0 (+ i 1)]) ((= i n) (at-end)) {turn}))""")

    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    few, many = (call(loop, count, Primitive("blocks", blocks)) for count in (100, runs))
    assert many - few < 500


@pytest.mark.full
def test_handlers_nest_a_hundred_thousand_deep(shown):
    text = """(define (nest n)
                (if (= n 0) (throw (get)) (with-handler (answering n) (nest (- n 1)))))
              (with-handler (catching list) (with-handler (state 7) (nest 100000)))"""
    assert shown(text) == "(7)"


@needs_shared
def test_the_listed_handlers_run(evaluate):
    effects = listing("000", "7.5.1 Effect Declarations").partition("(define (batch-norm")[0]
    handlers = listing("000", "7.5.2 Effect Handlers").partition(";; Usage")[0]
    use = '(with-handler (on-device "cpu:0") (with-handler inference-mode (dropout (ones 3) 0.5)))'
    text = f"(require eshkol/xla eshkol/effects) {effects} {handlers} {use}"
    assert display(evaluate(text)) == "#(1 1 1)"
