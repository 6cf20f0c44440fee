"""The handler that writes calls of ops into a graph.

It leaves out a call whose result is a literal, one that changes nothing, and one made before.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from eshkol_lang import limits, ops, places
from eshkol_lang.errors import site
from eshkol_lang.evaluator import invocations
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract, concrete, type_of
from eshkol_lang.tensors.containers import Container, instance
from eshkol_lang.tensors.op import Call, current_handler, handling
from eshkol_lang.tensors.sizes import Size

# These change nothing if they leave the type as it is.
_KEEP_ORDER = {ops.cast, ops.reshape, ops.expand, ops.tile, ops.squeeze, ops.unsqueeze}


class Recorder:
    """An importer sets `scope` to the module of the original that it is translating.

    `checks` are what must hold for the graph's results to mean anything, each with its message.
    """

    def __init__(self, graph: Graph, outer: Recorder | None = None) -> None:
        self.graph = graph
        self.scope: tuple[str, ...] = outer.scope if outer else ()
        self.checks: list[tuple[Abstract, str]] = []
        self.call_count = 0
        self._nodes: limits.Budget = (
            outer._nodes if outer else limits.Budget(limits.NODES, "the model has too many ops")
        )
        self._results: ChainMap[Hashable, Any] = outer._results.new_child() if outer else ChainMap()

    def __call__(self, call: Call) -> Any:
        call = abstracted(call)
        self.call_count += 1
        if call.op.is_random:
            return self.add(call, instance(call.result_type()))
        key = call_key(call)
        if key not in self._results:
            result = infer(call)
            kept = unchanged(call, result)
            self._results[key] = self.add(call, result) if kept is None else kept
        return self._results[key]

    def add(self, call: Call, result: Any) -> Any:
        self._nodes.spend(1)
        self.graph.nodes.append(Node(call, result, self.scope, site.span, invocations.current()))
        return result

    def check(self, valid: Abstract, message: str) -> None:
        self.checks.append((valid, message))

    def checked(self, outputs: Sequence[Abstract]) -> list[Abstract]:
        """Return `outputs`, of which the first tensor now depends on the checks."""
        results = list(outputs)
        first = next((i for i, x in enumerate(results) if not isinstance(x, Container)), None)
        for valid, message in self.checks:
            if first is None:
                raise places.stop("a check has no tensor to go with in")
            results[first] = ops.ensure(results[first], valid, message)
        return results


def is_recording() -> bool:
    return isinstance(current_handler(), Recorder)


def current_recorder() -> Recorder:
    recorder = current_handler()
    assert isinstance(recorder, Recorder)
    return recorder


@contextmanager
def recording(graph: Graph) -> Iterator[Recorder]:
    recorder = Recorder(graph)
    with handling(recorder), rules.noting(graph.equations):
        yield recorder


def call_key(call: Call) -> Hashable:
    """Return what two calls share if they give the same."""
    return call.op, _key(tuple(call.arguments.values()))


def _key(argument: Any) -> Hashable:
    if isinstance(argument, tuple):
        return tuple(map(_key, argument))
    if not isinstance(argument, Abstract) or argument.content is None:
        return argument
    content = argument.content
    return type_of(argument), tuple(content.flat) if content.dtype.hasobject else content.tobytes()


def unchanged(call: Call, result: Any) -> Any | None:
    """Return the literal or the operand that a call's result is, if it needs no computing."""
    if isinstance(result, int | Size):
        return None if call["x"].content is None else result
    if isinstance(result, list | Container):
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
    if op is ops.where and (test := concrete(call["test"])) is not None and test.size:
        return call["then"] if test.all() else None if test.any() else call["otherwise"]
    if op is ops.concat and len(call["tensors"]) == 1:
        return call["tensors"][0]
    if op in (ops.multiply, ops.divide) and _is_one(call["b"]):
        return call["a"]
    return call["b"] if op is ops.multiply and _is_one(call["a"]) else None


def _is_one(value: Abstract) -> bool:
    return value.content is not None and bool((value.content == 1).all())
