"""Soft sorting and dictionaries, against hard sorts, closed forms and central differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from eshkol_port import EshkolError, load, testing
from support.hosted import EXAMPLES, figures, runner
from support.models import export, handwritten, normal, run_onnxruntime

run = runner("eshkol/soft")
pytestmark = pytest.mark.usefixtures("quickly_compiled")


def test_a_cold_sort_is_the_hard_one(rng):
    x = (rng.permuted(np.tile(np.arange(40), (3, 1)), axis=1) * 0.05 + 1000).astype("float32")
    forms = "(soft-sort x t) (soft-argsort x t) (soft-rank x t) (soft-top-k x 3 t)"
    found = run(f"((jit (lambda (x t) [{forms} (soft-top-k-mask x 3 t)])) x 1e-3)", x=x)
    ranks = x.argsort().argsort()
    expected = np.sort(x), x.argsort(), ranks, -np.sort(-x)[:, :3], ranks >= 37
    for ours, hard in zip(found, expected, strict=True):
        assert_allclose(ours, hard, 1e-6, 1e-5)


def test_the_error_falls_with_the_temperature_and_gradients_stay_finite(rng):
    x, temperatures = np.float32([*rng.normal(size=10), 0.5, 0.5]), np.float32([1, 0.1, 0.01, 1e-3])
    slope = "(gradient (lambda (x) (sum (* (arange 12) (soft-sort x t)))) x)"
    values, slopes = run(
        f"((jit (vmap (lambda (t) [(soft-sort x t) {slope}]))) ts)", x=x, ts=temperatures
    )
    errors = np.abs(values - np.sort(x)).max(1)
    assert (np.diff(errors) < 0).all()
    assert errors[-1] < 1e-3
    assert_allclose(slopes.sum(1), 66, 1e-4)  # Adding to every element adds to every rank.


def test_two_elements_mix_as_the_closed_form_says():
    share = expit(0.6 / 0.5 / 2)
    found = run("(soft-sort-perm x 0.5)", x=np.array([0.9, 0.3]))
    assert_allclose(found, [[1 - share, share], [share, 1 - share]], 1e-12)


@pytest.mark.exhaustive
def test_the_plan_is_that_of_plain_sinkhorn_run_to_its_end(rng):
    x = rng.normal(size=7)
    plan = np.exp(np.outer(np.arange(7), x) / 0.7)
    for _ in range(5000):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdims=True)
    assert_allclose(run("(soft-sort-perm x 0.7 :iterations 500)", x=x), plan, atol=1e-7)
    scores = np.outer(np.arange(7), x) / 0.7
    assert_allclose(run("(sinkhorn s :iterations 2000)", s=scores), plan, atol=1e-7)


def test_a_store_reads_and_writes_by_the_formula():
    keys, values, key, value = normal(5, 3), normal(5, 2), normal(3), normal(2)
    shares = softmax(keys @ key / 0.5)[:, None]
    written = (1 - shares) * values + shares * value
    found = run(
        "(diff-read (diff-write (make-DiffDict ks vs) k v 0.5) ks)",
        ks=keys,
        vs=values,
        k=key,
        v=value,
    )
    assert_allclose(found, softmax(keys @ keys.T, 1) @ written, 1e-5)


def test_a_query_of_integers_leaves_the_temperature_whole():
    found = run("(diff-read (DiffDict (eye 2) (eye 2)) (tensor [1 0] :dtype i64) 1.5)")
    assert_allclose(found, softmax([1 / 1.5, 0]), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(soft-sort (ones 3) 0)", "temperature"),
        ("(soft-sort [1 2] 1)", "needs a tensor"),
        ("(soft-top-k (ones 3) 4 1)", "from 0 to the length"),
        ("(soft-sort (tensor [3 -inf.0]) 1)", "finite numbers"),
        ("(sinkhorn (* 900 (tensor [[1 0 0] [1 0 0.1] [1 0.2 0]])))", "has not converged"),
        ("(diff-write (DiffDict (eye 2) (eye 2)) (ones 2) (ones 1))", "the store's width"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(EshkolError, match=message):
        run(text)


@pytest.mark.full
def test_a_model_that_sorts_has_right_gradients_and_exports(tmp_path):
    forward = "(define (forward p [x : (Tensor f32 [batch 4])]) (soft-top-k (matmul x p.w) 2 0.3))"
    model = load(handwritten(tmp_path, f"(require eshkol/soft) {forward}", w=normal(4, 5)))
    testing.assert_gradients(model, inputs=(feed := {"x": normal(3, 4)}))
    exported = run_onnxruntime(export(model, tmp_path), feed)
    assert_allclose(exported["output"], model(feed)["output"], 1e-5, 1e-5)


@pytest.mark.exhaustive
def test_a_store_learns_associative_recall(cli):
    printed = cli("run", EXAMPLES / "associative_recall.esk").out
    assert figures(printed, "Before:")[0] < 0.3
    assert figures(printed, "After:")[0] > 0.98
