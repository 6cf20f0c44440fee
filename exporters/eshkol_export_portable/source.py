"""The text of `model.esk`: how to call it, the helpers that it needs, and `forward`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np

from eshkol_export_portable.bindings import Body
from eshkol_export_portable.names import Names, identifier
from eshkol_export_portable.terms import Lacking, Term, Text, stored_shape, to_form
from eshkol_export_portable.translation import WEIGHTS, Translation
from eshkol_lang.errors import Source, aligned
from eshkol_lang.graph.graph import Graph
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.forms import names_in
from eshkol_lang.syntax.layout import flat, lay_out
from eshkol_lang.syntax.reader import read
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

FIRST_LINE = ";;; A portable export by eshkol-port, in the dialect of tsotchke/eshkol 1.3.4."

_HELPER_FILES = "shapes", "structure", "arithmetic", "layers", "attention"
_OTHER_RESERVED = WEIGHTS, "forward", "main", "else", "model-load", "model-save"
_HEADER = """{first_line}
;;;
;;;   (load "FOLDER/model.esk")
;;;   (define p (load-weights "FOLDER/weights.eskm"))
;;;   (forward p{inputs})
;;;
;;; The path of the weights is absolute, or starts from the working folder. Every tensor is float64,
;;; and a named size is any from 1 up. `forward` {returns}.
;;;
{table}"""


@dataclass(frozen=True)
class Helper:
    text: str
    names: frozenset[str]


@cache
def helpers() -> dict[str, Helper]:
    """Return the definitions that an export may copy, each with its comment."""
    found = {}
    for file in _HELPER_FILES:
        text = (resources.files(__package__) / "helpers" / f"{file}.esk").read_text("utf-8")
        for paragraph in text.strip().split("\n\n")[1:]:
            (form,) = read(Source(file, paragraph))
            name = re.findall(r"^\(define \((\S+)", paragraph, re.MULTILINE)[0]
            found[name] = Helper(paragraph, frozenset(names_in(form)))
    return found


def portable_source(graph: Graph) -> tuple[str, dict[str, np.ndarray]]:
    """Return the text, and the tensors that it reads from the file of weights."""
    names = Names([*Interpreter().standard_names(), *helpers(), *_OTHER_RESERVED])
    translation = Translation(graph, names)
    forward = to_form(_forward(translation, Body(translation, names)))
    needed = _needed(["load-weights", *names_in(forward)])
    parts = _header(translation), "(provide forward load-weights)", *needed, lay_out(forward)
    return "\n\n".join(parts) + "\n", translation.stored


def _needed(names: Iterable[str]) -> list[str]:
    waiting, found = set(names), set[str]()
    while waiting := (waiting & helpers().keys()) - found:
        found |= waiting
        waiting = {name for each in waiting for name in helpers()[each].names}
    return [helper.text for name, helper in helpers().items() if name in found]


def _forward(translation: Translation, body: Body) -> Term:
    checks = [
        ("check-shape", Text(name), name, [*map(translation.sizes.term, stored_shape(x.shape))])
        for x, name in translation.inputs.items()
    ]
    result = ("list", *body.results) if body.results[1:] else body.results[0]
    steps = [*checks, *translation.sizes.checks(), *_within(body.bindings, [result])]
    signature = "forward", WEIGHTS, *translation.inputs.values()
    return "define", signature, *_within(translation.readings, steps)


def _within(bindings: list[tuple[str, Term]], body: list[Term]) -> list[Term]:
    return [("let*", tuple(bindings), *body)] if bindings else body


def _header(translation: Translation) -> str:
    graph = translation.graph
    rows = [("input", name, *_described(x, translation)) for x, name in translation.inputs.items()]
    rows += [
        ("output", identifier(name, "output"), *_described(y, translation))
        for name, y in graph.outputs.items()
    ]
    return _HEADER.format(
        first_line=FIRST_LINE,
        inputs="".join(f" {name}" for name in translation.inputs.values()),
        returns="returns a list of the outputs" if len(graph.outputs) > 1 else "returns the output",
        table="\n".join(f";;;   {line}" for line in aligned(rows)),
    )


def _described(x: Abstract, translation: Translation) -> tuple[str, str]:
    try:
        shape = flat(to_form(tuple(map(translation.sizes.term, stored_shape(x.shape)))))
    except Lacking:
        shape = f"rank {x.ndim}"
    if x.dtype == dtypes.BOOL:
        return shape, "0 for false, 1 for true"
    return shape, "whole numbers" if dtypes.is_integer(x.dtype) else ""
