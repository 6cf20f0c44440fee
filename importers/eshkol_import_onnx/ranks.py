"""Nodes whose result has a rank that is known only at run time.

Ops need their operands' ranks. So the rest of the graph is translated once for each rank, as the
sides of an `if`. A side on which it makes no sense is left out, and the port checks for that case.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import current_recorder
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_onnx_ops.table import Unsupported

Rest = Callable[[Sequence[Any]], list[Any]]
"""From a node's results to the outputs of its graph."""

_MOST_COPIES = 16

copies: ContextVar[list[str]] = ContextVar("copies")


def fork(test: Abstract, subject: str, *ways: Callable[[], list[Any]]) -> list[Any]:
    if (holds := concrete(test)) is not None:
        return ways[not holds]()
    sides: dict[int, control.Side] = {}
    for position, way in enumerate(ways):
        try:
            sides[position] = control.side(way)
        except EshkolError as error:
            if error.code != "invalid-model" or (position and not sides):
                raise
    if len(sides) == 2:
        copies.get().append(subject)
        if len(copies.get()) >= _MOST_COPIES:
            raise Unsupported("a rank that depends on the inputs, as too many others here do")
        return control.branch(test, sides[0], sides[1])
    ((position, (subgraph, results)),) = sides.items()
    valid = ops.logical_not(test) if position else test
    message = f"{subject} gives a rank that the rest cannot take"
    return _inlined(subgraph.close(results, [None] * len(results)), valid, message)


def _inlined(graph: Graph, valid: Abstract, message: str) -> list[Any]:
    """The check goes before the first node that it can, so that its error is the one seen."""

    def checked(x: Abstract) -> Abstract:
        return ops.ensure(x, valid, message) if type(x) is Abstract else x

    nodes, outputs = current_recorder().graph.nodes, list(graph.outputs.values())
    for position, node in enumerate(graph.nodes):
        if any(type(x) is Abstract and x.content is None for _, x in node.call.tensors()):
            node.call = node.call.map_tensors(lambda _, x: checked(x) if x.content is None else x)
            nodes += graph.nodes[position:]
            return outputs
        nodes.append(node)
    return list(map(checked, outputs))


def squeezed(x: Abstract, subject: str, rest: Rest, start: int = 0) -> list[Any]:
    """Go on with `x` less each axis from `start` on that turns out to have size 1."""
    if start == x.ndim:
        return rest([x])
    return fork(
        ops.equal(literal(x.shape[start], dtypes.I64), 1),
        subject,
        lambda: squeezed(ops.squeeze(x, start), subject, rest, start),
        lambda: squeezed(x, subject, rest, start + 1),
    )
