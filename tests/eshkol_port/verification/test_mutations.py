"""Seeded faults in ported models: how many `verify` catches, and how many it places."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice

import jax
import numpy as np
import onnx
import pytest

from eshkol_lang.errors import Source
from eshkol_lang.syntax.forms import Atom, Group
from eshkol_lang.syntax.reader import read
from eshkol_port import EshkolError, Model, import_model, verify
from eshkol_port.model.port import Port
from eshkol_port.verification import cases
from eshkol_port.verification.runs import Runs
from support.originals import ORIGINALS

pytestmark = pytest.mark.full

ACTIVATIONS = "gelu", "relu", "silu", "tanh", "sigmoid"
LAYERS = *ACTIVATIONS, "linear", "conv", "layer-norm", "softmax", "+"


@dataclass
class Mutant:
    kind: str
    lines: list
    source: str
    weights: dict


def groups(form):
    if isinstance(form, Group):
        yield form
        for item in form.items:
            yield from groups(item)


def rewrites(form):
    """Yield the kind and the new text of each fault that a call can have."""
    head, *rest = [item.span.text for item in form.items]
    text, opened = form.span.text, form.span.text[:-1]
    if head in ("-", "/", "matmul") and len(rest) == 2:
        yield "swapped operands", f"({head} {rest[1]} {rest[0]})"
    for one, other in [("query", "key"), ("key", "value"), ("gate_w", "up_w"), ("point", "gate")]:
        if head in ("linear", "conv") and one in rest[1]:
            yield "swapped operands", f"({head} {rest[0]} {' '.join(rest[1:]).replace(one, other)})"
    for axis in ("0", "1", "-2"):
        if head in ("softmax", "log-softmax", "mean", "sum", "unsqueeze"):
            yield "axis", f"({head} {rest[0]} {axis} {' '.join(rest[2:])})"
        if head in ("layer-norm", "rms-norm"):
            yield "axis", f"{opened} :axis {axis})"
    for eps in ("1e-2", "3e-3", "1e-7") if head.endswith("-norm") else ():
        yield "epsilon", re.sub(r"\s+:eps \S+$", "", opened) + f" :eps {eps})"
    if head in ACTIVATIONS:
        yield from (
            ("activation", f"({other} {rest[0]})") for other in ACTIVATIONS if other != head
        )
        yield "activation", f"(gelu {rest[0]} :approximate #t)"
    if head in LAYERS:
        yield "scale", f"(* 1.02 {text})"
        yield "stop-gradient", f"(stop-gradient {text})"
        for factor in ("1.01", "-1"):
            yield (
                "custom rule",
                f"((custom-vjp (lambda (v) v) (lambda (v g) [(* {factor} g)])) {text})",
            )
    for item in form.items[1:]:
        if head in ("*", "/") and isinstance(item, Atom) and type(item.value) is float:
            yield "scale", text.replace(item.span.text, repr(item.value * 1.25))
    if head == "+" and len(rest) == 2:
        yield from (("dropped residual", each) for each in rest)
    for name in rest:
        if re.fullmatch(r"\w*mask", name) and "[" not in "".join(rest[:2]):
            yield from (
                ("mask", text.replace(name, f)) for f in (f"(expt {name} 0)", f"(flip {name} -1)")
            )


def mutants(model):
    source, weights = model.source, {path: np.asarray(x) for path, x in model._weights.items()}
    for form in groups(read(Source("model.esk", source))[0]):
        for kind, text in rewrites(form) if form.opener == "(" and form.items[1:] else ():
            changed = source[: form.span.start] + text + source[form.span.end :]
            yield Mutant(kind, [form.span.line], changed, weights)
    users = model._graph.users()
    for value, weight in model._graph.weights.items():
        x, lines = weights[weight.name], [node.span.line for node in users[value]]
        if weight.role == "trained":
            yield Mutant(
                "weight off by 1%", lines, source, weights | {weight.name: x * np.float32(1.01)}
            )
        if x.ndim > 1 and x.shape[0] == x.shape[1]:
            yield Mutant(
                "transposed weight", lines, source, weights | {weight.name: x.swapaxes(0, 1)}
            )


def behaviour(model, inputs):
    """Yield the float64 outputs, and then their gradients."""
    runs = Runs(model, inputs)
    yield (outputs := runs.outputs(runs.point))
    yield runs.gradients(
        runs.point, {n: np.cos(np.arange(y.size)).reshape(y.shape) for n, y in outputs.items()}
    )


def is_real_fault(changed, inputs, original):
    """A source that no longer runs, or gives other shapes, is too easy to count."""
    try:
        for ours, theirs in zip(behaviour(changed, inputs), original, strict=True):
            if any(ours[key].shape != y.shape for key, y in theirs.items()):
                return False
            sizes = {key: np.linalg.norm(y) for key, y in theirs.items()}
            if any(
                not np.linalg.norm(ours[k] - theirs[k]) <= 1e-4 * s
                for k, s in sizes.items()
                if s > 1e-9
            ):
                return True
    except EshkolError:
        pass
    return False


def real_faults(model, each_kind):
    inputs, by_kind = next(cases.generate(model, seed=99)).inputs, defaultdict(list)
    original = list(behaviour(model, inputs))
    for mutant in mutants(model):
        by_kind[mutant.kind].append(mutant)
    for alike in by_kind.values():
        random.Random(0).shuffle(alike)
        ports = (
            (m, Model(Port({"model.esk": m.source}, m.weights, model._provenance))) for m in alike
        )
        yield from islice(
            (each for each in ports if is_real_fault(each[1], inputs, original)), each_kind
        )


@pytest.mark.parametrize(
    ("each_kind", "least"), [(1, 25), pytest.param(5, 100, marks=pytest.mark.exhaustive)]
)
def test_faults_are_caught_and_placed(each_kind, least, tmp_path, quickly_compiled):
    made, caught, placed, exact = Counter(), Counter(), Counter(), Counter()
    for name, build in ORIGINALS.items():
        onnx.save(build(np.random.default_rng(0)), tmp_path / f"{name}.onnx")
        with jax.enable_x64(True):
            for mutant, model in real_faults(import_model(tmp_path / f"{name}.onnx"), each_kind):
                report = verify(model)
                report = verify(model, gradients=True) if report.passed else report
                lines = [fault.line for fault in report.faults[:1]]
                is_placed = any(abs(a - b) <= 3 for a in lines for b in mutant.lines)
                made[mutant.kind] += 1
                caught[mutant.kind] += report.verdict == "fail"
                placed[mutant.kind] += is_placed
                exact[mutant.kind] += bool(set(lines) & set(mutant.lines))
    for kind in sorted(made):
        print(f"| {kind} | {made[kind]} | {caught[kind]} | {placed[kind]} | {exact[kind]} |")
    assert made.total() >= least
    assert caught.total() >= 0.99 * made.total()
    assert placed.total() >= 0.9 * made.total()
