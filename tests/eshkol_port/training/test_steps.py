import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_port import EshkolError, load, train
from support.models import handwritten, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

W, X, Y = normal(3, 2), normal(6, 3), normal(6, 2, seed=1)
LABELS = np.array([0, 1, 1, 0, 1, 0])
CE = "cross-entropy"


def model(tmp_path, result="(matmul x p.w)", x="(Tensor f32 [n 3])", w=W, before="", **more):
    body = f"{before} (define (forward p [x : {x}]) {result})"
    return load(handwritten(tmp_path, body, w=w, **more))


def one_step(model, target, loss, **options):
    options = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1} | options
    return train(model, {"x": X, "target": target}, loss=loss, **options)


def mse_gradient(w):
    return 2 * X.T @ (X @ w - Y) / Y.size


def log_softmax(logits, axis=-1):
    return logits - np.logaddexp.reduce(logits.astype(float), axis, keepdims=True)


def cross_entropy_and_gradient(w=W):
    logs, wanted = log_softmax(X @ w), np.eye(2)[LABELS]
    return -logs[wanted == 1].mean(), X.T @ (np.exp(logs) - wanted) / len(X)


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
@pytest.mark.parametrize(
    "target", [LABELS, LABELS > 0, np.eye(2)[LABELS]], ids=["labels", "booleans", "one-hot"]
)
def test_cross_entropy_applies_softmax_exactly_once(result, target, tmp_path):
    loss, gradient = cross_entropy_and_gradient()
    training = one_step(model(tmp_path, result), target, "cross-entropy")
    assert_allclose(training.loss_before, loss, rtol=1e-5)
    assert_allclose(training.model.params["w"], W - 0.1 * gradient, rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "x"),
    [
        ("(softmax (matmul x p.w))", "(Tensor f32 [n 3])"),
        ("(softmax (matmul x p.w))", "(Tensor f32 [1 3])"),
        ("(softmax (matmul x p.w))", "(Tensor f32 [... 3])"),
        ('(begin (display "") (softmax (matmul x p.w)))', "(Tensor f32 [n 3])"),
        ("(gather (softmax (matmul (stack [(- x) x] 1) p.w)) -1 :axis 1)", "(Tensor f32 [n 3])"),
        ("(cast (softmax (matmul x p.w)) f64)", "(Tensor f32 [n 3])"),
    ],
    ids=["plain", "mapped", "no rank", "interpreted", "last token", "cast"],
)
def test_a_softmax_that_underflows_still_gives_the_loss_and_the_gradient(result, x, tmp_path):
    loss, gradient = cross_entropy_and_gradient(300 * W)
    training = one_step(model(tmp_path, result, x, 300 * W), LABELS, CE, learning_rate=100)
    assert loss > 87  # That is beyond the logarithm of any float32.
    assert_allclose(training.loss_before, loss, rtol=1e-5)
    assert_allclose(training.model.params["w"], 300 * W - 100 * gradient, rtol=1e-5)
    assert "ends in softmax" in training.notes[0]


def test_a_float16_softmax_that_underflows_trains(tmp_path):
    w = (30 * W).astype("float16")
    given = model(tmp_path, "(softmax (matmul x p.w))", "(Tensor f16 [n 3])", w)
    loss, gradient = cross_entropy_and_gradient(w)
    training = one_step(given, LABELS, CE, learning_rate=10)
    assert_allclose(training.loss_before, loss, rtol=2e-3)
    assert_allclose(training.model.params["w"], w - 10 * gradient, atol=0.05)


def test_probabilities_that_are_spelled_out_are_known_by_their_values(tmp_path):
    result = "(let ([e (exp (matmul x p.w))]) (/ e (sum e 1 :keepdim #t)))"
    loss, gradient = cross_entropy_and_gradient()
    training = one_step(model(tmp_path, result), LABELS, CE)
    assert_allclose(training.loss_before, loss, rtol=1e-5)
    assert_allclose(training.model.params["w"], W - 0.1 * gradient, rtol=1e-5)
    assert "holds probabilities" in training.notes[0]


def test_a_softmax_over_something_other_than_the_classes_is_refused(tmp_path):
    with pytest.raises(EshkolError, match="does not sum to 1 along axis 1"):
        one_step(model(tmp_path, "(softmax (matmul x p.w) 0)"), LABELS, CE)


CUBE, CUBE_LABELS = normal(4, 3, 3, 3), np.random.default_rng(0).integers(0, 3, (4, 3, 3))


def cube_training(tmp_path, shape, result, target, loss=CE, **options):
    """Every axis of the output has one size, and the output is the input."""
    identity = np.eye(3, dtype="float32")
    more = {"k": identity[:, :, None, None].copy(), "one": np.float32(1)}
    given = model(tmp_path, result, f"(Tensor f32 {shape})", identity, **more)
    return train(given, {"x": CUBE, "target": target}, loss=loss, steps=1, **options)


def cube_loss(axis):
    labels = np.expand_dims(CUBE_LABELS, axis)
    return -np.take_along_axis(log_softmax(CUBE, axis), labels, axis).mean()


