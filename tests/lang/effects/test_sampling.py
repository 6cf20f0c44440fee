"""Distributions, the handlers of `Random`, and devices."""

import json
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

from eshkol_lang.errors import EshkolError
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.syntax.writer import display
from eshkol_port import registry
from support.models import export, parse, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SETUP = "(require eshkol/xla eshkol/nn eshkol/effects)"
DRAWS = 200_000


@pytest.fixture
def array(evaluate):
    return lambda text: np.asarray(evaluate(f"{SETUP} (random-seed! 0) {text}").array)


def softmax_slope(logits, rewards):
    shares = np.exp(logits) / np.exp(logits).sum()
    return shares * (rewards - shares @ rewards)


# The expected loss of the first is (mu - 3)² + sigma², and of the second exp(mu + sigma² / 2).
SQUARED = "(square (- (sample (normal (gather p 0) (gather p 1))) 3))", [1, 0.5], [-4, 1]
GROWN = (
    "(exp (sample (normal (gather p 0) (gather p 1))))",
    [0, 0.5],
    np.exp(0.125) * np.array([1, 0.5]),
)
CHOSEN = (
    "(gather (tensor [1 5 2]) (sample (categorical p)))",
    [0.2, -0.3, 0.5],
    softmax_slope(np.array([0.2, -0.3, 0.5]), np.array([1, 5, 2])),
)
TOSSED = "(sum (* p (square (- (sample (bernoulli p)) 0.25))))", [0.3], [0.0625 + 0.3]
SPREAD = "(square (sample (uniform 0 (gather p 0))))", [3], [2]


@pytest.mark.parametrize("operator", ["gradient", "reverse-mode"])
@pytest.mark.parametrize(
    ("handler", "case"),
    [
        *(
            (each, case)
            for each in ("reparameterized", "score-function")
            for case in (SQUARED, GROWN, SPREAD)
        ),
        *(("score-function", case) for case in (CHOSEN, TOSSED)),
    ],
)
def test_an_estimator_agrees_with_the_closed_form(handler, case, operator, array):
    loss, point, expected = case
    slopes = array(
        f"""(define (loss p) (with-handler {handler} {loss}))
                       ((jit (vmap (lambda (_) ({operator} loss (tensor {point})))))
                        (zeros {DRAWS}))""".replace(",", "")
    )
    error = slopes.std(0) / math.sqrt(DRAWS)
    assert (abs(slopes.mean(0) - expected) <= 4 * error).all()
    assert (4 * error < 0.25 * np.abs(expected)).all()  # So that a wrong estimator would show.


def test_the_estimators_differ_and_the_handler_may_stand_outside_the_gradient(array):
    text = """(random-seed! 0) (with-handler {}
                (gradient (lambda (mu) (* 2 (sample (normal mu 1)))) (tensor 0.0)))"""
    draw = array("(random-seed! 0) (randn [])")
    assert array(text.format("reparameterized")) == 2
    assert array(text.format("score-function")) == pytest.approx(2 * draw * draw)


