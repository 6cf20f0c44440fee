"""Strings, random draws, sparse tensors and Gradient."""

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

from eshkol_import_onnx import backend
from eshkol_port import EshkolError, verify
from support.models import (
    assert_round_trip,
    export,
    normal,
    one_node,
    parse,
    port,
    run_onnxruntime,
)

pytestmark = pytest.mark.usefixtures("quickly_compiled")

WORDS = np.array([['say "hi" \\ (now)', ""], ["İstanbul ;x\n", "Straße 12 a  b"]], object)
ROW = np.array(["The", "cat", "the", "Élan"], object)


def assert_same_everywhere(original, feed, folder):
    expected, model = run_onnxruntime(original, feed), port(original, folder)
    model.export(folder / "export.onnx", force=True)
    for outputs in model(feed), run_onnxruntime(folder / "export.onnx", feed):
        for name, array in expected.items():
            assert (outputs[name].dtype, outputs[name].tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Transpose", [WORDS], {}),
        ("Gather", [WORDS.ravel().tolist(), np.array([1, -2, 1])], {}),
        ("Equal", [WORDS, [WORDS[1, 0], ""]], {"opset": 19}),
        ("Where", [np.array([True, False]), WORDS, "other"], {}),
        ("Unique", [np.array(["b", "a", "b"], object)], {"outputs": 4, "sorted": 0}),
        ("Cast", [np.array(["1e-3", "-INF", "7"], object)], {"to": 1}),
        ("Cast", [np.array(["-12", str(2**60 + 1)], object)], {"to": 7}),
        ("Cast", [np.float32([0.1, 1e20, np.inf, 3])], {"to": 8}),
        ("StringConcat", [WORDS, ["'|"]], {"opset": 20}),
        ("StringSplit", [WORDS[:, 1]], {"opset": 20, "outputs": 2, "maxsplit": 2}),
        ("StringSplit", [WORDS], {"opset": 20, "outputs": 2, "delimiter": " "}),
        ("RegexFullMatch", [WORDS], {"opset": 20, "pattern": r"\pL+ \d+.*|"}),
        ("StringNormalizer", [ROW], {"stopwords": ["the"], "is_case_sensitive": 1}),
    ],
)
def test_strings_agree_with_onnxruntime(op_type, inputs, options, tmp_path):
    assert_same_everywhere(*one_node(op_type, inputs, **options), tmp_path)


@pytest.mark.parametrize(
    "cut", ['tokenexp = "[a-z]+"', 'separators = [" ", "a"]', 'separators = [""]']
)
def test_the_tokenizer_agrees_with_onnxruntime(cut, tmp_path):
    shortest = 1 + ('""' not in cut)
    original = parse(f"""(string[n] x) => (string[n, ?] y) {{ y = com.microsoft.Tokenizer
        <mark = 0, mincharnum = {shortest}, pad_value = "#", {cut}> (x) }}""")
    original.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_same_everywhere(original, {"x": WORDS.ravel()}, tmp_path)


def test_run_reads_and_writes_strings(cli, tmp_path):
    port(one_node("Transpose", [WORDS])[0], tmp_path)
    np.savez("in.npz", in0=WORDS.astype(str))
    assert cli("run port --inputs in.npz -o out.npz").status == 0
    assert np.load("out.npz")["out0"].tolist() == WORDS.T.tolist()


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "mean", "deviation"),
    [
        ("RandomNormalLike", [np.float32([0] * 9999)], {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniform", [], {"shape": [9999], "low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", [np.float32([0.2] * 9999)], {}, 0.2, 0.4),
        ("Dropout", [np.float32([1] * 9999), 0.2, True], {}, 1, 0.5),
        ("Multinomial", [np.log(np.float32([[1, 4]]))], {"sample_size": 9999}, 0.8, 0.4),
    ],
)
def test_draws_have_their_distribution(op_type, inputs, options, mean, deviation, tmp_path):
    original, feed = one_node(op_type, inputs, **options)
    model = port(original, tmp_path)
    first, second = (model(feed)["out0"] for _ in range(2))
    assert (first != second).any()
    for draws in first, run_onnxruntime(export(model, tmp_path), feed)["out0"]:
        assert_allclose([draws.mean(), draws.std()], [mean, deviation], atol=0.05 * deviation)


def test_two_draws_stay_two_and_a_key_decides_them(tmp_path):
    text = """(float[n] x) => (float[n] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"""
    model, feed = port(parse(text), tmp_path), {"x": normal(5)}
    assert run_onnxruntime(export(model, tmp_path), feed)["y"].all()
    draw = jax.jit(lambda seed: model.apply({}, feed, key=jax.random.key(seed))["y"])
    assert (draw(1) == draw(1)).all()
    assert (draw(1) != draw(2)).all()


def with_sparse_weight(indices):
    model = parse("(float[n, 2] x) => (float[n, 3] y) { y = MatMul(x, weight) }")
    parts = np.float32([0.5, -2]), np.array(indices)
    values, at = map(numpy_helper.from_array, parts, ("weight", ""))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 3]))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_becomes_a_weight(indices, tmp_path):
    model = assert_round_trip(with_sparse_weight(indices), [{"x": normal(4, 2)}], tmp_path)
    assert model.params["weight"].tolist() == [[0, 0.5, 0], [0, 0, -2]]


