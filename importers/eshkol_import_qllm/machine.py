"""The port of a QLMW file."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict
from pathlib import Path

from eshkol_port.model.port import SOURCE_FILE, Outside, Port, Provenance
from eshkol_qllm import qlmw

_ATTENTION = "wq", "wk", "wv", "wo", "bq"
_SQUARED = "ff_up", "ff_up_b", "ff_down", "ff_down_b"
_KINDS = {1: ("squared", _SQUARED), 2: ("gated", (*_SQUARED, "ff_gate", "ff_gate_b"))}

_ATTEND = """\
;; One head, from the state to the program. These matrices are [out in].
(define (attend p x context)
  (let* ([query (+ (linear x (transpose (slice p.wq [0 {keys}]))) (slice p.bq [0 {keys}]))]
         [keys (linear context (transpose (slice p.wk [0 {keys}])))]
         [contents (linear context (transpose (slice p.wv [0 {values}])))]
         [shares (softmax (/ (sum (* (unsqueeze query 1) keys) -1) (sqrt {values})))]
         [fetched (sum (* (unsqueeze shares 2) contents) 1)])
    (+ x (linear fetched (transpose (slice p.wo [0 {values}] :axis 1))))))"""

_LAYERS = {
    "squared": """\
(define (squared p x)
  (+ x (linear (square (linear x p.ff_up p.ff_up_b)) p.ff_down p.ff_down_b)))""",
    "gated": """\
;; Beyond 20 on either side, a gate is exactly open or shut.
(define (gated p x)
  (let* ([z (linear x p.ff_gate p.ff_gate_b)]
         [gate (where (> z 20) 1 (where (< z -20) 0 (sigmoid z)))])
    (+ x (linear (* gate (linear x p.ff_up p.ff_up_b)) p.ff_down p.ff_down_b))))""",
}


def import_file(path: Path) -> Port:
    """Each layer's part of an array is a weight, under `unused` if no pass reads it."""
    sizes, arrays = qlmw.read(path)
    kinds = [_KINDS.get(int(number)) for number in arrays["ff_type"]]
    passes = {"forward": [*range(sizes.layers - 1)]}
    passes |= {"backward": [*qlmw.BACKWARD_LAYERS]} if sizes.has_backward else {}
    steps = {name: [(n, kind) for n in ns if (kind := kinds[n])] for name, ns in passes.items()}
    used = {(0, name) for name in _ATTENTION}
    used |= {(n, name) for each in steps.values() for n, (_, names) in each for name in names}
    weights, outside = {"unused.ff_type": arrays.pop("ff_type")}, {"unused.ff_type": "ff_type"}
    for name, array in arrays.items():
        for n, part in enumerate(array):
            own = f"{'layers' if (n, name) in used else 'unused'}.{n}.{name}"
            weights[own], outside[own] = part, f"{name}.{n}"
    calls = {name: [(kind, n) for n, (kind, _) in each] for name, each in steps.items()}
    provenance = Provenance(
        weights={own: Outside(name) for own, name in outside.items()},
        metadata={qlmw.METADATA_KEY: json.dumps(asdict(sizes))},
    )
    notes = [f"with {sizes.layers} layers, it has no backward step"] * (not sizes.has_backward)
    return Port({SOURCE_FILE: _source(sizes, calls)}, weights, provenance, notes=tuple(notes))


def _source(sizes: qlmw.Sizes, calls: dict[str, list[tuple[str, int]]]) -> str:
    kinds = {kind for each in calls.values() for kind, _ in each}
    ahead = ["(attend p.layers.0 x context)", *_applied(calls["forward"])]
    definitions = [
        "(require eshkol/xla)\n(provide forward)",
        "(weight unused.* :role constant)",
        _ATTEND.format(keys=qlmw.KEY_WIDTH, values=sizes.head_width),
        *(text for kind, text in _LAYERS.items() if kind in kinds),
        ";; Runs one instruction.\n" + _chain("step p x context", ahead),
    ]
    results = ":forward (step p state context)"
    if "backward" in calls:
        comment = (
            ";; Takes one entry off the machine's own tape. It is not this network's gradient.\n"
        )
        definitions.append(comment + _chain("step-back p x", _applied(calls["backward"])))
        results += " :backward (step-back p state)"
    definitions.append(
        f"(define (forward p\n"
        f"                 [state : (Tensor f32 [batch {sizes.width}])]\n"
        f"                 [context : (Tensor f32 [batch positions {sizes.width}])])\n"
        f"  (record {results}))"
    )
    body = textwrap.indent("\n\n".join(definitions), "  ")
    return f";; A stack machine. `context` is its program.\n\n(module machine\n{body})\n"


def _applied(calls: list[tuple[str, int]]) -> list[str]:
    return [f"({kind} p.layers.{n} x)" for kind, n in calls]


def _chain(header: str, steps: list[str]) -> str:
    *early, last = steps or ["x"]
    bindings = "\n         ".join(f"[x {step}]" for step in early)
    body = f"(let* ({bindings})\n    {last})" if early else last
    return f"(define ({header})\n  {body})"
