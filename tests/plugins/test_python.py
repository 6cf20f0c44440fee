"""Python from Eshkol, and Eshkol from Python."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eshkol_port
import eshkol_python
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.syntax.writer import write
from eshkol_port import EshkolError, registry
from eshkol_port.model.port import Port
from eshkol_python.values import from_python, to_python

START = """(require eshkol/xla)
(import-python numpy :as np) (import-python math) (import-python builtins :as py)
(import-python itertools :only [count])
(define x (tensor [1.0 2.0])) (define counter (count 1))
"""
HELPER = """
import pathlib
pathlib.Path("imported").touch()
def twice(x): return 2 * x
def forgiving(f):
    try: return f()
    except Exception: return 1.0
"""
PROGRAM = """(require eshkol/xla)
(define w (tensor [[1.0 2.0 3.0] [4.0 5.0 6.0]]))
(define (my-model x) (* (unsqueeze (tanh x) -1) (sum w 0)))
(export-to-python my-model :name "EshkolTransformer"
  :signature [(Tensor f32 [batch seq]) -> (Tensor f32 [batch seq vocab])])
(export-to-python my-model :name "wrong" :signature [(Tensor f32 [a b]) -> (Tensor f32 [a b a])])
(define (scale! by) (set! w (* w by)))
(export-to-python scale! :name "scale")
(define (look-up ids) (gather w ids))
(export-to-python look-up :signature [(Tensor i64 [n]) -> (Tensor f32 [n 3])])
(define (wide x) (+ x 1e-12))
(export-to-python wide :signature [(Tensor f64 [n]) -> (Tensor f64 [n])])
(define (both p x :shift-by [by 0]) (values (+ (* p.gain x) by) (record :count (length p.names))))
(export-to-python both)
(import-python numpy :as np)
(define (through-numpy x) (sum (np.sin x)))
(export-to-python through-numpy)
(define (main) (error "main ran"))
"""
X = np.float32([[0.1, -0.4], [0.7, 0.2]])


@pytest.fixture
def run():
    with jax.enable_x64(True):
        yield lambda text: Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(
            START + text
        )


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """A module that leaves a file behind when it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("helper.py").write_text(HELPER)
    yield
    sys.modules.pop("helper", None)


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.esk").write_text(PROGRAM)
    return eshkol_python.load(tmp_path / "program.esk")


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("(dtype (np.array (tensor->list x) :dtype np.float32))", "f32"),
        ("(tensor (np.ndarray.tolist x))", "#(1.0 2.0)"),
        ('((python-attribute x "tolist"))', "(1.0 2.0)"),
        ("(dtype (np.zeros 2 :dtype bf16))", "bf16"),
        ("(np.sum (eye 2) :axis (vector 0 1))", "2.0"),
        ("(math.isclose 1 11/10 :rel-tol 0.2)", "#t"),
        ("(math.factorial 25)", "15511210043330985984000000"),
        ('(import-python os.path) (os.path.basename "a/b")', '"b"'),
        ("(import-python xml :only (dom)) dom.__name__", '"xml.dom"'),
        (
            "(import-python json) (json.dumps (record :a ['b #\\c (void)]))",
            '"{\\"a\\": [\\"b\\", \\"c\\", null]}"',
        ),
        ('(import-python json) (let ([r (json.loads "{\\"a\\": [1]}")]) r.a.0)', "1"),
        ("(let ([t (make-hash-table)]) (hash-set! t 1 'a) (py.repr t))", "\"{1: 'a'}\""),
        ('(hash-ref (python->eshkol (py.dict [[1 "a"]])) 1)', '"a"'),
        (
            "(let ([s (np.linalg.svd (eye 2))]) [s s.S s.1])",
            "(#<python SVDResult> #(1.0 1.0) #(1.0 1.0))",
        ),
        ("(python->eshkol (py.zip (py.range 2) (np.array ['a 'b])))", '((0 "a") (1 "b"))'),
        ("(python-item (eye 2) 1 (py.slice 1 2))", "#(1.0)"),
        ("(let ([d (py.dict [[1 2]])]) (python-set-item! d 3 x) (python-item d 3))", "#(1.0 2.0)"),
        ("(let ([o (py.Exception)]) (python-set-attribute! o 'a-b 1) o.a_b)", "1"),
        ("(py.sorted [3 1 2] :key (lambda (v) (- v)))", "(3 2 1)"),
        ("(map math.sqrt [4 9])", "(2.0 3.0)"),
        ("(call/cc (lambda (k) (py.sorted [1 2] :key (lambda (v) (k 7)))))", "7"),
        ("[(eq? car (py.next (py.iter [car]))) (eq? np.sin np.sin)]", "(#t #t)"),
        ("(map python-object? [np x])", "(#t #f)"),
        ("(np.copyto x 0) x", "#(1.0 2.0)"),
        (
            "(import-python io) (define f (io.StringIO))"
            "[(python-with f (lambda (g) g.closed)) f.closed]",
            "(#f #t)",
        ),
        (
            '(guard (e [#t (error-object-message e)]) (py.int "a"))',
            "\"py.int raised ValueError: invalid literal for int() with base 10: 'a'\"",
        ),
        ("(import-python jax) ((jax.grad (lambda (y) (* y y))) 3.0)", "6.0"),
    ],
)
def test_values_cross_both_ways(text, written, run):
    assert write(run(text)) == written


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda parts: st.lists(parts) | st.dictionaries(st.text(), parts),
    max_leaves=8,
)


