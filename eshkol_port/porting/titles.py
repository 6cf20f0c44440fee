"""What to call each function: for the module that its weights are in, or for what it makes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_port.porting.layers import ACTIVATIONS, NORMS, ROLES
from eshkol_port.porting.names import Namespace, is_builtin, kebab
from eshkol_port.porting.sharing import Function
from eshkol_port.porting.steps import Block, nodes_in

_MLP = {ops.linear, ops.multiply, *NORMS, *ACTIVATIONS}
_STACKS = ("encoder", "decoder", "lstm", "gru", "rnn")


def choose_titles(
    functions: Sequence[Function], nouns: Mapping[Value, str], namespace: Namespace
) -> dict[Function, str]:
    """Functions that want one name all take a longer one, such as `encoder-self-attention`."""
    wishes = {function: _of_function(function, nouns) for function in functions}
    rivals = Counter(titles[0] for titles in wishes.values())
    chosen = {}
    for function, (best, *longer) in wishes.items():
        titles = [*longer, best] if rivals[best] > 1 else [best, *longer]
        free = (title for title in titles if not (title in namespace.taken or is_builtin(title)))
        chosen[function] = namespace.claim(next(free, best), "block", "-")
    return chosen


def _of_function(function: Function, nouns: Mapping[Value, str]) -> list[str]:
    """One that makes queries and keys alike is named for neither."""
    roles = {block.home[-1] for block in function.blocks if block.home} & set(ROLES)
    return ["project-heads"] if len(roles) > 1 else _wishes(function.blocks[0], nouns)


def _wishes(block: Block, nouns: Mapping[Value, str]) -> list[str]:
    if not block.owns:
        return ["block" if block.is_item else _of_preparation(block, nouns[block.result])]
    words = (kebab(re.sub(r"\d+$" if block.is_item else "_0$", "", part)) for part in block.home)
    telling = [word for word in words if word not in ("", "model") and not word.isdigit()]
    *outer, last = telling or ["block" if block.is_item else "backbone"]
    outer = [*map(_singular, outer)]
    used = {node.op for node in nodes_in([block])}
    is_numbered = block.is_item or block.home[-1].isdigit()
    if is_numbered and not block.is_item and ops.linear in used and used <= _MLP:
        last = "mlp"
    elif is_numbered:
        return _of_item(outer, _singular(last) if len(last) > 1 else "block")
    elif last in ("self", "attention"):
        last = "self-attention"
    elif is_builtin(last) or any(op.name == last for op in used):
        last = f"{last}-layers"
    return [last, *(f"{word}-{last}" for word in outer)]


def _of_item(outer: Sequence[str], last: str) -> list[str]:
    """A bare `layer` is what a fold calls the weights."""
    qualified = [f"{word}-{last}" for word in reversed(outer)]
    if last in ("layer", "block"):
        return qualified or ["block"]
    return [f"{last}-layer" if last in _STACKS else last, *qualified]


def _of_preparation(block: Block, result: str) -> str:
    if block.weights and set(block.weights).issuperset(block.inputs):
        return "prepare-weights"
    return "rotary-tables" if result in ("cosines", "sines") else f"make-{result}"


def _singular(word: str) -> str:
    return re.sub(r"(?<=[^s])s$", "", word)
