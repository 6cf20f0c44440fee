"""Random uses of the operators of `ai.onnx.ml`, as the arguments of `ml_node`."""

import numpy as np
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

from support.models import one_node
from support.spatial_draws import floats, integers, pick

DRAWS = {}
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
WORDS = np.array(["a", "bb", "", "ü", "e"], object)


def ml_node(op_type, inputs, version=1, domain="ai.onnx.ml", **attributes):
    model, feed = one_node(op_type, inputs, **attributes)
    model.graph.node[0].domain = domain
    model.opset_import.append(helper.make_opsetid(domain, version))
    return model, feed


def assert_same_answers(actual, expected, tolerance=1e-5):
    """Strings must be equal, and maps from labels count as the matrix of their values."""
    assert list(actual) == list(expected)
    for name, theirs in expected.items():
        ours = actual[name]
        if isinstance(theirs, list):
            assert not isinstance(ours, list) or list(ours[0]) == list(theirs[0])
            ours, theirs = _as_matrix(ours), _as_matrix(theirs)
        if theirs.dtype == object:
            assert ours.tolist() == theirs.tolist()
        else:
            assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name, strict=True)


def _as_matrix(rows):
    return np.float32([list(row.values()) for row in rows]) if isinstance(rows, list) else rows


def draws(function):
    DRAWS[function.__name__] = function
    return function


def numbers(rng, *shape):
    return floats(rng, *shape).ravel().tolist()


def rows(rng, *dtypes, shape=(7, 3)):
    return (floats(rng, *shape) * 3).astype(pick(rng, *dtypes or ("float32", "float64", "int64")))


def labels(rng, count, ints="ints"):
    if pick(rng, False, True):
        return {"classlabels_strings": WORDS[:count].tolist()}
    return {f"classlabels_{ints}": pick(rng, [0, 1, 2, 3], [7, -1, 4, 9])[:count]}


def transform(rng):
    return pick(rng, "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")


@draws
def scaler(rng):
    count = pick(rng, 1, 3)
    return "Scaler", [rows(rng)], {"offset": numbers(rng, count), "scale": numbers(rng, count)}


@draws
def normalizer(rng):
    x = rows(rng)
    x[0], x[1] = 0, -abs(x[1]) - 1
    return "Normalizer", [pick(rng, x, x, x[2])], {"norm": pick(rng, "MAX", "L1", "L2")}


@draws
def imputer(rng):
    x, count = rows(rng, "int64"), pick(rng, 1, 3)
    if pick(rng, False, False, True):
        return "Imputer", [x], {"imputed_value_int64s": integers(rng, 5, 9, count)}
    missing = pick(rng, np.nan, 0.1)
    options = {"imputed_value_floats": numbers(rng, count), "replaced_value_float": missing}
    return "Imputer", [np.where(x == 0, missing, x).astype("float32")], options


@draws
def extractor(rng):
    x = pick(rng, rows(rng), rows(rng, shape=(4,)), rows(rng, shape=(2, 2, 3)), WORDS[None])
    return "ArrayFeatureExtractor", [x, pick(rng, [2, 0], 1, np.array([[1], [1]]))], {}


@draws
def vectorizer(rng):
    inputs = [rows(rng, "int64"), rows(rng, "int64", shape=(7, 2, 2))]
    return "FeatureVectorizer", inputs, {"inputdimensions": integers(rng, 2, 5, 2)}


@draws
def one_hot(rng):
    if pick(rng, False, True):
        return "OneHotEncoder", [rng.choice(WORDS, (4, 2))], {"cats_strings": ["ü", "a", ""]}
    return "OneHotEncoder", [rows(rng)], {"cats_int64s": [2, -1, 0]}


@draws
def mapper(rng):
    x = pick(rng, rng.choice(WORDS, (4, 2)), rows(rng, "int64"))
    if pick(rng, False, True):
        return "LabelEncoder", [x], {"classes_strings": ["ü", "a", "ü"], "default_int64": 5}
    return "CategoryMapper", [x], {"cats_strings": ["ü", "a", "ü"], "cats_int64s": [2, 2, -1]}


@draws
def encoder(rng):
    pools = {"strings": WORDS, "int64s": np.arange(5), "floats": np.float32([0, 0.1, np.nan, 2, 3])}
    key, value, version = pick(rng, *pools), pick(rng, *pools), pick(rng, 2, 4)
    keys = pools[key][[3, 0, 1, 0] if version == 2 else [2, 0, 1, 4]]
    options = {f"keys_{key}": keys.tolist(), f"values_{value}": pools[value][1:].tolist()}
    return "LabelEncoder", [rng.choice(pools[key], (5, 2))], options | {"version": version}


@draws
def wide_encoder(rng):
    tables = {"keys": np.arange(100.0) / 7, "values": rng.normal(size=100), "default": np.ones(1)}
    options = {f"{name}_tensor": numpy_helper.from_array(t) for name, t in tables.items()}
    return "LabelEncoder", [rng.integers(-20, 120, 30) / 7], options | {"version": 4}


@draws
def linear_regressor(rng):
    count = pick(rng, 1, 3)
    options = {"targets": count, "coefficients": numbers(rng, count, 3)}
    options |= pick(rng, {}, {"intercepts": numbers(rng, count)})
    options |= {"post_transform": transform(rng)} if count > 1 else {}
    return "LinearRegressor", [rows(rng, "float32")], options


@draws
def linear_classifier(rng):
    count = pick(rng, 1, 2, 3)
    options = {"coefficients": numbers(rng, count, 3), "intercepts": numbers(rng, count)}
    options |= {"post_transform": transform(rng)} if count > 1 else {}
    x = rows(rng, shape=pick(rng, (7, 3), (3,)))
    return "LinearClassifier", [x], options | labels(rng, max(count, 2)) | {"outputs": 2}


