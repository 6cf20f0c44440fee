"""A recorded graph as terms: one for each tensor, or else a list of what the dialect lacks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from eshkol_export_portable.free_sizes import FreeSizes
from eshkol_export_portable.names import Names, identifier, plain
from eshkol_export_portable.terms import (
    Lacking,
    Term,
    Text,
    in_float64,
    map_leaves,
    reshaped,
)
from eshkol_export_portable.writers import WRITERS
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError, Span
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.sizes import Size

WEIGHTS = "p"
"""The parameter of `forward` that holds the weights."""

_MOST_IN_SOURCE = 8
# On integers narrower than 64 bits, these wrap around where floats would not.
_MAY_OVERFLOW = {
    *(ops.add, ops.subtract, ops.multiply, ops.negate, ops.absolute, ops.square, ops.power),
    *(ops.matmul, ops.sum_, ops.arange),
}


class Translation:
    """In `terms` and `outputs`, the only tensors left are the results of nodes.

    `readings` binds each free size to an axis of an input. `stored` is what the terms read from
    the file of weights.
    """

    def __init__(self, graph: Graph, names: Names) -> None:
        self.graph = graph
        self.inputs = {x: names.fresh(identifier(n, "input")) for n, x in graph.inputs.items()}
        self.sizes = FreeSizes(graph.equations)
        self.readings: list[tuple[str, Term]] = []
        self.terms: dict[Abstract, Term] = {}
        self.stored: dict[str, np.ndarray] = {}
        self._entries: dict[Abstract, str] = {}
        self._entry_names = Names()
        self._lacks: list[tuple[Span | None, str]] = []

        for name, x in graph.inputs.items():
            with self._noting(None, f"the input {name}: "):
                _check_type(x)
            self._read_sizes(x, names)
        for node in graph.nodes:
            with self._noting(node.span):
                self._translate(node)
            if self._lacks:
                self.sizes.excuse(node)
        self.outputs: list[Term] = []
        for name, y in graph.outputs.items():
            with self._noting(None, f"the output {name}: "):
                self.outputs.append(self._resolved(y))
        if self._lacks:
            raise _refusal(self._lacks)

    @contextmanager
    def _noting(self, span: Span | None, subject: str = "") -> Iterator[None]:
        try:
            yield
        except Lacking as lack:
            self._lacks.append((span, f"{subject}{lack}"))

    def _read_sizes(self, x: Abstract, names: Names) -> None:
        for axis, size in enumerate(x.shape):
            if self.sizes.is_new(size):
                self.sizes.define(size, name := names.fresh(identifier(str(size), "free-size")))
                self.readings.append((name, ("size", self.inputs[x], axis)))

    def _translate(self, node: Node) -> None:
        if node.op not in WRITERS:
            inside = (each for graph in node.subgraphs for each in graph.all_nodes())
            self._lacks += [(each.span, each.op.name) for each in inside if each.op not in WRITERS]
            raise Lacking(node.op.name)
        _check_node(node)
        self.sizes.settle(node)
        written = WRITERS[node.op](node.result, **node.call.arguments)
        terms = written if isinstance(node.result, list) else [written]
        self.terms.update(zip(node.tensors, map(self._resolved, terms), strict=True))

    def _resolved(self, term: Term) -> Term:
        return map_leaves(self._leaf, term)

    def _leaf(self, leaf: Term) -> Term:
        if isinstance(leaf, Size):
            return self.sizes.term(leaf)
        if not isinstance(leaf, Abstract):
            return leaf
        if weight := self.graph.weights.get(leaf):
            return self._entry(leaf, weight.name, weight.array)
        if leaf.content is None:
            return self.inputs.get(leaf, leaf)
        _check_type(leaf)
        if leaf.holds_sizes:
            numbers = [("*", 1.0, self.sizes.term(size)) for size in leaf.content.flat]
        elif leaf.content.size > _MOST_IN_SOURCE:
            return self._entry(leaf, "constant", leaf.content)
        else:
            numbers = in_float64(leaf.content).ravel().tolist()
        return reshaped(("tensor", *numbers), [len(numbers)], leaf.shape)

    def _entry(self, x: Abstract, name: str, array: np.ndarray) -> Term:
        if x not in self._entries:
            _check_type(x)
            elements = in_float64(np.atleast_1d(array))
            self._entries[x] = self._entry_names.fresh(plain(name))
            self.stored[self._entries[x]] = elements
        return "weight", WEIGHTS, Text(self._entries[x])


def _check_type(x: Abstract) -> None:
    if isinstance(x, Container):
        raise Lacking("a list, an optional or a tensor of unknown rank")
    if x.dtype == dtypes.STRING or dtypes.is_complex(x.dtype):
        raise Lacking(f"a tensor of {dtypes.name_of(x.dtype)}")
    if 0 in x.shape:
        raise Lacking("a tensor without elements")


def _check_node(node: Node) -> None:
    if sizes.has_size(node.call.arguments.get("axis")):
        raise Lacking(f"{node.op.name} along an axis that is not fixed")
    for result in node.tensors:
        _check_type(result)
        is_narrow = dtypes.is_integer(result.dtype) and result.dtype != dtypes.I64
        if is_narrow and node.op in _MAY_OVERFLOW:
            raise Lacking(f"{node.op.name} in {dtypes.name_of(result.dtype)}, which wraps around")


def _refusal(lacks: list[tuple[Span | None, str]]) -> EshkolError:
    located = {(span.source.name, span.line, what) for span, what in lacks if span}
    lines = [what for span, what in lacks if not span]
    lines += [f"{file}:{line}: {what}" for file, line, what in sorted(located)]
    return EshkolError(
        "unsupported",
        "\n  ".join(["the public Eshkol compiler lacks what this model needs:", *lines]),
        hint="rewrite these parts of the source, or export to ONNX",
    )
