"""The layers, losses and optimizer steps that every file has."""

import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose
from scipy.special import log_softmax, rel_entr, softmax

from eshkol_lang.errors import EshkolError

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(2, 2, 3, 4))
W = _random.normal(size=(4, 4))
P, Q = softmax(X), softmax(Y)
ANGLES = np.arange(3)[:, None] / np.array([1, 100])


def attention(x, weight, heads, mask):
    parts = np.stack(np.split(x @ weight, heads, -1))
    shares = softmax(parts @ parts.mT / np.sqrt(parts.shape[-1]) + mask, -1)
    return np.concatenate(shares @ parts, -1) @ weight


def huber(miss, delta):
    return np.where(abs(miss) <= delta, miss**2 / 2, delta * (abs(miss) - delta / 2)).mean()


RIGHT = P * Q + (1 - P) * (1 - Q)
DISTANCE = np.linalg.norm(X - Y)
CASES = {
    "(selu x)": 1.0507009873554805 * np.where(X > 0, X, 1.6732632423543772 * np.expm1(X)),
    "(celu x 2)": np.where(X > 0, X, 2 * np.expm1(X / 2)),
    "(leaky-relu x 0.2)": np.maximum(X, 0.2 * X),
    "(multi-head-attention x x x 2 w w w w (causal-mask 3))": attention(
        X, W, 2, np.triu(np.full((3, 3), -np.inf), 1)
    ),
    "(padding-mask #(1 2) 2)": [[0, -np.inf], [0, 0]],
    "(positional-encoding 3 4)": np.exp(1j * (np.pi / 2 - ANGLES)).view(float),
    "(rotary-embedding x (arange 3) 4)": (X.view(complex) * np.exp(1j * ANGLES)).view(float),
    "(conv2d x (eye 2) 1)": scipy.signal.correlate(X, np.eye(2)[None], "valid"),
    "(conv3d x (ones 2 2 2))": scipy.signal.correlate(X, np.ones((2, 2, 2)), "valid"),
    "(avg-pool2d w 2 2)": W.reshape(2, 2, 2, 2).mean((1, 3)),
    "(huber-loss x y 0.5)": huber(X - Y, 0.5),
    "(smooth-l1-loss x y 0.5)": huber(X - Y, 0.5) / 0.5,
    "(hinge-loss x y)": np.maximum(0, 1 - X * Y).mean(),
    "(focal-loss p q)": -((1 - RIGHT) ** 2 * np.log(RIGHT)).mean(),
    "(kl-div-loss p q)": rel_entr(P, Q).sum(),
    "(kl-div-loss #(0 1) #(0 0.5))": np.log(2),
    "(cross-entropy-loss x q)": -(Q * log_softmax(X)).sum(),
    "(cross-entropy-loss w #(0 1 2 3))": -np.diag(log_softmax(W, -1)).mean(),
    "(label-smoothing-loss x q 24)": -((0.9 * Q + 0.1 / 24) * log_softmax(X)).sum(),
    "(triplet-loss x y x 0.5)": DISTANCE + 0.5,
    "(contrastive-loss x y 0)": DISTANCE**2,
    "(contrastive-loss x y #(1) 20)": (20 - DISTANCE) ** 2,
    "(cosine-embedding-loss x y 1)": 1 - (X * Y).sum() / np.linalg.norm(X) / np.linalg.norm(Y),
    "[(step-decay-lr 1 0.5 7 3) (linear-warmup-lr 2 1 4) (linear-warmup-lr 2 5 4)]": [0.25, 0.5, 2],
    "[(exponential-decay-lr 2 0.5 (+ 1 1)) (cosine-annealing-lr 3 1 5 10)]": [0.5, 2],
}


@pytest.mark.parametrize("text", CASES)
def test_a_layer_or_loss_agrees_with_its_formula(text, run):
    assert_allclose(run(text, x=X, y=Y, w=W, p=P, q=Q), CASES[text], rtol=1e-11, atol=1e-13)


def test_losses_differentiate_at_a_tensor_in_compiled_code(run):
    slopes = run(
        """(require eshkol/xla :as xla)
           ((xla/jit (lambda (x)
                       (gradient (lambda (z) (+ (mse-loss z y) (cross-entropy-loss z q))) x)))
            x)""",
        x=X,
        y=Y,
        q=Q,
    )
    assert_allclose(slopes, (2 * (X - Y) / X.size + P - Q).ravel(), rtol=1e-11)


@pytest.mark.parametrize(
    ("step", "weights", "state"),
    [
        ("(sgd-step x (flatten y) 0.1 0.5 v)", X - 0.1 * (0.5 * P + Y), 0.5 * P + Y),
        ("(adagrad-step x y 0.1 v 0)", X - 0.1 * Y / np.sqrt(P + Y**2), P + Y**2),
        ("(rmsprop-step x y 0.1 v 0.5 0)", X - 0.1 * Y / np.sqrt((P + Y**2) / 2), (P + Y**2) / 2),
        ("(adamw-step x y 0.1 v (zeros 2 3 4) 1 0 0.9 0 2)", 0.8 * X - 0.1 * np.sign(Y), Y),
        ("(clip-grad-norm! x 1) (clip-grad-norm! v 9)", X / np.linalg.norm(X), P),
    ],
)
def test_a_step_changes_its_arguments_in_compiled_code(step, weights, state, run):
    text = f"(require eshkol/xla :as xla) ((xla/jit (lambda () {step}))) [x v]"
    assert_allclose(run(text, x=X, y=Y, v=P), [weights, state], rtol=1e-11)


def test_a_step_changes_a_scheme_vector_too(run):
    assert run("(define w (vector 1 2)) (sgd-step w #(1 1) 0.5) w") == [0.5, 1.5]


def test_random_fills_have_their_variance(run):
    xavier, kaiming, dropped, integers = run(
        """[(xavier-uniform! (zeros 4000) 3 5) (kaiming-normal! (zeros 4000) 4)
            (dropout (ones 4000) 0.2) (randint 2 4 4000)]"""
    )
    assert_allclose([xavier.var(), kaiming.var(), dropped.mean()], [0.25, 0.5, 1], rtol=0.1)
    assert (set(dropped), set(integers)) == ({0, 1.25}, {2, 3})


def test_a_loader_gives_each_row_once_in_a_pass(run):
    count, first, second, after, again = run(
        """(define loader (make-dataloader (arange 5) 3 #t))
           (define (next) (dataloader-next loader))
           (let* ([a (next)] [b (next)] [c (next)])
             (dataloader-reset! loader)
             [(dataloader-length loader) a b c (dataloader-has-next? loader)])"""
    )
    assert (count, sorted([*first, *second]), after, again) == (2, [0, 1, 2, 3, 4], [], True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(mse-loss (ones 2 3) (ones 3 2))", "one shape"),
        ("(mse-loss (ones 2 3) (ones 3))", "one shape"),
        ("(embedding #(0.5) (eye 2))", "whole indices"),
        ("(embedding #(-1) (eye 2))", "not negative"),
        ("(adam-step #(1) #(1) 0.1 #(0) #(0) 0)", "from 1"),
        ("(dropout #(1) 2)", "from 0 to 1"),
    ],
)
def test_what_would_be_silently_wrong_is_an_error(text, expected, run):
    with pytest.raises(EshkolError, match=expected):
        run(text)
