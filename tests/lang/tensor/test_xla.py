"""What `eshkol/xla` adds, and that it leaves the rest as it was."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import display

X = np.random.default_rng(0).normal(size=(2, 4, 3))
SPD = X[0].T @ X[0] + np.eye(3)


def contracting(left, right):
    return f":lhs-contracting-dims [{left}] :rhs-contracting-dims [{right}]"


@pytest.mark.parametrize("require", ["", "(require eshkol/xla)"])
@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("[(reshape (arange 2) 2 1) (reshape (arange 2) [1 -1])]", "(#((0) (1)) #((0 1)))"),
        ("[(slice (eye 2) 1 4) (slice (eye 2) [1 2])]", "(#(0 0 1) #((0 1)))"),
        ("[(stack 1 #(1 2) #(3 4)) (stack [#(1 2) #(3 4)])]", "(#((1 3) (2 4)) #((1 2) (3 4)))"),
        ('[(einsum "i,i" #(1 2) #(3 4)) (einsum "i,i" [#(1 2) #(3 4)])]', "(11 11)"),
        ("(equal? (split (eye 2) 2 1) (split (eye 2) :axis 1 :num 2))", "#t"),
        ("[(norm #(3 4)) (norm #(#(3 4)) -1 :keepdim #t)]", "(5 #((5)))"),
        ("[(matmul #(1 2) #(3 4)) (slice #(1 2) [1])]", "(#(11) #(2))"),
        ("(layer-norm #(#(1 2) #(3 6)) #(1 2) 0 0 0)", "#((-1 -1) (2 2))"),
        ("(layer-norm #(1 3) (record :gamma #(1 2) :beta #(0 1)) 0)", "#(-1 3)"),
        ("(batch-norm #(#(1 1) #(3 3)) 2 1 0)", "#((-1 -1) (3 3))"),
        ("(batch-norm #(#(1 5)) :mean #(0 1) :variance #(1 4) :eps 0)", "#((1 2))"),
        ("[(sort '(2 1) <) ((flip -) 1 3) (trace (eye 2))]", "((1 2) 2 2)"),
    ],
)
def test_a_shared_name_takes_the_arguments_of_both_dialects(require, text, printed, evaluate):
    assert display(evaluate(require + text)) == printed


def test_requiring_it_changes_the_default_dtype_softmax_and_gelu(run, xla):
    text = "[(ones 1) (softmax x) (gelu x)]"
    (wide, whole, approximate), (narrow, rows, exact) = run(text, x=X), xla(text, x=X)
    assert (wide.dtype, narrow.dtype) == ("float64", "float32")
    assert_allclose(whole, scipy.special.softmax(X), rtol=1e-12)
    assert_allclose(rows, scipy.special.softmax(X, -1), rtol=1e-12)
    assert_allclose(exact, X * scipy.special.ndtr(X), rtol=1e-12)
    inner = np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)
    assert_allclose(approximate, X * (1 + np.tanh(inner)) / 2, rtol=1e-12)


def test_a_result_of_rank_0_keeps_its_dtype(xla):
    for result in xla('[(tensor 1.5) (norm (ones 2)) (einsum "i->" [(ones 2)])]'):
        assert (result.shape, result.dtype) == ((), "float32")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(sort x 1 :descending #t)", -np.sort(-X, 1)),
        ("(argsort x)", np.argsort(X)),
        ("(car (top-k x 2 :axis 1))", -np.sort(-X, 1)[:, :2]),
        ("(cadr (top-k x 1))", np.argmax(X, -1, keepdims=True)),
        ("(flip x [0 -1])", X[::-1, :, ::-1]),
        ("(reorder-parts x [1 0] 1)", X[:, [2, 3, 0, 1]]),
        ("(one-hot (argmax x) 3)", np.eye(3)[X.argmax(-1)]),
        ("(gather-nd x (argmax x))", X.max(-1)),
        ("(gather-nd x [[1 3] [0 2]] :batch-axes 0)", X[[1, 0], [3, 2]]),
        ("[(log1p 1e-20) (expm1 1e-20) (rsqrt 4.0)]", [1e-20, 1e-20, 0.5]),
        ("(xla/add x 1)", X + 1),
        (f"(xla/dot-general x (transpose x) {contracting(-1, -2)})", X @ X.mT),
        (
            f"(dot-general x x {contracting(1, 1)} :lhs-batch-dims [2] :rhs-batch-dims [2])",
            np.einsum("aik,bik->kab", X, X),
        ),
    ],
)
def test_an_op_agrees_with_numpy(text, expected, xla):
    assert_allclose(xla(text, x=X), expected, rtol=1e-12)


def test_linear_algebra_agrees_with_numpy(xla):
    determinant, inverse, solution, lower, (values, _), (q, r), (left, right, order) = xla(
        "[(det a) (inverse a) (solve a (transpose x)) (cholesky a) (eigh a) (qr x) (lu x)]",
        a=SPD,
        x=X,
    )
    assert_allclose(determinant, np.linalg.det(SPD), rtol=1e-12)
    assert_allclose(inverse, np.linalg.inv(SPD), rtol=1e-12)
    assert_allclose(solution, np.linalg.solve(SPD, X.mT), rtol=1e-11)
    assert_allclose(lower, np.linalg.cholesky(SPD), rtol=1e-12)
    assert_allclose(values, np.linalg.eigvalsh(SPD), rtol=1e-12)
    assert_allclose(q @ r, X, rtol=1e-11)
    assert_allclose(left @ right, np.take_along_axis(X, order[..., None], 1), rtol=1e-11)


def test_the_gradient_of_a_determinant_is_its_cofactors(xla):
    a = X[..., :2].transpose(1, 0, 2).reshape(4, 4)
    assert_allclose(xla("(gradient det a)", a=a), np.linalg.det(a) * np.linalg.inv(a).T, rtol=1e-9)


def test_a_matrix_that_is_only_badly_scaled_is_not_singular(xla):
    assert_allclose(xla("(inverse a)", a=np.diag([1e-30, 1, 1e30])), np.diag([1e30, 1, 1e-30]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("((jit solve) (tensor [[1 2] [2 4]]) (ones 2))", "singular"),
        ("((jit cholesky) (tensor [[1 2] [2 1]]))", "not positive definite"),
        ("(eigh (tensor [[1 2] [0 1]]))", "not symmetric"),
        ("(one-hot [3] 3)", "index 3 is out of range"),
        ("(top-k (ones 2) 3)", "cannot take 3 of 2"),
        (f"(dot-general (ones 1) (ones 2) {contracting(0, 0)})", "cannot pair"),
        ("(cast (ones 1 :dtype c64) f32)", "imaginary"),
        ("(relu (ones 1 :dtype c64))", "not defined for complex"),
        ("(reduce-max (ones 1 :dtype c64))", "cannot order"),
        ("(+ (ones 1 :dtype c64) (ones 1 :dtype f64))", "cannot mix c64 and f64"),
    ],
)
def test_what_has_no_answer_is_an_error(text, expected, xla):
    with pytest.raises(EshkolError, match=expected):
        xla(text)


def test_complex_tensors_compute_and_come_apart(xla):
    square, magnitude, parts = xla(
        """(define z (complex (tensor [3 0]) (tensor [4 1])))
           [(* z (conj z) (tensor 2)) (abs z) (imag (* (tensor [1 2]) (make-rectangular 0 1)))]"""
    )
    assert (square.dtype, magnitude.dtype, parts.dtype) == ("complex64", "float32", "float32")
    assert_array_equal([square, magnitude, parts], [[50, 2], [5, 1], [1, 2]])


def test_float8_rounds_to_three_bits_and_sums_in_float32(xla):
    rounded, total = xla("[(cast (tensor 1.06) f8) (sum (ones 64 :dtype Float8))]")
    assert (rounded.dtype.name, float(rounded), float(total)) == ("float8_e4m3fn", 1, 64)


def test_a_dtype_has_a_long_name_too(xla):
    names = "[Float64 BFloat16 Int8 UInt16 Bool Complex128 (dtype (ones 1 :dtype 'Float16))]"
    assert list(map(display, xla(names))) == ["f64", "bf16", "i8", "u16", "bool", "c128", "f16"]
