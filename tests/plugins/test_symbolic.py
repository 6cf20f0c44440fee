"""Symbolic results, against evaluation and automatic differentiation of random formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_port import EshkolError, load
from support.hosted import EXAMPLES, figures, runner
from support.models import export, handwritten, listing, needs_shared, normal, run_onnxruntime

run = runner("eshkol/symbolic")

# Each has a real value everywhere.
FORMS = [
    *(f"({name} {{}})" for name in ("sin", "cos", "tanh", "atan", "abs", "relu", "sigmoid", "-")),
    *(f"({name} {{}} {{}})" for name in ("+", "-", "*", "max", "min")),
    *("(/ {} (+ 2 (sin {})))", "(log (+ 1 (square {})))", "(sqrt (+ 1/2 (expt {} 2)))"),
    *("(exp (cos {}))", "(expt (+ 1.5 (cos {})) {})", "(if (< {} 0.3) {} {})", "(* {0} {0})"),
]


def formula(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(["x", "x", "y", "2", "-3/2", "0.7"])
    return rng.choice(FORMS).format(*(formula(rng, depth - 1) for _ in range(3)))


@pytest.mark.parametrize(
    ("seed", "count", "depth"),
    [(0, 25, 2), *(pytest.param(n, 60, 3, marks=pytest.mark.exhaustive) for n in (1, 2))],
)
def test_random_formulas_keep_their_values_and_derivatives(seed, count, depth):
    rng = np.random.default_rng(seed)
    for text in (formula(rng, depth) for _ in range(count)):
        ours, theirs = run(
            f"""(define (at formula) (exact->inexact ((expr->procedure formula '(x y)) x y)))
                (define (f x) (+ (* 0 x) {text}))
                [[(at (simplify '{text})) (at (symbolic-diff '{text} 'x))]
                 [(f x) (derivative f x)]]""",
            **dict(zip("xy", rng.normal(size=2).tolist(), strict=True)),
        )
        assert_allclose(np.float64(ours), np.float64(theirs), 1e-9, 1e-12, err_msg=text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(symbolic-diff '(+ (* x x) (* 2 x) 1) 'x)", "(+ (* 2 x) 2)"),
        ("(symbolic-diff '(lambda (x) (sin x)) 'x)", "(lambda (x) (cos x))"),
        ("(simplify '(+ (square (sin x)) (* (cos x) (cos x))))", "1"),
        ("(simplify '(/ (- (* x x) 1) (- x 1)))", "(+ x 1)"),
        ("(simplify '(sqrt (* x x)))", "(abs x)"),
        ("(simplify '(/ x 0))", "(/ x 0)"),
        ("(rewrites '(+ (+ a 0) 0) '(((+ ?a 0) ?a)))", "((+ a 0))"),
        ("(rewrites '(* (- a a) (- a b)) '(((- ?a ?a) 0)))", "((* 0 (- a b)))"),
    ],
)
def test_results(text, expected):
    assert run(f"(equal? {text} '{expected})"), run(text)


def test_an_expr_is_answered_by_an_expr():
    found = "(symbolic-diff (App 'sin [(Sym 'x)]) 'x)"
    assert run(f"(match {found} [(App 'cos (list (Sym name))) name])") == "x"


def test_a_compiled_formula_is_transformed_like_any_procedure():
    x = np.array([-1.5, 0.5, 2])
    f = "(expr->procedure '(lambda (x) (if (and (> x 0) (< x 1)) (* x x) (sin x))))"
    found = run(f"[((jit {f}) x) ((jit (vmap (lambda (x) (gradient {f} x)))) x)]", x=x)
    inside = (x > 0) & (x < 1)
    assert_allclose(found, [np.where(inside, x * x, np.sin(x)), np.where(inside, 2 * x, np.cos(x))])


@pytest.mark.exhaustive
def test_embeddings_tell_formulas_apart_whatever_the_padding():
    padded = "(embed-tokens e (exprs->tokens '((- a b)) :length 9))"
    found, alone, same, swapped, slope = run(
        f"""(define e (make-expr-encoder))
            [{padded} (embed-expr '(- a b) e) (soft-unify '(- a b) '(- a b))
             (soft-unify '(- a b) '(- b a)) (gradient (lambda (e) (soft-unify 'a 1 e)) e)]"""
    )
    assert_allclose(found[0], alone, atol=1e-5)
    assert same == pytest.approx(1 / (1 + np.exp(-1)))
    assert swapped < same - 1e-5
    assert np.abs(slope["measures"]["weight"]).max() > 0


def test_unguided_search_finds_a_shortest_path_and_a_policy_fewer_steps():
    search = "(guided-search 1 (lambda (n) [(+ n 1) (* n 2)]) (lambda (n) (= n 40)) {})"
    nearest = ":policy (lambda (ns) (map (lambda (n) (if (> n 40) 99 (- 40 n))) ns))"
    plain, guided, cut = run(f"[{' '.join(map(search.format, ['', nearest, ':limit 2']))}]")
    assert plain["path"] == [1, 2, 4, 5, 10, 20, 40]
    assert guided["steps"] < plain["steps"]
    assert cut == {"path": False, "steps": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(symbolic-diff '(floor x) 'x)", "no rule for floor"),
        ("(symbolic-diff '(sin x x) 'x)", "cannot take the operands"),
        ("(symbolic-diff '(* x (sqrt -1)) 'x)", "no real value"),
        ('(simplify \'(+ x "y"))', "no formula"),
        ("(expr->procedure '(+ x y) '(x))", "no parameter"),
        ("(expr->procedure '(delete-file x) '(x))", "cannot call"),
        ("(rewrites 'x '((?a ?b)))", r"has no \?b"),
        ("(exprs->tokens '((+ a b)) :length 2)", "3 nodes"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(EshkolError, match=message):
        run(text)


@needs_shared
def test_the_listed_type_is_the_modules():
    declaration = listing("000", "7.2.1").partition(";; Quote")[0]
    assert run(f"{declaration} (expr->datum (simplify (App '* [(Num 1) (Sym 'a)])))") == "a"


@pytest.mark.exhaustive
def test_the_learned_policy_takes_fewer_steps_on_unseen_problems(cli):
    printed = cli("run", EXAMPLES / "prove_identities.esk").out
    (proved, count, steps), unguided = figures(printed, "Learned:"), figures(printed, "Unguided:")
    assert proved == count >= 30
    assert steps < unguided[2] / 5


@pytest.mark.parametrize(
    ("text", "x", "slope"),
    [
        ("(log (sigmoid x))", -40, 1),
        ("(expt x n)", 0, 0),
        ("(if (> x 0) (/ x 3) x)", 1, 1 / 3),
        ("n", 1, 0),
    ],
)
def test_a_derivative_has_its_value_at_the_edges(text, x, slope):
    found = run(
        f"((expr->procedure (symbolic-diff '{text} 'x) '(x n)) x 2)", x=np.full(2, float(x))
    )
    assert_allclose(found, np.full(2, slope), 1e-15, strict=False)
    assert found.shape == (2,)


def test_a_false_tensor_solves_nothing():
    search = "(guided-search (tensor [0]) (lambda (n) [(+ n 1)]) (lambda (n) (> (sum n) 3)))"
    assert run(search)["steps"] == 4


def test_a_model_with_a_formula_has_its_gradient_and_exports(tmp_path):
    source = """(require eshkol/symbolic)
      (define slope (expr->procedure (symbolic-diff '(* z (relu z)) 'z) '(z)))
      (define (forward p [x : (Tensor f32 [batch 3])]) (slope (matmul x p.w)))"""
    model, feed = load(handwritten(tmp_path, source, w=(w := normal(3, 2)))), {"x": normal(4, 3)}
    z = feed["x"] @ w
    assert_allclose(run_onnxruntime(export(model, tmp_path), feed)["output"], 2 * z * (z > 0), 1e-5)
    slopes = jax.grad(lambda p: model.apply(p, feed)["output"].sum())(model.params)
    assert_allclose(slopes["w"], 2 * feed["x"].T @ (z > 0), 1e-5)
