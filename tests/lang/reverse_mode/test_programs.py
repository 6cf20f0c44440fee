"""`reverse-mode` on control flow, rules and handlers, judged by `gradient`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.data import make_list
from eshkol_lang.errors import EshkolError
from support.gradients import assert_same
from support.models import run_onnxruntime
from support.staging import compiled, numbers

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def check(run, text, point="v", compiles=True):
    """`text` is the body of a function of `x`, with `grad` for either way to differentiate."""
    run(f"(define (using grad) (lambda (x) (with-handler (seeded 1) {text})))")
    expected = run(f"((using gradient) {point})")
    assert_same(run(f"((using reverse-mode) {point})"), expected)
    if compiles:
        assert run(f"(why-interpreted (using reverse-mode) {point})") is False
        # A compiled call that fails is interpreted, so JAX is asked directly.
        found, failure = compiled(run("(using reverse-mode)"), run(point))
        assert failure is None or failure.code == 0
        assert_allclose(numbers(make_list(found)), numbers(expected), 0, 1e-9 * scale_of(expected))


def scale_of(tree):
    return np.abs(numbers(tree)).max()


def slope_of(body):
    return f"(grad (lambda (x) {body}) x)"


def cases(table, quick):
    """Those that are not `quick` take too long for every run."""
    assert set(quick.split()) <= table.keys()
    return [
        pytest.param(text, id=name, marks=() if name in quick.split() else pytest.mark.exhaustive)
        for name, text in table.items()
    ]


HALVING = "(let loop ([y (* 9 x)]) :max-steps 7 (if (< (norm y) 1) (wave y) (loop (* y 0.5))))"
COMPILABLE = {
    "constant": "(sum v)",
    "identity": "(vref x 1)",
    "shared": "(sum (* x x (+ x x)))",
    "if": "(if (> (sum x) 0) (wave (* x x)) (sum (exp x)))",
    "else": "(if (< (sum x) 0) (wave (* x x)) 2.0)",
    "nested-if": "(wave (if (> (vref x 0) 0) (if (> (vref x 1) 0) x (* x x)) (- x)))",
    "if-set": "(let ([y x]) (when (> (sum x) 0) (set! y (* y y))) (wave y))",
    "if-older": "(let ([y (* x x)]) (wave (if (> (sum x) 0) y x)))",
    "if-number": "(let ([a (vref x 0)]) (if (> a 0) (* a a) (vref x 2)))",
    "if-tensor-set": """(let ([y (* x 1)])
        (if (> (sum x) 0) (tensor-set! y 0 (square (vref x 1))) (tensor-set! y 1 0)) (wave y))""",
    "if-error": '(if (> (sum x) 0) (wave x) (error "negative"))',
    "if-infinite": "(if (> (sum x) 0) (wave x) (sum (sqrt (* 0 x))))",
    "max-steps": HALVING,
    "while": """(let ([y (* 9 x)] [n 0])
        (while (> (norm y) 1) :max-steps 9 (set! y (* y (sigmoid x))) (set! n (+ n 1)))
        (* n (wave y)))""",
    "counted": "(do ([i 0 (+ i 1)] [y x (sin (+ (* 0.01 i) y x))]) ((= i 23) (wave y)))",
    "counted-numbers": """(let ([a (vref x 0)])
        (do ([i 0 (+ i 1)] [y 1.0 (cos (* a y))]) ((= i 20) y)))""",
    "for-fold": "(wave (for/fold ([y v]) ([i (range 30)]) (tanh (+ x (matmul m y)))))",
    "for-rows": "(for/sum ([row (* m x)]) (wave row))",
    "loop-index": """(let ([y (* x 1)])
        (do ([i 0 (+ i 1)]) ((= i 20) (wave y))
          (tensor-set! y (modulo i 3) (sin (+ (vref y (modulo (+ i 1) 3)) (vref x 0))))))""",
    "loops-nested": """(do ([i 0 (+ i 1)]
        [y x (do ([j 0 (+ j 1)] [z y (+ z (* 0.01 (sin (* z x))))]) ((= j 19) z))])
        ((= i 19) (wave y)))""",
    "loop-branch": """(do ([i 0 (+ i 1)] [y x (if (> (sum y) 0) (- (sin y) 0.4) (+ y (* x x)))])
        ((= i 20) (wave y)))""",
    "loop-swap": "(do ([i 0 (+ i 1)] [a x b] [b v c] [c v (sin (+ a b))]) ((= i 20) (wave a)))",
    "loop-unused": """(do ([i 0 (+ i 1)] [y x (sin y)] [z x (sqrt (* 0 y))])
        ((= i 20) (wave y)))""",
    "loop-stopped": """(do ([i 0 (+ i 1)] [y x (+ (sin y) (stop-gradient z))] [z x (sqrt (* 0 y))])
        ((= i 20) (wave y)))""",
    "loop-draws": "(do ([i 0 (+ i 1)] [y x (sin (+ x (dropout y 0.3)))]) ((= i 20) (wave y)))",
    "loop-complex": """(do ([i 0 (+ i 1)] [y (complex x v) (* y (complex (cos x) 0.1))])
        ((= i 20) (sum (imag y))))""",
    "loop-rule": "(do ([i 0 (+ i 1)] [y x (* 0.5 (doubled y))]) ((= i 20) (wave y)))",
    "scan": """(let ([[h rows] (scan (lambda (h r) [(tanh (+ h (* r x))) (* h r)]) [x] [(* m x)])])
        (+ (wave h) (wave rows)))""",
    "scan-reverse": """(car (scan (lambda (s a) [(sin (+ (* 2 s) a))])
        [(sum x)] [x] :reverse #t))""",
    "scan-long": """(let ([[h rows] (scan (lambda (h r) [(sin (+ h (* r x))) (* h r)])
        [v] [(sin (* (vref x 0) (arange 40 :dtype f64)))] :reverse #t)])
        (+ (wave h) (wave rows)))""",
    "scan-empty": "(wave (car (scan (lambda (h r) [(* h r) r]) [x] [(zeros 0 3 :dtype f64)])))",
    "vmap": "(wave ((vmap (lambda (row) (* (sum row) x))) (* m x)))",
    "vmap-if": "(wave ((vmap (lambda (a) (if (> a 0) (* a a) (* a (sum x))))) x))",
    "vmap-draws": "(wave ((vmap (lambda (row) (dropout (* row x) 0.5))) m))",
    "vmap-shared": "(wave ((vmap * :in-axes [#f 1] :out-axes 1) x m))",
    "jit": "(wave ((jit (lambda (y) (* x y))) x))",
    "checkpoint": "(wave (* x (checkpoint (sin (* x (exp x))))))",
    "checkpoint-procedure": "(let ([f (checkpoint (lambda (y) (sin (* x y))))]) (wave (f (f x))))",
    "checkpoint-nested": "(wave (checkpoint (* (exp x) (checkpoint (sin (* x x))) x)))",
    "checkpoint-draws": "(wave (checkpoint (* x (dropout (sin x) 0.3))))",
    "checkpoint-in-if": "(if (> (sum x) 0) (wave (checkpoint (exp (sin x)))) 0.0)",
    "checkpoint-if": "(checkpoint (if (> (sum x) 0) (wave (exp x)) (sum x)))",
    "checkpoint-rule": "(wave (checkpoint (exp (doubled (* x x)))))",
    "checkpoint-loop": "(checkpoint (do ([i 0 (+ i 1)] [y x (sin y)]) ((= i 20) (wave y))))",
    "no-checkpoints": "(with-handler no-checkpoints (wave (checkpoint (exp (sin x)))))",
    "defvjp": """(define (f a b) (* a b)) (xla/defvjp f (lambda (a b g) [(* 5 g) #f]))
        (wave (f (sin x) x))""",
    "defjvp": """(define (f a b) (* a b)) (xla/defjvp f (lambda (a b s t) (+ (* 5 s) t)))
        (wave (f (sin x) x))""",
    "rule-number": "(* (doubled (vref x 0)) (tripled (vref x 1)))",
    "rule-clips": "(wave (* 9 ((custom-vjp (lambda (y) y) (lambda (y g) [(clip g -1 1)])) x)))",
    "rule-several": """(wave (cadr ((custom-vjp (lambda (y) [y (* y y)])
        (lambda (y g) [(+ (car g) (* 7 (cadr g)))])) x)))""",
    "rule-in-if": "(if (> (sum x) 0) (wave (doubled (tripled x))) 0.0)",
    "rule-gradient": """(wave ((custom-vjp sin
        (lambda (y g) [(* g (grad (lambda (z) (sum (exp z))) y))])) x))""",
    "custom-gradient": """(with-handler (custom-gradient floor (lambda (y g) [g]))
        (wave (floor (* 3 x))))""",
    "custom-gradient-if": """(with-handler (custom-gradient floor (lambda (y g) [g]))
        (if (> (sum x) 0) (wave (floor (* 3 x))) 0.0))""",
    "state": "(with-handler (state x) (put (* (get) x)) (put (sin (get))) (wave (get)))",
    "state-loop": """(with-handler (state x)
        (do ([i 0 (+ i 1)]) ((= i 20) (wave (get))) (put (sin (+ x (get))))))""",
    "throw": "(with-handler (catching wave) (throw (* x x)) 0.0)",
    "collecting": "(wave (apply * (with-handler collecting (yield x) (yield (exp x)))))",
    "choices": "(apply + (with-handler all-choices (wave (* x (choose [x 2 (exp x)])))))",
    "generator": "(let ([g (generator (lambda () (yield (exp x)) (yield x)))]) (wave (* (g) (g))))",
    "no-gradient": "(wave (* x (with-handler no-gradient (exp x))))",
    "on-device": '(with-handler (on-device "cpu") (wave (* x x)))',
    "ops-changed": """(with-handler
        (handler [(tensor-op op xs) resume (resume (* 2 (apply op xs)))])
        (wave (* x x)))""",
    "reparameterized": "(with-handler reparameterized (wave (sample (normal x (exp x)))))",
    "score-function": "(with-handler score-function (* (wave x) (sample (categorical x))))",
    "guard": '(guard (e [#t (wave (* x x))]) (exp x) (error "no"))',
    "call/cc": "(call/cc (lambda (k) (+ 1 (k (wave (* x x))))))",
    "gradient": "(wave (gradient (lambda (y) (wave (* x y y))) x))",
    "gradient-number": "(derivative (lambda (a) (* a a (vref x 0))) (vref x 1))",
    "gradient-closed": "(derivative (lambda (a) (* a a (vref x 0))) 2.0)",
    "gradient-if": "(wave (gradient (lambda (y) (if (> (sum y) 0) (wave (* x y)) 0.0)) x))",
    "gradient-rule": "(wave (gradient (lambda (y) (wave (doubled y))) x))",
    "jvp": "(let-values ([(y t) (jvp (lambda (y) (sin (* x y))) x (exp x))]) (wave (* y t)))",
    "vjp": "(let-values ([(y back) (vjp (lambda (y) (sin (* x y))) x)]) (wave (back y)))",
    "vjp-draws": """(let-values ([(y back) (vjp (lambda (y) (dropout (* y y (+ m 2)) 0.5)) x)])
        (+ (wave y) (wave (back m))))""",
    "hessian": "(wave (hessian (lambda (y) (wave (* y (flip y) x))) x))",
    "taylor": "(apply + (taylor (lambda (a) (exp (* a (vref x 0)))) (vref x 1) 2))",
    "itself": "(wave (grad (lambda (y) (wave (* x y y))) x))",
    "itself-confused": "(sum (* x (grad (lambda (y) (sum (+ x y))) x)))",
    "itself-outer": "(wave (+ x (grad (lambda (y) (wave x)) x)))",
    "itself-thrice": "(wave (grad (lambda (y) (wave (grad (lambda (z) (wave (* x y z))) y))) x))",
    "itself-if": "(wave (grad (lambda (y) (if (> (sum y) 0) (wave (* x y)) 0.0)) x))",
    "itself-in-if": "(if (> (sum x) 0) (wave (grad (lambda (y) (wave (* x y))) x)) 0.0)",
    "itself-loop": """(wave (grad (lambda (y)
        (do ([i 0 (+ i 1)] [z y (sin (+ x z))]) ((= i 20) (wave z)))) x))""",
    "itself-rule": "(wave (grad (lambda (y) (wave (tripled (doubled (* x y))))) x))",
    "itself-checkpoint": "(wave (grad (lambda (y) (wave (checkpoint (exp (* x y))))) x))",
    "itself-in-checkpoint": "(wave (checkpoint (grad (lambda (y) (wave (* x y))) x)))",
    "stopped": "(wave (+ x (stop-gradient (sqrt (* 0 x)))))",
    "floored": "(wave (+ x (floor (sqrt (* 0 x)))))",
    "compared": "(wave (where (> (sqrt (* 0 x)) 1) 0 x))",
    "unused": "(log (* 0 x)) (wave x)",
    "unused-result": "(wave (car (if (> (sum x) 0) [x (sqrt (* 0 x))] [x x])))",
    "unused-operand": "(wave (expt (- x) 2))",
    "complex": "(wave (abs (exp (complex x (* x x)))))",
    "dft": "(wave (dft (unsqueeze x -1)))",
    "several-results": "(let ([[u s w] (svd (* m x))]) (wave s))",
    "top-k": "(wave (car (top-k x 2)))",
    "lists": "(wave (list-concat (list-insert (unstack (* m x)) (present (optional x)))))",
    "absent": "(if (present? (optional #f)) 0.0 (wave x))",
    "casts": "(wave (+ (cast (cast x f32) f64) (cast (cast (* 9 x) i64) f64)))",
    "item": "(* (item (sum x)) (tensor-ref (* m x) 1 2) (vector-ref x 0))",
    "tensor-set": """(let ([y (* x x)]) (let ([z (sin y)])
        (tensor-set! y 0 (vref z 1)) (wave (* y z))))""",
    "tensor-set-point": "(let ([y (* x x)]) (tensor-set! x 0 5.0) (wave (* x y)))",
    "tensor-set-constant": "(let* ([c (* v 1)] [y (* x c)]) (tensor-set! c 0 5.0) (wave (* y c)))",
    "tensor->list": "(wave (as-tensor (map square (tensor->list x))))",
    "exact": "(* (exact (floor (* 9 (vref x 0)))) (vref x 1))",
    "float-index": "(vref x (* 2 (ceiling (vref x 0))))",
    "sort": "(sum (* v (sort x)))",
    "losses": "(+ (mse x v) (cross-entropy (* m x) (tensor [0 2 1] :dtype i64)))",
    "attention": "(wave (scaled-dot-product-attention (* m x) m (+ m x) :causal #t))",
    "dropout": "(wave (dropout (* m x) 0.5))",
    "optimizer": """(wave (optimizer-step (make-riemannian-sgd 0.1 :momentum 0.5) x (* x x)))""",
    "optimizer-twice": """(let ([adam (make-riemannian-adam (vref x 0))])
        (wave (optimizer-step adam (optimizer-step adam v x) (exp x))))""",
    "geometry": """(wave (distance (poincare-ball (vref x 1)) (* 0.3 x)
        (exp-map (poincare-ball -1) (* 0.2 v) (* 0.1 (flip x)))))""",
    "geodesic-attention": "(wave (geodesic-attention (* 0.2 m x) (* 0.2 m) (+ m x) (vref x 1)))",
}
QUICK = "if while counted checkpoint defvjp state vjp-draws loop-unused"


@pytest.mark.parametrize("body", cases(COMPILABLE, QUICK))
def test_a_program_has_the_gradient_of_jax_interpreted_and_compiled(body, run):
    if "poincare" in body or "geodesic" in body:
        run("(require eshkol/geometry)")
    check(run, slope_of(body))


INTERPRETED = {
    "unbounded": HALVING.replace(":max-steps 7", ""),
    "recursion": "(define (f y) (if (< (norm y) 0.1) y (sin (f (* y 0.5))))) (wave (f x))",
    "sort-list": "(car (sort (tensor->list x) <))",
    "unique": "(wave (car (unique x)))",
    "nonzero": "(wave (gather x (nonzero (> x 0))))",
    "table": "(let ([h (make-hash-table)]) (hash-set! h 1 (exp x)) (wave (hash-ref h 1)))",
    "segments": "(do ([i 0 (+ i 1)] [y x (+ y (* 0.01 (sin y)))]) ((= i 400) (wave y)))",
    "vjp-prints": """(let* ([n 0])
        (let-values ([(y back) (vjp (lambda (y) (set! n (+ n 1)) (* y y)) x)])
        (* (wave (back y)) n)))""",
    "rule-draws": "(wave ((custom-vjp (lambda (y) (dropout y 0.5)) (lambda (y g) [g])) x))",
    "rule-prints": '(wave ((custom-vjp sin (lambda (y g) (display "") [g])) x))',
    "itself-escape": "(call/cc (lambda (k) (grad (lambda (y) (k (wave (* x y)))) x)))",
    "itself-stores": """(let ([kept #f])
        (grad (lambda (y) (set! kept (* x y)) (sum y)) x) (wave kept))""",
}


@pytest.mark.parametrize("body", cases(INTERPRETED, "unbounded"))
def test_a_program_that_does_not_compile_has_it_too(body, run):
    check(run, slope_of(body), compiles=False)


@pytest.mark.parametrize("inner", ['(display "") (sum y)', "(wave (car (unique y)))"])
def test_a_gradient_inside_it_that_cannot_be_compiled_is_refused(inner, run):
    with pytest.raises(EshkolError, match="reverse-mode compiles a derivative as one op"):
        run(f"(reverse-mode (lambda (x) (wave (gradient (lambda (y) {inner}) x))) v)")


INNER = slope_of("(wave (* x (flip x)))")
LOOPING = slope_of("(do ([i 0 (+ i 1)] [y x (sin (+ x y))]) ((= i 20) (wave y)))")
AROUND = {
    "gradient": f"(gradient (lambda (x) (wave {INNER})) x)",
    "gradient-loop": f"(gradient (lambda (x) (wave {LOOPING})) x)",
    "gradient-numbers": "(derivative (lambda (a) (grad (lambda (b) (* a b b)) a)) (vref x 0))",
    "gradient-rule": f"(gradient (lambda (x) (wave {slope_of('(wave (doubled x))')})) x)",
    "gradient-checkpoint": f"(jacobian (lambda (x) {slope_of('(wave (checkpoint (exp x)))')}) x)",
    "jvp": f"(call-with-values (lambda () (jvp (lambda (x) {INNER}) x v)) list)",
    "jvp-loop": f"(call-with-values (lambda () (jvp (lambda (x) {LOOPING}) x v)) list)",
    "jvp-rule": f"""(call-with-values
        (lambda () (jvp (lambda (x) {slope_of("(wave (doubled (tripled x)))")}) x v)) list)""",
    "vmap": f"((vmap (lambda (x) {INNER})) (* m x))",
    "vmap-loop": f"((vmap (lambda (x) {slope_of(HALVING)})) (* m x))",
    "vmap-rule": f"((vmap (lambda (x) {slope_of('(wave (doubled x))')})) (* m x))",
    "if": f"(if (> (sum x) 0) {INNER} x)",
    "loop": f"(do ([i 0 (+ i 1)] [x x (- x (* 0.1 {INNER}))]) ((= i 20) x))",
    "scan": f"(scan (lambda (x r) [(+ r {INNER})]) [x] [m])",
    "custom-gradient": f"""(with-handler (custom-gradient floor (lambda (y g) [(* 2 g)]))
        {slope_of("(wave (floor (* 3 x)))")})""",
    "custom-gradient-sum": f"""(with-handler (custom-gradient + (lambda (a b g) [g (* 2 g)]))
        {slope_of("(wave (+ x (* x x)))")})""",
    "state": f"(with-handler (state x) [{slope_of('(put (* x (get))) (wave (get))')} (get)])",
    "state-loop": f"""(with-handler (state x)
        [{slope_of("(do ([i 0 (+ i 1)]) ((= i 20) (wave (get))) (put (sin (+ x (get)))))")}
         (get)])""",
    "collecting": f"(with-handler collecting (yield {slope_of('(yield (exp x)) (wave x)')}))",
    "throw": f"(with-handler (catching exp) {slope_of('(throw (* x x))')})",
    "deterministic": f"(with-handler deterministic-mode {slope_of('(wave (dropout x 0.5))')})",
    "score-function": f"""(with-handler score-function
        {slope_of("(* (wave x) (+ 1 (sample (categorical x))))")})""",
    "on-device": f'(with-handler (on-device "cpu") {INNER})',
    "no-checkpoints": f"(with-handler no-checkpoints {slope_of('(wave (checkpoint (exp x)))')})",
    "ops-changed": f"""(with-handler
        (handler [(tensor-op op xs) resume (resume (* 2 (apply op xs)))])
        {slope_of("(wave (* x x x))")})""",
    "ops-changed-long": f"""(with-handler
        (handler [(tensor-op op xs) resume
                  (resume (if (equal? (op-name op) "+") (* 0.9 (apply op xs)) (apply op xs)))])
        {LOOPING})""",
    "ops-counted": f"""(with-handler (handler :state [n 1]
          [(tensor-op op xs) resume (resume (apply op xs) (+ n 1))] [(return y) (* y n)])
        {INNER})""",
    "ops-by-state": f"""(with-handler (handler :state [n 1]
          [(tensor-op op xs) resume (resume (* n (apply op xs)) (+ n 1))])
        {slope_of("(sum (* x x x))")})""",
    "ops-noisy": f"""(with-handler (handler
          [(tensor-op op xs) resume (resume (* (randn [] :dtype f64) (apply op xs)))])
        {slope_of("(sum (* x x x))")})""",
    "stored": f"""(let* ([kept #f]
        [g {slope_of("(set! kept [(exp x) (vref x 0)]) (wave x)")}]) [g kept])""",
    "stored-in-tensor": f"""(let* ([kept (* 0 v)]
        [g {slope_of("(tensor-set! kept 1 (item (wave x))) (wave kept)")}])
        [g (* kept 2)])""",
    "stored-in-if": f"""(let* ([kept v]
        [g {slope_of("(when (> (sum x) 0) (set! kept (exp x))) (wave kept)")}])
        [g (* kept 2)])""",
    "raise": f"(guard (e [#t (exp e)]) {slope_of('(raise (* x x))')})",
    "error": f"""(guard (e [#t (exp (car (error-object-irritants e)))])
        {slope_of('(error "no" (* x x))')})""",
    "escape": f"(exp (call/cc (lambda (k) {slope_of('(k (* x x))')})))",
    "number": "(grad (lambda (a) (* a (sin a))) (vref x 0))",
    "spread": "(grad (lambda (a b) (* a (sum b))) [(vref x 0) x])",
    "record": "(grad (lambda (p) (* p.n (wave p.w))) (record :w x :n 2 :idle v :ids (argsort x)))",
    "twice": "(grad (lambda (p) (wave (* (car p) (exp (cadr p))))) [x x])",
    "float32": "(grad (lambda (p) (sum (* p p))) (cast x f32))",
    "one-element": "(grad (lambda (p) (sum (* p p) 0 :keepdim #t)) x)",
}


@pytest.mark.parametrize("text", cases(AROUND, "jvp"))
def test_it_works_inside_other_transformations_and_handlers(text, run):
    check(run, text)


@pytest.mark.full
def test_a_gradient_by_it_exports(run):
    run("""(define (slope [x : (Tensor f32 [n 3])])
             (reverse-mode (lambda (x) (sum (* x (sin x)))) x))
           (export-onnx slope "slope.onnx")""")
    x = np.linspace(-2, 2, 12, dtype="float32").reshape(4, 3)
    (found,) = run_onnxruntime("slope.onnx", {"x": x}).values()
    assert_allclose(found, np.sin(x) + x * np.cos(x), atol=1e-6)
