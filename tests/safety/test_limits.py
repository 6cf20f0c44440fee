"""Small files that ask for too much. Low limits keep these quick."""

import gzip
import io
import json
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import eshkol_port
from eshkol_port import EshkolError, import_model, limits
from eshkol_port.data.records import read_text
from eshkol_port.files.arrays import read_safetensors
from eshkol_port.files.npz import read_npz
from eshkol_qllm import qlmw
from support.models import (
    assert_same_outputs,
    handwritten,
    normal,
    parse,
    port,
    run_onnxruntime,
)

FORWARD = "(define (forward p [x : (Tensor f32 [2])]) {})"
FEED = {"x": normal(2)}
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]


def exceeds(name):
    return pytest.raises(EshkolError, match=f"(?s)error.limit.*--limit {name}=N")


def model_with(body, folder):
    return handwritten(folder, body if "forward" in body else body + FORWARD.format("x"))


def macro(rules, use="(m)"):
    return f"(define-syntax m (syntax-rules () {rules})) {use}"


@pytest.mark.parametrize(
    "text",
    [
        macro("[(_) (m)]"),
        macro("[(_) (begin 1 (m))]"),
        macro("[(_ x) (m (x x))]", "(m 1)"),
        macro("[(_ x ...) (m x ... x ...)]", "(m 1)"),
        macro("[(_) 1] [(_ a b ...) (+ (m b ...) (m b ...))]", f"(m{' 1' * 40})"),
        macro("[(_ x) 'x] [(_ x a b ...) (m (x x) b ...)]", f"(m{' 1' * 40})"),
        "(define-macro (m) (fold (lambda (x _) (list '+ x x)) 1 (range 99))) (m)",
        "'(#0=(1 1) " + " ".join(f"#{n + 1}=(#{n}# #{n}#)" for n in range(40)) + ")",
    ],
    ids=range(8),
)
def test_source_that_expands_without_end_is_refused(text, evaluate):
    with limits(macros=5000), exceeds("macros"):
        evaluate(text)


def test_each_top_level_form_has_its_own_budget_for_macros(evaluate):
    with limits(macros=100):
        assert evaluate(macro("[(_ x) (+ x x)]", "(m 1) " * 200)) == 2


def test_deep_source_runs_once_the_limit_is_raised(evaluate):
    text = "(+ 1 " * 600 + "0" + ")" * 600
    with exceeds("nesting"):
        evaluate(text)
    frames = sys.getrecursionlimit()
    try:
        with limits(nesting=600):
            assert evaluate(text) == 600
    finally:
        sys.setrecursionlimit(frames)


@pytest.mark.parametrize(
    "body",
    [
        "(let loop () (loop))",
        "(let again () (guard (e [#t (again)]) (let loop () (loop))))",
        "(define-macro (m) (let loop () (loop))) (m)",
        "(define (f) (eval '(f))) (f)",
        '(let loop ([x "a"]) (loop (string-append x x)))',
        "(let loop ([x '(1)]) (loop (append x x)))",
        "(let loop ([x 3]) (loop (* x x)))",
        "(let loop ([x 3/2]) (loop (+ x (/ 1 x))))",
        "(expt 10 (expt 10 10))",
        "(make-vector 200000000 0)",
        "(weight w [2] :init (let loop () (loop)))",
        FORWARD.format("(let loop ([x x]) (loop (+ x 1)))"),
    ],
)
def test_a_model_whose_source_never_ends_is_refused(body, tmp_path):
    folder = model_with(body, tmp_path)
    with limits(steps=5000), exceeds("steps"):
        eshkol_port.load(folder)(FEED)


def test_a_program_may_take_any_number_of_steps(cli):
    Path("p.esk").write_text("(display (let loop ([n 0]) (if (< n 999) (loop (+ n 1)) n)))")
    assert cli("run p.esk --limit steps=10").out == "999"


@pytest.mark.parametrize(
    "body",
    [
        "(define z (zeros [100000 100000]))",
        "(weight w [100000 100000] :init 0)",
        FORWARD.format("(let loop ([x x]) (loop (concat [x x] 0)))"),
    ],
)
def test_a_model_that_makes_a_huge_tensor_is_refused(body, tmp_path):
    folder = model_with(body, tmp_path)
    with exceeds("tensor"):
        eshkol_port.load(folder)(FEED)


