"""Files that must be refused, and files that look odd but are sound."""

import csv
import hashlib
import pickle
import re
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx.numpy_helper import from_array

from eshkol_port import EshkolError, import_model
from support.models import (
    SHARED,
    assert_same_outputs,
    export,
    needs_shared,
    normal,
    one_node,
    parse,
    run_onnxruntime,
)

IMAGE = normal(1, 1, 4, 4)
FEED = {"x": normal(2, 8)}


def linear():
    return parse("(float[n, 8] x) => (float[n, 8] y) {y = MatMul(x, w)}", w=normal(8, 8))


def save_external(folder):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(linear(), folder / "model.onnx", **options)
    return folder / "model.onnx"


def refusal(path):
    with pytest.raises(EshkolError) as caught:
        import_model(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"just some text", "not an ONNX model"),
        (b'{"error":"Invalid username or password."}', "a server's error message"),
        (bytes(999), "unfinished download"),
        (b"GGUF\3\0\0\0", "GGUF file"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (str(linear()).encode(), "ONNX written as text"),
        (linear().SerializeToString().replace(b"MatMul", b"Mat\xfful"), "is not UTF-8"),
        (pickle.dumps([1]), "pickle, which is never opened"),
        (safetensors.numpy.save({"w": normal(2)}), "safetensors"),
        (linear().SerializeToString()[:150], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_called_what_it_is(content, expected, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    assert expected in refusal(tmp_path / "model.onnx")


def test_a_checkpoint_is_recognised_without_being_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.onnx", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    assert "PyTorch checkpoint" in refusal(tmp_path / "model.onnx")


def test_a_model_is_known_by_its_content_and_not_its_suffix(tmp_path):
    (tmp_path / "download").write_bytes(linear().SerializeToString())
    assert_same_outputs(import_model(tmp_path / "download")(FEED), run_onnxruntime(linear(), FEED))


@pytest.mark.parametrize(
    ("body", "opset", "expected"),
    [
        ("y = Add(x, ghost)", 17, "nothing defines ghost"),
        ("a = Relu(y)  y = Relu(a)", 17, "cycle"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = Relu<slope = 2>(x)", 17, "slope"),
        ("y = Concat(x, x)", 17, "lacks its attribute axis"),
        ("y = MatMul(x, x)", 17, "inner sizes"),
    ],
)
def test_an_unsound_graph_is_refused_with_its_fault(body, opset, expected, tmp_path):
    onnx.save(parse(f"(float[2, 3] x) => (float[2, 3] y) {{{body}}}", opset), tmp_path / "m.onnx")
    assert expected in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("SpaceToDepth", [IMAGE], {"blocksize": 0}, "blocksize of 1 or more"),
        ("DepthToSpace", [IMAGE], {"blocksize": 0}, "blocksize of 1 or more"),
        ("ConstantOfShape", [[2]], {"value": from_array(normal(2))}, "one element"),
        ("CumSum", [IMAGE, memoryview(np.zeros(0, "int64"))], {}, "one axis"),
        ("CumSum", [IMAGE, [0, 1]], {}, "one axis"),
        ("InstanceNormalization", [IMAGE, 1.0, 0.0], {}, "a scale for each channel"),
        ("ConvTranspose", [IMAGE, IMAGE], {"output_shape": [6]}, "output_shape"),
        ("Conv", [IMAGE, IMAGE], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("Flatten", [IMAGE], {"axis": 9}, "no axis 9"),
        ("Slice", [IMAGE, [0], [1], [2.0]], {}, "integers as its axes"),
        ("Range", [[0, 1], 5, 1], {}, "single numbers"),
        ("Squeeze", [IMAGE, np.zeros(70000, "int64")], {}, "70,000 sizes"),
        ("Unsqueeze", [np.zeros([1] * 30), np.zeros(30, "int64")], {}, "too many axes"),
        ("Pad", [IMAGE, [0] * 8], {"mode": b"\xff"}, "mode that is not UTF-8"),
    ],
)
def test_a_malformed_node_is_refused_with_its_fault(
    op_type, inputs, attributes, expected, tmp_path
):
    onnx.save(one_node(op_type, inputs, **attributes)[0], tmp_path / "m.onnx")
    assert expected in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize("kind", ["initializers", "inputs", "attributes"])
def test_two_things_of_one_name_are_refused(kind, tmp_path):
    text = "(float[2] x) => (float[2] y) {a = Add(x, w)  y = Elu<alpha = 2.0>(a)}"
    graph = (model := parse(text, w=normal(2))).graph
    things, second = {
        "initializers": (graph.initializer, from_array(normal(2, seed=1), "w")),
        "inputs": (graph.input, graph.input[0]),
        "attributes": (graph.node[1].attribute, onnx.helper.make_attribute("alpha", 3.0)),
    }[kind]
    things.append(second)
    onnx.save(model, tmp_path / "m.onnx")
    assert f"two {kind}" in refusal(tmp_path / "m.onnx")


def test_external_data_is_found_beside_the_model(tmp_path):
    model = import_model(save_external(tmp_path / "elsewhere"))
    assert_same_outputs(model(FEED), run_onnxruntime(linear(), FEED))


def test_external_data_of_a_subgraph_has_a_digest(tmp_path):
    original = parse("""(bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] a) {a = Neg(w)},
                   else_branch = e () => (float[2] b) {b = Constant<value = float[2] {1, 2}>()}>
    }""")
    then = original.graph.node[0].attribute[0].g
    then.initializer.append(onnx.numpy_helper.from_array(normal(2), "w"))
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(original, tmp_path / "m.onnx", **options)
    import_model(tmp_path / "m.onnx").save(tmp_path / "port")
    digest = hashlib.sha256((tmp_path / "w.bin").read_bytes()).hexdigest()
    assert f'"w.bin": "{digest}"' in (tmp_path / "port" / "model.json").read_text()


def test_external_data_may_be_linked_as_in_a_hubs_cache(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"{len(name)}f")
        (tmp_path / "snapshot" / name).symlink_to(blob)
    model = import_model(tmp_path / "snapshot" / "model.onnx")
    assert_same_outputs(model(FEED), run_onnxruntime(linear(), FEED))


def test_external_data_that_is_short_missing_or_outside_is_named(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "w.bin").write_bytes(b"1234")
    assert "w.bin is cut short" in refusal(path)
    (tmp_path / "w.bin").unlink()
    assert "w.bin, which is missing" in refusal(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    path.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(path)


def shared_rows(table):
    path = SHARED / "onnx" / table
    return list(csv.reader(path.read_text().splitlines(), delimiter="\t")) if path.exists() else []


@needs_shared
@pytest.mark.parametrize(("name", "pattern", "kind"), shared_rows("broken/expect.tsv"))
def test_each_shared_broken_file_gets_its_message(name, pattern, kind):
    assert re.search(pattern, refusal(SHARED / "onnx" / "broken" / name), re.IGNORECASE), kind


@needs_shared
@pytest.mark.parametrize(("name", "tolerance"), shared_rows("cases/index.tsv")[1:])
def test_each_shared_case_matches_and_survives_the_round_trip(name, tolerance, tmp_path):
    folder = SHARED / "onnx" / "cases" / name
    model = import_model(folder / "model.onnx")
    exported = export(model, tmp_path)
    for path in folder.glob("inputs*.npz"):
        feed = dict(np.load(path))
        expected = dict(np.load(path.with_name(path.name.replace("inputs", "expected"))))
        assert_same_outputs(model(feed), expected, float(tolerance))
        assert_same_outputs(run_onnxruntime(exported, feed), expected, float(tolerance))
