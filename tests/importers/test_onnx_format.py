"""The rules of ONNX's file format: tensors, external data, opsets, functions and names."""

import hashlib
import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import eshkol_port
from eshkol_port import EshkolError
from support.models import assert_same_outputs, edit, normal, parse, port, run_onnxruntime

TYPES = "(float[2] x) => (float[2] y)"
X = np.float32([1, -2])
DATA = np.float32([7, 8, 9]).tobytes()


@pytest.fixture
def imported(tmp_path):
    def load(model, name="m.onnx"):
        (tmp_path / "w.bin").write_bytes(DATA)
        (tmp_path / name).write_bytes(model.SerializeToString())
        return eshkol_port.import_model(tmp_path / name)

    return load


def adding(**fields):
    model = parse(f"{TYPES} {{c = Cast<to = 1>(w)  y = Add(x, c)}}", 21)
    model.graph.initializer.add(**{"name": "w", "dims": [2], "data_type": 1, **fields})
    return model


def external(**place):
    entries = [{"key": key, "value": value} for key, value in place.items()]
    return adding(data_location=TensorProto.EXTERNAL, external_data=entries)


def sparse(values, indices):
    model = parse(f"{TYPES} {{y = Add(x, w)}}")
    parts = from_array(np.float32(values), "w"), from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    return model


def calling(body, *functions, opset=17):
    own = "".join(f'<domain: "own", opset_import: ["": {opset}]> {each}' for each in functions)
    return with_opsets(parse(f"{TYPES} {{{body}}} {own}"), ("", 17), ("own", 1))


def with_opsets(model, *opsets, ir_version=10):
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*each) for each in opsets)
    model.ir_version = ir_version
    return model


def only_weights(model):
    for field in ("node", "input", "output"):
        model.graph.ClearField(field)
    return model


def one(node):
    return parse(f"{TYPES} {{y = {node}}}", 18)


def with_attribute(op_type, **fields):
    model = one(f"{op_type}(x)")
    model.graph.node[0].attribute.add(**fields)
    return model


SHADOWING = """(float[2] x, bool c) => (float[2] y) {n = Neg(x)  y = If(c) <
    then_branch = t () => (float[2] a) {a = Identity(n)  n = Abs(x)},
    else_branch = e () => (float[2] b) {b = Abs(x)}>}"""

REFUSED = {
    "w has no data": adding(),
    "w has int32_data, but": adding(int32_data=[1, 2]),
    "bytes of w do not match": adding(data_type=TensorProto.INT4, raw_data=b"12"),
    "does not fit in 16 bits": adding(data_type=TensorProto.FLOAT16, int32_data=[70000, 1]),
    "only a segment": adding(float_data=[1, 2], segment={"end": 2}),
    "unknown element type 99": adding(data_type=99),
    "an initializer has no name": adding(name="", float_data=[1, 2]),
    "has no location": external(offset="4"),
    "has the offset '0x4'": external(location="w.bin", offset="0x4"),
    "unknown key ofset": external(location="w.bin", ofset="4"),
    "w.bin does not have the checksum": external(location="w.bin", checksum="0" * 40),
    "has the length '-8'": only_weights(external(location="w.bin", length="-8")),
    "w has the element type COMPLEX64": only_weights(adding(data_type=14, raw_data=bytes(16))),
    "two values at one index": sparse([1, 2], [1, 1]),
    "integers as its indices": sparse([1], [0.0]),
    "a vector of values": sparse(1, 0),
    "names no opset": with_opsets(one("Softmax(x)")),
    "uses opset 1;": with_opsets(one("Add(x, x)"), ir_version=2),
    "IR version 99": with_opsets(one("Neg(x)"), ("", 17), ir_version=99),
    "of ai.onnx.ml": with_opsets(one("ai.onnx.ml.Binarizer(x)"), ("ai.onnx.ml", 2**40)),
    "F uses opset 99": calling("y = own.F(x)", "F (i) => (o) {o = Neg(i)}", opset=99),
    "nothing defines x in the function F": calling("y = own.F(x)", "F (i) => (o) {o = Neg(x)}"),
    "nothing defines the output z": calling("y = own.F(x)", "F (i) => (z) {o = Neg(i)}"),
    "more outputs than": calling("y, z = own.F(x)", "F (i) => (o) {o = Neg(i)}"),
    "two functions are named F": calling(
        "y = own.F(x)", "F (i) => (o) {o = Neg(i)}", "F (i) => (o) {o = Abs(i)}"
    ),
    "is in no function": one("Elu<alpha: float = @a>(x)"),
    "not of the type that it claims": with_attribute("Elu", name="alpha", type="FLOAT", i=3),
    "exactly one value": one("Constant<value_float = 1.0, value_int = 2>()"),
    "as its value_int": one("Constant<value_int = 1.5>()"),
    "as many outputs as its num_outputs": one("Split<num_outputs = 2>(x)"),
    "reads the outer value n": parse(SHADOWING),
}


