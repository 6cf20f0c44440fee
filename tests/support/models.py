"""Small models for tests, and ONNX Runtime as their judge."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import eshkol_port

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no ../shared folder")


def parse(text, opset=17, **weights):
    """Return the model of a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def one_node(op_type, inputs, opset=17, outputs=1, **attributes):
    """Return a model and its feed. Arrays are its inputs, and lists and numbers are stored."""
    arrays = {f"in{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feed = {n: x for n, x in arrays.items() if isinstance(inputs[int(n[2:])], np.ndarray)}
    names = [f"in{i}" if x is not None else "" for i, x in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(x.astype("float32") if x.dtype == float else x, name)
            for name, x in arrays.items()
            if name not in feed
        ],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def run_onnxruntime(model, feed, optimized=True):
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:  # Its own fusions take some near misses for the real thing.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def port(model, folder):
    """Import `model`, and return it as read back from its folder."""
    onnx.save(model, folder / "model.onnx")
    eshkol_port.import_model(folder / "model.onnx").save(folder / "port", force=True)
    return eshkol_port.load(folder / "port")


def export(model, folder, **options):
    model.export(folder / "export.onnx", force=True, **options)
    onnx.checker.check_model(folder / "export.onnx", full_check=True)
    return onnx.load(folder / "export.onnx")


def assert_same_outputs(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name, strict=True)


def assert_round_trip(original, feeds, folder, tolerance=1e-5):
    """The port, and its export in ONNX Runtime, give what ONNX Runtime gives for the original."""
    model = port(original, folder)
    exported = export(model, folder)
    for feed in feeds:
        expected = run_onnxruntime(original, feed)
        assert_same_outputs(model(feed), expected, tolerance)
        assert_same_outputs(run_onnxruntime(exported, feed), expected, tolerance)
    return model


def handwritten(folder, body, **weights):
    """Write a model folder whose source is `body`, and return it. `a__b` is the path `a.b`."""
    folder = folder / "handwritten"
    folder.mkdir()
    (folder / "model.esk").write_text(f"(require eshkol/xla)\n{body}\n", encoding="utf-8")
    (folder / "model.json").write_text(json.dumps({"format_version": 1}))
    arrays = {name.replace("__", "."): np.asarray(array) for name, array in weights.items()}
    safetensors.numpy.save_file(arrays, folder / "weights.safetensors")
    return folder


def edit(folder, old, new):
    source = (folder / "model.esk").read_text(encoding="utf-8")
    assert old in source
    (folder / "model.esk").write_text(source.replace(old, new), encoding="utf-8")


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def listing(document, heading):
    """Return the first Eshkol listing under a heading of a shared document."""
    text = next((SHARED / "spec").glob(f"{document}_*")).read_text("utf-8")
    return re.search(rf"# {re.escape(heading)}.*?```scheme\n(.*?)```", text, re.DOTALL)[1]
