"""Identifiers for the things in a port, whatever characters their outside names hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from itertools import takewhile

from eshkol_lang import ops
from eshkol_lang.errors import Source
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Node
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.numerals import parse_number
from eshkol_lang.tensors import dtypes

WEIGHTS = "p"

_NOUNS = {
    ops.add: "total",
    ops.subtract: "difference",
    ops.multiply: "scaled",
    ops.divide: "scaled",
    ops.matmul: "scores",
    ops.softmax: "probabilities",
    ops.log_softmax: "log-probabilities",
    ops.linear: "projected",
    ops.conv: "features",
    ops.conv_transpose: "features",
    ops.gather: "rows",
    ops.arange: "positions",
    ops.concat: "joined",
    ops.split: "parts",
    ops.where: "chosen",
    ops.to_integer: "size",
    ops.full: "filled",
    **dict.fromkeys([ops.layer_norm, ops.rms_norm, ops.batch_norm, ops.group_norm], "normalized"),
    **dict.fromkeys([ops.max_pool, ops.avg_pool, ops.mean], "pooled"),
    **dict.fromkeys([ops.relu, ops.gelu, ops.silu, ops.tanh, ops.leaky_relu], "hidden"),
    ops.sigmoid: "gate",
    ops.nonzero: "positions",
    control.BRANCH: "chosen",
    control.LOOP: "looped",
    control.SCAN: "scanned",
}
# A value keeps its name through these.
REARRANGING = {
    *(ops.reshape, ops.permute, ops.transpose, ops.squeeze, ops.unsqueeze, ops.expand),
    *(ops.cast, ops.slice_),
}


def word(text: str) -> str:
    """Return `text` with an underscore for each run of characters that a name cannot hold."""
    return re.sub(r"[^\w-]+", "_", re.sub(r"^[^\w]+|[^\w]+$", "", text))


def kebab(text: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_+", "-", word(text)).lower().strip("-")


def noun(node: Node) -> str:
    """Return a name for a node's result that says only how it was made."""
    is_test = {tensor.dtype for tensor in node.tensors} == {dtypes.BOOL}
    return "mask" if is_test else _NOUNS.get(node.op, "y")


@cache
def _builtins() -> frozenset[str]:
    module = Interpreter().load(Source("<names>", "(require eshkol/xla)"))
    return frozenset(
        {*module.visible(), WEIGHTS, "forward", "else", "_", "Tensor", "List", "Optional"}
    )


class Namespace:
    """Hands out names that are distinct, shadow nothing built in, and never read as numbers."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def claim(self, wanted: str, kind: str, separator: str = "_") -> str:
        """Return `wanted` if it can be had. Otherwise it gets `kind`, or a number, added."""
        name = word(wanted) or kind
        if name[0].isdigit() or parse_number(name) is not None:
            name = f"{kind}{separator}{name}"
        elif name in _builtins():
            name = f"{name}{separator}{kind}"
        free = name
        while free in self.taken or free in _builtins():
            self._suffixes[name] += 1
            free = f"{name}{separator}{self._suffixes[name] + 1}"
        self.taken.add(free)
        return free

    def release(self, name: str, keeping: Collection[str]) -> None:
        if name not in keeping:
            self.taken.discard(name)


def common_start(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the parts with which all of `paths` begin."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return tuple(column[0] for column in columns)