def test_a_tensor_that_is_stored_may_be_of_any_size(tmp_path):
    folder = handwritten(tmp_path, FORWARD.format("(* x (sum (abs p.w)))"), w=-np.ones(99, "f"))
    with limits(tensor=16):
        np.testing.assert_allclose(eshkol_port.load(folder)(FEED)["output"], 99 * FEED["x"], 1e-6)


def test_the_flag_raises_a_limit_for_one_command(cli):
    onnx.save(parse("(float[99] x) => (float[99] y) {a = Relu(x)  y = Neg(a)}"), "m.onnx")
    refused = cli("import m.onnx -o port --limit nodes=1")
    assert (refused.status, "the limit is 1 node" in refused.err) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx"]
    assert cli("import m.onnx -o port --limit tensor=395").status == 2
    assert cli("import m.onnx -o port --limit nodes=2 --limit tensor=4e2").status == 0
    assert "did you mean nodes" in cli("inspect port --limit node=1").err
    assert "a whole number" in cli("inspect port --limit nodes=1.5").err


def call(name, x="x", y="y", **attributes):
    return helper.make_node(name, [x], [y], domain="own", **attributes)


def with_functions(bodies, **attributes):
    """The model calls the last of the functions `f0`, `f1` and so on."""
    model = parse("(float[2] x) => (float[2] y) {y = Relu(x)}")
    model.graph.node[0].CopyFrom(call(f"f{len(bodies) - 1}", **attributes))
    model.opset_import.append(OPSETS[1])
    model.functions.extend(
        helper.make_function("own", f"f{n}", ["x"], ["y"], body, OPSETS, list(attributes))
        for n, body in enumerate(bodies)
    )
    return model


def doubling(levels, *first):
    calls = ([call(f"f{n}", y="t"), call(f"f{n}", x="t")] for n in range(levels))
    return with_functions([first or [helper.make_node("Sin", ["x"], ["y"])], *calls])


def passing_a_constant_down(levels):
    model = doubling(levels, helper.make_node("Constant", [], ["y"]))
    reference = onnx.AttributeProto(name="value", ref_attr_name="value", type="TENSOR")
    for function in model.functions:
        function.attribute.append("value")
        for node in function.node:
            node.attribute.append(reference)
    value = numpy_helper.from_array(np.zeros(20000, "f"))
    model.graph.node[0].attribute.append(helper.make_attribute("value", value))
    return model


def sparse(count):
    model = parse("(float[2] x) => (float[n, 2] y) {y = Add(x, w)}")
    parts = numpy_helper.from_array(normal(1), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [count, 2]))
    return model


def chain(op_type, first, count):
    names = [first, *(f"v{n}" for n in range(1, count)), "y"]
    pairs = zip(names, names[1:], strict=False)  # noqa: RUF007
    return " ".join(f"{b} = {op_type}({a}, {a})" for a, b in pairs)


def nested_loops(depth):
    text = f"y{depth} = Relu(x{depth})"
    for n in range(depth, 0, -1):
        body = f"b (int64 i{n}, bool c{n}, float[2] x{n}) => (bool c{n}, float[2] y{n}) {{{text}}}"
        text = f"y{n - 1} = Loop(n, , x{n - 1}) <body = {body}>"
    return parse(f"(float[2] x0, int64 n) => (float[2] y0) {{{text}}}")


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: doubling(40), "nodes"),
        (lambda: nested_loops(15), "nodes"),
        (lambda: with_functions([[]] + [[call(f"f{n}")] for n in range(2000)]), "nesting"),
        (lambda: passing_a_constant_down(14), "unpacked"),
        (lambda: sparse(10**8), "unpacked"),
        (lambda: parse("(float[1000000, 1000000] x) => (float[] y) {y = Relu(x)}"), "tensor"),
        (lambda: parse("() => (float[] y) {y = ConstantOfShape(s)}", s=[10**6] * 3), "tensor"),
        (lambda: parse("() => (int64[] y) {y = Range(a, b, a)}", a=1, b=10**12), "tensor"),
        (
            lambda: parse(f"(float[2] x) => (float[] y) {{{chain('Concat<axis=0>', 'x', 80)}}}"),
            "tensor",
        ),
    ],
)
def test_a_small_onnx_file_that_asks_for_too_much_is_refused(build, limit, tmp_path):
    onnx.save(build(), tmp_path / "m.onnx")
    with exceeds(limit):
        import_model(tmp_path / "m.onnx")