def test_a_sparse_index_out_of_range_is_refused(tmp_path):
    with pytest.raises(EshkolError, match="weight has an index out of range"):
        port(with_sparse_weight([1, 6]), tmp_path)


def test_gradient_differentiates_a_part_of_its_graph(tmp_path):
    original = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17, "ai.onnx.preview.training": 1]>
        g (float[n] a, float[n] b, float[n] at) => (float[n] da, float[n] db) {
            c = Mul(a, b)  d = Sin(c)  e = Mul(d, a)
            da, db = ai.onnx.preview.training.Gradient <xs = ["a", "b"], y = "e"> (at, b) }""")
    a, b = normal(4), normal(4, seed=1)
    feed = {"a": a * 0, "b": b, "at": a}
    expected = [np.sin(a * b) + a * b * np.cos(a * b), a * a * np.cos(a * b)]
    assert_allclose(backend.run_model(original, feed), expected, 1e-5)
    exported = export(port(original, tmp_path), tmp_path)
    assert_allclose(list(run_onnxruntime(exported, feed).values()), expected, 1e-5)


def test_a_spelled_out_atan2_is_zero_at_the_origin_and_unchanged_elsewhere(tmp_path):
    text = """(float[n] y, float[n] x) => (float[n] angle) { r = Div(y, x)  a = Atan(r)
        up = Add(a, pi)  down = Sub(a, pi)  above = Greater(y, zero)  left = Less(x, zero)
        turned = Where(above, up, down)  angle = Where(left, turned, a) }"""
    original = parse(text, pi=np.float32(np.pi), zero=np.float32(0))
    feed = {"y": np.float32([0, 0, 0, 2, -1, 3]), "x": np.float32([0, 1, -1, 0, -2, -1])}
    expected = run_onnxruntime(original, feed)["angle"]
    assert_allclose(port(original, tmp_path)(feed)["angle"], [0, *expected[1:]], 1e-6)


@pytest.mark.parametrize(
    ("kind", "node", "entries"),
    [
        ("string", 'DictVectorizer <string_vocabulary = ["a", "c", "b"]>', {"b": 2.5, "z": 1.0}),
        ("int64", "DictVectorizer <int64_vocabulary = [7, 3]>", {3: 1.5, 7: -1.0}),
        ("int64", "CastMap", {5: 1.5, 2: -1.0}),
        ("int64", 'CastMap <map_form = "SPARSE", max_map = 4>', {5: 1.5, 2: -1.0}),
    ],
)
def test_a_map_is_taken_as_a_dict_or_as_keys_and_values(kind, node, entries, tmp_path):
    original = parse(f"(map({kind}, float) x) => (float[1, ?] y) {{ y = ai.onnx.ml.{node} (x) }}")
    original.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    expected, model = run_onnxruntime(original, {"x": entries})["y"], port(original, tmp_path)
    parts = {"x.keys": np.array([*entries]), "x.values": np.float32([*entries.values()])}
    assert_allclose(backend.run_model(original, [entries])[0], expected, strict=True)
    assert_allclose(run_onnxruntime(export(model, tmp_path), parts)["y"], expected, strict=True)
    assert verify(model, inputs=parts).verdict == "pass"
