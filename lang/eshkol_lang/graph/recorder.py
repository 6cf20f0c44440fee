"""The handler that writes calls of ops into a graph.

It leaves out a call whose result is a literal, one that changes nothing, and one made before.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from eshkol_lang import ops
from eshkol_lang.errors import site
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import Call, handling
from eshkol_lang.tensors.sizes import Size

# These change nothing if they leave the type as it is.
_KEEP_ORDER = {ops.cast, ops.reshape, ops.expand, ops.tile, ops.squeeze, ops.unsqueeze}


class Recorder:
    """An importer sets `scope` to the module of the original that it is translating."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scope: tuple[str, ...] = ()
        self._results: dict[Hashable, Any] = {}

    def __call__(self, call: Call) -> Any:
        call = abstracted(call)
        key = call.op, _key(tuple(call.arguments.values()))
        if key not in self._results:
            self._results[key] = self._record(call)
        return self._results[key]

    def _record(self, call: Call) -> Any:
        result = infer(call)
        if (kept := unchanged(call, result)) is not None:
            return kept
        self.graph.nodes.append(Node(call, result, self.scope, site.span))
        return result


@contextmanager
def recording(graph: Graph) -> Iterator[Recorder]:
    recorder = Recorder(graph)
    with handling(recorder), rules.noting(graph.equations):
        yield recorder


def _key(argument: Any) -> Hashable:
    if isinstance(argument, tuple):
        return tuple(map(_key, argument))
    if not isinstance(argument, Abstract) or argument.content is None:
        return argument
    content = argument.content
    return type_of(argument), tuple(content.flat) if argument.holds_sizes else content.tobytes()


def unchanged(call: Call, result: Any) -> Any | None:
    """Return the literal or the operand that a call's result is, if it needs no computing."""
    if isinstance(result, int | Size):
        return None if call["x"].content is None else result
    if isinstance(result, list):
        return None
    kept = _given_back(call) if result.content is None else result
    return kept if kept is not None and type_of(kept) == type_of(result) else None


def _given_back(call: Call) -> Abstract | None:
    """Return the operand that the call gives back, provided that the result has its type."""
    op = call.op
    if op in _KEEP_ORDER or (op is ops.slice_ and call["bounds"][2:] in ((), (1,), (None,))):
        return call["x"]
    if op is ops.permute and list(call["order"]) == sorted(range(call["x"].ndim)):
        return call["x"]
    if op is ops.concat and len(call["tensors"]) == 1:
        return call["tensors"][0]
    if op in (ops.multiply, ops.divide) and _is_one(call["b"]):
        return call["a"]
    return call["b"] if op is ops.multiply and _is_one(call["a"]) else None


def _is_one(value: Abstract) -> bool:
    return value.content is not None and bool((value.content == 1).all())