def test_a_function_that_calls_itself_is_refused(tmp_path):
    onnx.save(with_functions([[call("f1")], [call("f0")]]), tmp_path / "m.onnx")
    with pytest.raises(EshkolError, match="f1 calls itself"):
        import_model(tmp_path / "m.onnx")


def test_functions_within_the_limits_are_inlined(tmp_path):
    model = doubling(3)
    assert_same_outputs(port(model, tmp_path)(FEED), run_onnxruntime(model, FEED))


def test_tensors_that_share_their_external_data_are_counted_each(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(800))
    names = [f"w{n}" for n in range(200)]
    model = parse(f"() => (float[200] y) {{y = Sum({', '.join(names)})}}")
    for name in names:
        tensor = model.graph.initializer.add(name=name, dims=[200], data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="w.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with limits(unpacked=1000), exceeds("unpacked"):
        import_model(tmp_path / "m.onnx")


def test_sizes_that_are_too_long_to_fold_are_computed_when_the_model_runs(tmp_path):
    text = f"s = Shape(x)  t = Sub(s, one)  {chain('Mul', 't', 14)}"
    model = parse(f"(float[a, b] x) => (int64[2] y) {{{text}}}", one=1)
    ported, feed = port(model, tmp_path), {"x": normal(2, 1)}
    assert len(ported.source) < 20000
    assert_same_outputs(ported(feed), run_onnxruntime(model, feed))


def test_strings_that_are_too_long_to_fold_stay_out_of_the_source(tmp_path):
    text = f"() => (string[1] y) {{{chain('StringConcat', 't', 60)}}}"
    assert len(port(parse(text, 20, t=np.array(["ab"], object)), tmp_path).source) < 20000


def npy(shape, descr="<f4", data=b""):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("members", "method", "expected"),
    [
        ([npy((10**6, 10**6))], zipfile.ZIP_STORED, "does not fit its 0 bytes"),
        ([npy((2,), data=bytes(16))], zipfile.ZIP_STORED, "does not fit its 16 bytes"),
        ([npy((10**15, 0))], zipfile.ZIP_STORED, "but no bytes"),
        ([npy((10**15,), "<U0")], zipfile.ZIP_STORED, "has the dtype"),
        ([npy((1,), "|O", b"cos\nabort\n(tR.")], zipfile.ZIP_STORED, "never unpickled"),
        ([npy((10**6,), data=bytes(4 * 10**6))], zipfile.ZIP_DEFLATED, "would unpack to"),
        ([npy((0,))], zipfile.ZIP_BZIP2, "compressed as NumPy never does"),
        ([npy((0,))] * 2, zipfile.ZIP_STORED, "holds x twice"),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_npz_file_is_measured_before_it_is_read(members, method, expected, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive:
        for member in members:
            archive.writestr("x.npy", member)
    with limits(unpacked=10**6), pytest.raises(EshkolError, match=expected):
        read_npz(tmp_path / "a.npz")


def safetensors_file(folder, dtype, shape, data=b""):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    (path := folder / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


@pytest.mark.parametrize("shape", [[10**6, 10**6], [0, 2**62], [0] * 65])
def test_a_safetensors_file_is_measured_before_it_is_read(shape, tmp_path):
    with pytest.raises(EshkolError, match="damaged"):
        read_safetensors(safetensors_file(tmp_path, "F32", shape))


def test_any_byte_but_zero_is_true(tmp_path):
    found = read_safetensors(safetensors_file(tmp_path, "BOOL", [3], bytes([0, 1, 2])))["w"]
    assert found.view("u1").tolist() == [0, 1, 1]


def test_compressed_files_are_unpacked_only_so_far(tmp_path):
    header = struct.pack("<4s6I", qlmw.MAGIC, 3, *[2**15] * 5)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(header + bytes(2 * 10**6)))
    for read in (read_text, qlmw.read):
        with limits(unpacked=10**6), exceeds("unpacked"):
            read(path)


def test_the_dumps_of_a_manifest_are_counted_each(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(800))
    entry = {"file": "w.bin", "dtype": "float32", "shape": [200]}
    tensors = {f"w{n}": entry for n in range(200)}
    (tmp_path / "m.json").write_text(json.dumps({"tensors": tensors}))
    with limits(unpacked=1000), exceeds("unpacked"):
        import_model(tmp_path / "m.json")


def test_a_weight_whose_path_is_too_deep_is_refused(tmp_path):
    with exceeds("nesting"):
        eshkol_port.load(handwritten(tmp_path, FORWARD.format("x"), **{"a." * 999 + "w": 1.0}))
