"""Graphs, profiles and gradients, from Eshkol."""

from xml.etree import ElementTree

import jax
import pytest

from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.syntax.writer import write
from eshkol_port import EshkolError, registry
from support.models import listing, needs_shared

DEFINITIONS = """
(require eshkol/xla)
(define w (ones [8 4] :dtype f32))
(define x (ones [3 8] :dtype f32))
(define (layer x) (abs (matmul x w)))
(define (net x) (sum (layer x)))
(define (loss p) (+ (* 1e-9 (sum p.a)) (* 1e9 (sum p.b)) (sum p.c)))
(define p (record :a w :b w :c w))
"""


@pytest.fixture
def run():
    with jax.enable_x64(True):
        interpreter = Interpreter(registry.installed(), allow=PERMISSIONS)
        yield lambda text: interpreter.evaluate(DEFINITIONS + text)


def texts(svg):
    return {x.text for x in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}


def test_a_procedure_is_drawn_with_what_was_asked_for(run):
    assert {"net", "layer", "matmul · 89%", "f32 [3 4]"} <= texts(run("(visualize-model net x)"))
    plain = run("(render-graph (trace net x) :show-shapes #f :highlight-bottlenecks #f)")
    assert {"matmul", "f32"} <= texts(plain)
    assert "[3 4]" in texts(run("(visualize-model net x :show-dtypes #f)"))
    with pytest.raises(EshkolError, match="svg or html"):
        run("(visualize-model net x :format 'png)")


def test_a_loaded_model_is_drawn_and_profiled(run, cli, tiny, capsys):
    opening = '(define m (load-model "tiny")) (define ids (ones [1 4] :dtype i64))'
    assert "logits" in texts(run(opening + "(visualize-model m)"))
    run(opening + "(profile-model m ids ids)")
    assert "model.esk:" in capsys.readouterr().out


def test_a_profile_has_the_result_and_the_counts(run):
    found = run("(let ([r (with-profiling (layer x))]) [(sum r.result) r.flops])")
    assert write(found).endswith(f" {2 * 3 * 8 * 4 + 12})")
    assert next(iter(found)).array == 96


def test_the_backward_pass_is_charged_to_the_lines_of_the_forward_pass(run):
    found = run("(with-profiling (gradient (lambda (x) (sum (square (matmul x w)))) x))")
    assert 2 * 192 <= max(row.fields["flops"] for row in found.fields["lines"]) < 3 * 192


def test_a_body_with_effects_runs_once(run, capsys):
    found = run("(define n 0) (define r (with-profiling (set! n (+ n 1)) (layer x))) [n r.flops]")
    assert list(found) == [1, 204]


def test_a_long_loop_keeps_its_tail_calls_while_it_is_watched(run, monkeypatch):
    monkeypatch.setattr("eshkol_lang.evaluator.procedures.MAX_DEPTH", 100)
    parity = """(define (even n) (if (= n 0) #t (odd (- n 1))))
                (define (odd n) (if (= n 0) #f (even (- n 1))))"""
    assert run(f"{parity} (with-profiling (even 1000))").fields["result"] is True


def test_columns_can_be_left_out(run, capsys):
    run("(print-profile (with-profiling (net x)) :show-time #f :show-memory-bandwidth #f)")
    header = capsys.readouterr().out.splitlines()[2].split()
    assert header == ["FUNCTION", "CALLS", "FLOPS", "WRITTEN"]


def test_gradients_are_judged_by_name(run, capsys):
    asked = "[(vanishing-params s) (exploding-params s) (has-nan? s) (has-nan? (/ w 0.0))]"
    found = run(f"(define s (gradient-statistics (gradient loss p))) {asked}")
    assert write(found) == '(("a") ("b") #f #t)'
    assert {"a", "b", "c", "vanishing"} <= texts(run("(debug-gradients loss p)"))
    assert "1 exploding, 1 vanishing, 1 ok" in capsys.readouterr().out


@needs_shared
def test_the_listed_definitions_run(run, capsys):
    calls = "(profile-model net x) (debug-gradients loss p) (visualize-model net x)"
    assert "layer" in texts(run(listing("000", "9.3") + calls))
    printed = capsys.readouterr()
    assert "BANDWIDTH" in printed.out
    assert "Vanishing gradients in: (a)" in printed.err


def test_work_that_is_not_returned_is_still_counted(run):
    found = run("(with-profiling (do ([i 0 (+ i 1)]) ((= i 10)) (layer x)))")
    assert found.fields["flops"] == 2040


def test_statistics_can_be_judged_again(run):
    again = "(gradient-statistics (gradient-statistics (gradient loss p)) :vanishing 2)"
    assert write(run(f"(vanishing-params {again})")) == '("a" "c")'
