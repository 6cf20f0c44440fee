"""Sharding, `pmap`, collectives and pipelines. NumPy gives the expected values."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.syntax.writer import display
from support.four_devices import run_on_four_devices
from support.models import SHARED, listing, needs_shared, normal

X, W = normal(8, 4).astype(float), normal(4, 4).astype(float) / 2
LAYERS = [normal(4, 4, seed=seed).astype(float) / 2 for seed in range(1, 5)]


def literal(array):
    return f"(tensor {json.dumps(array.tolist()).replace(',', '')})"


SETUP = f"""(require eshkol/xla eshkol/effects)
  (define x {literal(X)}) (define w {literal(W)}) (define ws [{" ".join(map(literal, LAYERS))}])
  (define devices (available-devices))
  (define (loss w x) (mean (square (matmul x w))))
  (define (local w x) (gradient (lambda (w) (loss w x)) w))
  (define (outside w x) (all-reduce (pmap (lambda (x) (local w x)) (shard x)) :op :mean))
  (define (around w x)
    (gradient (lambda (w) (all-reduce (pmap (lambda (x) (loss w x)) x) :op :mean)) w))
  (define (layer w) (lambda (x) (tanh (matmul x w))))
  (define (piped ws x [wrap identity])
    (pipeline-execute (zip (map wrap (map layer ws)) devices) (split x :axis 0 :num 2)))
  (define (piped-slopes ws x [wrap identity]) (gradient (lambda (ws) (sum (piped ws x wrap))) ws))
  (define (noise) (all-gather (pmap (lambda (_) (randn [1])) x)))"""

SLOPE = 2 * X.T @ (X @ W) / X.size


def composed():
    """Return the output of the four layers, and the gradients of its sum."""
    values, slopes, g = [X], [], 1
    for w in LAYERS:
        values.append(np.tanh(values[-1] @ w))
    for w, x, y in zip(LAYERS[::-1], values[-2::-1], values[::-1], strict=False):
        g = g * (1 - y**2)
        slopes.insert(0, x.T @ g)
        g = g @ w.T
    return values[-1], slopes


OUTPUT, SLOPES = composed()
PARTS = X.reshape(4, 2, 4)

VALUES = {
    "(outside w x)": [SLOPE],
    "((jit outside) w x)": [SLOPE],
    "(shards (pmap (lambda (x) (all-reduce (local w x) :op :mean)) x))": [SLOPE] * 4,
    "(piped ws x)": [OUTPUT],
    "(piped-slopes ws x)": SLOPES,
    "(all-gather (pmap (lambda (w) (matmul x w)) (shard w :axis 1)) :axis -1)": [X @ W],
    "(all-reduce (shard (record :a x :b [w]) :num-shards 2) :op :max)": [
        X.reshape(2, 4, 4).max(0),
        W.reshape(2, 2, 4).max(0),
    ],
}
MORE_VALUES = {
    '((vmap (lambda (x) (all-gather (pmap square x)))) (to-device x "cpu:1"))': [X**2],
    "(around w x)": [SLOPE],
    "((jit around) w x)": [SLOPE],
    "((jit piped-slopes) (map to-device ws devices) x)": SLOPES,
    "(piped-slopes ws x jit)": SLOPES,
    "(reverse-mode (lambda (ws) (sum (piped ws x))) ws)": SLOPES,
    "(reverse-mode (lambda (w) (all-reduce (pmap (lambda (x) (loss w x)) x) :op :mean)) w)": [
        SLOPE
    ],
    "(around (- w (* 0 (outside w x))) x)": [SLOPE],
    '(around w (to-device x "cpu:2"))': [SLOPE],
    "(with-loss-scaling (outside w x))": [SLOPE],
    "(with-loss-scaling (around w x) ((jit around) w x))": [SLOPE],
    "(with-loss-scaling (piped-slopes (map to-device ws devices) x))": SLOPES,
    "(with-loss-scaling ((jit around) w x) (piped-slopes ws x))": SLOPES,
    "(all-gather (pmap + (shard x) (shard x :devices (reverse devices))))": [2 * X],
    "(all-gather (pmap (lambda (x) (* x (replica-index) (replica-count))) x))": [
        (PARTS * 4 * np.arange(4)[:, None, None]).reshape(8, 4)
    ],
    "(shards (pmap (lambda (x) (all-gather x :axis 1)) x))": [np.concatenate(PARTS, 1)] * 4,
    "(gradient (lambda (x) (sum (all-gather (pmap (lambda (x) (* x (all-reduce x))) x)))) x)": [
        np.tile(2 * PARTS.sum(0), (4, 1))
    ],
    """(all-reduce
         (pmap (lambda (x) (gradient (lambda (w) (all-reduce (loss w x) :op :mean)) w)) x)
         :op :mean)""": [SLOPE],
    "(gradient (lambda (w) (+ (sum w) (sum (all-gather (pmap square w))))) w)": [1 + 2 * W],
}

TEXTS = {
    "devices": r"\(cpu:0 cpu:1 cpu:2 cpu:3\)",
    "[(why-interpreted outside w x) (why-interpreted around w x)]": r"\(#f #f\)",
    "(why-interpreted piped ws x)": ".*a pipeline over several devices.*",
    '(map device-of (shards (shard x :devices ["cpu:3" "cpu:1"])))': r"\(cpu:3 cpu:1\)",
    """(define seen '())
       (define (stage x) (let ([y (+ x 1)]) (set! seen (cons (device-of y) seen)) y))
       (pipeline-execute (map (lambda (device) [stage device]) devices) [x])
       seen""": r"\(cpu:3 cpu:2 cpu:1 cpu:0\)",
    "(all-reduce (pmap (lambda (_) (record :heads #f)) x))": r"\(record :heads #f\)",
    "(shard (ones 6))": r"shape-mismatch: axis 0 of a tensor f32 \[6\] does not divide into 4 .*",
    "(shard x :axis 2)": "shape-mismatch: .* has no axis 2 to shard",
    "(shard x :num-shards 8)": "device: shard has 8 shards for 4 devices.*",
    "(shard x :num-shards 0)": "wrong-type: .* positive whole :num-shards, got 0",
    '(shard x :devices ["cpu:0" "gpu:0"])': "device: there is no device gpu:0",
    '(shard x :devices ["cpu:0" "cpu"])': "device: shard needs different devices.*",
    "(shard (shard x))": "wrong-type: this is sharded already.*",
    '(pmap sin (shard x) :devices ["cpu:0"])': "device: pmap has 4 shards for 1 device.*",
    "(pmap sin [x x x x])": ".*pmap takes no list.*",
    "(pmap (lambda (_) (pmap sin x)) x)": "device: pmap cannot run inside pmap",
    "(all-reduce (shard x) :op :median)": "wrong-type: all-reduce has no :op :median",
    "(all-reduce [(shard x) x])": "wrong-type: .* only some parts are sharded",
    "(all-gather (shard x) :axis 2)": "shape-mismatch: all-gather finds no axis 2 .*",
    '(pipeline-execute [[sin "cpu:9"]] [x])': "device: there is no device cpu:9",
    '(pipeline-execute [[sin "cpu:0"]] x)': ".*needs a list of micro-batches.*",
}

SPREAD = [
    "(shard x)",
    "(pmap (lambda (x) (matmul x w)) x)",
    "((jit (lambda (x) (pmap (lambda (x) (matmul x w)) x))) x)",
]
# The last draw shows that the others have not tied the generator to their devices.
DRAWS = '[(noise) ((jit noise)) ((jit noise)) (+ (randn [4]) (to-device (zeros 4) "cpu:1"))]'


def listed():
    source = listing("000", "6.3.1 pmap") + listing("000", "6.3.2 shard")
    return f"""{source}
        [(car (data-parallel-gradient loss w x)) (tensor-parallel-linear x w devices)
         (pipeline-forward x (map layer ws) devices 2)]"""


@pytest.fixture(scope="module")
def outcomes():
    programs = [*VALUES, *TEXTS, *SPREAD, DRAWS, *([listed()] if SHARED.is_dir() else [])]
    return run_on_four_devices(SETUP, programs)


def assert_gives(outcome, expected):
    assert "arrays" in outcome, outcome["text"]
    for actual, array in zip(outcome["arrays"], expected, strict=True):
        assert_allclose(actual, array, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("program", VALUES)
def test_four_devices_give_what_one_would(program, outcomes):
    assert_gives(outcomes[program], VALUES[program])


@pytest.mark.full
def test_they_do_so_under_other_handlers_and_transformations():
    for program, outcome in run_on_four_devices(SETUP, [*MORE_VALUES]).items():
        assert_gives(outcome, MORE_VALUES[program])


@pytest.mark.parametrize("program", TEXTS)
def test_placements_and_refusals(program, outcomes):
    assert re.fullmatch(TEXTS[program], outcomes[program]["text"])


@pytest.mark.parametrize("program", SPREAD)
def test_each_device_holds_only_its_quarter(program, outcomes):
    assert outcomes[program]["pieces"] == [[[device, X.size // 4] for device in range(4)]]


def test_draws_differ_for_each_device_and_call(outcomes):
    assert len(np.unique(outcomes[DRAWS]["arrays"])) == 16


@needs_shared
def test_the_listed_programs_run(outcomes):
    assert_gives(outcomes[listed()], [SLOPE, X @ W, OUTPUT])


def test_replicas_that_take_turns_have_the_same_collectives(evaluate):
    text = """(require eshkol/xla eshkol/effects)
      (car (run-replicas 3 (lambda ()
        (define x (* (ones 1) (replica-index)))
        [(all-reduce x :op :mean) (all-reduce x :op :max) (all-reduce (+ x 1) :op :min)
         (all-gather x) (all-gather (replica-index))])))"""
    assert display(evaluate(text)) == "(#(1) #(2) #(1) #(0 1 2) #(0 1 2))"


CHECKED = """(require eshkol/xla)
  (define (f [x : (Tensor f32 [n 6])] [w : (Tensor f32 [6 8])]) : {} (Tensor f32 [n 8])
    (all-gather (pmap (lambda (w) (all-reduce (matmul x w))) (shard w :axis 1 :num-shards 4))
                :axis 1))
  (define (g [x : (Tensor f32 [b 6])]) : {} (Tensor f32 [b 6])
    (all-gather (pmap sin x :devices ["gpu:0" "gpu:1"])))
  (define (h [x : (Tensor f32 [4 6])]) : {} (Tensor f32 [4 6])
    (pipeline-execute [[sin "gpu:0"] [cos "gpu:1"]] (split x 2)))"""


@pytest.mark.parametrize(
    ("text", "errors", "unchecked"),
    [
        (CHECKED, [], []),
        (CHECKED.replace("[6 8]", "[5 8]"), ["shape-mismatch"], None),
        (CHECKED.replace("[6 8]", "[6 9]"), ["shape-mismatch"], None),
        (
            "(require eshkol/xla) (sin (all-reduce (pmap sin (ones 3))))",
            [],
            ["what depends on which devices there are"],
        ),
    ],
    ids=["right", "inner sizes", "does not divide", "all devices"],
)
def test_check_follows_them_on_a_machine_without_the_devices(text, errors, unchecked, cli):
    Path("program.esk").write_text(text, encoding="utf-8")
    found = json.loads(cli("check --json program.esk").out)
    assert [each["code"] for each in found["errors"]] == errors, found
    assert unchecked in (None, [each["message"] for each in found["unchecked"]]), found
