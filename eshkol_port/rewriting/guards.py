"""Keeping the branch that `where` does not choose out of the gradient.

`(where (> x 0) (sqrt x) 0)` has the right value, but its gradient multiplies 0 by the slope of
`sqrt` at a negative number, which is NaN. So the op gets a harmless operand where it is not chosen.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.graph.recorder import recording
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Call
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar

# The parameter at which each op can go wrong, and a value at which it does not.
_HARMLESS = {
    **dict.fromkeys([ops.sqrt, ops.log], ("x", 1)),
    **dict.fromkeys([ops.exp, ops.asin, ops.acos, ops.atanh], ("x", 0)),
    ops.acosh: ("x", 2),
    ops.divide: ("b", 1),
    ops.power: ("base", 1),
}
_TURNED_ANGLE = Made(ops.atan, Made(ops.divide, Named("y"), Named("x"), name="ratio")) + math.pi


def guard_branches(graph: Graph) -> None:
    producers, users = graph.producers(), graph.users()
    order = {node: position for position, node in enumerate(graph.nodes)}
    ahead: defaultdict[Node, list[Node]] = defaultdict(list)
    for choice in (node for node in graph.nodes if node.op is ops.where):
        for side in ("then", "otherwise"):
            found = _branch(choice.call[side], choice, producers, users)
            branch = sorted(found, key=order.__getitem__)
            bare = (n for n in branch if not _is_guarded(n, choice.call["test"], producers))
            guards = {node: guard for node in bare if (guard := _guard(node, choice, side))}
            if guards:  # The test may come later than the branch, so the branch moves up to it.
                ahead[choice] += (n for node in branch for n in (guards.get(node), node) if n)
    _put_ahead(graph, ahead)


def _put_ahead(graph: Graph, ahead: Mapping[Node, Sequence[Node]]) -> None:
    moved = {node for nodes in ahead.values() for node in nodes}
    staying = (node for node in graph.nodes if node not in moved)
    graph.nodes = [each for node in staying for each in (*ahead.get(node, ()), node)]


def guard_angles(graph: Graph) -> None:
    """Give the origin the angle 0, as `atan2` does, where an exporter spelled that as 0 / 0.

    Whether a spectrum's silent bin is exactly 0 depends on rounding, so one runtime's luck is
    another's NaN.
    """
    producers, users, ahead = graph.producers(), graph.users(), {}
    for turned in (node for node in graph.nodes if node.op is ops.add):
        for match in _TURNED_ANGLE.matches(turned.tensors[0], producers, Match()):
            ratio, y, x = match["ratio"], match["y"], match["x"]
            is_guarded = x in producers and producers[x].op is ops.where
            if len(users[ratio.result]) == 1 and ratio.call["b"] is x and not is_guarded:
                with recording(guard := Graph()) as recorder:
                    recorder.scope = ratio.scope
                    is_origin = ops.logical_and(ops.equal(y, 0), ops.equal(x, 0))
                    ratio.call = abstracted(ops.divide.bind(y, ops.where(is_origin, 1, x)))
                ahead[ratio] = guard.nodes
    _put_ahead(graph, ahead)


def _branch(
    value: Abstract,
    reader: Node,
    producers: Mapping[Value, Node],
    users: Mapping[Value, Sequence[Node | None]],
) -> Iterator[Node]:
    """Yield the elementwise nodes behind `value` whose results go nowhere else."""
    waiting = [(value, reader)]
    while waiting:
        value, reader = waiting.pop()
        node = producers.get(value)
        is_elementwise = node and node.op.rule is rules.elementwise and node.op is not ops.where
        if node and is_elementwise and dtypes.is_float(value.dtype) and users[value] == [reader]:
            yield node
            waiting += [(operand, node) for operand in node.operands]


def _is_guarded(node: Node, test: Abstract, producers: Mapping[Value, Node]) -> bool:
    sources = filter(None, map(producers.get, node.operands))
    return any(source.op is ops.where and source.call["test"] is test for source in sources)


def _guard(node: Node, choice: Node, side: str) -> Node | None:
    """Give `node` a guarded operand if it needs one, and return the node that makes it."""
    parameter, harmless = _HARMLESS.get(node.op, ("", 0))
    if not parameter or node.call[parameter].content is not None:
        return None
    if node.op is ops.power and scalar(node.call["exponent"]) in (1, 2, 3, 4):
        return None
    test, operand, shape = choice.call["test"], node.call[parameter], node.tensors[0].shape
    if rules.broadcast(test.shape, shape) != shape:
        return None
    sides = (operand, harmless) if side == "then" else (harmless, operand)
    call = abstracted(ops.where.bind(test, *sides))
    guard = Node(call, infer(call), node.scope, node.span)
    node.call = Call(node.op, node.call.arguments | {parameter: guard.result})
    return guard