@settings(max_examples=50)
@given(plain)
def test_plain_data_comes_back_as_it_went(data):
    assert repr(to_python(from_python(data))) == repr(data)


@pytest.mark.parametrize(
    ("text", "message", "place"),
    [
        ("(+ 1 (math.sqrt -1))", "math.sqrt raised ValueError", "(math.sqrt -1)"),
        ("(py.sorted [1 2] :key (lambda (v) (car v)))", "car needs a pair", "(car v)"),
        ("(py.sorted [1 2] :key (lambda (v) (record)))", "TypeError", "(py.sorted [1 2]"),
        ("(tensor (np.tolist x))", "write (np.ndarray.tolist x", "np.tolist"),
        ("np.linalg.nrm", "did you mean norm", "np.linalg.nrm"),
        ("(import-python absent.part)", "Python has no module absent", "(import-python"),
        ("(import-python math :only [sqr])", "did you mean sqrt", "(import-python"),
        ('(import-python "numpy" :as np)', ":as name or :only", "(import-python"),
        ("(np.sum x :axis)", "exactly one value for :axis", "(np.sum"),
        ("(np 1)", "cannot be called", "(np 1)"),
        ("(py.id (current-output-port))", "no counterpart", "(py.id"),
        ("(python-set-item! [1] 0 2)", "only a copy", "(python-set-item!"),
        ("(python->eshkol (np.ma.masked-less x 2))", "no mask", "(python->eshkol"),
        ('(export-to-python car :name "a b")', "no name for Python", '"a b"'),
        ("(export-to-python car :signature [Int Int])", "[type … -> type]", "[Int Int]"),
        ("(export-to-python car :signature [Tensr -> Int])", "no type Tensr", "Tensr"),
        ("(export-to-python x)", "needs a procedure", "(export-to-python"),
    ],
)
def test_an_error_says_what_and_where(text, message, place, run):
    with pytest.raises(EshkolError) as caught:
        run(text)
    assert message in str(caught.value)
    assert caught.value.span.text.startswith(place)


@pytest.mark.parametrize(
    "step", ["(py.next counter)", "(let ([n (advance)]) n)", "(for/fold ([a 0]) ([_ 1]) (advance))"]
)
def test_jit_calls_python_each_time(step, run):
    text = f"(define advance counter.__next__) (define f (jit (lambda (x) (* x {step}))))"
    assert write(run(text + "[(f x) (f x) (f x)]")) == "(#(1.0 2.0) #(2.0 4.0) #(3.0 6.0))"


