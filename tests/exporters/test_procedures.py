"""Procedures written by hand export to ONNX, and ONNX files come back as procedures."""

import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.transforms import trees
from eshkol_port import registry

pytestmark = pytest.mark.usefixtures("quickly_compiled")

EXAMPLES = Path(__file__).parents[2] / "examples"
WEIGHTS = "(define w (randn [4 4])) (define table (randn [9 4])) (define kernel (randn [2 3 3 3]))"


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    with jax.enable_x64(True):
        yield lambda text: interpreter.evaluate(f"(require eshkol/xla) {text}")


def session(path="f.onnx"):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def assert_runs_alike(procedure, x, *before):
    wanted = trees.leaves(machine.call(procedure, *before, Tensor(x)), lambda y: type(y) is Tensor)
    for ours, theirs in zip(wanted, session().run(None, {"x": x}), strict=True):
        assert_allclose(theirs, ours.array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("variable", "body", "shape"),
    [
        ("x", "(softplus (elu x))", "n 4"),
        ("x", "(log-softmax (variance x -1 :keepdim #t) 0)", "n m 4"),
        ("x", "(cumsum (slice (pad x 1) [1 #f] :axis 1) 1)", "n m 4"),
        ("x", "(take-along x (argmax x -1 :keepdim #t))", "n 4"),
        ("x", "(tril (matmul x (transpose (concat [x x] 1))))", "n m 4"),
        ("x", "(gradient (lambda (x) (sum (tanh (matmul x w)))) x)", "n 4"),
        ("x", "(avg-pool (max-pool x 3 :stride 2 :padding 1) 2)", "n 3 7 7"),
        ("x", "(conv x kernel :stride 2 :padding 1)", "n 3 6 6"),
        ("kernel", "(conv x kernel :stride 2 :padding 1)", "n 3 6 6"),
        ("table", "(+ x (slice table [0 (shape x 1)]))", "n m 4"),
        ("table", "(gather table (cast (abs x) i64))", "n m"),
        ("w", "((vmap (lambda (row) (matmul row w))) x)", "n 4"),
    ],
)
def test_a_gradient_exports_with_its_sizes_free(variable, body, shape, program, rng):
    slopes = program(
        f"""{WEIGHTS}
            (define (f [x : (Tensor f32 [{shape}])])
              (gradient (lambda ({variable}) (sum (sin {body}))) {variable}))
            (export-onnx f "f.onnx") f"""
    )
    sizes = [{"n": 3, "m": 5}.get(size) or int(size) for size in shape.split()]
    assert_runs_alike(slopes, rng.normal(size=sizes).astype("float32"))


@pytest.mark.parametrize(
    "function",
    ["block", "(lambda (p x) (gradient (lambda (p) (mean (sin (block p x)))) p))"],
    ids=["block", "gradient"],
)
def test_a_transformer_block_exports_with_named_weights_and_free_sizes(function, program, rng):
    shutil.copy(EXAMPLES / "transformer.esk", ".")
    f, p = program(
        f"""(require transformer) (define p (new-block 8 12 2))
            (export-onnx {function} "f.onnx" p (zeros [2 3 8])) [(jit {function}) p]"""
    )
    assert [isinstance(size, str) for size in session().get_inputs()[0].shape] == [
        True,
        True,
        False,
    ]
    assert "p.attention.query.weight" in {w.name for w in onnx.load("f.onnx").graph.initializer}
    for sizes in [(1, 1, 8), (4, 7, 8)]:
        assert_runs_alike(f, rng.normal(size=sizes).astype("float32"), p)


def test_a_size_that_the_code_fixes_is_not_declared_free(program):
    program('(export-onnx (lambda (x) (reshape x [(shape x 0) 2 2])) "f.onnx" (ones 3 4))')
    assert session().get_inputs()[0].shape == ["x_0", 4]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("(lambda (x) (display x) x)", "display has an effect"),
        ("(gradient (lambda (x) (sum ((custom-vjp sin (lambda (x g) [g])) x))))", "custom rule"),
        ("(lambda (x) (svd (stack [x x])))", "no counterpart"),
    ],
)
def test_what_cannot_export_is_refused_and_writes_nothing(function, message, program):
    with pytest.raises(EshkolError, match=message):
        program(f'(export-onnx {function} "f.onnx" (ones 2))')
    assert not list(Path().iterdir())


def test_an_imported_model_runs_trains_and_is_written_again(tiny, program):
    feed = {"input_ids": np.array([[3, 1, 4]]), "attention_mask": np.array([[1, 1, 0]])}
    before, after = program(
        """(define model (import-onnx "tiny.onnx"))
           (define ids (tensor [[3 1 4]] :dtype i64))
           (define mask (tensor [[1 1 0]] :dtype i64))
           (define (loss p) (sum (square ((set-params model p) ids mask))))
           (define start (get-params model))
           (define tuned (set-params model (tree-map (lambda (w g) (- w (* 1e-3 g)))
                                                     start ((jit (gradient loss)) start))))
           (export-onnx tuned "f.onnx")
           (save-model tuned "tuned")
           [(model ids mask) ((load-model "tuned") ids mask)]"""
    )
    assert_allclose(before.array, session("tiny.onnx").run(None, feed)[0], atol=1e-5)
    assert_allclose(after.array, session().run(None, feed)[0], atol=1e-5)
    assert np.square(after.array).sum() < np.square(before.array).sum()


def test_the_gradient_with_respect_to_token_ids_is_refused(tiny, program):
    with pytest.raises(EshkolError, match="embedding"):
        program(
            """(define model (import-onnx "tiny.onnx")) (define ids (tensor [[1]] :dtype i64))
               (gradient (lambda (x) (sum (model x ids))) ids)"""
        )


@pytest.mark.parametrize("name", ["import-onnx", "export-onnx", "load-model", "save-onnx"])
def test_a_models_source_cannot_reach_files_through_them(name, tiny):
    with (tiny / "model.esk").open("a") as source:
        source.write(name)
    with pytest.raises(EshkolError, match="may not use"):
        eshkol_port.load(tiny)