def test_the_score_function_has_the_right_second_derivative(array):
    curvatures = array(f"""(define (loss mu)
                             (with-handler score-function (square (sample (normal mu 1)))))
                           ((vmap (lambda (_) (gradient (gradient loss) (tensor 0.5))))
                            (zeros {DRAWS}))""")
    assert abs(curvatures.mean() - 2) <= 4 * curvatures.std() / math.sqrt(DRAWS) < 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(gradient (lambda (p) (sample (bernoulli p))) (tensor 0.5))",
            "with-handler score-function",
        ),
        ("(gradient (jit (lambda (p) (sample (bernoulli p)))) 0.5)", "bernoulli has no gradient"),
        ("(reverse-mode (lambda (p) (sample (bernoulli p))) 0.5)", "bernoulli has no gradient"),
        (
            """(with-handler reparameterized
                 (gradient (lambda (p) (* 1.0 (sample (categorical p)))) (ones 2)))""",
            "categorical has no gradient",
        ),
        (
            "(with-handler score-function (derivative (lambda (p) (sample (bernoulli p))) 0.5))",
            "must stand inside",
        ),
        (
            """(gradient (lambda (p) (* 1.0 (with-handler score-function (sample (categorical p)))))
                         (ones 2))""",
            "needs a value that holds floats",
        ),
        ("(sample 3)", "needs a distribution"),
        ("(sample (bernoulli 1.5))", "from 0 to 1"),
        ("(sample (normal 0 -1))", "not negative"),
        ("(sample (normal (zeros 3) 1) [2])", "cannot broadcast"),
    ],
)
def test_errors(text, message, evaluate):
    with pytest.raises(EshkolError, match=message):
        evaluate(f"{SETUP} {text}")


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        ("(normal 1 2)", stats.norm(1, 2)),
        ("(uniform -1 3)", stats.uniform(-1, 4)),
        ("(bernoulli 0.3)", stats.bernoulli(0.3)),
        (
            "(categorical (log (tensor [2 5 3])))",
            stats.rv_discrete(values=([0, 1, 2], [0.2, 0.5, 0.3])),
        ),
    ],
)
def test_draws_have_their_distribution_s_moments(distribution, reference, array):
    draws = array(f"(sample {distribution} [{DRAWS}])")
    assert abs(draws.mean() - reference.mean()) < 4 * reference.std() / math.sqrt(DRAWS)
    assert draws.std() == pytest.approx(reference.std(), rel=0.03)
    if "uniform" not in distribution:
        density = getattr(reference, "logpdf" if "normal" in distribution else "logpmf")
        found = array(f"(log-probability {distribution} (tensor [0 1]))")
        np.testing.assert_allclose(found, density([0, 1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("handler", "draw"),
    [
        ("(state 0)", "(sample (normal 0 1))"),
        ("reparameterized", "(sum (dropout (sqrt (arange 30)) 0.5))"),
        ("(seeded 5)", "(randn [])"),
    ],
)
def test_draws_differ_in_each_turn_of_a_compiled_loop_and_each_lane(handler, draw, evaluate):
    turns, lanes, again, verdict = evaluate(f"""{SETUP}
        (define (turns) (do ([i 0 (+ i 1)] [all (zeros 40) (where (= (arange 40) i) {draw} all)])
                            ((= i 40) all)))
        (define compiled (with-handler (seeded 1) (with-handler {handler} ((jit turns)))))
        [compiled
         (with-handler {handler} ((vmap (lambda (_) {draw})) (zeros 40)))
         (with-handler (seeded 1) (with-handler {handler} (turns)))
         (with-handler {handler} (why-interpreted turns))]""")
    assert verdict is False
    assert len(set(np.asarray(turns.array))) == len(set(np.asarray(lanes.array))) == 40
    np.testing.assert_allclose(turns.array, again.array, rtol=1e-5)


def test_inference_mode_takes_the_randomness_and_the_gradient_out_of_compiled_code(evaluate):
    text = """(define f (jit (lambda (x) (sum (+ (dropout x 0.5) (randn 4))))))
              (define x (ones 4))
              [(= (item (f x)) 4) (with-handler inference-mode (f x)) (= (item (f x)) 4)
               (gradient (lambda (x) (with-handler inference-mode (f x))) x)]"""
    assert display(evaluate(f"{SETUP} {text}")) == "(#f 4 #f #(0 0 0 0))"


@pytest.mark.parametrize("rate", [0.2, 0.7])
@pytest.mark.parametrize("module", ["", "eshkol/xla", "eshkol/nn"])
def test_each_dropout_changes_nothing_in_inference_mode(module, rate, evaluate):
    text = (
        f"(require eshkol/effects {module}) (with-handler inference-mode (dropout #(1 2) {rate}))"
    )
    assert display(evaluate(text)) == "#(1 2)"


def test_nor_does_that_of_a_port_or_of_its_export(tmp_path):
    text = (
        "(float[n] x) => (float[n] y) <float r = {0.25}, bool on = {1}> { y = Dropout(x, r, on) }"
    )
    ones = np.ones(4000, "float32")
    exported = export(port(parse(text), tmp_path), tmp_path)
    drawn = run_onnxruntime(exported, {"x": ones})["y"]
    assert set(drawn) == {0, np.float32(4 / 3)}
    assert abs(drawn.mean() - 1) < 4 * drawn.std() / math.sqrt(len(ones))
    for name in ("model.onnx", "export.onnx"):
        text = f"""{SETUP} (define model (import-onnx {json.dumps(str(tmp_path / name))}))
                   [(reduce-min (model (ones 99)))
                    (with-handler inference-mode (model (ones 2)))]"""
        with jax.enable_x64(True):
            found = Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(text)
        assert display(found) == "(0 #(1 1))"


@pytest.mark.parametrize("other", ["score-function", "deterministic-mode", "reparameterized"])
def test_seeded_gives_only_the_noise_wherever_it_stands(other, array):
    loss = "(square (+ 1 (sample (normal m 1))))"
    texts = [
        f"(gradient (lambda (m) (with-handler {other} (with-handler (seeded 1) {loss}))) x)",
        f"(gradient (lambda (m) (with-handler (seeded 1) (with-handler {other} {loss}))) x)",
        f"(with-handler {other} (with-handler (seeded 1) (gradient (lambda (m) {loss}) x)))",
    ]
    z = array("(with-handler (seeded 1) (randn []))")
    slopes = {"score-function": (1 + z) ** 2 * z, "deterministic-mode": 2}
    for text in texts:
        found = array(f"(define x (tensor 0.0)) {text}")
        assert found == pytest.approx(slopes.get(other, 2 * (1 + z)), rel=1e-5)


def test_a_seeded_body_repeats_its_draws_and_leaves_the_program_s_alone(evaluate):
    text = """(define (draw seed) (with-handler (seeded seed) ((jit (lambda () (randn 2))))))
              (define (after thunk) (random-seed! 0) (thunk) (randn 2))
              [(equal? (draw 1) (draw 1)) (equal? (draw 1) (draw 2))
               (equal? (after (lambda () (draw 1))) (after void))]"""
    assert display(evaluate(f"{SETUP} {text}")) == "(#t #f #t)"


@pytest.mark.full
def test_on_device_places_ops_gradients_and_compiled_calls(tmp_path):
    (program := tmp_path / "devices.esk").write_text(f"""{SETUP}
        (define x (+ (ones 2) 1))
        (define f (jit (lambda (x) (* x x))))
        (define (results) [(+ x 1) (f x) (ones 99) (gradient (lambda (x) (sum (* x x))) (+ x 0))])
        (define there (with-handler (on-device "cpu:1") (cons (current-device) (results))))
        (display [(car there) (map device-of (cdr there)) (map device-of (results))
                  (equal? (cdr there) (results)) (+ (f x) there.2)])
        (f (+ there.1 (with-handler (on-device "cpu:0") (+ there.1 1))))""")
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "eshkol_port", "run", program]
    ran = subprocess.run(
        command, env=os.environ | flags, capture_output=True, text=True, check=False
    )
    there, here = " ".join(["cpu:1"] * 4), " ".join(["cpu:0"] * 4)
    assert ran.stdout == f"(cpu:1 ({there}) ({here}) #t #(8 8))", ran.stderr
    assert "error[device]: + needs its tensors on one device" in ran.stderr
