"""The operators of `ai.onnx.ml`, one at a time."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_import_onnx import backend
from eshkol_lang.errors import EshkolError
from eshkol_onnx_ops.ml import ops as ml
from support.ml_draws import DRAWS, assert_same_answers, ml_node
from support.models import export, normal, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SEEDS = [
    0,
    *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4)),
    *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 24)),
]
X = np.float32([[0], [1]])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def stump(prefix, **changes):
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [-1.0, 2.0]}
    rest = {"n_targets": 1} if prefix == "target" else {"classlabels_int64s": [5, 6], "outputs": 2}
    return STUMP | {f"{prefix}_{name}": v for name, v in votes.items()} | rest | changes


def run(op_type, *inputs, **options):
    return backend.run_model(*ml_node(op_type, inputs, **options))


def assert_round_trip(op_type, inputs, options, folder):
    original, feed = ml_node(op_type, inputs, **options)
    model, expected = port(original, folder), run_onnxruntime(original, feed)
    assert_same_answers(model(feed), expected)
    assert_same_answers(run_onnxruntime(export(model, folder), feed), expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", DRAWS)
def test_random_attributes_agree_with_onnxruntime(draw, seed, tmp_path):
    assert_round_trip(*DRAWS[draw](np.random.default_rng(seed)), tmp_path)


def test_probit_is_onnxruntimes_approximation(tmp_path):
    p = np.float32([[0], [0.01], [0.3], [0.5], [0.9], [1]])
    options = {"coefficients": [1.0], "post_transform": "PROBIT"}
    assert_round_trip("LinearRegressor", [p], options, tmp_path)


def test_a_single_target_is_transformed_as_specified():
    (y,) = run("TreeEnsembleRegressor", X, **stump("target", post_transform="LOGISTIC"))
    assert_allclose(y.ravel(), 1 / (1 + np.exp([1, -2])), 1e-6)


def test_the_last_of_equal_keys_counts_in_the_export_too(tmp_path):
    tables = {"keys_int64s": [1, 2, 1], "values_int64s": [7, 8, 9]}
    original, feed = ml_node("LabelEncoder", [np.array([1, 2])], version=4, **tables)
    model = port(original, tmp_path)
    assert_array_equal(model(feed)["out0"], [9, 8])
    assert_array_equal(run_onnxruntime(export(model, tmp_path), feed)["out0"], [9, 8])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ml.row_distances(x, np.array([[0.5, 1.0, 2.0], [0.0, 0.1, 0.2]])),
        lambda x: ml.normalize_rows(x, "l2"),
        ml.softmax_nonzero,
        ml.approximate_probit,
        lambda x: ml.pairwise_probabilities(x, -np.arange(1.0, 4), np.zeros(3)),
    ],
)
@pytest.mark.full
def test_gradients_agree_with_differences(function):
    with jax.enable_x64(True):
        compiled = jax.jit(function)
        check_grads(compiled, [np.array([[0.5, 0.2, 0.7]])], 1, ["rev"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "x", "options", "message"),
    [
        ("TreeEnsembleRegressor", X, stump("target", nodes_truenodeids=[0, 0, 0]), "a cycle"),
        ("TreeEnsembleRegressor", X, stump("target", nodes_truenodeids=[7, 0, 0]), "tree lacks"),
        ("TreeEnsembleRegressor", X, stump("target", nodes_featureids=[3, 0, 0]), "feature 3"),
        ("TreeEnsembleRegressor", X, stump("target", target_ids=[0, 1]), "vote for no target"),
        ("TreeEnsembleRegressor", X, stump("target", nodes_values=[0.5]), "of one length"),
        ("TreeEnsembleClassifier", X, stump("class", base_values=[1.0, 2.0]), "2 base_values"),
        ("TreeEnsembleClassifier", X, stump("class", post_transform="SOFTMAX"), "with one score"),
        ("OneHotEncoder", X, {"cats_int64s": [0], "zeros": 0}, "in no category"),
        ("Scaler", normal(2, 3), {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "each feature"),
        ("LinearRegressor", normal(2, 3), {"coefficients": [1.0, 2.0]}, "inner sizes"),
        ("ZipMap", normal(2, 3), {"classlabels_int64s": [1, 2]}, "columns and of labels"),
    ],
)
def test_bad_input_gets_one_message(op_type, x, options, message):
    with pytest.raises(EshkolError, match=message):
        run(op_type, x, **options)
