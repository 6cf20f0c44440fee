"""An unknown operator is reported with what would define it, and such a definition works."""

import json
import re
import sys
import types

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from eshkol_port import EshkolError, import_model, load, registry
from support.models import export, normal, run_onnxruntime

X = normal(2, 3)
EXPECTED = np.tanh(X * 0.5) + X


@pytest.fixture
def mystery(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "com.example": 1]>
        g (float[n, 3] x) => (float[n, 3] y) { h = com.example.SoftClip <in_scale = 0.5> (x)
                                               y = Add(h, x) }""")
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def advice(path):
    with pytest.raises(EshkolError, match=r"SoftClip \(com.example, opset 1\): 1 node") as caught:
        import_model(path)
    return [
        re.sub(r"(?m)^ {8}", "", part) for part in re.split(r".*in a .*\n", caught.value.hint)[1:]
    ]


def assert_works(folder):
    model = load(folder / "port")
    assert_allclose(model({"x": X})["y"], EXPECTED, 1e-6)
    assert_allclose(run_onnxruntime(export(model, folder), {"x": X})["y"], EXPECTED, 1e-6)


def test_the_suggested_eshkol_works_once_it_is_filled_in(mystery, cli, tmp_path):
    (tmp_path / "ops.esk").write_text(advice(mystery)[0].replace("…", "(tanh (* x in_scale))"))
    assert cli("import m.onnx --ops ops.esk -o port").status == 0
    (tmp_path / "ops.esk").unlink()
    assert_works(tmp_path)


def test_the_suggested_plugin_works_and_its_port_does_without_it(mystery, tmp_path, monkeypatch):
    *definition, registration = (
        advice(mystery)[1].replace("…", "jax.numpy.tanh(x * in_scale)").splitlines()
    )
    head = ["import jax", "from jax import Array", "from eshkol_port.plugin import hookimpl, op"]
    source = [*head, *definition, "@hookimpl", "def register(registry):", f"  {registration}"]
    exec("\n".join(source), vars(plugin := types.ModuleType("my_plugin")))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "my_plugin", plugin)
        points = registry.metadata.entry_points(group=registry.GROUP)
        plugins = registry.Plugins([*((p.name, p.load) for p in points), ("mine", lambda: plugin)])
        patch.setattr(registry, "installed", lambda: plugins)
        import_model(mystery).save(tmp_path / "port")
    assert_works(tmp_path)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("(define (SoftClip x) x)", "with in_scale = 0.5"),
        ("(define (SoftClip x :in-scale s) 3)", "must give a tensor"),
        ("(define (SoftClip x :in-scale s) (matmul x (ones 5 5)))", "ops.esk:1"),
        ('(define (SoftClip x :in-scale s) (open-input-file "ops.esk"))', "files"),
    ],
)
def test_a_faulty_definition_gets_one_message(definition, message, mystery, cli, tmp_path):
    (tmp_path / "ops.esk").write_text(f"(require eshkol/xla) {definition}")
    outcome = cli("import m.onnx --ops ops.esk -o port")
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "port").exists()


def test_inspect_says_whether_a_file_will_port(mystery, cli, tmp_path):
    blocked = cli("inspect m.onnx")
    assert blocked.status == 1
    assert re.search(r"ports +no *\nblocked by +SoftClip", blocked.out)
    assert json.loads(cli("inspect m.onnx --json").out)["blockers"] == [
        "SoftClip (com.example, opset 1): 1 node"
    ]
    (tmp_path / "ops.esk").write_text("(define (SoftClip x :in-scale s) (tanh (* x s)))")
    assert re.match(r"ports +yes", cli("inspect m.onnx --ops ops.esk").out)


def test_a_local_function_keeps_its_own_opset(tmp_path):
    original = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2, 3] x) => (float[2, 1] y) { y = local.RowMean(x) }
        <domain: "local", opset_import: ["": 13]>
        RowMean (x) => (y) { y = ReduceMean <axes = [1]> (x) }""")
    onnx.save(original, tmp_path / "m.onnx")
    assert_allclose(import_model(tmp_path / "m.onnx")({"x": X})["y"], X.mean(1)[:, None], 1e-6)


def defined(nodes, definitions, folder):
    header = '<ir_version: 10, opset_import: ["": 17, "a": 1, "com.b": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[2, 3] x) => (float[2, 3] y) {{{nodes}}}")
    onnx.save(model, folder / "m.onnx")
    (folder / "ops.esk").write_text(f"(require eshkol/xla) {definitions}")
    return import_model(folder / "m.onnx", ops=folder / "ops.esk")


@pytest.mark.parametrize(
    ("nodes", "definitions", "expected"),
    [
        ("h = a.Neg(x) y = Neg(h)", "(define (Neg x) (* x 2))", -2 * X),
        ("y = Neg(x)", "(define (Neg x) (* x 2))", 2 * X),
        ("h = a.Neg(x) y = Neg(h)", "(define (Neg x) x) (define (ai.onnx/Neg x) (* x 4))", 4 * X),
        ("h = a.F(x) y = com.b.F(h)", "(define (F x) (- x)) (define (com.b/F x) (* x 2))", -2 * X),
        ('y = a.F(x, "")', "(define (F x z) (if z x (- x)))", -X),
        ("y = a.F <lambda = 2.0> (x)", "(define (F x :lambda [l 1.0]) (* x l))", 2 * X),
        ("y = a.F(x)", "(define (F x :opset [o 2] :outputs [p 4]) (* x o p))", 8 * X),
    ],
)
def test_a_definition_gets_its_own_nodes_and_arguments(nodes, definitions, expected, tmp_path):
    assert_allclose(defined(nodes, definitions, tmp_path)({"x": X})["y"], expected, 0)


def test_a_name_that_two_unknown_operators_share_is_refused(tmp_path):
    with pytest.raises(EshkolError, match=r"any of a/F.*com.b/F"):
        defined("h = a.F(x) y = com.b.F(h)", "(define (F x) x)", tmp_path)
