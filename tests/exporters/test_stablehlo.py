"""StableHLO files, compiled by XLA from their bytes, against ONNX Runtime and NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_export_stablehlo.reference import OnXla
from eshkol_import_onnx import backend
from eshkol_port import EshkolError, load
from support import node_cases
from support.flows import CASES, FEEDS, model_of
from support.models import export, handwritten, normal, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

NO_FIXED_SHAPES = {
    *("a free size", "other shapes", "a size", "a state that grows", "an empty scan"),
    *("a list", "an optional"),
}


def exported(model, folder, name="model.mlir"):
    model.export(folder / name, force=True)
    return OnXla(folder / name)


@pytest.mark.parametrize("name", ["tiny.mlir", "tiny.stablehlo"])
def test_an_export_gives_what_the_original_does_at_any_size(name, cli, tiny, rng):
    assert cli("export tiny -o", name).status == 0
    assert str(Path(__file__).parents[2]).encode() not in Path(name).read_bytes()
    reference = OnXla(Path(name))
    for shape in (3, 5), (1, 64):
        feed = {"attention_mask": np.ones(shape, "int64"), "input_ids": rng.integers(0, 32, shape)}
        assert_allclose(
            reference(feed)["logits"], run_onnxruntime("tiny.onnx", feed)["logits"], 1e-5, 1e-6
        )
    with pytest.raises(EshkolError, match="refuses the inputs"):
        reference(feed | {"attention_mask": np.ones((1, 63), "int64")})
    for out_of_range in np.ones((1, 65), "int64"), np.full((1, 64), 32):
        assert np.isnan(reference(dict.fromkeys(feed, out_of_range))["logits"]).all()


def test_an_export_can_be_verified(cli, tiny):
    outcome = cli("export tiny -o tiny.stablehlo --verify")
    assert outcome.status == 0
    assert "XLA on tiny.stablehlo" in outcome.out


@pytest.mark.parametrize("name", CASES)
def test_control_flow_is_written_or_refused_by_name(name, tmp_path):
    body, formula = CASES[name]
    model = model_of(body, tmp_path)
    if name in NO_FIXED_SHAPES:
        with pytest.raises(EshkolError, match="StableHLO"):
            model.export(tmp_path / "model.mlir")
        assert not (tmp_path / "model.mlir").exists()
        return
    reference = exported(model, tmp_path)
    for feed in FEEDS[:2]:
        assert_allclose(reference(feed)["output"], formula(feed["x"], feed["k"].item()), 1e-5, 1e-6)


def test_random_draws_are_refused(tmp_path):
    source = "(define (forward p [x : (Tensor f32 [3])]) (+ x (rand 3)))"
    with pytest.raises(EshkolError, match="draws random numbers"):
        load(handwritten(tmp_path, source)).export(tmp_path / "model.mlir")


@pytest.mark.parametrize("content", [b"hello", b"module {}", b"ML\xefR\x01broken"])
def test_other_files_are_no_reference(content, tmp_path):
    (tmp_path / "other.mlir").write_bytes(content)
    with pytest.raises(EshkolError, match="is not StableHLO"):
        OnXla(tmp_path / "other.mlir")


def test_inspect_prints_the_module_for_the_given_shapes(cli, tiny):
    outcome = cli("inspect tiny --stablehlo --inputs data.npz")
    assert "stablehlo.dot_general" in outcome.out
    (number,) = re.findall(r"// %arg(\d+) is input_ids", outcome.out)
    assert f"%arg{number}: tensor<8x5xi64>" in outcome.out
    assert cli("inspect tiny --inputs data.npz").status == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(8))
def test_each_node_test_of_onnx_is_written_rightly_or_refused(part, tmp_path):
    written = 0
    for case in [*node_cases.load().values()][part::8]:
        try:
            reference = exported(backend.prepare(case.model).model, tmp_path)
        except EshkolError:
            continue
        written += 1
        for inputs, expected in node_cases.data_sets(case):
            node_cases.assert_similar([*reference(inputs).values()], expected, case)
    assert written > 150


def test_a_recurrence_keeps_its_length_free(tmp_path):
    forward = "(define (forward p [x : (Tensor f32 [a b 6])]) (car (gru x p.w p.w)))"
    folder = handwritten(tmp_path, f"(require eshkol/recurrent) {forward}", w=normal(1, 18, 6))
    model, feed = load(folder), {"x": normal(4, 3, 6)}
    expected = run_onnxruntime(export(model, tmp_path), feed)["output"]
    assert_allclose(exported(model, tmp_path)(feed)["output"], expected, 1e-5, 1e-5)


def test_an_op_that_needs_its_sizes_fixed_is_named(tmp_path):
    source = "(define (forward p [x : (Tensor f32 [batch 1 height 6])]) (max-pool x 2))"
    with pytest.raises(EshkolError, match="this max-pool, with these sizes free"):
        load(handwritten(tmp_path, source)).export(tmp_path / "model.mlir")


def test_an_index_out_of_range_gives_no_plausible_integer(tmp_path):
    source = "(define (forward p [i : (Tensor i32 [1])]) (argmax (gather p.w i) -1))"
    model, feed = load(handwritten(tmp_path, source, w=normal(3, 4))), {"i": np.int32([7])}
    assert exported(model, tmp_path)(feed)["output"] == np.iinfo("int64").min
    assert model.apply(model.params, feed)["output"] == np.iinfo("int32").min
