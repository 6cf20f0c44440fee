"""`with-precision` and `with-loss-scaling`. NumPy and closed forms give the expected values."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import display
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms.precision import computing_in
from support.models import listing, needs_shared, normal

X, W = normal(3, 4), normal(4, 4)
SETUP = f"""(require eshkol/xla eshkol/attention)
  (define x (tensor {json.dumps(X.tolist()).replace(",", "")}))
  (define w (tensor {json.dumps(W.tolist()).replace(",", "")}))
  (define (scaled by) (lambda (w) (* by (sum (with-precision f16 (matmul (ones 1 4) w))))))"""


@pytest.fixture
def run(evaluate):
    return lambda text: evaluate(f"{SETUP} {text}")


@pytest.fixture
def array(run):
    return lambda text: np.asarray(run(text).array)


def rounded(x, name):
    return x.astype(dtypes.BY_NAME[name]).astype("float32")


def assert_is_product(found, a, b, name):
    """Compiled code may skip the rounding of the result, but not that of the operands."""
    exact = rounded(a, name).astype(float) @ rounded(b, name)
    assert found.dtype == "float32"
    if not np.array_equal(found, rounded(exact, name)):
        assert_allclose(found, exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["bf16", "f16"])
@pytest.mark.parametrize(
    "call",
    [
        "(matmul x w)",
        "((jit linear) x w)",
        '(einsum "ij,jk->ik" [x w])',
        "(reshape (conv (reshape x [3 4 1]) (reshape (transpose w) [4 4 1])) [3 4])",
    ],
)
def test_products_take_rounded_operands_and_give_f32(call, name, array):
    assert_is_product(array(f"(with-precision {name} {call})"), X, W, name)


@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_sums_are_taken_in_f32(name, array):
    """In either narrow type, adding ones would stop at 2048 or before."""
    assert array(f"(with-precision {name} (matmul (ones 2 8192) (ones 8192 2)))").min() == 8192


@pytest.mark.parametrize(("name", "wrap"), [("f16", "identity"), ("bf16", "jit")])
def test_an_attention_bias_stays_wide(name, wrap, array):
    attend = "(lambda (x) (attention x x x :bias (* -1e9 (ones 3 3))))"
    found = array(f"(with-precision {name} (({wrap} {attend}) x))")
    assert_allclose(found, np.tile(rounded(X, name).mean(0), (3, 1)), atol=1e-6)


def test_other_ops_and_dtypes_are_left_alone(array):
    shares = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    assert_allclose(array("(with-precision bf16 (softmax x))"), shares, rtol=1e-6)
    wide = array("(with-precision bf16 (matmul (cast x f64) (cast w f64)))")
    assert_allclose(wide, X.astype(float) @ W, rtol=1e-12)


def test_the_innermost_precision_decides_also_for_a_compiled_call(run):
    text = """(define f (jit matmul))
      [(with-precision bf16 (f x w)) (with-precision bf16 (with-precision f16 (f x w)))
       (with-precision bf16 (with-precision f32 (f x w))) (f x w)]"""
    for found, name in zip(run(text), ("bf16", "f16", "f32", "f32"), strict=True):
        assert_is_product(found.array, X, W, name)


def test_computing_in_works_inside_a_jax_trace():
    def loss(w):
        with computing_in(dtypes.BY_NAME["bf16"]):
            y = ops.matmul(X, w)
        return y.sum(), y

    slope, y = jax.jit(jax.grad(loss, has_aux=True))(W)
    assert_is_product(y, X, W, "bf16")
    assert_is_product(slope, X.T, np.ones((3, 4)), "bf16")


@pytest.mark.parametrize(
    "call",
    [
        "(gradient (scaled 1e-8) w)",
        "((jit (gradient (scaled 1e-8))) w)",
        "(let-values ([(_ slope) (value-and-gradient (scaled 1e-8) w)]) slope)",
    ],
)
def test_loss_scaling_saves_a_gradient_that_underflows(call, array):
    assert not array(call).any()
    assert_allclose(array(f"(with-loss-scaling {call})"), np.full((4, 4), 1e-8), rtol=2**-11)


@pytest.mark.parametrize("wrap", ["identity", "jit"])
def test_the_scale_backs_off_and_grows(wrap, run):
    """f16 ends at 65504, so a slope of 4 allows a scale of 8192 at most."""
    text = f"""(define step ({wrap} (lambda (by) (gradient (scaled by) w))))
      (with-loss-scaling :growth-interval 2
        (map (lambda (by) (let ([slope (step by)]) [(item (mean slope)) (item (loss-scale))]))
             [4.0 4.0 4.0 4.0 +inf.0 1.0 1.0]))"""
    slopes, scales = zip(*run(text), strict=True)
    assert slopes == (4, 4, 4, 4, np.inf, 1, 1)
    assert scales == (8192, 8192, 16384, 8192, 8192, 8192, 16384)


def test_backing_off_does_not_run_the_function_again(run):
    text = """(define calls 0)
      (define (loss w) (let ([y ((scaled 4) w)]) (set! calls (+ calls 1)) y))
      (with-loss-scaling (gradient loss w))
      calls"""
    assert run(text) == 1


@pytest.mark.full
def test_loss_scaling_under_vmap_and_another_gradient(array):
    lanes = "((vmap (lambda (by) (mean (gradient (scaled by) w)))) (tensor [1e-8 4]))"
    assert_allclose(array(f"(with-loss-scaling {lanes})"), [1e-8, 4], rtol=2**-11)
    second = "(gradient (lambda (x) (sum (gradient (lambda (x) (sum (* x x x))) x))))"
    for f in second, f"(jit {second})":
        assert_allclose(array(f"(with-loss-scaling ({f} x))"), 6 * X, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(with-precision i8 1)", "does not support i8 as its dtype"),
        ("(with-precision bf16 :compute f16 1)", "does not support f16 as its :compute"),
        ("(with-precision bf16 :accumulate bf16 1)", "does not support bf16 as its :accumulate"),
        ("(with-precision bf16 :master f16 1)", "does not support f16 as its :master"),
        ("(with-precision bf16 :masters f32 1)", "has no option :masters"),
        ("(with-precision bf16 :master f32)", "malformed"),
        ("(with-loss-scaling :initial-scale 0 1)", ":initial-scale from 1"),
        ("(with-loss-scaling :growth-interval 0 1)", ":growth-interval from 1"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(text, message, run):
    with pytest.raises(EshkolError, match=message):
        run(text)


def test_check_follows_both_forms(cli):
    Path("program.esk").write_text(f"""{SETUP}
      (define (f [w : (Tensor f32 [4 n])]) : {{}} (Tensor f32 [4 n])
        (with-loss-scaling (gradient (scaled 2) w)))""")
    found = json.loads(cli("check --json program.esk").out)
    assert not found["errors"] + found["unchecked"], found


@needs_shared
def test_the_listed_forms_run(run):
    forms = listing("000", "6.4.1 Precision Control").partition(";; Automatic")[1:]
    step = """(define model w) (define batch 1e-8)
      (define (train-step w by) (gradient (scaled by) w))"""
    assert display(run(f"{step} (> (item (mean (begin {''.join(forms)}))) 0.99e-8)")) == "#t"