def test_jit_reads_an_attribute_each_time(run):
    text = """(import-python types) (define o (types.SimpleNamespace :n 1))
    (define f (jit (lambda (x) (* x o.n)))) (f x) (python-set-attribute! o 'n 3) (f x)"""
    assert write(run(text)) == "#(3.0 6.0)"


@pytest.mark.parametrize(
    "text",
    [
        "(gradient (lambda (x) (sum (np.sin x))) x)",
        "((jit (lambda (x) (gradient (lambda (x) (sum (np.sin x))) x))) x)",
        "(gradient (lambda (x) (np.sum (record :a (tensor->list x)))) x)",
        "(derivative (lambda (y) (math.sin y)) 1.0)",
        "(jacobian (lambda (x) (np.sin x)) x)",
        "(derivative (lambda (y) (helper.forgiving (lambda () y))) 1.0)",
        "(require eshkol/reverse-mode) (reverse-mode (lambda (x) (sum (np.sin x))) x)",
    ],
)
def test_a_gradient_is_never_dropped(text, run, helper):
    with pytest.raises(EshkolError, match="gradient would be lost"):
        run("(import-python helper)" + text)


@pytest.mark.parametrize(
    ("text", "slope"),
    [
        ("(gradient (lambda (x) (sum (* x (np.sin (stop-gradient x))))) x)", np.sin([1, 2])),
        ("(gradient (lambda (x) (* (sum x) (py.next counter))) x)", [1, 1]),
        (
            """(define (f x) (np.sin x)) (xla/defvjp f (lambda (x g) [(* g (np.cos x))]))
            (gradient (lambda (x) (sum (f x))) x)""",
            np.cos([1, 2]),
        ),
    ],
)
def test_python_may_have_what_has_no_gradient(text, slope, run):
    np.testing.assert_allclose(run(text).array, slope, rtol=1e-6)


@pytest.mark.parametrize("form", ["((vmap f) x)", '(export-onnx f "f.onnx" x)'])
@pytest.mark.parametrize("body", ["(np.sin x)", "(+ x (np.random.rand))"])
def test_what_must_be_traced_refuses_python(form, body, run, helper):
    with pytest.raises(EshkolError, match=r"Python's np.* has an effect outside"):
        run(f"(define (f x) {body}) {form}")
    assert not Path("f.onnx").exists()


def model_folder(source):
    Path("m").mkdir()
    eshkol_port.Model(Port({"model.esk": "(define (forward p x) x)"}, {})).save("m", force=True)
    forward = "(define (forward p [x : (Tensor f32 [n 2])]) (helper.twice x))"
    Path("m/model.esk").write_text(f"(require eshkol/xla) {source} {forward}")
    np.savez("in.npz", x=X)


@pytest.mark.parametrize(
    "source",
    [
        "(import-python helper)",
        "(eval '(import-python helper))",
        "(require eshkol/python :as p) (p/import-python helper)",
        "(define-macro (m) '(import-python helper)) (m)",
        "(python-attribute car '__class__)",
        "(export-to-python car)",
    ],
)
def test_a_model_has_no_python_unless_allowed(source, cli, helper):
    model_folder(source)
    assert cli("run m --inputs in.npz").status == 2
    with pytest.raises(EshkolError, match="--allow python"):
        eshkol_port.load("m", allow=["files", "c"])
    with pytest.raises(EshkolError, match="not a program"):
        eshkol_python.load("m/model.esk")
    assert not Path("imported").exists()


def test_a_model_that_is_allowed_runs_but_is_not_exported(cli, helper):
    model_folder("(import-python helper)")
    assert cli("check m --allow python").status == 0
    assert not Path("imported").exists()
    assert cli("run m --inputs in.npz -o out.npz --allow python").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["output"], 2 * X)
    outcome = cli("export m -o m.onnx --allow python")
    assert (outcome.status, "helper.twice" in outcome.err) == (2, True)


