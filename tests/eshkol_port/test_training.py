import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_port import EshkolError, load, train
from support.models import handwritten, normal

W, X, Y = normal(3, 2), normal(6, 3), normal(6, 2, seed=1)
LABELS = np.array([0, 1, 1, 0, 1, 0])


def model(tmp_path, result="(matmul x p.w)", x="(Tensor f32 [n 3])", w=W, before="", **more):
    body = f"{before} (define (forward p [x : {x}]) {result})"
    return load(handwritten(tmp_path, body, w=w, **more))


def one_step(model, target, loss, **options):
    options = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1} | options
    return train(model, {"x": X, "target": target}, loss=loss, **options)


def mse_gradient(w):
    return 2 * X.T @ (X @ w - Y) / Y.size


def cross_entropy_and_gradient():
    shares = np.exp(X @ W) / np.exp(X @ W).sum(1, keepdims=True)
    wanted = np.eye(2)[LABELS]
    return -np.log(shares[wanted == 1]).mean(), X.T @ (shares - wanted) / len(X)


@pytest.mark.parametrize(
    ("result", "x"),
    [
        ("(matmul x p.w)", "(Tensor f32 [n 3])"),
        ("(matmul x p.w)", "(Tensor f32 [1 3])"),
        ("(matmul (reshape x [1 -1]) p.w)", "(Tensor f32 [n 3])"),
    ],
    ids=["any batch", "declared batch of 1", "hidden batch of 1"],
)
def test_a_step_of_sgd_on_mse_is_the_closed_form(result, x, tmp_path):
    training = one_step(model(tmp_path, result, x), Y, "mse")
    assert_allclose(training.losses, [np.mean((X @ W - Y) ** 2)], rtol=1e-6)
    assert_allclose(training.model.params["w"], W - 0.1 * mse_gradient(W), rtol=1e-5)


def test_adam_follows_the_papers_equations(tmp_path):
    w, first, second = W.astype(float), 0, 0
    for t in (1, 2, 3):
        g = mse_gradient(w)
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
        w = w - 0.1 * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
    training = one_step(model(tmp_path), Y, "mse", optimizer="adam", steps=3)
    assert_allclose(training.model.params["w"], w, rtol=1e-4)


@pytest.mark.parametrize("result", ["(matmul x p.w)", "(softmax (matmul x p.w))"])
@pytest.mark.parametrize("target", [LABELS, np.eye(2)[LABELS]], ids=["labels", "one-hot"])
def test_cross_entropy_applies_softmax_exactly_once(result, target, tmp_path):
    loss, gradient = cross_entropy_and_gradient()
    training = one_step(model(tmp_path, result), target, "cross-entropy")
    assert_allclose(training.loss_before, loss, rtol=1e-5)
    assert_allclose(training.model.params["w"], W - 0.1 * gradient, rtol=1e-5)


def test_a_loss_may_be_a_file_of_eshkol(tmp_path):
    file = tmp_path / "l1.esk"
    file.write_text("(require eshkol/xla) (define (loss y target) (mean (abs (- y target))))")
    assert_allclose(one_step(model(tmp_path), Y, file).loss_before, abs(X @ W - Y).mean(), 1e-6)


def test_a_column_of_outputs_is_not_broadcast_against_a_vector_of_targets(tmp_path):
    training = one_step(model(tmp_path, w=W[:, :1].copy()), Y[:, 0], "mse")
    assert_allclose(training.loss_before, np.mean((X @ W[:, 0] - Y[:, 0]) ** 2), rtol=1e-6)


def test_statistics_stay_and_so_does_the_model_that_was_given(tmp_path):
    before = "(weight mean :role statistic)"
    given = model(tmp_path, "(matmul (- x p.mean) p.w)", before=before, mean=normal(3))
    one_step(given, Y, "mse").model.export(tmp_path / "after.safetensors")
    assert normal(3).tobytes() in (tmp_path / "after.safetensors").read_bytes()
    assert_array_equal(given.params["w"], W)


def test_updates_too_small_for_float16_add_up(tmp_path):
    given = model(tmp_path, x="(Tensor f16 [n 3])", w=np.ones((3, 2), "float16"))
    trained = one_step(given, Y, "mse", optimizer="adam", learning_rate=1e-4, steps=50).model
    assert trained.params["w"].dtype == "float16"
    assert_allclose(abs(trained.params["w"] - 1), 50e-4, rtol=0.2)


def test_a_seed_fixes_the_order_of_examples(tmp_path):
    given = model(tmp_path)
    runs = [one_step(given, Y, "mse", batch_size=2, steps=4, seed=s).losses for s in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("target", "loss", "options", "expected"),
    [
        (Y[:5], "mse", {}, "x has 6, target has 5"),
        (Y * np.nan, "mse", {}, r"target holds nan at \[0 0\]"),
        (normal(6, 3), "mse", {}, r"shapes \(6 2\) \(6 3\)"),
        (LABELS + 1, "cross-entropy", {}, "the label 2 is not one of"),
        (Y, "msee", {}, "did you mean mse"),
        (Y, "mse", {"optimizer": "lion"}, "installed: adam, sgd"),
        (Y, "mse", {"learning_rate": 0}, "must be more than 0"),
        (Y, "mse", {"learning_rate": 1e9, "steps": 9}, "the loss is not finite"),
    ],
)
def test_training_that_cannot_work_says_why(target, loss, options, expected, tmp_path):
    with pytest.raises(EshkolError, match=expected):
        one_step(model(tmp_path), target, loss, **options)


def test_a_model_that_passes_no_gradient_says_so(tmp_path):
    with pytest.raises(EshkolError, match="changed no weight"):
        one_step(model(tmp_path, "(round (matmul x p.w))"), Y, "mse")
