"""Counts are judged by closed forms. No test here depends on how long anything takes."""

import json

import numpy as np
import pytest

import eshkol_port
from eshkol_port.insight.profiling.timeline import Interval, seconds_by_kernel
from eshkol_port.insight.words import in_units
from support.models import handwritten, normal

MLP = """(define (hidden p x)
  (tanh (matmul x p.w1)))
(define (forward p [x : (Tensor f32 [n 64])])
  (let ([y (+ (hidden p x) (hidden p (- x)))])
    (matmul y p.w2)))
"""


def profiled(folder, body, x, **weights):
    source = body if "forward" in body else f"(define (forward p x) {body})"
    return eshkol_port.profile(eshkol_port.load(handwritten(folder, source, **weights)), {"x": x})


def test_work_is_charged_to_its_function_and_line(tmp_path):
    profile = profiled(tmp_path, MLP, normal(100, 64), w1=normal(64, 128), w2=normal(128, 10))
    hidden, last = 2 * (2 * 64 + 1) * 100 * 128, 2 * 100 * 128 * 10
    lines = {row["line"]: row for row in profile.lines if row["line"]}
    assert {n: row["flops"] for n, row in lines.items()} == {3: hidden, 5: 100 * 192, 6: last}
    assert (lines[6]["bytes_read"], lines[6]["bytes_written"]) == (4 * 128 * 110, 4 * 100 * 10)
    assert all(row["seconds"] > 0 for row in lines.values())
    functions = {row["name"]: row for row in profile.functions}
    assert (functions["hidden"]["calls"], functions["hidden"]["flops"]) == (2, hidden)
    assert sum(row["flops"] for row in profile.functions) == profile.flops
    assert 0 < sum(row["seconds"] for row in profile.lines) <= profile.seconds
    assert profile.peak_bytes > 4 * (100 * 64 + 64 * 128 + 128 * 10 + 100 * 10)


@pytest.mark.parametrize(
    ("body", "x", "w", "flops"),
    [
        ("(conv x p.w :stride 2 :groups 2)", (3, 4, 9, 9), (6, 2, 3, 3), 2 * 3 * 6 * 16 * 18),
        ('(einsum "abi,aio->abo" x p.w)', (2, 3, 4), (2, 4, 5), 2 * 2 * 3 * 4 * 5),
        ("(exp (matmul x p.w)) (- x)", (2, 4), (4, 4), 8),
        ("(car (scan (lambda (h row) [(matmul h p.w)]) [p.w] [x]))", (7, 1), (4, 4), 7 * 128),
    ],
)
def test_flops_are_those_of_the_formula(body, x, w, flops, tmp_path):
    assert profiled(tmp_path, body, normal(*x), w=normal(*w)).flops == flops


@pytest.mark.parametrize("effect", ["", "(display 1)"])
def test_a_gather_reads_only_its_rows(effect, tmp_path):
    profile = profiled(tmp_path, f"{effect} (gather p.w x)", np.arange(4), w=normal(10_000, 16))
    assert 4 * 4 * 16 <= sum(row["bytes_read"] for row in profile.lines) < 2000


def test_a_loop_that_the_data_ends_is_said_to_be_undercounted(tmp_path):
    profile = profiled(tmp_path, "(while (> (norm x) 1) (set! x (/ x 2))) x", 99 * normal(8))
    assert any("most turns" in note for note in profile.notes)


def test_an_interpreted_model_is_measured_op_by_op(tmp_path):
    body = "(display 1) (matmul x p.w)"
    profile = profiled(tmp_path, body, normal(2, 3), w=normal(3, 5))
    assert (profile.flops, profile.peak_bytes) == (60, None)
    assert "interpreted" in profile.notes[0]
    assert (profile.lines[0]["bytes_read"], profile.lines[0]["bytes_written"]) == (84, 40)


def test_inputs_that_the_model_refuses_are_not_measured(tmp_path):
    with pytest.raises(eshkol_port.EshkolError, match="out of range"):
        profiled(tmp_path, "(gather p.table x)", np.array([5]), table=normal(3, 2))


def test_kernels_that_run_at_once_share_the_time():
    intervals = [("a", 0, 4), ("b", 2, 6), ("loop", 10, 20), ("a", 11, 12), ("a", 12, 14)]
    found = seconds_by_kernel([Interval(*each) for each in intervals], {"loop"})
    assert found == {"a": 6, "b": 3, "loop": 7}


def test_shares_add_up_to_the_time_in_which_anything_ran(rng):
    for _ in range(20):
        spans = np.sort(rng.integers(0, 50, (8, 2)))
        intervals = [Interval(str(rng.integers(3)), *each) for each in spans.tolist()]
        busy = len({tick for start, end in spans for tick in range(start, end)})
        assert sum(seconds_by_kernel(intervals, {"0"}).values()) == pytest.approx(busy)


def test_figures_have_three_digits():
    amounts = 0, 0.0012345, 999.7, 23_140_000_000
    assert [in_units(x, "s") for x in amounts] == ["0 s", "1.23 ms", "1 ks", "23.1 Gs"]


def test_the_command_prints_tables_or_json(cli, tiny):
    found = json.loads(cli("profile tiny --inputs data.npz --json").out)
    assert "[8 5]" in found["inputs"]
    assert found["flops"] == pytest.approx(sum(row["flops"] for row in found["lines"]), abs=20)
    table = cli("profile tiny").out
    assert all(word in table for word in ("FUNCTION", "forward", "BANDWIDTH", "model.esk:"))
