"""A stranger's model reaches nothing outside its folder, and its names stay data."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import eshkol_port
from eshkol_lang.errors import Source
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.forms import starts_with
from eshkol_lang.syntax.layout import flat
from eshkol_lang.syntax.reader import read
from eshkol_port import EshkolError, import_model, registry
from eshkol_port.data.records import read_text
from eshkol_port.manual.catalogue import EVERY_FILE, Catalogue
from support.models import (
    assert_same_outputs,
    export,
    handwritten,
    normal,
    parse,
    port,
    run_onnxruntime,
)

FORWARD = "(define (forward p) p.w)"
ROUTES = [
    "{name}",
    "(eval (string->symbol (symbol->string '{name})))",
    "(define-syntax m (syntax-rules () [(_) {name}])) (m)",
    "(define-macro (m) '{name}) (m)",
    "(module inner (provide {name})) {name}",
    '"~{{{name}}}"',
]


def test_no_route_leads_to_a_name_that_needs_permission():
    plugins = registry.installed()
    catalogue = Catalogue(Interpreter(plugins).new_module(Source("", "")))
    guarded = [
        ("" if module == EVERY_FILE else f"(require {module})", name)
        for module, bindings in catalogue.modules.items()
        for name, binding in bindings.items()
        if isinstance(binding, Restricted)
    ]
    assert {"read-file", "load-onnx", "push-to-hub"} <= {name for _, name in guarded}
    for prefix, name in guarded:
        for route in ROUTES:
            with pytest.raises(EshkolError, match="may not use"):
                Interpreter(plugins).evaluate(prefix + route.format(name=name))


@pytest.mark.parametrize(
    "text",
    [
        '(xla/register-custom-call f "libm.so.6" "cos")',
        '(eval \'(xla/register-custom-call f "libm.so.6" "cos"))',
        '(define-macro (m) \'(xla/register-custom-call f "libm.so.6" "cos")) (m)',
    ],
)
def test_no_route_leads_to_a_custom_call(text):
    with pytest.raises(EshkolError, match="no access to c"):
        Interpreter(registry.installed()).evaluate(text)


@pytest.mark.parametrize("form", ['(require "{}")', '(load "{}")', '(include "{}")'])
@pytest.mark.parametrize("path", ["../secret.esk", "{}/secret.esk", "secret.esk", "link.esk"])
def test_a_model_reads_no_source_outside_its_folder(form, path, cli, tmp_path):
    Path("secret.esk").write_text('(display "leaked")')
    folder = handwritten(tmp_path, form.format(path.format(tmp_path)) + FORWARD, w=normal(2))
    (folder / "link.esk").symlink_to(tmp_path / "secret.esk")
    for target in (folder, folder / "model.esk"):
        outcome = cli("run", target)
        assert (outcome.status, "leaked" in outcome.out + outcome.err) == (2, False)
        assert ("outside the model's folder" in outcome.err) == (path != "secret.esk")


@pytest.mark.parametrize("name", ["model.esk", "weights.safetensors"])
def test_a_file_of_a_model_may_not_be_a_link_out_of_its_folder(name, tmp_path):
    folder = handwritten(tmp_path, FORWARD, w=normal(2))
    (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    with pytest.raises(EshkolError, match="outside the model's folder"):
        eshkol_port.load(folder)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("[]", "damaged"),
        ('{"format_version": -1}', "no format version -1"),
        ('{"format_version": 2}', "upgrade"),
        ('{"format_version": 1, "original": {"format": "onnx", "sha256": []}}', "expected str"),
        ("[" * 10**5, "damaged"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_a_damaged_record_of_a_model_is_refused(document, expected, tmp_path):
    folder = handwritten(tmp_path, FORWARD, w=normal(2))
    (folder / "model.json").write_text(document)
    with pytest.raises(EshkolError, match=expected):
        eshkol_port.load(folder)


def with_external_data(folder, location):
    model = parse("(float[n, 8] x) => (float[n, 8] y) {y = MatMul(x, w)}", w=normal(8, 8))
    (folder / location).parent.mkdir(parents=True)
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def into_a_cache(folder, cache):
    """As in huggingface_hub, files link to blobs, and large blobs to a store that all share."""
    repository = cache / "models--acme--m"
    for number, file in enumerate(sorted(x for x in folder.rglob("*") if x.is_file())):
        link = repository / "snapshots" / "abc" / file.relative_to(folder)
        chain = [link, repository / "blobs" / str(number)]
        chain += [] if file.suffix in (".json", ".esk") else [cache / "blobs" / str(number) / "f"]
        for each in chain:
            each.parent.mkdir(parents=True, exist_ok=True)
        for each, target in zip(chain, chain[1:], strict=False):  # noqa: RUF007
            each.symlink_to(os.path.relpath(target, each.parent))
        file.rename(chain[-1])
    return repository / "snapshots" / "abc"


@pytest.mark.parametrize("location", ["w.bin", "data/w.bin"])
def test_a_model_in_a_hubs_cache_imports_verifies_and_opens(location, tmp_path):
    with_external_data(tmp_path / "plain" / "onnx", location)
    snapshot = into_a_cache(tmp_path / "plain", tmp_path / "hub")
    (model := import_model(snapshot / "onnx" / "model.onnx")).save(tmp_path / "port")
    assert eshkol_port.verify(model).passed
    cached = eshkol_port.load(into_a_cache(tmp_path / "port", tmp_path / "other"))
    feed = {"x": normal(2, 8)}
    np.testing.assert_allclose(cached(feed)["y"], feed["x"] @ normal(8, 8), 1e-5)


def test_external_data_may_not_be_a_link_out_of_the_folder(tiny, tmp_path):
    path = with_external_data(tmp_path / "m", "w.bin")
    (tmp_path / "m" / "w.bin").symlink_to((tmp_path / "m" / "w.bin").rename(tmp_path / "w.bin"))
    with pytest.raises(EshkolError, match="outside the model's folder"):
        import_model(path)
    with pytest.raises(EshkolError, match="outside the model's folder"):
        eshkol_port.verify(eshkol_port.load(tiny), path)


def test_a_web_page_is_not_taken_for_external_data(tmp_path):
    path = with_external_data(tmp_path / "m", "w.bin")
    (tmp_path / "m" / "w.bin").write_text("<!DOCTYPE html>" + " " * 999)
    with pytest.raises(EshkolError, match=r"w\.bin is a web page"):
        import_model(path)


@pytest.mark.parametrize("text", ['{"message": "hi"}\n{"message": "ho"}\n', "x" * 256 + "mustard"])
def test_text_is_not_taken_for_a_failed_download(text, tmp_path):
    (tmp_path / "rows").write_text(text)
    assert read_text(tmp_path / "rows") == text


def test_a_shard_may_not_be_a_link_out_of_the_folder(tmp_path):
    model = eshkol_port.load(handwritten(tmp_path, FORWARD, w=normal(2)))
    safetensors.numpy.save_file({"w": normal(2)}, tmp_path / "outside")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "one").symlink_to(tmp_path / "outside")
    (index := tmp_path / "shards" / "i.json").write_text(json.dumps({"weight_map": {"w": "one"}}))
    with pytest.raises(EshkolError, match="outside the model's folder"):
        model.with_weights(index)


PIECES = [
    *"()[]{}\"|;\\'`,#:.*?/ \n\r\t\0\x85\u2028\ufeffé",
    *("(boom)", "~{(boom)}", "#|", "|#", "#;", "#0=", "p", "forward", "define", "+", "1", "..."),
]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


@settings(max_examples=15)
@given(st.lists(NAMES, min_size=8, max_size=8, unique=True))
@example([f'"){mark}(boom) ~{{(boom)}} (|{n}' for n, mark in enumerate("\n\r|\\\n\r|\\")])
def test_names_and_strings_stay_data(tmp_path_factory, names):
    x, w, y, z, node, size, text, title = names
    nodes = [
        helper.make_node("MatMul", [x, w], [y], name=f"/{node}/{node}", doc_string=text),
        helper.make_node("Constant", [], [z], value_strings=[text]),
    ]
    numbers = [helper.make_tensor_value_info(v, TensorProto.FLOAT, [size, 8]) for v in (x, y)]
    strings = helper.make_tensor_value_info(z, TensorProto.STRING, [1])
    weight = numpy_helper.from_array(normal(8, 8), w)
    graph = helper.make_graph(nodes, title, numbers[:1], [numbers[1], strings], [weight])
    original = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    helper.set_model_props(original, {title: text})
    model = port(original, folder := tmp_path_factory.mktemp("names"))

    assert not calls_boom(model.source)
    outputs = model({x: (given := normal(3, 8))})
    np.testing.assert_allclose(outputs[y], given @ normal(8, 8), 1e-5, 1e-6)
    assert outputs[z].tolist() == [text]
    exported = export(model, folder).graph
    assert [each.name for each in (*exported.input, *exported.output)] == [x, y, z]
    assert w in [each.name for each in exported.initializer]


def calls_boom(source):
    waiting = read(Source("model.esk", source))
    while waiting:
        if starts_with(form := waiting.pop(), "boom") and flat(form) == "(boom)":
            return True
        waiting += getattr(form, "items", ())
    return False


@settings(max_examples=15)
@given(st.lists(NAMES, min_size=1, max_size=4, unique=True))
def test_the_names_in_a_file_of_weights_stay_data(tmp_path_factory, names):
    folder, arrays = tmp_path_factory.mktemp("weights"), {name: normal(2) for name in names}
    safetensors.numpy.save_file(arrays, folder / "in.safetensors")
    import_model(folder / "in.safetensors").save(folder / "port")
    (model := eshkol_port.load(folder / "port")).export(folder / "out.safetensors")
    assert not calls_boom(model.source)
    assert safetensors.numpy.load_file(folder / "out.safetensors").keys() == arrays.keys()


def test_the_name_of_the_file_stays_data(tmp_path):
    original = parse("(float[2] x) => (float[2] y) {y = Relu(x)}")
    onnx.save(original, path := tmp_path / 'a\n(boom) "|.onnx')
    feed = {"x": normal(2)}
    assert_same_outputs(import_model(path)(feed), run_onnxruntime(original, feed))
