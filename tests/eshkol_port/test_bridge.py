"""Procedures that a plugin writes in Python."""

import subprocess
import sys

import jax
import pytest
from numpy.testing import assert_allclose

from eshkol_port.plugin import Callback, EshkolError, ensure, needing, procedure
from support.hosted import runner


@procedure("repeat")
def repeat(f: Callback, x: jax.Array, *, times: int = 2):
    ensure(x > 0, "out-of-range", "repeat needs a start above 0")
    step = f.traced(x)
    return jax.lax.fori_loop(0, times, lambda _, y: step(y), x)


@procedure("same", on_tensors=False)
def same(value):
    return jax.tree.map(lambda leaf: leaf, value)


def run(text):
    return runner("eshkol/effects")(f"(define x (tensor [1 2])) {text}", repeat=repeat, same=same)


CUBED = "(lambda (w) (sum (repeat (lambda (y) (* w y)) x :times 3)))"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"((jit {CUBED}) (tensor 2))", 24),
        (f"(gradient {CUBED} (tensor 2))", 36),
        (f"(derivative {CUBED} 2.0)", 36),
        (f"((vmap {CUBED}) x)", [3, 24]),
        (f"((reverse-mode {CUBED}) (tensor 2))", 36),
    ],
)
def test_what_a_callback_reads_is_transformed_with_it(text, expected):
    assert_allclose(run(text), expected)


def test_data_come_back_as_they_went():
    value = "(P :b '(1/2 x \"y\") :a [#t (vector 'z)])"
    assert run(f"(define-type P (Record [b : Any] [a : Any])) (equal? {value} (same {value}))")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(repeat 1 x)", "needs a procedure as its f"),
        ("(repeat sin x :times 1.5)", "needs an exact integer as its times"),
        ("((jit repeat) sin (- x))", "above 0"),
        ("(repeat (lambda (y) (gather y (cast (* 9 y) i64))) x)", "out of range"),
        ("(repeat (lambda (y) (+ y (randn [2]))) x)", "given to repeat"),
        ('(export-onnx (lambda (y) (repeat sin y)) "unwritten.onnx" x)', "repeat stands in"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(EshkolError, match=message):
        run(text)


def test_a_missing_package_names_the_command():
    with pytest.raises(EshkolError) as caught, needing("mine[extra]"):
        import absent_package.part  # noqa: F401
    assert "absent_package" in caught.value.message
    assert caught.value.hint == 'run pip install "mine[extra]"'
    with pytest.raises(EshkolError, match=r"cannot load: .*absent_name"), needing("mine[extra]"):
        from math import absent_name  # noqa: F401


@pytest.mark.full
def test_the_extras_are_not_imported_until_they_are_used(cli, tiny):
    script = """
import sys
from eshkol_port.cli import main
heavy = "blackjax", "diffrax", "numpyro"
main(["--help"]), main(["import", "tiny.onnx", "-o", "port"])
ours = ("eshkol_ode.", "eshkol_probability.", "eshkol_soft.", "eshkol_symbolic.")
assert not [name for name in sys.modules if name.startswith((*heavy, *ours))]
sys.modules.update(dict.fromkeys([*heavy, "sympy"]))
for module, form in [
    ("ode", "(ode-solve * 1.0 [0 1])"), ("probability", "(beta 1 1)"), ("symbolic", "(simplify 1)")
]:
    open("program.esk", "w").write(f"(require eshkol/{module}) {form}")
    assert main(["run", "program.esk"]) == 2
"""
    told = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    for extra in "ode", "probability", "symbolic":
        assert f'pip install "eshkol-port[{extra}]"' in told.stderr