def test_check_imports_and_calls_nothing(cli, helper):
    uses = """(import-python helper :only [twice]) (import-python pathlib)
    (define file (pathlib.Path "imported")) (file.touch) (define (f [n : Int]) (twice n)) (f 1)"""
    Path("p.esk").write_text(PROGRAM.replace("(define (main)", "(define (unused)") + uses)
    findings = json.loads(cli("check p.esk --json").out)
    assert findings["errors"] == []
    assert any("import of helper" in each["message"] for each in findings["unchecked"])
    assert not Path("imported").exists()


def test_an_export_runs_and_transforms(program):
    model, sums = program.EshkolTransformer, np.float32([5, 7, 9])
    for call in model, jax.jit(model), lambda x: model(x.tolist()), lambda x: model(jnp.array(x)):
        np.testing.assert_allclose(call(X), np.tanh(X)[..., None] * sums, rtol=1e-6)
    assert (type(model(X)), model(np.float64(X)).dtype) == (np.ndarray, np.float32)
    slope = jax.grad(lambda x: model(x).sum())
    for call in slope, jax.jit(slope), lambda x: jax.vmap(slope)(x[None])[0]:
        np.testing.assert_allclose(call(X), 21 / np.cosh(X) ** 2, rtol=1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("EshkolTransformer", [X[0]], r"argument 1 must be f32 \[batch seq\]"),
        ("EshkolTransformer", [X, X], "takes 1 argument, got 2"),
        ("EshkolTransformer", [{"x": X}], "must be a tensor, got a record"),
        ("wrong", [X], "wrong's result"),
        ("look_up", [X[0]], "must be i64, got f32"),
    ],
)
def test_an_export_holds_calls_to_its_signature(name, arguments, message, transform, program):
    with pytest.raises(EshkolError, match=message) as caught:
        transform(getattr(program, name))(*arguments)
    assert "Tensor" in caught.value.span.text


def test_an_export_takes_and_gives_structures(program):
    y, rest = program.both({"gain": 2, "names": ["a", "b"]}, X, shift_by=1)
    np.testing.assert_allclose(y, 2 * X + 1, rtol=1e-6)
    assert rest == {"count": 2}
    slopes = jax.grad(lambda p: program.both(p | {"names": []}, X)[0].sum())({"gain": 2.0})
    np.testing.assert_allclose(slopes["gain"], X.sum(), rtol=1e-6)


def test_an_export_sees_the_state_of_its_program(program):
    before = program.EshkolTransformer(X)
    program.scale(2)
    for attempt in jax.jit(program.scale), lambda by: jax.jit(lambda: program.scale(by))():
        with pytest.raises(EshkolError, match="changes something made outside"):
            attempt(3.0)
    np.testing.assert_allclose(program.EshkolTransformer(X), 2 * before)


def test_an_export_is_never_silently_wrong_under_jax(program):
    with pytest.raises(EshkolError, match="out-of-range"):
        program.look_up([5])
    assert np.isnan(jax.jit(program.look_up)(np.array([5]))).all()
    assert program.wide([1.0])[0] == 1 + 1e-12
    with jax.enable_x64(False), pytest.raises(EshkolError, match="needs 64 bits"):
        jax.jit(program.wide)(X[0])
    np.testing.assert_allclose(program.through_numpy(X), np.sin(X).sum(), rtol=1e-6)
    for transform in jax.jit, jax.grad:
        with pytest.raises(EshkolError, match=r"Python's np\.sin"):
            transform(program.through_numpy)(X)


def test_a_missing_or_repeated_export_is_named(program, tmp_path):
    with pytest.raises(AttributeError, match="did you mean look_up"):
        _ = program.lookup
    (tmp_path / "twice.esk").write_text("(export-to-python car) (export-to-python car)")
    with pytest.raises(EshkolError, match="car is exported twice"):
        eshkol_python.load(tmp_path / "twice.esk")
