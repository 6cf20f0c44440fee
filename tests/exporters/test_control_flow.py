"""Branches and loops written by hand: ONNX Runtime on their export, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.transforms import control_flow
from eshkol_port import EshkolError, import_model
from support.flows import CASES, FEEDS, model_of
from support.models import export, run_onnxruntime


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
