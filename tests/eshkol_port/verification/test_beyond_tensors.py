"""`verify` on models with lists, optionals, strings, branches and random draws."""

import numpy as np
import pytest

from eshkol_port import load, verify
from support.models import edit, normal, parse, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")

LISTS = """(seq(float[?, 3]) xs, optional(float[3]) shift) => (seq(float[?, 3]) ys) {
    s = OptionalGetElement(shift)
    ys = SequenceMap(xs) <body = b (float[?, 3] x) => (float[?, 3] y) {
        h = MatMul(x, weight)  t = Add(h, s)  y = Tanh(t) }> }"""
STRINGS = """(string[n] word) => (string[n] label, float[n] score) {
    is_cat = Equal(word, cat)  label = Where(is_cat, pet, word)
    f = Cast <to = 1> (is_cat)  score = Add(f, weight) }"""
BRANCH = """(float[n, 3] x) => (float[n, 3] y) { m = ReduceMean <keepdims = 0> (x)  c = Less(m, big)
    y = If(c) <then_branch = a () => (u) { h = MatMul(x, weight)  u = Tanh(h) },
               else_branch = b () => (u) { u = Neg(x) }> }"""


@pytest.mark.parametrize(
    ("original", "fault"),
    [
        (parse(LISTS, 19, weight=normal(3, 3)), ("tanh", "sin")),
        (parse(STRINGS, 19, cat="cat", pet="pet", weight=normal(1)), ('"pet"', '"pest"')),
        (parse(BRANCH, weight=normal(3, 3), big=np.float32(9)), ("tanh", "sin")),
    ],
    ids=["lists", "strings", "branch"],
)
def test_a_correct_port_passes_and_an_edited_one_fails(original, fault, tmp_path):
    report = verify(port(original, tmp_path), gradients=True)
    assert report.verdict == "pass", str(report)
    assert any(check.name == "weight" and check.status == "pass" for check in report.checks)
    edit(tmp_path / "port", *fault)
    assert verify(load(tmp_path / "port")).verdict == "fail"


def test_given_inputs_may_hold_a_list(tmp_path):
    model = port(parse(LISTS, 19, weight=normal(3, 3)), tmp_path)
    report = verify(model, inputs={"xs": [normal(n, 3) for n in (1, 2, 5)], "shift": normal(3)})
    assert [check.name for check in report.checks if check.status == "pass"] == [
        f"ys.{n}" for n in range(3)
    ]


def test_a_random_output_is_not_checked_unless_its_noise_is_off(tmp_path):
    text = """(float[n] x, float level) => (float[n] y) {
        noise = RandomNormalLike(x)  scaled = Mul(noise, level)  y = Add(x, scaled) }"""
    model = port(parse(text), tmp_path)
    report = verify(model)
    assert {check.status for check in report.checks} == {"not checked"}
    assert "it is random" in str(report)
    assert verify(model, inputs={"x": normal(4), "level": np.float32(0)}).verdict == "pass"
