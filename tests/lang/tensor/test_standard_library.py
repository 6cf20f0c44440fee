"""`eshkol/nn`, `eshkol/minimize` and `eshkol/testing`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import huber, log_expit, rel_entr, softmax

from eshkol_lang.errors import EshkolError

X, Y = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
ROSENBROCK = "(lambda (p) (+ (square (- 1 p.x)) (* p.scale (square (- p.y.0 (square p.x))))))"


@pytest.fixture
def nn(xla):
    modules = "(require eshkol/nn eshkol/minimize eshkol/testing)"
    return lambda text, **arrays: xla(modules + text, **arrays)


def test_attention_hides_padding_and_later_keys(nn):
    result, weights = nn(
        """(define p (make-attention 4 :dtype f64 :key (random-key 1)))
           (define padding [[1 0 1] [0 1 1]])
           [((jit (lambda (x) (multi-head-attention x p 2 :causal #t :padding padding))) x)
            [p.query.weight p.key.weight p.value.weight p.output.weight]]""",
        x=X,
    )
    q, k, v = (np.stack(np.split(X @ weight, 2, -1)) for weight in weights[:3])
    kept = np.tri(3) * np.array([[[1, 0, 1]], [[0, 1, 1]]])
    shares = softmax(np.where(kept, q @ k.mT / np.sqrt(2), -1e9), -1) * kept
    assert_allclose(result, np.concatenate(shares @ v, -1) @ weights[3], rtol=1e-10)
    assert not result[1, 0].any()


def test_a_kernel_and_a_matrix_get_the_variance_of_their_fans(nn):
    kernel, matrix = nn("[(kaiming-normal [50 8 5]) (xavier-uniform [100 20])]")
    assert_allclose([kernel.var(), matrix.var()], [2 / 40, 2 / 120], rtol=0.1)


def test_dropout_follows_its_key_or_the_generator_and_stops_outside_training(nn):
    keyed, again, first, second, off = nn(
        """(define (drop . options) (apply dropout (ones 40) 0.5 options))
           (define key (random-key 1))
           [(drop :key key) (drop :key key) (drop) (drop) (drop :training #f)]"""
    )
    assert (keyed == again).all()
    assert (first != second).any()
    assert (set(keyed), set(off)) == ({0, 2}, {1})


def test_losses_agree_with_scipy(nn):
    p = softmax(Y, -1)
    losses = nn(
        """((jit (lambda () [(mae x y) (huber x y 0.5) (kl-divergence x p)
                             (binary-cross-entropy-with-logits (* 1000 x) p)])))""",
        x=X,
        y=Y,
        p=p,
    )
    expected = [
        abs(X - Y).mean(),
        huber(0.5, X - Y).mean(),
        rel_entr(p, softmax(X, -1)).sum(-1).mean(),
        -(p * log_expit(1000 * X) + (1 - p) * log_expit(-1000 * X)).mean(),
    ]
    assert_allclose(losses, expected, rtol=1e-11)


def test_batches_keep_the_fields_of_an_example_together(nn):
    batches = nn(
        """(map (lambda (batch) [batch.index batch.input-ids batch.target])
                (batches (record :input-ids (arange 5) :target (* 2 (arange 5))) 2 :shuffle #t))"""
    )
    indices, inputs, targets = zip(*batches, strict=True)
    assert (indices, sorted(np.concatenate(inputs))) == ((0, 1, 2), [0, 1, 2, 3, 4])
    assert_allclose(np.concatenate(targets), 2 * np.concatenate(inputs))


def test_updates_move_each_float_in_a_tree_and_keep_its_dtype(nn):
    descended, (half, counts, number) = nn(
        """(define p [(ones 1 :dtype f16) (ones 1 :dtype i32) 1.0])
           (define slopes [(full [1] 1e-4 :dtype f16) #f -2.0])
           (define step (jit (lambda (p state) (adam-update p slopes state 0.25 :eps 0))))
           [(caddr (sgd-update p slopes 0.5))
            (let*-values ([(p state) (step p (make-adam p))] [(p state) (step p state)]) p)]"""
    )
    assert (descended, half.dtype, half[0], counts[0]) == (2, "float16", 0.5, 1)
    assert number == pytest.approx(1.5, rel=1e-12)


@pytest.mark.parametrize("minimiser", ["newton", "l-bfgs"])
def test_a_minimiser_finds_the_end_of_rosenbrocks_valley(minimiser, nn):
    converged, point = nn(
        f"""(define result ({minimiser} (jit {ROSENBROCK}) (record :x -1.2 :y [1.0] :scale 100)))
            [result.converged (tree-leaves result.point)]"""
    )
    assert converged
    assert_allclose(point, [1, 1, 100], rtol=1e-7)


def test_a_minimiser_says_when_it_has_not_converged(nn):
    assert nn("(record-ref (l-bfgs cosh 3 :iterations 1) :converged)") is False


def test_the_gradient_of_a_float32_layer_is_checked_in_float64(nn):
    worst = nn(
        """(define x (tensor [[1 2]]))
           (check-gradient (jit (lambda (p) (sum (tanh (linear x p))))) (make-linear 2 1))"""
    )
    assert worst < 1e-8


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(check-gradient (lambda (x) (* x (stop-gradient x))) 2.0)", "element 0 is 2, not"),
        ("(check-gradient sum (ones 1 :dtype i32))", "no float to vary"),
        ("(assert-close [1 (tensor [1 2])] [1 (tensor [1 2.5])])", "element 1 is 2, not 2.5"),
        ("(assert-close (ones 2) (ones 1))", "shapes differ"),
        ("(assert-close +nan.0 +nan.0)", "element 0"),
        ("(assert-close 1 +inf.0)", "element 0"),
        ("(assert-close [1] [1 2])", "trees differ"),
        ("(batches (record :x (ones 2) :y (ones 3)) 1)", "as many rows"),
    ],
)
def test_a_failed_check_is_an_error(text, expected, nn):
    with pytest.raises(EshkolError, match=expected):
        nn(text)


def test_values_within_the_tolerance_are_close(nn):
    assert nn("(assert-close (record :a (ones 2) :b -inf.0) (record :a #(1 1.000001) :b -inf.0))")
