"""A module with some points and rules to differentiate."""

from pathlib import Path

import jax
import pytest

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.library import random as generator
from eshkol_port import registry

ROOT = Path(__file__).parents[3]
START = """
(require eshkol/xla eshkol/effects eshkol/layers eshkol/losses eshkol/containers eshkol/signal)
(define v (tensor [0.3 -0.7 1.1] :dtype f64))
(define m (tensor [[0.5 -0.2 0.1] [0.4 0.9 -0.3] [-0.6 0.2 0.8]] :dtype f64))
(define (wave x) (sum (sin x)))
(define doubled (custom-vjp sin (lambda (x g) [(* 2 g (cos x))])))
(define tripled (custom-jvp sin (lambda (x t) (* 3 t (cos x)))))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each text goes on in one module."""
    monkeypatch.chdir(tmp_path)
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    source = Source(str(ROOT / "examples" / "test.esk"), START)
    with jax.enable_x64(True), generator.generating():
        module = interpreter.load(source)
        yield lambda text: interpreter.run(Source(source.name, text), module)
