import jax
import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_export_onnx import exporter
from eshkol_port import EshkolError, load
from support.models import (
    assert_same_outputs,
    edit,
    export,
    handwritten,
    normal,
    parse,
    port,
    run_onnxruntime,
)


@pytest.fixture
def gemm(tmp_path):
    """A layer whose weight is stored `[out in]`, under a name that is no path."""
    text = (
        '(float["batch size", 3] x) => (float["batch size", 2] y) {y = Gemm<transB = 1>(x, w, b)}'
    )
    original = parse(text, w=normal(2, 3), b=normal(2))
    original.graph.initializer[0].name = original.graph.node[0].input[1] = "onnx::Gemm_7"
    onnx.helper.set_model_props(original, {"licence": "MIT"})
    model = port(original, tmp_path)
    return model.with_params(jax.tree.map(lambda x: 2 * x, model.params))


def test_onnx_keeps_names_axes_and_metadata_and_has_the_new_weights(gemm, tmp_path):
    exported = export(gemm, tmp_path)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in exported.graph.initializer}
    assert_array_equal(stored["onnx::Gemm_7"], 2 * normal(2, 3))
    assert_array_equal(stored["b"], 2 * normal(2))
    for value in (exported.graph.input[0], exported.graph.output[0]):
        assert value.type.tensor_type.shape.dim[0].dim_param == "batch size"
    assert [(each.key, each.value) for each in exported.metadata_props] == [("licence", "MIT")]


def test_safetensors_has_the_originals_names_and_axes(gemm, tmp_path):
    gemm.export(tmp_path / "w.safetensors")
    stored = safetensors.numpy.load_file(tmp_path / "w.safetensors")
    assert set(stored) == {"onnx::Gemm_7", "b"}
    assert_array_equal(stored["onnx::Gemm_7"], 2 * normal(2, 3))


@pytest.mark.parametrize("opset", [17, 18, 20, 23, 28])
def test_a_transformer_exports_at_each_opset_with_free_sizes(opset, tiny, tmp_path, rng):
    exported = export(load(tiny), tmp_path, opset=opset)
    assert exported.opset_import[0].version == opset
    for shape in [(1, 1), (3, 9)]:
        feed = {"input_ids": rng.integers(0, 32, shape), "attention_mask": np.ones(shape, "int64")}
        expected = run_onnxruntime(tmp_path / "tiny.onnx", feed)
        assert_same_outputs(run_onnxruntime(exported, feed), expected)


def test_the_export_follows_an_edit_of_the_source(tiny, tmp_path):
    edit(tiny, "(gelu ", "(relu ")
    kinds = {node.op_type for node in export(load(tiny), tmp_path).graph.node}
    assert "Relu" in kinds
    assert "Erf" not in kinds


def test_a_source_that_computes_with_sizes_exports(tmp_path):
    body = """(define (forward p [x : (Tensor f32 [n 4])])
                (record :half (slice x [0 (floor-quotient n 2)]) :mean (/ (sum x 0) n)))"""
    exported = export(load(handwritten(tmp_path, body)), tmp_path)
    for x in (normal(5, 4), normal(2, 4)):
        outputs = run_onnxruntime(exported, {"x": x})
        assert_array_equal(outputs["half"], x[: len(x) // 2])
        assert_allclose(outputs["mean"], x.mean(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("m.onnx", {"opset": 11}, "from 17 to"), ("m.pt", {}, "one of .*onnx.*safetensors")],
)
def test_what_cannot_be_written_is_refused(name, options, expected, gemm, tmp_path):
    with pytest.raises(EshkolError, match=expected):
        gemm.export(tmp_path / "out" / name, **options)
    assert not (tmp_path / "out").exists()


def test_an_op_newer_than_the_opset_names_the_opset_that_has_it(tmp_path):
    body = "(define (forward p [x : (Tensor f32 [3])]) (pad x 1 :mode 'wrap))"
    with pytest.raises(EshkolError, match="--opset 19"):
        load(handwritten(tmp_path, body)).export(tmp_path / "m.onnx", opset=18)


def test_a_forward_without_outputs_is_not_exported(tmp_path):
    body = "(define (forward p [x : (Tensor f32 [3])]) (record))"
    with pytest.raises(EshkolError, match="returns no output"):
        load(handwritten(tmp_path, body)).export(tmp_path / "m.onnx")


def test_a_weight_cannot_take_the_name_of_safetensors_metadata(tmp_path):
    text = "(float[3] x) => (float[3] y) {y = Mul(x, __metadata__)}"
    model = port(parse(text, __metadata__=normal(3)), tmp_path)
    with pytest.raises(EshkolError, match="named __metadata__"):
        model.export(tmp_path / "w.safetensors")


def test_onnx_puts_weights_aside_when_they_and_the_constants_fill_the_file(tmp_path, monkeypatch):
    numbers = " ".join(map(str, range(100)))
    body = f"(define (forward p) (* p.w (tensor [{numbers}] :dtype f32)))"
    model, path = load(handwritten(tmp_path, body, w=normal(100))), tmp_path / "large.onnx"
    monkeypatch.setattr(exporter, "_INLINE_BYTES", 399)
    with pytest.raises(EshkolError, match="constants of this model take more than"):
        model.export(path)
    for room, is_aside in ((800, False), (799, True)):
        monkeypatch.setattr(exporter, "_INLINE_BYTES", room)
        model.export(path, force=True)
        assert path.with_suffix(".onnx.data").exists() == is_aside
        (y,) = run_onnxruntime(path, {}).values()
        assert_allclose(y, normal(100) * np.arange(100), rtol=1e-6)