@pytest.mark.parametrize(
    ("shape", "result", "one_hot", "axis"),
    [
        ("[n 3 3 3]", "(* x p.one)", True, 1),
        ("[n 3 3 3]", "(* x p.one)", True, 3),
        ("[n 3 h w]", "(* x p.one)", False, 1),
        ("[n beams seq 3]", "(* x p.one)", False, 3),
        ("[n 3 3 3]", "(conv x p.k)", False, 1),
        ("[n 3 3 3]", "(linear x p.w)", False, 3),
        ("[n 3 3 3]", "(softmax (* x p.one) 2)", False, 2),
        ("[n 3 3 3]", "(log-softmax (* x p.one) 1)", False, 1),
    ],
)
def test_the_class_axis_follows_from_the_evidence(shape, result, one_hot, axis, tmp_path):
    target = np.moveaxis(np.eye(3)[CUBE_LABELS], -1, axis) if one_hot else CUBE_LABELS
    training = cube_training(tmp_path, shape, result, target)
    assert_allclose(training.loss_before, cube_loss(axis), rtol=1e-5)
    assert f"along axis {axis}" in training.notes[0]


@pytest.mark.parametrize("axis", [None, 1, -1])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_class_axis_without_evidence_must_be_named(axis, in_file, tmp_path):
    options = {"class_axis": axis}
    if in_file:
        call = f"(cross-entropy y t {f':axis {axis}' if axis else ''})"
        (tmp_path / "ce.esk").write_text(f"(require eshkol/losses) (define (loss y t) {call})")
        options = {"loss": tmp_path / "ce.esk"}
    arguments = tmp_path, "[n 3 3 3]", "(* x p.one)", CUBE_LABELS
    if axis:
        assert_allclose(cube_training(*arguments, **options).loss_before, cube_loss(axis), 1e-5)
    else:
        with pytest.raises(EshkolError, match=":axis" if in_file else "--class-axis"):
            cube_training(*arguments, **options)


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


def test_gradients_too_small_for_float16_are_kept(tmp_path):
    # Each output's slope is about 3e-9, and float16 has nothing between 0 and 6e-8.
    given = model(tmp_path, x="(Tensor f16 [n 3])", w=np.zeros((3, 1000), "float16"))
    target = 1e-5 * normal(6, 1000)
    trained = one_step(given, target, "mse", learning_rate=1e8).model
    assert_allclose(trained.params["w"], 1e8 * 2 * X.T @ target / target.size, atol=5e-3)


def test_a_seed_fixes_the_order_of_examples(tmp_path):
    given = model(tmp_path)
    runs = [one_step(given, Y, "mse", batch_size=2, steps=4, seed=s).losses for s in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("target", "loss", "options", "expected"),
    [
        (Y[:5], "mse", {}, "x has 6, target has 5"),
        (Y * np.nan, "mse", {}, "row 0 of target holds nan"),
        (normal(6, 3), "mse", {}, r"shapes \(6 2\) \(6 3\)"),
        (LABELS + 1, "cross-entropy", {}, "the label 2 in row 1 of target is not one of"),
        (LABELS / 2, "cross-entropy", {}, "the label 0.5 in row 1"),
        (np.ones((6, 2)), "cross-entropy", {}, "row 0 of target does not hold probabilities"),
        (LABELS[:, None], "cross-entropy", {}, r"target holds labels \[n\]"),
        (LABELS, "cross-entropy", {"class_axis": 0}, "no classes on axis 0"),
        (Y, "mse", {"class_axis": 1}, "the loss must be cross-entropy"),
        (Y, "msee", {}, "did you mean mse"),
        (Y, "mse", {"optimizer": "lion"}, "installed: adam, adamw"),
        (Y, "mse", {"learning_rate": 0}, "must be more than 0"),
        (Y, "mse", {"learning_rate": 1e9, "steps": 9}, "the loss is not finite"),
    ],
)
def test_training_that_cannot_work_says_why(target, loss, options, expected, tmp_path):
    with pytest.raises(EshkolError, match=expected) as caught:
        one_step(model(tmp_path), target, loss, **options)
    assert caught.value.span is None  # The model's source is not at fault.


def test_a_bad_label_is_found_though_no_step_would_draw_it(tmp_path):
    labels = np.zeros(1000, int)
    labels[500] = 7
    with pytest.raises(EshkolError, match="the label 7 in row 500"):
        train(model(tmp_path), {"x": normal(1000, 3), "target": labels}, loss=CE, steps=1)


@pytest.mark.parametrize("text", ["(define (loss y) 1.0)", "(define (loss y target) y)"])
def test_a_fault_of_a_loss_file_points_into_that_file(text, tmp_path):
    (tmp_path / "mine.esk").write_text(text)
    with pytest.raises(EshkolError, match=r"--> .*mine.esk:1"):
        one_step(model(tmp_path), Y, tmp_path / "mine.esk")


def test_a_model_that_passes_no_gradient_says_so(tmp_path):
    with pytest.raises(EshkolError, match="changed no weight"):
        one_step(model(tmp_path, "(round (matmul x p.w))"), Y, "mse")
