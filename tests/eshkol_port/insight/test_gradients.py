import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_port.insight.gradients import GradientReport, Limits, statistics_of
from support import browser
from support.models import handwritten, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SCALED = """(define (forward p [x : (Tensor f32 [n 3])])
  (+ (matmul x p.plain) (* 1e-12 (matmul x p.faint)) (* 1e6 (matmul x p.loud)) (floor p.stuck)))
"""
DATA = {"x": normal(4, 3), "target": normal(4, 1)}


def test_each_weight_gets_its_verdict_and_its_true_size(tmp_path):
    zeros = np.zeros((3, 1), "float32")
    folder = handwritten(tmp_path, SCALED, plain=zeros, faint=zeros, loud=zeros, stuck=zeros[0])
    report = eshkol_port.debug_gradients(eshkol_port.load(folder), DATA, loss="mse")
    verdicts = [(each.name, each.verdict) for each in report.weights]
    assert verdicts == [
        *(("plain", "ok"), ("faint", "vanishing"), ("loud", "exploding"), ("stuck", "zero"))
    ]
    norm = np.linalg.norm(2 * DATA["x"].T @ DATA["target"] / 4)
    assert_allclose([x.norm for x in report.weights], norm * np.array([1, 1e-12, 1e6, 0]), 1e-5)
    assert report.loss == pytest.approx(np.mean(DATA["target"] ** 2))
    assert report.is_finite


def test_a_nan_is_traced_to_its_line_and_fails_the_command(cli, tmp_path):
    source = "(define (forward p [x : (Tensor f32 [n 3])])\n  (matmul x (sqrt (* p.w p.w))))"
    handwritten(tmp_path, source, w=np.zeros((3, 1), "float32"))
    np.savez("data.npz", **DATA)
    outcome = cli("debug-gradients handwritten --data data.npz -o plot.png --json")
    found = json.loads(outcome.out)
    assert (outcome.status, found["weights"][0]["verdict"]) == (1, "not finite")
    assert "the gradient of sqrt" in found["culprit"]
    assert "model.esk:3:13" in found["culprit"]
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_limits_can_be_moved_but_not_crossed(cli, tiny):
    assert "exploding" in cli("debug-gradients tiny --data data.npz --exploding 1e-3").out
    assert cli("debug-gradients tiny --data data.npz --vanishing 1e9").status == 2


def test_statistics_survive_the_ends_of_the_range():
    huge, mixed = statistics_of(
        {"huge": np.full(4, 1e300), "mixed": [0, np.nan, -2, np.inf]}, Limits()
    )
    assert huge.norm == 2e300
    assert (mixed.not_finite, mixed.zeros, mixed.largest) == (2, 1, 2)


@pytest.mark.full
@browser.needs_chromium
def test_a_browser_shows_the_plot_with_names_as_text(rng, tmp_path):
    names = ["<script>alert(1)</script>", "$\\frac$", *(f"layer.{n}.weight" for n in range(60))]
    gradients = {name: rng.normal(size=50) * 10.0 ** (5 - n / 4) for n, name in enumerate(names)}
    report = GradientReport(statistics_of(gradients | {"nan": [np.nan], "zero": [0]}, Limits()))
    browser.assert_tidy(found := browser.shown(report.to_svg(), tmp_path))
    assert {*names, "exploding", "vanishing", "not finite"} <= set(found["texts"])
