"""`lora`: the same model, with adapters declared in its source."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.syntax.forms import starts_with
from eshkol_lang.syntax.reader import read
from eshkol_lang.syntax.writer import write
from eshkol_port._arguments import finite_number, require, texts, whole_number
from eshkol_port.model.globs import matching
from eshkol_port.model.model import Model, require_model
from eshkol_port.model.port import SOURCE_FILE, Port

_PRODUCTS = {ops.linear, ops.matmul, ops.conv, ops.conv_transpose}


def lora(
    model: Model,
    *,
    rank: int = 8,
    alpha: float | None = None,
    target_modules: Sequence[str] | str = (),
) -> Model:
    """Return `model` with a low-rank adapter on some matrices, and its other weights frozen.

    `target_modules` are globs of paths. By default, each matrix of a linear layer or a convolution
    gets one. A weight that was added to a port, such as a new head, goes on training whole.
    """
    require_model(model)
    rank = whole_number("the rank", rank, least=1)
    alpha = 2 * rank if alpha is None else finite_number("alpha", alpha)
    require(alpha > 0, "alpha", "more than 0", alpha)
    if model._program.adapters:
        hint = "train it as it is, or export it, which merges them, and import that"
        raise EshkolError("usage", "this model has adapters already", hint=hint)
    added = _added(model)
    matrices = [p for p, x in model._trained().items() if x.ndim > 1 and p not in added]
    globs = texts("the target modules", target_modules)
    chosen = matching(globs, matrices, "matrices that train") if globs else _usual(model, matrices)
    if not chosen:
        hint = "name the weights to adapt, with --lora-targets"
        raise EshkolError("weights", "the model shows no layer's matrix to adapt", hint=hint)
    forms = [
        f"(weight {_name(x)} :lora {rank} :alpha {alpha:g})" for x in _globs(chosen, model._weights)
    ]
    forms += [f"(weight {_name(path)} :role trained)" for path in added]
    sources = {**model._sources, SOURCE_FILE: _with_forms(model.source, forms)}
    port = Port(sources, model._weights, replace(model._provenance))
    return Model(port, model._home, model._allow)


def _added(model: Model) -> list[str]:
    declared = {each.path for each in model._program.declarations if each.init}
    return [path for path in model._trained() if path in declared and model._provenance.original]


def _usual(model: Model, matrices: list[str]) -> list[str]:
    """An embedding table is left out, also where it serves as the last layer too."""
    if (graph := model._graph) is None:
        return []
    users = graph.users()
    used = {
        weight.name: {node and node.op for node in users.get(value, ())}
        for value, weight in graph.weights.items()
    }
    return [path for path in matrices if used.get(path) and used[path] <= _PRODUCTS]


def _globs(chosen: list[str], weights: Collection[str]) -> list[str]:
    """Put `*` for the numbers of layers, wherever that adds no weight."""

    def widest(path: str) -> str:
        glob = re.sub(r"(?<![^._])\d+(?![^.])", "*", path)
        matched = {each for each in weights if fnmatchcase(each, glob)}
        return glob if matched and matched <= set(chosen) else path

    return list(dict.fromkeys(map(widest, chosen)))


def _name(path: str) -> str:
    return path if re.fullmatch(r"[A-Za-z_*][\w.*-]*", path, re.ASCII) else write(path)


def _with_forms(text: str, forms: list[str]) -> str:
    last = read(Source(SOURCE_FILE, text))[-1]
    if not (starts_with(last, "module") and last.span):
        return "\n".join([text.rstrip(), "", *forms, ""])
    end = last.span.end - 1
    return text[:end].rstrip() + "\n\n  " + "\n  ".join(forms) + text[end:]
