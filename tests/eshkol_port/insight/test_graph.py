import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import eshkol_port
from eshkol_port.insight.drawing.flow import flow_of_model
from eshkol_port.insight.drawing.layout import packed
from eshkol_port.insight.drawing.panels import panels_of
from support import browser
from support.flows import CASES, FEEDS, model_of
from support.models import handwritten, normal, parse, port

LAYERS = """
(define (block x p) (+ x (tanh (matmul x p.w))))
(define (forward p [x : (Tensor f32 [batch 8])])
  (record :y (matmul (fold block x p.layers) p.head)))
"""
HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def layers(tmp_path):
    weights = {f"layers__{n}__w": normal(8, 8, seed=n) for n in range(3)}
    return handwritten(tmp_path, LAYERS, **weights, head=normal(8, 24))


def edges(model, inputs=None):
    with jax.enable_x64(True):
        panels = panels_of(flow_of_model(model, inputs))
    return {panel.name: {f"{a.name} > {b.name}" for a, b in panel.edges} for panel in panels}


def texts(svg):
    return [x.text for x in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_each_function_is_drawn_once_with_the_way_of_its_data(layers):
    assert edges(eshkol_port.load(layers)) == {
        "forward": {"x > block", "block > matmul", "matmul > y"},
        "block": {"x > matmul", "matmul > tanh", "tanh > +", "x > +", "+ > result"},
    }


def test_boxes_have_repeats_types_weights_and_shares_of_the_flops(layers):
    labels = texts(eshkol_port.graph(eshkol_port.load(layers)))
    # For each row: three times 128 + 8 + 8 in the blocks, and 384 in the head.
    assert {"block \N{MULTIPLICATION SIGN}3 · 53%", "matmul head · 47%"} <= set(labels)
    assert {"block, called 3 times", "f32 [b 24]", "matmul w · 47%"} <= set(labels)


def test_a_model_that_cannot_be_recorded_is_drawn_from_a_run(tmp_path):
    source = "(define (double x) (* x 2)) (define (forward p x) (relu (double (matmul x p.w))))"
    model = eshkol_port.load(handwritten(tmp_path, source, w=normal(3, 3)))
    assert edges(model, {"x": normal(2, 3)}) == {
        "forward": {"x > matmul", "matmul > double", "double > relu", "relu > output"},
        "double": {"x > *", "* > result"},
    }


def test_a_callback_and_an_escape_leave_ops_with_the_function_that_has_them(tmp_path):
    source = """
    (define (twice f x) (f (f x)))
    (define (leave out x) (out (exp x)))
    (define (forward p [x : (Tensor f32 [2])])
      (sin (call/cc (lambda (out) (leave out (twice (lambda (y) (cos y)) x))))))
    """
    found = edges(eshkol_port.load(handwritten(tmp_path, source)))
    assert found["forward"] == {"x > cos", "cos > leave", "leave > sin", "sin > output"}


@pytest.mark.parametrize("name", ["while", "named let", "scan", "nested", "a list"])
def test_branches_and_loops_are_drawn(name, tmp_path):
    found = edges(model_of(CASES[name][0], tmp_path), FEEDS[0])["forward"]
    assert any(edge.startswith("x > ") for edge in found)
    assert any(edge.endswith(" > output") for edge in found)


def test_packed_panels_never_meet(rng):
    for count in range(1, 12):
        sizes = rng.uniform(50, 600, (count, 2)).tolist()
        whole, corners = packed(sizes)
        boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(corners, sizes, strict=True)]
        assert all(browser.encloses((0, 0, *whole), box, 0) for box in boxes)
        assert not any(browser.overlap(a, b, 0) for n, a in enumerate(boxes) for b in boxes[:n])


def test_the_command_writes_only_what_it_can_draw(cli, layers, monkeypatch):
    assert cli("graph handwritten -o graph.svg").status == 0
    assert "forward" in texts(Path("graph.svg").read_text("utf-8"))
    assert "already exists" in cli("graph handwritten -o graph.svg").err
    assert ".svg or .html" in cli("graph handwritten -o graph.png").err
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "eshkol-port[graph]" in cli("graph handwritten -o graph.html").err
    assert not Path("graph.html").exists()
    assert "(define (block" in eshkol_port.load(layers)._repr_html_()


@pytest.fixture
def hostile(tmp_path):
    original = parse("(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=normal(2, 2))
    graph = original.graph
    graph.input[0].name = graph.node[0].input[0] = HOSTILE
    graph.output[0].name = graph.node[0].output[0] = '"><img src=x>\x07$a^$'
    return port(original, tmp_path)


@pytest.mark.full
@browser.needs_chromium
@pytest.mark.parametrize("form", ["svg", "html", "notebook"])
def test_a_browser_shows_names_as_text(form, hostile, tmp_path):
    in_notebook = '<!doctype html><meta charset="utf-8">' + hostile._repr_html_()
    text = in_notebook if form == "notebook" else eshkol_port.graph(hostile, format=form)
    browser.assert_tidy(found := browser.shown(text, tmp_path))
    assert {HOSTILE, '"><img src=x>\\x07$a^$'} <= set(found["texts"])


@pytest.mark.full
@browser.needs_chromium
def test_a_box_leads_to_its_line(layers, tmp_path):
    found = browser.shown(eshkol_port.graph(eshkol_port.load(layers), format="html"), tmp_path)
    browser.assert_tidy(found)
    assert sorted(line.split()[0] for line in found["links"]) == ["(define"] * 3 + ["(record"] * 2


def test_a_name_is_text_in_the_file(hostile):
    assert HOSTILE in texts(eshkol_port.graph(hostile, {HOSTILE: np.ones((1, 2), "float32")}))


def test_shares_that_are_inexact_say_so(tmp_path):
    labels = texts(eshkol_port.graph(model_of(CASES["while"][0], tmp_path)))
    assert "leave out most turns" in " ".join(labels)
