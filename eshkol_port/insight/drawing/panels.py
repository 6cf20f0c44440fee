"""A flow, folded: a panel for each function, and in it a box for each form that does work.

Every call of a function falls on the same boxes, which is how repeated layers fold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, takewhile
from typing import Any, Literal

import jax

from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.errors import Span
from eshkol_lang.evaluator.invocations import Invocation
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors.containers import full_type
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms import trees
from eshkol_port.insight.drawing.flow import Flow

Kind = Literal["input", "op", "call", "output"]


@dataclass(eq=False)
class Box:
    """`types` are those of its results, at each call."""

    kind: Kind
    name: str
    span: Span | None = None
    types: dict[Any, str] = field(default_factory=dict)
    weights: dict[str, None] = field(default_factory=dict)
    calls: set[Invocation] = field(default_factory=set)

    @property
    def repeats(self) -> list[int]:
        """How many calls are made here in one call of its own function, from fewest to most."""
        return sorted(set(Counter(each.caller for each in self.calls).values()))

    @property
    def weights_label(self) -> str:
        """What the paths of its weights share, or else each of them."""
        paths = [path.removeprefix("p.").removesuffix(".weight") for path in self.weights]
        levels = zip(*(path.split(".") for path in paths), strict=False)
        shared = [level[0] for level in takewhile(lambda x: len(set(x)) == 1, levels)]
        return ".".join(shared) or " ".join(paths)


@dataclass(eq=False)
class Panel:
    name: str
    calls: set[Invocation] = field(default_factory=set)
    boxes: dict[Hashable, Box] = field(default_factory=dict)
    edges: dict[tuple[Box, Box], None] = field(default_factory=dict)

    def box(self, kind: Kind, name: str, span: Span | None = None) -> Box:
        key = (kind, span) if kind == "op" and span else (kind, span, name)
        return self.boxes.setdefault(key, Box(kind, name, span))


def panels_of(flow: Flow) -> list[Panel]:
    return [*_Folding(flow).panels.values()]


def _type(value: Any) -> str:
    if isinstance(value, int | Size):
        return "integer"
    return str(full_type(tuple(value) if isinstance(value, list) else value))


class _Folding:
    def __init__(self, flow: Flow) -> None:
        self._flow, self.panels = flow, dict[Any, Panel]()
        self._makers = {id(value): node for node in flow.nodes for value in node.values}
        self._weights = {id(value): path for path, value in flow.weights.items()}
        self._names_in = cache(self._names)
        self._entries = {
            id(value): [x for _, x in node.call.tensors()]
            for node in flow.nodes
            for body in node.subgraphs
            for value in body.inputs.values()
        }
        root = self._panel(flow.root)
        for name, value in flow.inputs.items():
            root.box("input", name).types[flow.root] = _type(value)
        for node in flow.nodes:
            self._add(node)
        for name, value in flow.outputs.items():
            (box := root.box("output", name)).types[flow.root] = _type(value)
            self._connect(value, [(flow.root, box)])

    def _panel(self, invocation: Invocation) -> Panel:
        panel = self.panels.setdefault(invocation.code, Panel(invocation.name))
        panel.calls.add(invocation)
        return panel

    def _route(self, node: Node) -> list[tuple[Invocation, Box]]:
        """Return each call that is open at `node`, with the box in it that leads there."""
        chain, route = (node.invocation or self._flow.root).chain(), []
        for caller, callee in pairwise(chain):
            box = self._panel(caller).box("call", callee.name, callee.span)
            box.calls.add(callee)
            route.append((caller, box))
        return [*route, (chain[-1], self._panel(chain[-1]).box("op", node.op.name, node.span))]

    def _add(self, node: Node) -> None:
        invocation, box = (route := self._route(node))[-1]
        if box.name != node.op.name and node.span:  # It is a form that comes to several ops.
            box.name = node.span.text.lstrip("([").split(maxsplit=1)[0].rstrip(")]")
        box.types[invocation] = ", ".join(map(_type, node.values))
        inner = (value for body in node.subgraphs for value in body.outputs.values())
        for value in (*(x for _, x in node.call.tensors()), *inner):
            if path := self._weights.get(id(value)):
                box.weights[self._names_in(invocation).get(id(value), path)] = None
            else:
                self._connect(value, route)

    def _connect(self, value: Any, route: list[tuple[Invocation, Box]]) -> None:
        """Draw the way of `value`: out of the calls that made it, and into those that read it."""
        for start in self._entries.get(id(value), ()):
            self._connect(start, route)
        maker = self._makers.get(id(value))
        made, type_ = self._route(maker) if maker else [], _type(value)
        shared = sum(a is b for (a, _), (b, _) in zip(made, route, strict=False))
        if shared:
            self._join(route[shared - 1][0], made[shared - 1][1], route[shared - 1][1])
        for (caller, call), (invocation, box) in zip(
            made[shared - 1 :], made[shared:], strict=False
        ):
            result = self._panel(invocation).box("output", "result")
            result.types[invocation] = call.types[caller] = type_
            self._join(invocation, box, result)
        for invocation, box in route[shared:]:
            if name := self._names_in(invocation).get(id(value)):
                parameter = self._panel(invocation).box("input", name)
                parameter.types[invocation] = type_
                self._join(invocation, parameter, box)

    def _join(self, invocation: Invocation, source: Box, target: Box) -> None:
        if source is not target:
            self._panel(invocation).edges[source, target] = None

    def _names(self, invocation: Invocation) -> dict[int, str]:
        """Return what a call knows the tensors in its arguments as."""
        if invocation is self._flow.root:
            named = {f"p.{path}": x for path, x in self._flow.weights.items()} | {
                **self._flow.inputs
            }
            return {id(x): name for name, value in named.items() for x in jax.tree.leaves(value)}
        code = invocation.code
        assert code
        names = [*code.required, *code.optional, *code.keyword_names, "rest"]
        return {id(x): name for name, x in arrays_in(names, invocation.arguments).items()}


def arrays_in(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    """Return the arrays in some Eshkol values, by their dotted paths."""
    return {
        path: leaf.array
        for name, value in zip(names, values, strict=False)
        for path, leaf in trees.named_leaves(value, name)
        if isinstance(leaf, Tensor | Scalar)
    }
