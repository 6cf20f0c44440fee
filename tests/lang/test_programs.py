"""Whole programs in both dialects, run as a user runs them."""

import re
import shutil
from pathlib import Path

import pytest

from support.models import SHARED, listing, needs_shared

EXAMPLES = Path(__file__).parents[2] / "examples"
NUMBER = re.compile(r"(?<![\w/])-?\d+\.?\d*(?:e[+-]?\d+)?(?![\w/])")


def run(cli, text):
    Path("program.esk").write_text(text, encoding="utf-8")
    outcome = cli("run program.esk")
    assert (outcome.status, outcome.err) == (0, "")
    return outcome.out


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("eshkol/programs/*.esk")), ids=lambda p: p.stem)
def test_a_program_prints_what_the_public_compiler_does(path, cli):
    printed, expected = cli("run", path).out, path.with_suffix(".out").read_text("utf-8")
    assert NUMBER.sub("N", printed) == NUMBER.sub("N", expected)
    numbers, wanted = ([*map(float, NUMBER.findall(text))] for text in (printed, expected))
    assert numbers == pytest.approx(wanted, rel=1e-9, abs=1e-9)


@needs_shared
def test_the_gradient_suite_passes_right_gradients_and_fails_a_wrong_one(cli):
    suite = listing("001", "6.3 Gradient Verification").replace("(let ((diff", "(let* ((diff")
    suite += (Path(__file__).parent / "programs" / "backward_passes.esk").read_text("utf-8")
    assert re.findall("PASS|FAIL", run(cli, suite + "(run-gradient-tests)")) == ["PASS"] * 9
    wrong = "(check-gradient (lambda (x) (tensor-sum (* x x))) #(1 2) #(2 4.01))"
    assert re.findall("PASS|FAIL", run(cli, suite + wrong)) == ["FAIL"]


@needs_shared
def test_the_listed_onnx_procedures_work(cli):
    definitions = listing("000", "9.2 ONNX").partition(";; Use imported")[0]
    printed = run(
        cli,
        definitions
        + """(require eshkol/xla)
             (export-onnx (lambda (x) (* x x)) "square.onnx" (ones 2))
             (define f (import-onnx "square.onnx"))
             (display (gradient (lambda (x) (sum (f x))) (tensor [1 2 3])))""",
    )
    assert printed == "#(2 4 6)"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("calculus", r"point: 9/4\n.*\(0 1 0 0.333.*curl #\(0 0 2\), divergence 6.*\(802 -400\)"),
        ("iterate", "both ways agree: #t"),
        ("train_transformer", r"step 0: loss [12]\..*step 200: loss 0\.0.*agrees: #t"),
    ],
)
@pytest.mark.full
def test_an_example_prints_what_it_sets_out_to(name, expected, cli):
    shutil.copytree(EXAMPLES, "examples")
    outcome = cli(f"run examples/{name}.esk")
    assert outcome.status == 0, outcome.err
    assert re.search(expected, outcome.out, re.DOTALL), outcome.out
