"""`reverse-mode` on models, judged by `gradient`."""

import numpy as np
import pytest

from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import trees
from support.gradients import assert_same

pytestmark = pytest.mark.usefixtures("quickly_compiled")

MODELS = {
    "mlp": """
        (define p [(make-linear 5 8) (make-linear 8 8) (make-linear 8 3)])
        (define data (randn [4 5]))
        (define (loss p)
          (cross-entropy (fold (lambda (x layer) (tanh (linear x layer))) data p)
                         (tensor [0 2 1 2] :dtype i64)))""",
    "block": """
        (require transformer)
        (define p (new-block 8 12 2))
        (define data (randn [2 3 8]))
        (define (loss p) (wave (block p data)))""",
    "onnx": """
        (define p (get-params model))
        (define (loss p)
          (wave ((set-params model p) (tensor [[3 1 4]] :dtype i64)
                                      (tensor [[1 1 0]] :dtype i64))))""",
}


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(name, marks=pytest.mark.full) for name in ("block", "onnx"))]
)
def test_a_model_has_the_gradient_of_jax_in_float64(name, run, request):
    if name == "onnx":
        request.getfixturevalue("tiny")
        run('(define model (import-onnx "tiny.onnx"))')
    with dtypes.widened():
        run(MODELS[name])
        run("(define q (tree-map (lambda (w) (if (tensor? w) (cast w f64) w)) p))")
        assert run("(why-interpreted (reverse-mode loss) q)") is False
        expected = run("((jit (gradient loss)) q)")
        for found in run("[(reverse-mode loss q) ((jit (reverse-mode loss)) q)]"):
            assert_same(found, expected)
    assert {x.array.dtype for x in trees.walk(expected) if x} == {np.dtype(float)}
