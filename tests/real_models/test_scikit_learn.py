"""Pipelines that skl2onnx converts, through import, verify and export."""

import numpy as np
import onnx
import pytest

import eshkol_port
from support.ml_draws import assert_same_answers
from support.models import edit, export, run_onnxruntime

skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import FloatTensorType, StringTensorType  # noqa: E402
from sklearn import (  # noqa: E402  # noqa: E402
    compose,
    datasets,
    decomposition,
    ensemble,
    impute,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn import linear_model as linear  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

pytestmark = [
    pytest.mark.full,
    pytest.mark.usefixtures("quickly_compiled"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

_WINE = datasets.load_wine()
X = _WINE.data.astype("float32")
TARGETS = {
    "integers": _WINE.target * 10 - 10,
    "strings": np.array(["barolo", "grignolino", "barbera"])[_WINE.target],
    "binary": (_WINE.target == 1).astype(int),
    "real": np.sin(_WINE.data[:, 0]),
}


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


MODELS = {
    "logistic": lambda: scaled(linear.LogisticRegression()),
    "forest": lambda: ensemble.RandomForestClassifier(10, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
    "boosted regression": lambda: ensemble.GradientBoostingRegressor(n_estimators=10),
    "svc": lambda: scaled(svm.SVC(probability=True, random_state=0)),
    "svr": lambda: make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), svm.SVR()),
    "mlp": lambda: scaled(neural_network.MLPClassifier(8, solver="lbfgs", random_state=0)),
    "neighbours": lambda: scaled(neighbors.KNeighborsClassifier()),
    "pca": lambda: scaled(decomposition.PCA(3), linear.Ridge()),
}


def assert_ports(original, feeds, cli, folder):
    onnx.save(original, "model.onnx")
    np.savez(
        "inputs.npz", **{k: x.astype(str) if x.dtype == object else x for k, x in feeds[0].items()}
    )
    for line in ["import model.onnx -o port", "verify port --inputs inputs.npz"]:
        outcome = cli(line)
        assert outcome.status == 0, outcome.out + outcome.err
    model = eshkol_port.load("port")
    exported = export(model, folder)
    for feed in feeds:
        expected = run_onnxruntime(original, feed)
        assert_same_answers(model(feed), expected)
        answers = run_onnxruntime(exported, feed)
        assert_same_answers(answers, expected)
        assert list(map(type, answers.values())) == list(map(type, expected.values()))
    return model


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("logistic", "strings", {"zipmap": True}),
        ("logistic", "binary", {"zipmap": False}),
        ("forest", "integers", {"zipmap": True}),
        ("forest", "binary", {"zipmap": False}),
        ("boosting", "strings", {"zipmap": False}),
        ("boosting", "binary", {"zipmap": True}),
        ("boosted regression", "real", {}),
        ("svc", "integers", {"zipmap": False}),
        ("svr", "real", {}),
        ("mlp", "integers", {"zipmap": True}),
        ("neighbours", "integers", {"zipmap": False}),
        ("neighbours", "strings", {"zipmap": False, "optim": "cdist"}),
        ("pca", "real", {}),
    ],
)
def test_a_pipeline_agrees_with_onnxruntime(name, target, options, cli, tmp_path):
    fitted = MODELS[name]().fit(X[::2], TARGETS[target][::2])
    last = fitted[-1] if hasattr(fitted, "steps") else fitted
    original = skl2onnx.to_onnx(fitted, X[:1], options={id(last): options})
    model = assert_ports(original, [{"X": X[1::2]}, {"X": X[1:2]}], cli, tmp_path)
    assert len(model.source) < 4000  # The tables are weights.


@pytest.mark.exhaustive
def test_an_imputer_whose_local_function_has_its_own_opset(cli, tmp_path):
    rows = np.where(np.random.default_rng(0).random((60, 4)) < 0.1, np.nan, X[:60, :4])
    original = skl2onnx.to_onnx(impute.KNNImputer(n_neighbors=3).fit(rows[::2]), rows[:1])
    assert original.functions
    assert_ports(original, [{"X": rows[1::2]}], cli, tmp_path)


def test_columns_of_strings_are_encoded(cli, tmp_path):
    colours = np.array(["pale", "red", "dark"], object)[np.digitize(X[:, 9:10], [3.5, 6])]
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (preprocessing.StandardScaler(), [1, 2]),
    )
    fitted = make_pipeline(columns, linear.LogisticRegression())
    fitted.fit(np.c_[colours, X[:, :2]], TARGETS["strings"])
    types = [("colour", StringTensorType([None, 1])), ("sizes", FloatTensorType([None, 2]))]
    colours[0] = "unheard of"
    feed = {"colour": colours, "sizes": X[:, :2]}
    assert_ports(skl2onnx.convert_sklearn(fitted, initial_types=types), [feed], cli, tmp_path)


def test_the_leaves_of_trees_train_if_asked(cli, tmp_path):
    fitted = ensemble.GradientBoostingRegressor(n_estimators=5).fit(X, TARGETS["real"])
    onnx.save(skl2onnx.to_onnx(fitted, X[:1]), "model.onnx")
    target = TARGETS["real"][:, None].astype("float32")
    np.savez("data.npz", X=X, target=target)
    assert cli("import model.onnx -o port").status == 0
    edit(tmp_path / "port", "leaves :role constant", "leaves :role trained")
    outcome = cli("train port --data data.npz --loss mse -o tuned --steps 50 --lr 0.01")
    assert outcome.status == 0, outcome.err
    assert cli("export tuned -o tuned.onnx").status == 0
    before, after = (run_onnxruntime(f"{name}.onnx", {"X": X}) for name in ["model", "tuned"])
    assert abs(after["variable"] - target).mean() < abs(before["variable"] - target).mean() / 2


def test_a_linear_model_trains(cli):
    weak = scaled(linear.LogisticRegression(C=0.001)).fit(X, _WINE.target)
    onnx.save(skl2onnx.to_onnx(weak, X[:1]), "model.onnx")
    np.savez("data.npz", X=X, target=_WINE.target)
    assert cli("import model.onnx -o port").status == 0
    outcome = cli("train port --data data.npz --loss cross-entropy -o tuned --steps 50 --lr 0.05")
    assert outcome.status == 0, outcome.err
    assert cli("export tuned -o tuned.onnx").status == 0
    rows = run_onnxruntime("tuned.onnx", {"X": X})["output_probability"]
    assert np.mean([row[k] for row, k in zip(rows, _WINE.target, strict=True)]) > 0.9
    assert weak.predict_proba(X)[np.arange(len(X)), _WINE.target].mean() < 0.6