@pytest.mark.parametrize("expected", REFUSED)
def test_a_broken_rule_is_named(expected, imported):
    with pytest.raises(EshkolError, match=expected):
        imported(REFUSED[expected])


@pytest.mark.parametrize(
    "model",
    [
        adding(raw_data=DATA[:8], float_data=[1, 2]),
        adding(data_type=TensorProto.INT4, int32_data=[0xF3]),
        external(location="./w.bin", offset="4", length="0"),
        external(location="w.bin", checksum=hashlib.sha1(DATA).hexdigest()),
        external(location="w.bin", prepacked_0="MatMul|0;4;0"),
    ],
)
def test_data_is_found_where_onnxruntime_finds_it(model, imported, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        ported = imported(model)
    assert_same_outputs(ported({"x": X}), run_onnxruntime(tmp_path / "m.onnx", {"x": X}))


@pytest.mark.parametrize(
    ("body", "function", "expected"),
    [
        ("z = own.F(x)  y = Add(z, x)", "F (i) => (i) {o = Neg(i)}", 2 * X),
        ("y, z = own.F(x)", "F (i) => (o, o) {o = Neg(i)}", -X),
        ("y = own.F(x)", "F (i) => (o) {o = Neg(t)  t = Abs(i)}", -abs(X)),
        ("y = own.F(x)", "F (i) => (o, b) {a, b = Split(i)  o = Concat<axis = 0>(b, a)}", X[::-1]),
    ],
)
def test_a_function_gives_what_its_body_says(body, function, expected, imported):
    assert_array_equal(imported(calling(body, function))({"x": X})["y"], expected)


def test_a_part_of_a_split_that_has_no_name_still_takes_its_share(imported):
    model = parse("(float[2] x) => (float[1] y) {y, z = Split(x)}")
    model.graph.node[0].output[1] = ""
    assert_array_equal(imported(model)({"x": X})["y"], X[:1])


def test_a_function_is_measured_by_either_name_of_the_default_domain(imported):
    model = calling("y = ai.onnx.F(x)", "F (i) => (o) {t = Neg(i)  u = Neg(t)  o = Neg(u)}")
    model.functions[0].domain = ""
    with eshkol_port.limits(nodes=2), pytest.raises(EshkolError, match="too many nodes"):
        imported(model)


def test_an_input_that_is_also_an_output_keeps_its_own_type(imported):
    model = parse("(float[n] x) => (float[n] y, float[3] x) {y = Neg(x)}")
    assert_same_outputs(imported(model)({"x": X}), {"y": -X, "x": X})


def test_a_file_of_weights_keeps_its_sparse_ones(imported):
    model = sparse([5], [1])
    model.graph.initializer.append(from_array(X, "v"))
    assert_array_equal(imported(only_weights(model)).params["w"], [0, 5])


def test_a_file_may_have_any_name(imported, tmp_path):
    model = imported(one("Neg(x)"), "m.ort")
    assert eshkol_port.verify(model).passed
    model.export(path := tmp_path / "\udcff.onnx")
    assert_array_equal(run_onnxruntime(path.read_bytes(), {"x": X})["y"], -X)


def test_the_onnx_library_finds_the_external_data_of_a_constant(tmp_path):
    model = parse(f"{TYPES} {{c = Constant<value = float[1] {{0}}>()  y = Add(x, c)}}")
    model.graph.node[0].attribute[0].t.CopyFrom(from_array(normal(2), "c"))
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", **options)
    ported = eshkol_port.import_model(tmp_path / "m.onnx")
    assert eshkol_port.verify(ported, reference="onnx-reference").passed


@pytest.mark.full
def test_a_fault_is_placed_in_a_model_that_takes_a_map(tmp_path):
    text = """(map(int64, float) m) => (float[1, 2] y) {
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2]>(m)  y = Tanh(v)}"""
    port(with_opsets(parse(text), ("", 17), ("ai.onnx.ml", 1)), tmp_path)
    edit(tmp_path / "port", "(tanh", "(sin")
    assert "diverges is that of sin" in str(eshkol_port.verify(eshkol_port.load(tmp_path / "port")))
