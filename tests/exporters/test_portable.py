"""`export --portable`: the folder, how it is called, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_export_portable.writers import WRITERS
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_tensor_files.codecs import decode_eskm, decode_eskt, encode_eskt
from support.models import edit, export, handwritten, normal, parse, port, run_onnxruntime
from support.public_dialect import run_portable

pytestmark = pytest.mark.usefixtures("quickly_compiled")

MLP = parse(
    """(float[batch,4] x) => (float[batch,3] y) {
        a = Gemm<transB=1>(x, "fc1.weight", "fc1.bias")
        b = Relu(a)
        y = Gemm<transB=1>(b, "fc2.weight", "fc2.bias")
    }""",
    **{"fc1.weight": normal(5, 4), "fc1.bias": normal(5)},
    **{"fc2.weight": normal(3, 5), "fc2.bias": normal(3)},
)
CONVNET = parse(
    """(float[batch,2,4,4] x) => (float[batch,3] y) {
        a = Conv<pads=[1,1,1,1]>(x, "conv1.weight", "conv1.bias")
        b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
        d = Flatten(c)
        e = Gemm(d, "fc.weight", "fc.bias")
        y = Softmax(e)
    }""",
    **{"conv1.weight": normal(3, 2, 3, 3), "conv1.bias": normal(3)},
    **{"fc.weight": normal(12, 3) / 9, "fc.bias": normal(3)},
)
FEED = {"x": normal(2, 4)}


def assert_matches(folder, original, feed=FEED):
    (expected,) = run_onnxruntime(original, feed).values()
    assert_allclose(run_portable(folder, feed)[0], expected, 1e-5, 1e-5)


@pytest.fixture
def mlp(tmp_path):
    return port(MLP, tmp_path)


@pytest.mark.parametrize(
    ("original", "shape", "include"),
    [
        pytest.param(MLP, (4,), "(require out.model)", id="mlp"),
        pytest.param(
            CONVNET, (2, 4, 4), '(load "out/model.esk")', id="cnn", marks=pytest.mark.full
        ),
    ],
)
def test_a_program_runs_the_export_at_two_batch_sizes(original, shape, include, cli, tmp_path):
    port(original, tmp_path)
    assert cli("export port --portable -o out").status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.esk", "weights.eskm"]
    inputs = {batch: normal(batch, *shape) for batch in (1, 3)}
    program = f'{include} (define p (load-weights "out/weights.eskm"))'
    for batch, x in inputs.items():
        Path(f"x{batch}").write_bytes(encode_eskt(x))
        program += f'(tensor-save "y{batch}" (forward p (tensor-load "x{batch}")))'
    Path("main.esk").write_text(program)
    assert cli("run main.esk").status == 0
    for batch, x in inputs.items():
        expected = run_onnxruntime(original, {"x": x})["y"].astype(float)
        assert_allclose(
            decode_eskt(Path(f"y{batch}").read_bytes()), expected, 1e-5, 1e-5, strict=True
        )


def test_a_convolutional_net_matches_and_has_a_named_binding_for_each_layer(tmp_path):
    port(CONVNET, tmp_path).export(tmp_path / "out", portable=True)
    for batch in 1, 3:
        assert_matches(tmp_path / "out", CONVNET, {"x": normal(batch, 2, 4, 4)})
    text = (tmp_path / "out" / "model.esk").read_text()
    assert ";;;   input   x  (batch 2 4 4)\n;;;   output  y  (batch 3)\n" in text
    words = " ".join(text.split())
    assert '(conv1 (relu (conv x (weight p "conv1.weight") (weight p "conv1.bias")' in words
    assert "(pooled (max-pool conv1 '(2 2) '(2 2) '((0 0) (0 0))))" in words
    assert "avg-pool" not in text


def test_what_the_dialect_lacks_is_listed_by_line(cli, tmp_path):
    source = """(define (forward p [x : (Tensor f32 [n 4])] [k : (Tensor u8 [n])])
        [(relu (gelu x))
         (cast (erf x) i64)
         (flip (nonzero x))
         (+ k k)
         (+ (cast k i64) p.huge)
         (if (> (item (sum x)) 0) (lgamma x) x)])"""
    handwritten(tmp_path, source, huge=np.array([2**53 + 1]))
    outcome = cli("export handwritten --portable -o deep/out")
    assert (outcome.status, outcome.out) == (2, "")
    listed = [line.partition("model.esk:")[2] for line in outcome.err.splitlines()[1:-1]]
    assert listed == [
        "3: gelu without :approximate #t, since it has only the form with tanh",
        "4: cast from f32 to i64",
        "4: erf",
        "5: nonzero",
        "6: + in u8, which wraps around",
        "7: an integer that float64 cannot hold",
        "8: if",
        "8: lgamma",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["handwritten"]


@pytest.mark.parametrize(
    ("parameter", "body", "lack"),
    [
        ("(Tensor str [n])", "x", "the input x: a tensor of str"),
        ("(List (Tensor f32 [n]))", "(ones 1)", "the input x: a list"),
        ("(Tensor f32 [n])", "(pad x [[1 1]] :mode 'edge)", "along a free size"),
        ("(Tensor f32 [n])", "(pad x [[-1 1]])", "may be negative"),
        ("(Tensor f32 [n])", "(slice x [5 0 -2])", "does not follow from"),
        ("(Tensor f32 [n 2])", "(attention x x x :sinks 0.5)", "attention with :sinks"),
    ],
)
def test_a_setting_is_refused_by_name(parameter, body, lack, tmp_path):
    source = f"(require eshkol/attention) (define (forward p [x : {parameter}]) {body})"
    with pytest.raises(EshkolError, match=lack):
        eshkol_port.load(handwritten(tmp_path, source)).export(tmp_path / "out", portable=True)


def test_odd_names_stay_text(tmp_path):
    names = 'a") (exit 7) ("\n~{(exit 7)}', "a\\", "ä|;", "ö|;"
    original = parse("(float[N,4] a, float[N,4] b, float[N,4] c) => (float[N,4] y) {y = Neg(a)}")
    graph = original.graph
    for value, name in zip(graph.input, ("x)\n(exit 7", "relu", "1"), strict=True):
        value.name = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "list\n(exit 7)"
    weights = {name: normal(3, 1, 4, seed=i) for i, name in enumerate(names)}
    graph.initializer.extend(parse("() => () {}", **weights).graph.initializer)
    graph.node[0].op_type = "Sum"
    graph.node[0].input[:] = *(value.name for value in graph.input), *names
    graph.node[0].output[0] = graph.output[0].name = "y\n(exit 7)"
    graph.output[0].type.tensor_type.ClearField("shape")
    port(original, tmp_path).export(tmp_path / "out", portable=True)
    feed = {value.name: normal(2, 4, seed=i) for i, value in enumerate(graph.input)}
    assert_matches(tmp_path / "out", original, feed)


def test_weights_whose_plain_names_collide_stay_apart(tmp_path):
    source = "(define (forward p [x : (Tensor f32 [n 4])]) (* (+ x p.ä) p.ö))"
    folder = handwritten(tmp_path, source, ä=normal(4), ö=normal(1), unread=normal(2))
    (model := eshkol_port.load(folder)).export(tmp_path / "out", portable=True)
    assert len(decode_eskm((tmp_path / "out" / "weights.eskm").read_bytes())) == 2
    assert_matches(tmp_path / "out", export(model, tmp_path))


def test_an_edit_goes_along(mlp, tmp_path):
    edit(tmp_path / "port", "relu", "tanh")
    eshkol_port.load(tmp_path / "port").export(tmp_path / "out", portable=True)
    edited = type(MLP).FromString(MLP.SerializeToString())
    edited.graph.node[1].op_type = "Tanh"
    assert_matches(tmp_path / "out", edited)


def test_training_goes_along(mlp, tmp_path):
    trained = eshkol_port.train(mlp, FEED | {"target": normal(2, 3)}, loss="mse", steps=2).model
    trained.export(tmp_path / "out", portable=True)
    assert_matches(tmp_path / "out", export(trained, tmp_path))
    with pytest.raises(AssertionError):
        assert_matches(tmp_path / "out", MLP)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('(load-weights "weights.eskm")', "cannot load weights from weights.eskm"),
        ("(forward '() (ones 2 4))", "there is no weight fc1.weight"),
        ("(forward p (ones 4 2))", "x must have the shape (4 4), got (4 2)"),
        ("(forward p (ones 4))", "x must have the shape (4 4), got (4)"),
    ],
)
def test_a_wrong_call_raises(call, message, mlp, cli):
    mlp.export("out", portable=True)
    prelude = '(load "out/model.esk") (define p (load-weights "out/weights.eskm"))'
    Path("main.esk").write_text(f"{prelude} {call}")
    assert message in cli("run main.esk").err


def test_sizes_that_must_agree_and_indices_are_checked(tmp_path):
    source = """(define (forward p [x : (Tensor f32 [n 3])] [k : (Tensor i64 [m])])
        (reshape (gather x k :axis 1) [n 2]))"""
    eshkol_port.load(handwritten(tmp_path, source)).export(tmp_path / "out", portable=True)
    x = normal(2, 3)
    assert (run_portable(tmp_path / "out", {"x": x, "k": [-3, 2]})[0] == x[:, [0, 2]]).all()
    with pytest.raises(EshkolError, match="must be equal"):
        run_portable(tmp_path / "out", {"x": x, "k": [0, 1, 2]})
    for index in -4, 3:
        with pytest.raises(IndexError):
            run_portable(tmp_path / "out", {"x": x, "k": [index, 0]})


@pytest.mark.parametrize(
    ("body", "message"),
    [("(slice x [2 #f])", "too small"), ("(squeeze x 0)", "must be equal")],
)
def test_a_size_that_the_model_cannot_take_raises(body, message, tmp_path):
    source = f"(define (forward p [x : (Tensor f32 [n 3])]) {body})"
    eshkol_port.load(handwritten(tmp_path, source)).export(tmp_path / "out", portable=True)
    with pytest.raises(EshkolError, match=message):
        run_portable(tmp_path / "out", {"x": normal(2, 3)})


def test_only_an_earlier_export_is_replaced_and_only_by_force(mlp, cli):
    mlp.export("out", portable=True)
    Path("out/main.esk").write_text("mine")
    Path("out/weights.eskm").write_text("old")
    assert "pass --force" in cli("export port --portable -o out").err
    assert Path("out/weights.eskm").read_text() == "old"
    assert cli("export port --portable -o out --force").status == 0
    assert Path("out/main.esk").read_text() == "mine"
    assert_matches(Path("out"), MLP)
    for other in "port", "model.onnx":
        outcome = cli("export port --portable --force -o", other)
        assert outcome.status == 2
        assert "is not a portable export" in outcome.err


@pytest.mark.parametrize("more", ["", "--verify"])
def test_an_opset_is_refused(more, mlp, cli):
    outcome = cli(f"export port --portable --opset 17 -o out {more}")
    assert outcome.status == 2
    assert "a portable export has no opset" in outcome.err
    assert not Path("out").exists()


def test_verify_lets_only_a_right_export_through(mlp, cli, monkeypatch):
    np.savez("x.npz", x=normal(3, 4))
    assert "Passed" in cli("export port --portable --verify --inputs x.npz -o out").out
    assert Path("out/model.esk").is_file()
    monkeypatch.setitem(WRITERS, ops.relu, lambda _, x: x)
    assert cli("export port --portable --verify --inputs x.npz -o wrong").status == 1
    assert not Path("wrong").exists()
