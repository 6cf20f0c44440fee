"""The tensor procedures that every file has."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import display

M = np.array([[1.0, -2.0, 3.0], [4.0, 0.5, -6.0]])
A = np.array([[1.0, 2.0, 0.5], [4.0, 1.0, 3.0], [2.0, 7.0, 1.0]])


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("(tensor 2 2 1 2 3 4)", "#((1 2) (3 4))"),
        ("[(tensor 2 3 4) (tensor 1 2 3)]", "(#(3 4) #(1 2 3))"),
        ("[(tensor 1.5) (tensor 0)]", "(#(1.5) #(0))"),
        ("(tensor (list #(1 2) (vector 3 4)))", "#((1 2) (3 4))"),
        ("[(zeros 1 2) (zeros '(1 2)) (ones 2.0)]", "(#((0 0)) #((0 0)) #(1 1))"),
        ("[(eye 2 3) (arange 1 0 -0.5) (linspace 2 3 1)]", "(#((1 0 0) (0 1 0)) #(1 0.5) #(2))"),
        ("(tensor-dtype (reshape (vector 1 2) -1 1))", "f64"),
        ("(eq? (tensor-dtype (tensor-cast #(1) 'bf16)) 'bf16)", "#t"),
        ("(tensor-add (tensor-cast #(1 2) 'f16) #(0.5 0.5))", "#(1.5 2.5)"),
        ("(= (tensor-mean #(1 2 3 4 5)) 3)", "#t"),
        ("[(tensor-sum #(1 2) 0) (tensor-argmax #(#(1 5) #(7 2)) 1)]", "(#(3) #(1 0))"),
        ("[(matmul #(1 2) #(3 4)) (tensor-dot (vector 1 2) (vector 3 4))]", "(#(11) 11)"),
        ('(map number? [(norm #(3 4)) (trace (eye 2)) (einsum "ii->" (eye 2))])', "(#t #t #t)"),
        ("[(variance '(1 2 3 4 5)) (std (vector 1 3))]", "(2 1)"),
        ("[(flatten '(1 (2 (3)) () a)) (concatenate '((1) () (a 3)))]", "((1 2 3 a) (1 a 3))"),
        ("[(tile #(1 2) 2) (pad #(1) 1 7)]", "(#(1 2 1 2) #(7 1 7))"),
        ("(split (arange 4) 2 0)", "(#(0 1) #(2 3))"),
        ("[(vref (vector 'a 'b) 1) (tensor-ref (eye 2) 1 1) (vref #(5 6) 1.0)]", "(b 1 6)"),
        ("(tensor-apply (eye 2) (lambda (x) (- x 1)))", "#((0 -1) (-1 0))"),
        ("(tensor-reduce #(#(1 2) #(3 4)) - 0 0)", "#(-4 -6)"),
        ("[(gpu-reduce mean #(1 3)) (gpu-elementwise * #(1 2) #(3 4))]", "(2 #(3 8))"),
        ("(let ([t (zeros 2 2)]) (tensor-set! t 1 0 5) (tensor-set! t 1 6) t)", "#((0 6) (5 0))"),
        ("(let ([t (zeros 2)]) (tensor-set! (flatten t) 0 1) t)", "#(0 0)"),
        ("(let ([t (zeros 2 3)]) (tensor-rect-fill! t 0 1 1 3 9) t)", "#((0 9 9) (0 0 0))"),
        ("(let ([t (zeros 2 3)]) (tensor-disk-fill! t 0 1 1 9) t)", "#((9 9 9) (0 9 0))"),
        ("[(matrix 1 2 3 4) (tensor-rank (eye 2)) (tensor-map - #(1))]", "(#((3 4)) 2 #(-1))"),
        ("(tensor-matmul (tensor-cast (eye 1) 'f16) #(#(0.1)))", "#((0.1))"),
        ("(tensor-dot #(1 2) (tensor-cast #(3 4) 'f32))", "11"),
        ("[(split #(1 2) 2.0 0.0) (pad #(1) 1.0 0.5)]", "((#(1) #(2)) #(0.5 1 0.5))"),
        ("[(conv1d (arange 4) #(1 1) 2.0) (max-pool2d (eye 2) 2.0 1.0)]", "(#(1 5) #((1)))"),
        ("(softplus #(0) (log 2))", "#(1)"),
        ("(tensor-det #(#(0 2 0 0) #(1 0 0 0) #(0 0 3 0) #(0 0 0 4)))", "-24"),
    ],
)
def test_a_call_prints_what_the_public_compiler_does(text, printed, evaluate):
    assert display(evaluate(text)) == printed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(reshape (arange 6) 4 2)", "cannot turn"),
        ("(slice (arange 3) 1 5)", "cannot take 1 to 5 of 3"),
        ("(vref (vector 1) -1)", "index -1"),
        ("(tensor-get (eye 2) 0 2)", "index 2"),
        ('(tensor-add #(1) "one")', "tensor-add needs a tensor"),
        ("(relu -5.0)", "relu needs a tensor"),
        ("(trace (ones 2 3))", "square"),
        ("(zeros 10000000 10000000)", "is too large"),
        ("(arange 0 1 0.0)", "cannot go from"),
        ("(tensor-inverse (reshape (arange 1 10) 3 3))", "singular"),
    ],
)
def test_what_has_no_answer_is_an_error(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(text)


def test_statistics_agree_with_numpy(run):
    results = run(
        "[(tensor-std m) (tensor-cov (flatten m) n) (tensor-corrcoef m n) (tensor-norm m)]",
        m=M,
        n=np.arange(6.0),
    )
    pair = M.ravel(), np.arange(6)
    expected = M.std(), np.cov(*pair, bias=True)[0, 1], np.corrcoef(*pair)[0, 1], np.linalg.norm(M)
    assert_allclose(results, expected, rtol=1e-12)


def test_factors_come_in_the_public_compilers_lists(run):
    (packed, order, sign), (u, s, v) = run("[(tensor-lu a) (tensor-svd a)]", a=A)
    assert_allclose(packed, scipy.linalg.lu_factor(A)[0], rtol=1e-12)
    lower = np.tril(packed, -1) + np.eye(3)
    assert_allclose(lower @ np.triu(packed), A[order.astype(int)], rtol=1e-12)
    assert_allclose(sign * np.diag(packed).prod(), np.linalg.det(A), rtol=1e-12)
    assert_allclose(u * s @ v.T, A, rtol=1e-12)


def test_elements_are_read_and_written_in_compiled_code(run):
    swap = """(xla/jit (lambda (t i) (tensor-set! t 0 (vref t i)) (vref (vector 7.0 8.0 9.0) i)))"""
    picked, changed = run(f"(require eshkol/xla :as xla) [({swap} m 2.0) m]", m=M)
    assert (picked, changed[0, 0]) == (9, 3)


def test_gradients_pass_through_vectors_and_procedure_arguments(run):
    slopes = run(
        """(gradient (lambda (v) (+ (norm (vector (vref v 0) (vref v 1)))
                                    (tensor-reduce (tensor-apply v square) + 0)))
                     (vector 3.0 4.0))"""
    )
    assert_allclose(slopes, [0.6 + 6, 0.8 + 8], rtol=1e-12)