def _kernel(rng, count):
    return {
        "kernel_type": pick(rng, "LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.2, pick(rng, 0.0, 0.5), 3.0],
        "support_vectors": numbers(rng, count, 3),
    }


@draws
def svm_regressor(rng):
    count = pick(rng, 0, 5, 5)
    options = {"n_supports": count, "coefficients": numbers(rng, count or 3), "rho": [0.1]}
    options |= _kernel(rng, 5) if count else {"kernel_params": [0.0] * 3}
    return "SVMRegressor", [rows(rng, "float32")], options | {"one_class": pick(rng, 0, 0, 1)}


@draws
def svm_classifier(rng):
    count = pick(rng, 2, 3, 4)
    vectors, pairs = integers(rng, 1, 3, count), count * (count - 1) // 2
    options = _kernel(rng, sum(vectors)) | labels(rng, count) | {"vectors_per_class": vectors}
    options |= {"coefficients": numbers(rng, count - 1, sum(vectors)), "rho": numbers(rng, pairs)}
    options |= pick(rng, {}, {"prob_a": numbers(rng, pairs), "prob_b": numbers(rng, pairs)})
    options |= {"post_transform": transform(rng)} if count > 2 else {}
    return "SVMClassifier", [rows(rng)], options | {"outputs": 2}


def _measurements(rng, *dtypes):
    x = rng.integers(-2, 3, (40, 3)).astype(pick(rng, *dtypes))
    return np.where(rng.random(x.shape) < 0.1, np.nan, x) if x.dtype.kind == "f" else x


def _trees(rng, prefix, targets, low=-1.0):
    """Return four complete trees, the last of which is a leaf."""
    nodes, votes = [], []
    for tree, splits in enumerate([7, 3, 1, 0]):
        for at in range(2 * splits + 1):
            mode = f"BRANCH_{pick(rng, *MODES)}" if at < splits else "LEAF"
            test = pick(rng, 0, 1, 2), pick(rng, -1.0, 0.0, 0.5), pick(rng, 0, 1)
            nodes.append((tree, at, mode, *test, *((2 * at + i) * (at < splits) for i in (1, 2))))
            voted = targets[pick(rng, 0, 1) if tree < 3 and targets[1:] else 0 :]
            votes += [(tree, at, k, rng.uniform(low, 0.3)) for k in voted if at >= splits]
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    names = [f"nodes_{name}" for name in [*names.split(), "falsenodeids"]]
    names += [f"{prefix}_{name}" for name in ["treeids", "nodeids", "ids", "weights"]]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, columns, strict=True)) | {"version": pick(rng, 1, 3)}


@draws
def tree_regressor(rng):
    count = pick(rng, 1, 3)
    options = _trees(rng, "target", range(count)) | {"n_targets": count}
    options |= pick(rng, {}, {"base_values": numbers(rng, count)})
    options |= {"aggregate_function": pick(rng, "SUM", "AVERAGE", "MIN", "MAX")}
    options |= {"post_transform": transform(rng)} if count > 1 else {}
    return "TreeEnsembleRegressor", [_measurements(rng, "float32", "float64")], options


@draws
def tree_classifier(rng):
    options = _trees(rng, "class", range(3)) | labels(rng, 3, "int64s")
    options |= pick(rng, {}, {"base_values": numbers(rng, 3)}) | {"post_transform": transform(rng)}
    x = _measurements(rng, "float32", "float64", "int64")
    return "TreeEnsembleClassifier", [x], options | {"outputs": 2}


@draws
def binary_tree_classifier(rng):
    voted, (low, post) = pick(rng, 0, 0, 1), pick(rng, (0, "NONE"), (-1, "NONE"), (-1, "LOGISTIC"))
    options = _trees(rng, "class", [voted], low) | labels(rng, 2, "int64s")
    options |= {} if voted else pick(rng, {}, {"base_values": [-0.3]})
    options |= {"post_transform": post, "outputs": 2}
    return "TreeEnsembleClassifier", [_measurements(rng, "float32")], options


@draws
def tree_ensemble(rng):
    x = _measurements(rng, "float32", "float64")
    modes = np.uint8([6, *integers(rng, 0, 6, 5)])
    sets = [[*rng.permutation(5)[: pick(rng, 1, 3)] - 2, np.nan] for _ in range(sum(modes == 6))]
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": rng.integers(-1, 2, 6).astype(x.dtype),
        "membership_values": np.concatenate(sets).astype(x.dtype),
        "leaf_weights": floats(rng, 8).astype(x.dtype),
    }
    options = {
        "tree_roots": [0, 3],
        "nodes_featureids": integers(rng, 0, 2, 6),
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": [0, 1, 1] * 2,
        "nodes_falseleafs": [0, 1, 1] * 2,
        "nodes_missing_value_tracks_true": integers(rng, 0, 1, 6),
        "leaf_targetids": integers(rng, 0, 1, 8),
        "n_targets": 2,
        "aggregate_function": pick(rng, 0, 1, 2, 3),
        "post_transform": 0,  # ONNX Runtime takes 1 for 2, and 2 for 1.
        "version": 5,
    }
    return (
        "TreeEnsemble",
        [x],
        options | {k: numpy_helper.from_array(t) for k, t in tensors.items()},
    )


@draws
def distances(rng):
    a = rows(rng, "float32", "float64", shape=(40, 3))
    options = {"domain": "com.microsoft", "metric": pick(rng, "euclidean", "sqeuclidean")}
    return "CDist", [a, rows(rng, a.dtype) + 7], options
