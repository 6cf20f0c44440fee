"""The line and the cause that `verify` names."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from eshkol_port import load, verify
from support.models import edit, normal, parse, port
from support.originals import gated

pytestmark = pytest.mark.usefixtures("quickly_compiled")

BY_HAND = """(require eshkol/xla)
(define (swish v) (/ v (+ 1 (exp (- v)))))
(define (normalize v)
  (* v (rsqrt (+ (mean (square v) -1 :keepdim #t) 1e-4))))
(define (forward p [x : (Tensor f32 [n t 8])] [mask : (Tensor f32 [n t])])
  (let* ([shares (/ mask (sum mask 1 :keepdim #t))]
         [a (layer-norm x p.norm_w p.norm_b :eps 1e-3)]
         [gate (swish (linear a p.gate_w))]
         [up (linear a p.up_w)]
         [change (linear (* up gate) p.down_w)]
         [o (normalize (+ x (* change 0.5)))]
         [scores (linear o p.mix_w)]
         [r (- o (softmax scores))])
    (einsum "ntd,nt->nd" r shares)))
"""


@pytest.fixture
def by_hand(tmp_path):
    port(gated(np.random.default_rng(0)), tmp_path)
    (tmp_path / "port" / "model.esk").write_text(BY_HAND, "utf-8")
    return tmp_path / "port"


def test_a_source_that_gets_there_another_way_passes(by_hand):
    report = verify(load(by_hand), depths=True)
    assert (report.verdict, report.faults) == ("pass", ())
    assert {7, 9, 13} <= {each.line for each in report.depths if each.agrees}


@pytest.mark.parametrize(
    ("old", "new", "line", "cause", "node"),
    [
        (":eps 1e-3", ":eps 1e-2", 7, "0.001 fits", "LayerNormalization"),
        ("p.up_w", "(transpose p.up_w)", 9, "transposed weight", "MatMul node e"),
        ("(swish (linear", "(gelu (linear", 8, "the reference has silu", "Mul node d"),
        ("change 0.5", "change 0.55", 11, "1.1 times", "Mul node h"),
        ("(softmax scores)", "(softmax scores 1)", 13, "takes 2", "Softmax"),
        ("(softmax scores)", "(log-softmax scores)", 13, "has softmax", "Softmax"),
        ("(- o (softmax scores))", "(- (softmax scores) o)", 13, "swapped", "Sub"),
        ("(linear o p.mix_w)", "(cast (cast (linear o p.mix_w) bf16) f32)", 12, "precision", ""),
    ],
)
def test_a_fault_in_it_is_placed_and_explained(old, new, line, cause, node, by_hand):
    edit(by_hand, old, new)
    (fault,) = verify(load(by_hand)).faults
    assert (fault.line, cause in fault.cause, node in (fault.node or "")) == (line, True, True)


def test_a_mask_along_the_wrong_axis_is_placed_where_it_is_made(tiny):
    edit(tiny, "[1 2]", "[1 3]")
    assert "must be f32 [batch 1 1 sequence]" in str(verify(load(tiny)))
    edit(tiny, "[batch 1 1 sequence]", "[...]")
    (fault,) = verify(load(tiny)).faults
    assert ("[1 3]" in fault.excerpt, fault.cause.startswith("the axes")) == (True, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda w: w * np.float32(1.01), "1.00% off"), (lambda w: w.T.copy(), "transposed")],
)
def test_a_wrong_weight_is_named_with_its_layer(change, cause, tiny):
    weights = safetensors.numpy.load_file(file := tiny / "weights.safetensors")
    path = "layer.1.attention.output.weight"
    safetensors.numpy.save_file(weights | {path: change(weights[path])}, file)
    (fault,) = verify(load(tiny)).faults
    assert (cause in fault.cause, fault.near, "p.output" in fault.excerpt) == (
        True,
        path,
        True,
    )


def test_a_wrong_weight_that_no_input_reaches_is_no_plain_pass(tmp_path):
    text = "(int64[n] i) => (float[n, 2] y) {y = Gather(table, i)}"
    port(parse(text, table=(table := normal(9, 2))), tmp_path)
    table[8] += 1
    safetensors.numpy.save_file({"table": table}, tmp_path / "port" / "weights.safetensors")
    report = verify(load(tmp_path / "port"), inputs={"i": [0, 1]})
    assert (report.verdict, report.checks[-1].name) == ("partial", "table")


@pytest.mark.parametrize(
    ("new", "summary"),
    [("(stop-gradient up)", "is cut here"), ("(+ up (sqrt (* 0 up)))", "stops being finite")],
)
def test_a_lost_gradient_is_placed_though_another_stop_is_harmless(new, summary, by_hand):
    edit(by_hand, "(* up gate)", f"(* {new} gate)")
    edit(by_hand, "(softmax scores)", "(softmax (- scores (stop-gradient (reduce-max scores))))")
    (fault,) = verify(load(by_hand), gradients=True).faults
    assert (fault.line, summary in fault.summary) == (10, True)


def test_a_fault_that_the_outputs_barely_show_fails_a_thorough_check(tmp_path):
    text = """(float[n, 8] x) => (float[n, 8] y) <float k = {0.01}> {
        h = LayerNormalization<epsilon = 0.001>(x, w)  s = Mul(h, k)  y = Add(x, s) }"""
    port(parse(text, w=normal(8)), tmp_path)
    edit(tmp_path / "port", ":eps 0.001", ":eps 0.0001")
    assert verify(model := load(tmp_path / "port"), inputs=(inputs := {"x": normal(4, 8)}))
    assert "0.001 fits" in verify(model, inputs=inputs, gradients=True).faults[0].cause


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_three_reports_agree_and_a_name_stays_text(cli, tmp_path):
    original = parse("(float[n, 3] x) => (float[n, 3] y) {h = Tanh(x)  y = Relu(h)}")
    original.graph.node[1].name = name = "<script>&amp;</title>"
    port(original, tmp_path)
    edit(tmp_path / "port", "relu", "silu")
    table = cli("verify port --report r.html")
    (fault,) = json.loads(cli("verify port --json --report r.html").out)["faults"]
    page = Page(Path("r.html").read_text("utf-8"))
    assert table.status == 1
    for text in (table.out, page.text):
        assert all(each in text for each in (name, fault["cause"], f"model.esk:{fault['line']}"))
    assert {"svg", "circle", "path"} <= set(page.tags)
    assert {"script", "link", "img"}.isdisjoint(page.tags)
    Path("mine.html").write_text("mine")
    assert cli("verify port --report mine.html").status == 2


def test_an_export_is_written_only_if_it_verifies(tiny, cli, monkeypatch):
    for name in ("m.onnx", "m.safetensors", "m.eskm"):
        assert "Passed" in cli(f"export tiny --verify -o {name}").out
    stale = onnx.load("m.onnx")
    monkeypatch.setattr("eshkol_export_onnx.exporter.write", lambda _, path: onnx.save(stale, path))
    edit(tiny, "(gelu ", "(relu ")
    assert (cli("export tiny --verify -o n.onnx").status, Path("n.onnx").exists()) == (1, False)
