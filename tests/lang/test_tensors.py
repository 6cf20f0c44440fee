import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import write
from eshkol_lang.tensors import sizes


@pytest.fixture
def xla(evaluate):
    return lambda text: evaluate(f"(require eshkol/xla) {text}")


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("(* (ones 2 :dtype f16) 0.1)", "f16"),
        ("(+ (ones 2 :dtype i8) 1)", "i8"),
        ("(* (ones 2 :dtype i64) 0.5)", "f32"),
        ("(/ (ones 2) (sqrt (ones 2 :dtype i64)))", "f32"),
        ("(+ (ones 2 :dtype i8) (ones 2 :dtype i32))", "i32"),
        ("(mean (ones 2 :dtype bf16))", "bf16"),
    ],
)
def test_dtypes_follow_the_table(text, dtype, xla):
    assert write(xla(f"(dtype {text})")) == dtype


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(+ (ones 2) (ones 2 :dtype f64))", "cannot mix f32 and f64"),
        ("(+ (ones 2 :dtype i8) 300)", "does not fit in i8"),
        ("(gather (ones 2) 2)", "index 2 is out of range"),
        ("((jit (lambda (i) (gather (ones 2) i))) (tensor -3 :dtype i64))", "index -3 is out"),
        ("(layer-norm (ones 2) :esp 1)", "has no option :esp"),
        (
            "(define (f [a : (Tensor f32 [n])] [b : (Tensor f32 [n])]) a) (f (ones 2) (ones 3))",
            "n is 2 in f's a",
        ),
    ],
)
def test_what_would_be_silently_wrong_is_an_error(text, expected, xla):
    with pytest.raises(EshkolError, match=expected):
        xla(text)


def test_a_norm_of_float16_does_not_overflow(xla):
    assert write(xla("(rms-norm (full [2] 1000 :dtype f16))")) == "#(1.0 1.0)"


def test_a_gradient_has_the_structure_of_its_point(xla):
    slopes = xla(
        """(gradient (lambda (p) (* p.k (sum (square p.layers.0))))
                     (record :k 3.0 :layers [(tensor [1 2])]))"""
    )
    assert write(slopes) == "(record :k 5.0 :layers (#(6.0 12.0)))"


def test_gradients_nest_and_pass_through_branches(evaluate):
    cube = "(lambda (x) (if (> x 0) (* x x x) 0.0))"
    assert evaluate(f"(gradient (lambda (y) (gradient {cube} y)) 2.0)") == 12


def test_compiled_code_sees_changes_and_makes_its_effects_once(xla, capsys):
    results = xla(
        """(define scale 2)
           (define calls 0)
           (define pure (jit (lambda (x) (* scale x))))
           (define noisy (jit (lambda (x) (set! calls (+ calls 1)) (display calls) (pure x))))
           (let* ([a (pure (ones 1))] [_ (set! scale 3)] [b (noisy (ones 1))]) [a b (noisy b)])"""
    )
    assert write(results) == "(#(2.0) #(3.0) #(9.0))"
    assert capsys.readouterr().out == "12"


N, M = sizes.variable("n"), sizes.variable("m")
OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    sizes.minimum: min,
    sizes.maximum: max,
    lambda a, _: a // 3: lambda a, _: a // 3,
}
TREES = st.recursive(
    st.sampled_from([N, M, 0, 1, 2, 6]),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=6,
)


def symbolic(tree):
    return tree[0](symbolic(tree[1]), symbolic(tree[2])) if isinstance(tree, tuple) else tree


def numeric(tree, values):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]](numeric(tree[1], values), numeric(tree[2], values))
    return values.get(tree, tree)


@given(TREES, TREES, st.sampled_from([operator.eq, operator.lt, operator.ge]))
def test_what_is_decided_about_free_sizes_holds_for_all_their_values(left, right, test):
    verdict = sizes.compare(test, symbolic(left), symbolic(right))
    points = [{N: n, M: m} for n, m in np.ndindex(8, 8)]
    assert verdict is None or {test(numeric(left, p), numeric(right, p)) for p in points} == {
        verdict
    }
