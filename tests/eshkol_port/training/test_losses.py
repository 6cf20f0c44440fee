"""Losses, metrics and the choices of a run, judged by NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax

from eshkol_port import EshkolError, load, train
from support import learners
from support.models import handwritten, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

X, Y = normal(12, 3), normal(12, 2, seed=1)
LABELS = (Y[:, 0] > 0).astype(int)
DATA = {"x": X, "target": Y}
SGD = {"optimizer": "sgd", "learning_rate": 0.1}


@pytest.mark.parametrize("last", ["identity", "sigmoid"])
def test_binary_applies_the_sigmoid_once(last, tmp_path):
    model = learners.affine(tmp_path, 1, f"({last} (* 30 (linear x p.dense)))")
    logits = 30 * (X @ normal(3, 1) + normal(1))[:, 0].astype(float)
    data = {"x": X, "target": LABELS}
    training = train(model, data, loss="binary", steps=1, validation=data, **SGD)
    assert_allclose(training.loss_before, np.mean(np.logaddexp(0, logits) - LABELS * logits), 1e-5)
    bias = normal(1) - 3 * np.mean(expit(logits) - LABELS)
    assert_allclose(training.model.params["dense"]["bias"], bias, rtol=1e-4)
    right = (training.model({"x": X})["output"][:, 0] > (last == "sigmoid") / 2) == LABELS
    assert training.validation["accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize(("size", "accumulate"), [(2, 1), (1, 2)])
def test_next_token_is_the_mean_over_the_tokens_that_are_there(size, accumulate, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "not very good film"}\n{"text": "bad plot"}\n')
    options = {"batch_size": size, "accumulate": accumulate, "steps": 1}
    model, tokenizer = learners.bigrams(tmp_path), learners.tokenizer(tmp_path)
    training = train(model, tmp_path / "a.jsonl", tokenizer=tokenizer, **options)
    assert_allclose(
        training.losses, -log_softmax(normal(10, 10), 1)[[7, 6, 2, 3], [6, 2, 4, 5]].mean(), 1e-6
    )


def test_plain_text_has_each_token_predicted_once(tmp_path):
    ids = np.random.default_rng(0).integers(2, 8, 30)
    (tmp_path / "a.txt").write_text(" ".join(learners.WORDS[n] for n in ids))
    options = {"tokenizer": learners.tokenizer(tmp_path), "max_length": 8, "steps": 1}
    training = train(learners.bigrams(tmp_path), tmp_path / "a.txt", **options)
    assert_allclose(
        training.losses, -log_softmax(normal(10, 10), 1)[ids[:-1], ids[1:]].mean(), 1e-6
    )


@pytest.mark.parametrize(
    ("labels", "loss", "pairs"),
    [
        ([[-100, -100, 2, 4], [3, 5]], None, ([6, 2, 3], [2, 4, 5])),
        ([[-100, -100, 2, 4], [3, 5]], "next-token", ([6, 2, 3], [2, 4, 5])),
        ([[1, -100, 0, 1], [9, 8]], None, ([7, 2, 4, 3, 5], [1, 0, 1, 9, 8])),
    ],
)
def test_a_file_may_have_a_label_for_each_token(labels, loss, pairs, tmp_path):
    rows = zip([[7, 6, 2, 4], [3, 5]], labels, strict=True)
    text = "".join(json.dumps({"input_ids": x, "labels": y}) + "\n" for x, y in rows)
    (tmp_path / "a.jsonl").write_text(text)
    training = train(learners.bigrams(tmp_path), tmp_path / "a.jsonl", loss=loss, steps=1)
    assert_allclose(training.losses, -log_softmax(normal(10, 10), 1)[pairs].mean(), 1e-6)


def test_a_loss_that_broadcasts_a_column_against_a_vector_is_refused(tmp_path):
    (file := tmp_path / "mine.esk").write_text(
        "(require eshkol/xla) (define (loss y t) (mean (- y t)))"
    )
    with pytest.raises(EshkolError, match="pairs each example with every other"):
        train(learners.affine(tmp_path, 1), {"x": X, "target": Y[:, 0]}, loss=file)


def test_validation_needs_a_whole_batch_of_a_model_that_takes_no_other(tmp_path):
    body = "(define (forward p [x : (Tensor f32 [4 3])]) (matmul x p.w))"
    model = load(handwritten(tmp_path, body, w=normal(3, 2)))
    with pytest.raises(EshkolError, match="batches of 4, but 3 examples are held out"):
        train(model, DATA, validation=0.25)
    assert "leaves out 2 examples" in train(model, DATA, validation=0.5, steps=1).notes[-1]


def test_a_target_that_is_shifted_already_is_refused(tmp_path):
    ids = np.arange(8).reshape(2, 4)
    data = {"input_ids": ids, "attention_mask": ids * 0 + 1, "target": ids + 1}
    with pytest.raises(EshkolError, match="does the shifting itself"):
        train(learners.bigrams(tmp_path), data, loss="next-token")


def test_contrastive_has_each_text_choose_its_partner(tmp_path):
    (tmp_path / "a.csv").write_text("q,a\ngood,film\nbad,plot\nvery,not\n")
    options = {"tokenizer": learners.tokenizer(tmp_path), "text_column": ["q", "a"], "steps": 1}
    model = learners.bag_of_words(tmp_path, 5)
    training = train(model, tmp_path / "a.csv", loss="contrastive", **options)
    rows = normal(10, 5)[[2, 3, 6, 4, 5, 7]].astype(float)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    scores = log_softmax(units @ units.T / 0.05 - 1e9 * np.eye(6), 1)
    assert_allclose(training.losses, -scores[range(6), [3, 4, 5, 0, 1, 2]].mean(), 1e-5)


def test_accumulated_batches_are_one_larger_batch(tmp_path):
    model, options = learners.affine(tmp_path), {"steps": 4, "clip_norm": 0.5, "learning_rate": 0.1}
    one, three = (train(model, DATA, batch_size=6 // n, accumulate=n, **options) for n in (1, 3))
    assert_allclose(one.losses, three.losses, rtol=1e-5)


def test_a_list_of_batches_is_data_too(tmp_path):
    parts = [{name: x[rows] for name, x in DATA.items()} for rows in (slice(5), slice(5, None))]
    model, options = learners.affine(tmp_path), {"steps": 4, "batch_size": 4, "shuffle": False}
    assert train(model, parts, **options).losses == train(model, DATA, **options).losses


def test_validation_measures_every_example_without_dropout(tmp_path):
    held = {"x": X[:7], "target": LABELS[:7]}
    data = {"x": X, "target": LABELS}
    training = train(learners.network(tmp_path), data, validation=held, batch_size=4, epochs=2)
    logits = training.model({"x": X[:7]})["output"]
    assert [x["step"] for x in training.history if "validation" in x] == [3, 6]
    assert training.validation == pytest.approx(
        {
            "loss": -log_softmax(logits, 1)[range(7), LABELS[:7]].mean(),
            "accuracy": np.mean(logits.argmax(1) == LABELS[:7]),
        }
    )


def test_early_stopping_gives_the_best_weights(tmp_path):
    model = learners.affine(tmp_path)
    held = {"x": X, "target": train(model, DATA, steps=5, **SGD).model({"x": X})["output"]}
    training = train(model, DATA, validation=held, patience=3, **SGD)
    assert len(training.losses) == 8
    assert_allclose(training.model({"x": X})["output"], held["target"], atol=1e-6)
    assert training.validation["loss"] < 1e-12


def test_a_loss_file_may_have_metrics(tmp_path):
    (file := tmp_path / "mine.esk").write_text("""(require eshkol/xla)
        (define (loss y target) (mean (abs (- y target))))
        (define (metrics y target) (record :bias (mean (- y target))))""")
    training = train(learners.affine(tmp_path), DATA, loss=file, validation=DATA, steps=1)
    bias = np.mean(training.model({"x": X})["output"] - Y)
    assert training.validation["bias"] == pytest.approx(bias, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"freeze": "layers.0"}, {"layers.1.weight"}),
        ({"only": "*.weight", "freeze": ["1"]}, {"layers.0.weight"}),
    ],
)
def test_globs_choose_what_trains(options, changed, tmp_path):
    model = learners.network(tmp_path)
    after = train(model, DATA, steps=1, optimizer="adamw", **options).model._weights
    assert {path for path, x in model._weights.items() if (x != after[path]).any()} == changed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"only": "mean"}, "mean matches none of the weights that can train"),
        ({"freeze": "ww"}, "matches none"),
        ({"freeze": "*"}, "every weight is frozen"),
        ({"patience": 2}, "needs validation"),
        ({"validation": 0.01}, "does not split 12 examples"),
        ({"steps": 2, "epochs": 2}, "not both"),
        ({"learning_rte": 2}, "did you mean learning_rate"),
        ({"devices": 2}, "there is 1 device"),
    ],
)
def test_options_that_cannot_work_are_refused(options, expected, tmp_path):
    body = "(weight mean :role statistic) (define (forward p x) (matmul (- x p.mean) p.w))"
    with pytest.raises(EshkolError, match=expected):
        train(load(handwritten(tmp_path, body, mean=normal(3), w=normal(3, 2))), DATA, **options)


def test_checkpointed_activations_change_no_number(tmp_path):
    model = learners.network(tmp_path)
    runs = [train(model, DATA, steps=3, checkpoint_activations=x, **SGD) for x in (False, True)]
    assert_allclose(runs[0].losses, runs[1].losses, rtol=1e-6)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("(exp (* 1e3 y))", "the loss is not finite .* first, exp gave an infinity"),
        ("(* (softmax (where (> x 9) y (log (* 0 y)))) 1)", "first, log gave an infinity"),
        ("(+ (exp (log (* 0 y))) (sqrt (- -1 (abs y))))", "first, sqrt gave NaN"),
        ("(+ y (sqrt (* 0 y)))", "a gradient is not finite .* the gradient of sqrt gave"),
    ],
)
def test_the_op_that_is_first_not_finite_is_named(result, expected, tmp_path):
    model = learners.affine(tmp_path, 3, f"(let ([y (linear x p.dense)])\n{result})")
    with pytest.raises(EshkolError, match=expected) as caught:
        train(model, {"x": X, "target": X})
    assert caught.value.span.line == 3


def test_options_come_from_a_file_unless_they_are_flags(cli, tmp_path):
    learners.affine(tmp_path)
    (tmp_path / "runs").mkdir()
    np.savez("runs/data.npz", **DATA)
    text = (
        'data = "data.npz"\nepochs = 9\nlr = 0.1\noptimizer = "sgd"\nshuffle = false\nonly = "bias"'
    )
    (tmp_path / "runs" / "a.toml").write_text(text)
    assert cli("train handwritten --config runs/a.toml --steps 1 -o out").status == 0
    errors = X @ normal(3, 2) + normal(2) - Y
    trained = load("out").params["dense"]
    assert_allclose(trained["bias"], normal(2) - 0.1 * errors.mean(0), rtol=1e-5)
    assert_array_equal(trained["weight"], normal(3, 2))
    assert json.loads((tmp_path / "out" / "log.jsonl").read_text())["step"] == 1
    (tmp_path / "runs" / "a.toml").write_text(text.replace("epochs", "stpes"))
    assert "did you mean steps" in cli("train handwritten --config runs/a.toml -o more").err


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_narrow_precision_rounds_the_products_and_not_the_weights(precision, tmp_path):
    def rounded(x):
        return x.astype(ml_dtypes.bfloat16 if precision == "bf16" else "float16").astype(float)

    model = learners.affine(tmp_path, result="(matmul x p.dense.weight)")
    training = train(model, DATA, precision=precision, steps=1, optimizer="sgd", learning_rate=1e-4)
    product, exact = rounded(X) @ rounded(normal(3, 2)), X @ normal(3, 2)
    # XLA may leave out the rounding of the result.
    losses = [np.mean((y - Y) ** 2) for y in (product, rounded(product), exact)]
    assert np.isclose(training.losses[0], losses, rtol=1e-6, atol=0).tolist() in (
        [True, False, False],
        [False, True, False],
    )
    change = training.model.params["dense"]["weight"] - normal(3, 2)
    assert_allclose(change, -1e-4 * 2 * X.T @ (exact - Y) / Y.size, rtol=0.03, atol=3e-7)
