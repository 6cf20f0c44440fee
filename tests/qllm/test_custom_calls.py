"""Calls into C, judged by the geometry plugin, which computes the same in JAX."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import eshkol_port
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, registry
from support.models import handwritten, listing, needs_shared, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

CALLS = """
(require eshkol/xla eshkol/testing) (require eshkol/geometry :as g)
(xla/register-custom-call "c_distance" :library "libqllm_geometric.so"
  :function "hyperbolic_distance"
  :input-types [(Tensor f32 [b n d]) (Tensor f32 [b m d]) f32] :output-type (Tensor f32 [b n m]))
(xla/register-custom-call "poincare_exp_map" :library "libqllm_geometric.so")
(define x (* 0.2 (randn [3 2 4 5])))
(define y (* 0.2 (randn [2 3 5])))
"""
RULE = """
(xla/register-custom-call "c_slope" :library "libqllm_geometric.so"
  :function "hyperbolic_distance_backward"
  :input-types [(Tensor f32 [b n d]) (Tensor f32 [b m d]) f32 (Tensor f32 [b n m])])
(xla/defvjp c-distance (lambda (x y k g) [(c-slope x y k g) #f #f]))
"""


@pytest.fixture
def with_c(compile_c, cli, evaluate):
    shutil.copy(compile_c("geometric.c", shared=True), "libqllm_geometric.so")
    return lambda text: Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(CALLS + text)


@pytest.mark.parametrize(
    "call",
    [
        "(f x y -1)",
        "((jit f) x y -0.5)",
        "((jit (vmap (lambda (x) (f x y -1)))) x)",
        "(f (zeros 0 2 4 5) y -1)",
    ],
)
def test_a_call_maps_over_leading_axes_and_compiles(call, with_c):
    ours, theirs = with_c(f"(map (lambda (f) {call}) [c-distance g/hyperbolic-distance])")
    np.testing.assert_allclose(ours.array, theirs.array, rtol=1e-5, strict=True)


def test_a_call_without_types_gives_the_like_of_its_first_argument(with_c):
    ours, theirs, reason = with_c(
        """[((vmap (lambda (x) (poincare-exp-map x x -1))) x) (g/poincare-exp-map x x -1)
            (why-interpreted poincare-exp-map x x -1)]"""
    )
    np.testing.assert_allclose(ours.array, theirs.array, atol=1e-6, strict=True)
    assert reason is False


@pytest.mark.parametrize("way", ["gradient", "reverse-mode"])
def test_a_backward_function_in_c_is_checked_against_eshkol(way, with_c):
    slope = f"(jit (vmap ({way} (lambda (x) (sum (sin (f x y -1)))))))"
    ours, theirs = with_c(
        f"""(require eshkol/reverse-mode) {RULE}
            (map (lambda (f) ({slope} x)) [c-distance g/hyperbolic-distance])"""
    )
    np.testing.assert_allclose(ours.array, theirs.array, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(gradient (lambda (x) (sum (c-distance x y -1))) x)", "C function, and has no gradient"),
        ("((jit c-distance) x y (tensor 1.0))", "hyperbolic_distance returned 1"),
        ("(c-distance x (zeros 2 3 4) -1)", "5 and 4"),
        ("(c-distance (zeros 4 5) y -1)", r"needs f32 \[b n d\]"),
        ("(c-distance (cast x f64) y -1)", "argument 1 of c-distance must be f32"),
        ("(c-distance x y)", "3 arguments"),
        ('(c-distance x y "k")', "takes tensors and numbers"),
        ('(xla/register-custom-call "f" :library "libqllm_geometric.so")', "has no symbol f"),
        ('(xla/register-custom-call "f" :library "libnone.so")', "cannot load libnone.so"),
        ('(xla/register-custom-call "f" :function "f")', "malformed"),
        (
            '(xla/register-custom-call "f" :library "a" :input-types [f32]'
            " :output-type (Tensor f32 [n]))",
            "no input gives the size n",
        ),
        (
            '(export-onnx (lambda ([x : (Tensor f32 [2])]) (poincare-exp-map x x -1)) "f.onnx")',
            "poincare-exp-map has no counterpart in ONNX",
        ),
    ],
)
def test_a_mistake_gets_a_message(text, message, with_c):
    with pytest.raises(EshkolError, match=message):
        with_c(text)


def test_a_library_with_other_signatures_is_not_called(with_c, compile_c):
    library = compile_c("live.c", shared=True)
    with pytest.raises(EshkolError, match="not built on this version of eshkol_qllm"):
        with_c(f'(xla/register-custom-call "qllm_tensor_get_size" :library "{library}")')


def test_a_model_calls_c_only_if_allowed_and_then_trains(with_c, tmp_path):
    source = f"{CALLS}{RULE}(define (forward p [y : (Tensor f32 [1 3 5])]) (c-distance p.x y -1))"
    folder = handwritten(tmp_path, source, x=0.1 * normal(1, 4, 5))
    with pytest.raises(EshkolError, match="no access to c"):
        eshkol_port.load(folder)
    data = {"y": 0.1 * normal(2, 3, 5), "target": np.ones((2, 4, 3), "f")}
    training = eshkol_port.train(eshkol_port.load(folder, allow="c"), data, loss="mse", steps=3)
    assert training.loss_after < training.loss_before


@needs_shared
@pytest.mark.full
def test_the_listed_qllm_trains_through_c(with_c, cli):
    source = listing("000", "4.2 What qLLM")
    rule = source[source.index("(let* ([d (hyperbolic") : source.index("  ; No gradient for")]
    for wrong, right in {
        rule: "(distance-slopes p1 p2 curvature g)))",
        "config.curvature #f)": "config.curvature (tril (ones seq seq)))",
        "(for/fold": "(for*/fold",
    }.items():
        assert source.count(wrong) == 1
        source = source.replace(wrong, right)
    ours = (Path(__file__).parent / "listed_qllm.esk").read_text("utf-8").split(";; The listing\n")
    Path("qllm.esk").write_text(source.join(ours), "utf-8")
    outcome = cli("run qllm.esk")
    assert outcome.status == 0, outcome.err
    first, last, slope_error = map(float, outcome.out.splitlines()[-1].strip("()").split())
    assert last < first / 2
    assert slope_error < 1e-4
