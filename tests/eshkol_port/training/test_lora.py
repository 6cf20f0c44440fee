import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, load, lora, registry, train
from eshkol_port.model.paths import flatten
from support import learners
from support.models import edit, export, normal, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

X, Y = normal(12, 3), normal(12, 2, seed=1)


def test_a_step_moves_the_factors_by_their_closed_form(tmp_path):
    adapted = lora(learners.affine(tmp_path), rank=1, alpha=3)
    down = np.asarray(adapted.params["lora"]["dense"]["weight"]["down"])
    options = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1}
    tuned = train(adapted, {"x": X, "target": Y}, **options).model
    slope = 2 * X.T @ (X @ normal(3, 2) + normal(2) - Y) / Y.size
    merged = normal(3, 2) + 3 * down @ (-0.1 * 3 * down.T @ slope)
    assert list(adapted.params) == ["lora"]
    assert_allclose(tuned({"x": X})["output"], X @ merged + normal(2), rtol=1e-4)


def test_a_port_keeps_its_adapters_and_its_export_merges_them(tiny, cli, tmp_path):
    line = "train tiny --data data.npz --lora 2 --lora-targets query --lr 0.01 --steps 3 -o tuned"
    assert cli(line).status == cli("check --strict tuned").status == 0
    before, tuned = load(tiny), load("tuned")
    assert tuned.source.endswith("(weight layer.*.attention.query.weight :lora 2 :alpha 4))\n")
    for path, array in before._weights.items():
        assert_array_equal(tuned._weights[path], array)
    feed = {name: x for name, x in np.load("data.npz").items() if name != "target"}
    exported, plain = export(tuned, tmp_path), export(before, tmp_path)
    assert [x.name for x in exported.graph.initializer] == [x.name for x in plain.graph.initializer]
    logits = run_onnxruntime(exported, feed)["logits"]
    assert_allclose(logits, tuned(feed)["logits"], atol=1e-5)
    assert abs(logits - before(feed)["logits"]).max() > 1e-3
    outcome = cli("export tuned -o tuned.onnx --verify")
    assert (outcome.status, "not checked" in outcome.out + outcome.err) == (0, False)


def test_a_new_head_goes_on_training_whole(tiny):
    edit(tiny, "(provide forward)", "(provide forward) (weight head [32 3] :init 0.1)")
    edit(tiny, "p.classifier", "p.head")
    trained = flatten(lora(load(tiny)).params)
    assert [path for path in trained if not path.startswith("lora.layer.")] == ["head"]


def test_in_eshkol_it_is_trained_in_place(tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    text = """(require eshkol/xla)
              (define model (load-model "tiny"))
              (define tuned (lora model :rank 8 :alpha 16 :target-modules ["query" "value"]))
              (define ids (tensor [[3 1 4]] :dtype i64))
              (define before (tuned ids (sign ids)))
              (train tuned "data.npz" :epochs 3 :learning-rate 1e-2)
              (save-model tuned "tuned")
              [before (model ids (sign ids)) (tuned ids (sign ids))]"""
    with jax.enable_x64(True):
        found = Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(text)
    before, original, after = (x.array for x in found)
    feed = {"input_ids": [[3, 1, 4]], "attention_mask": [[1, 1, 1]]}
    assert_allclose(before, original, atol=1e-6)
    assert_allclose(after, load("tuned")(feed)["logits"], atol=1e-5)
    assert abs(after - before).max() > 1e-3


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (":lora 8", ":lora 4", r"stored as \[3 8\], but this rank needs \[3 4\]"),
        (":lora 8 :alpha 16", ":role trained", "adapters that the source does not declare"),
        ("dense.weight :lora", "dense.* :lora", "dense.bias is no matrix"),
        (":lora 8", ":lora 0", "malformed"),
    ],
)
def test_source_that_does_not_fit_the_adapters_is_refused(old, new, expected, tmp_path):
    lora(learners.affine(tmp_path)).save(tmp_path / "adapted")
    edit(tmp_path / "adapted", old, new)
    with pytest.raises(EshkolError, match=expected):
        load(tmp_path / "adapted")


def test_quantize_merges_them_and_calibrates_on_a_csv_file(cli, tmp_path):
    tuned = train(lora(learners.affine(tmp_path)), {"x": X, "target": Y}, learning_rate=0.1).model
    tuned.save("tuned")
    np.savetxt("x.csv", X, delimiter=",", header="a,b,c")
    assert cli("quantize tuned --data x.csv -o small").status == 0
    assert_allclose(load("small")({"x": X})["output"], tuned({"x": X})["output"], atol=0.02)
