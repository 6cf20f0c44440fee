"""Branches and loops written by hand: ONNX Runtime on their export, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.transforms import control_flow
from eshkol_port import EshkolError, import_model, load
from support.models import export, handwritten, run_onnxruntime

SIGNATURE = "(forward p [x : (Tensor f32 [n])] [k : (Tensor i64 [])])"
FEEDS = [
    {"x": np.float32(x), "k": np.array(k)}
    for x, k in [([3, 4], 2), ([0.25, -0.5, 0.125], 0), ([-9], 5), ([2, 40, 1, -1], 3)]
]


def halved(x, limit=1):
    while np.linalg.norm(x) > limit:
        x = x / 2
    return x


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def first_above(x, limit):
    return next((i for i, each in enumerate(x) if each > limit), -1)


def late_exit(x, k):
    for _ in range(k):
        if (x := x * 2).max() > 20:
            return -x
    return x


CASES = {
    "if": ("(if (> (sum x) 0) (* x 2) (- x))", lambda x, k: x * 2 if x.sum() > 0 else -x),
    "cond with and": (
        "(cond [(and (> k 1) (< k 4)) (+ x 1)] [(or (= k 0) (> n 9)) (* x x)] [else x])",
        lambda x, k: x + 1 if 1 < k < 4 else x * x if k == 0 else x,
    ),
    "a free size": ("(if (> n 2) (slice x [0 2]) x)", lambda x, k: x[:2]),
    "other shapes": ("(if (> k 2) (concat [x x]) x)", lambda x, k: np.tile(x, 1 + (k > 2))),
    "numbers": ("(* x (if (> k 2) 0.5 3))", lambda x, k: x * (0.5 if k > 2 else 3)),
    "a size": ("(ones (if (> k 2) 1 n))", lambda x, k: np.ones(1 if k > 2 else len(x))),
    "a record": (
        "(let ([r (if (> k 2) (record :a x :b 1.0) (record :b 2.0 :a (- x)))]) (* r.a r.b))",
        lambda x, k: x if k > 2 else -2 * x,
    ),
    "when and set!": ("(when (> k 2) (set! x (* x 3))) x", lambda x, k: x * (3 if k > 2 else 1)),
    "while": ("(while (> (norm x) 1) (set! x (/ x 2))) x", lambda x, k: halved(x)),
    "named let": (
        "(let loop ([i 0] [y x]) (if (< i k) (loop (+ i 1) (+ (* y 0.5) i)) y))",
        lambda x, k: x * 0.5**k + sum(i * 0.5 ** (k - 1 - i) for i in range(k)),
    ),
    "do over a size": (
        "(do ([i 0 (+ i 1)] [total 0.0 (+ total (gather x i))]) ((= i n) total))",
        lambda x, k: x.sum(),
    ),
    "a state that grows": (
        "(let loop ([y x]) (if (< (shape y 0) (* 2 k)) (loop (concat [y x])) y))",
        lambda x, k: np.tile(x, max(1, -(-2 * k // len(x)))),
    ),
    "two ways on": (
        """(let loop ([m (+ k 3)] [steps 0])
             (cond [(= m 1) steps]
                   [(= (modulo m 2) 0) (loop (quotient m 2) (+ steps 1))]
                   [else (loop (+ (* 3 m) 1) (+ steps 1))]))""",
        lambda x, k: collatz_steps(k + 3),
    ),
    "two ways out": (
        "(let loop ([i 0]) (cond [(= i n) -1] [(> (gather x i) 3) i] [else (loop (+ i 1))]))",
        lambda x, k: first_above(x, 3),
    ),
    "a write before a late exit": (
        """(let loop ([i 0])
             (if (< i k)
                 (begin (set! x (* x 2)) (if (> (reduce-max x) 20) (- x) (loop (+ i 1))))
                 x))""",
        late_exit,
    ),
    "nested": (
        """(let outer ([i 0] [y x])
             (if (< i k)
                 (let inner ([y (+ y 3)]) (if (> (norm y) 1) (inner (/ y 2)) (outer (+ i 1) y)))
                 y))""",
        lambda x, k: [x := halved(x + 3) for _ in range(k)][-1] if k else x,
    ),
    "in a fixed loop": (
        "(do ([i 2 (- i 1)]) ((= i 0) x) (while (> (norm x) i) (set! x (/ x 2))))",
        lambda x, k: halved(x),
    ),
    "max-steps": (
        "(let loop ([y x]) :max-steps 50 (if (> (norm y) 1) (loop (/ y 2)) y))",
        lambda x, k: halved(x),
    ),
    "scan": (
        "(cadr (scan (lambda (total row) [(+ total row) total]) [(sum x)] [x] :reverse #t))",
        lambda x, k: x.sum() + np.cumsum(x[::-1])[::-1] - x,
    ),
    "an empty scan": (
        "(car (scan (lambda (i) [(* x i)]) [] [(arange (tensor->integer k))]))",
        lambda x, k: np.outer(np.arange(k), x),
    ),
    "a list": (
        """(let loop ([i 0] [rows [x]])
             (if (< i k) (loop (+ i 1) (list-insert rows (* x i) 0)) (list-stack rows)))""",
        lambda x, k: np.outer([*range(k)[::-1], 1], x),
    ),
    "a guard that no tensor decides": (
        '(+ (guard (e [#t x]) (error "no")) (guard (e [#t x]) (* x 2)))',
        lambda x, k: 3 * x,
    ),
    "an optional": (
        "(let ([y (and (> k 2) (* x 2))]) (if y (present y) x))",
        lambda x, k: x * (2 if k > 2 else 1),
    ),
}


def model_of(body, folder):
    return load(handwritten(folder, f"(require eshkol/containers) (define {SIGNATURE} {body})"))


@pytest.mark.usefixtures("quickly_compiled")
@pytest.mark.parametrize(("body", "formula"), CASES.values(), ids=CASES)
def test_control_flow_exports_and_comes_back(body, formula, tmp_path):
    model = model_of(body, tmp_path)
    exported = export(model, tmp_path)
    again = import_model(tmp_path / "export.onnx")
    for position, feed in enumerate(FEEDS):
        runs = [run_onnxruntime(exported, feed), *([model(feed), again(feed)] * (position < 2))]
        for outputs in runs:
            expected = formula(feed["x"], feed["k"].item())
            assert outputs["output"].shape == np.shape(expected)
            assert_allclose(outputs["output"], expected, 1e-5, 1e-6)


def test_a_simple_loop_has_its_body_once_and_no_branch(tmp_path):
    exported = export(model_of(CASES["while"][0], tmp_path), tmp_path)
    (loop,) = (node for node in exported.graph.node if node.op_type in ("Loop", "If", "Div"))
    inside = [node.op_type for node in loop.attribute[0].g.node]
    assert (inside.count("Div"), inside.count("If")) == (1, 0)


@pytest.mark.parametrize(
    "body",
    [
        '(when (> k 2) (error "too many")) x',
        '(when (> k 1) (unless (< k 3) (error "too many"))) x',
        "(let loop ([i 0]) :max-steps 2 (if (< i k) (loop (+ i 1)) x))",
    ],
)
def test_an_export_fails_where_its_source_does(body, tmp_path):
    exported = export(model_of(body, tmp_path), tmp_path)
    assert_allclose(run_onnxruntime(exported, FEEDS[0])["output"], FEEDS[0]["x"])
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnxruntime(exported, FEEDS[2])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('(if (> k 2) x "none")', "one path gives"),
        ("(if (> k 2) x (cast x i64))", "one path gives"),
        ("(let loop () (set! x (/ x 2)) (if (> (norm x) 1) (loop) x))", "before its test"),
        ("(let f ([i k]) (if (> i 0) (+ x (f (- i 1))) x))", "recursion"),
        ("(let ([rows (unstack x)]) (if (null? rows) x (car rows)))", "length is not fixed"),
        ("(let loop ([y x]) (if (> (sum (rand 1)) 0.5) (loop (+ y 1)) y))", "random draw"),
        ("(gradient (lambda (y) (if (> (sum y) 0) (sum y) (norm y))) x)", "branch depends"),
        ('(guard (e [#t x]) (if (> k 2) (error "no") (- x)))', "a handler waits"),
        ("(guard (e [#t x]) (+ x (gather x 2)))", "a handler waits"),
        ("(call/cc (lambda (out) (guard (e [#t x]) (out (gather x k)))))", "a handler waits"),
        ("(gradient (lambda (y) (guard (e [#t 0]) (gather y 2))) x)", "a handler waits"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_line(body, reason, tmp_path):
    with pytest.raises(EshkolError, match=reason) as caught:
        export(model_of(body, tmp_path), tmp_path)
    assert caught.value.span


def test_a_loop_that_nothing_ends_is_not_unrolled_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(control_flow, "_MAX_RECORDED_CALLS", 100)
    with pytest.raises(EshkolError, match="a loop has not ended") as caught:
        export(model_of("(let loop ([y x]) (loop (- y)))", tmp_path), tmp_path)
    assert caught.value.span
