"""Recognising the layers that an exporter spelled out in smaller ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.inference import abstracted
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import Call, Op
from eshkol_port.porting.patterns import Made, Match, Named, Pattern, scalar

Rewrite = Callable[[Match, Graph], Call | None]
_REWRITES: list[tuple[Pattern, Rewrite]] = []


def recognise_composites(graph: Graph) -> None:
    """Replace each spelled-out layer by one op, unless something else reads a value inside it."""
    producers, users = graph.producers(), graph.users()
    for node in graph.nodes:
        if not isinstance(node.result, Abstract):
            continue
        for pattern, rewrite in _REWRITES:
            for match in pattern.matches(node.result, producers, Match()):
                call = _fitting(rewrite, match, graph, node.result)
                if call and _is_private(match, users):
                    for covered in set(match.nodes):
                        for operand in covered.operands:
                            users[operand].remove(covered)
                    node.call, node.scope = call, _shared_scope(match.nodes)
                    for operand in node.operands:
                        users[operand].append(node)
                    break
    graph.remove_dead_nodes()


def _fitting(rewrite: Rewrite, match: Match, graph: Graph, result: Abstract) -> Call | None:
    with suppress(EshkolError, rules.Mismatch):
        call = rewrite(match, graph)
        if call and call.result_type() == type_of(result):
            return abstracted(call)
    return None


def _is_private(match: Match, users: Mapping[Value, Sequence[Node | None]]) -> bool:
    inner = (value for node in match.nodes[1:] for value in node.values)
    return all(user in match.nodes for value in inner for user in users[value])


def _shared_scope(nodes: Sequence[Node]) -> tuple[str, ...]:
    scopes = [node.scope for node in nodes if node.scope]
    return min(scopes, key=len, default=())


def _rewrites(pattern: Pattern) -> Callable[[Rewrite], Rewrite]:
    def add(rewrite: Rewrite) -> Rewrite:
        _REWRITES.append((pattern, rewrite))
        return rewrite

    return add


x, weight, bias, eps = map(Named, ("x", "weight", "bias", "eps"))


def _squared(value: Pattern) -> Pattern:
    return value**2 | value * value | Made(ops.square, value)


def _over_root(value: Pattern, mean_square: Pattern) -> Pattern:
    root = Made(ops.sqrt, mean_square + eps)
    return value / root | value * (1 / root)


def _gated(gate: Pattern) -> Pattern:
    return (x * (gate + 1)) * 0.5 | (x * 0.5) * (gate + 1) | x * ((gate + 1) * 0.5)


@_rewrites(_gated(Made(ops.erf, x / math.sqrt(2) | x * math.sqrt(0.5))))
def _gelu(match: Match, graph: Graph) -> Call:
    return ops.gelu.bind(match["x"])


@_rewrites(_gated(Made(ops.tanh, (x + (x**3 | x * x * x) * 0.044715) * math.sqrt(2 / math.pi))))
def _approximate_gelu(match: Match, graph: Graph) -> Call:
    return ops.gelu.bind(match["x"], approximate=True)


@_rewrites(x * Made(ops.sigmoid, x))
def _silu(match: Match, graph: Graph) -> Call:
    return ops.silu.bind(match["x"])


_shifted = x - Made(ops.reduce_max, x, name="max")


def _along_one_axis(op: Op, match: Match) -> Call | None:
    rank, calls = match["x"].ndim, (match["max"].call, match["sum"].call)
    axes, *others = {rules.axes(call["axis"], rank) for call in calls}
    if others or len(axes) != 1 or not all(call["keepdim"] for call in calls):
        return None
    return op.bind(match["x"], -1 if axes[0] == rank - 1 else axes[0])


@_rewrites(_shifted - Made(ops.log, Made(ops.sum_, Made(ops.exp, _shifted), name="sum")))
def _log_softmax(match: Match, graph: Graph) -> Call | None:
    return _along_one_axis(ops.log_softmax, match)


@_rewrites(Made(ops.exp, _shifted) / Made(ops.sum_, Made(ops.exp, _shifted), name="sum"))
def _softmax(match: Match, graph: Graph) -> Call | None:
    return _along_one_axis(ops.softmax, match)


def _norm_settings(match: Match, *means: str) -> dict[str, object] | None:
    """Return a norm's settings, if its means keep the same trailing axes and eps is a number."""
    rank = match["x"].ndim
    calls = [match[mean].call for mean in means]
    axes = {tuple(sorted(rules.axes(call["axis"], rank))) for call in calls}
    count, epsilon = len(next(iter(axes))), scalar(match["eps"])
    if axes != {tuple(range(rank - count, rank))} or not count or epsilon is None:
        return None
    if not all(call["keepdim"] for call in calls):
        return None
    return {"eps": epsilon, "axis": -1 if count == 1 else tuple(range(-count, 0))}


_centered = x - Made(ops.mean, x, name="mean")


@_rewrites(_over_root(_centered, Made(ops.mean, _squared(_centered), name="variance")))
def _layer_norm(match: Match, graph: Graph) -> Call | None:
    settings = _norm_settings(match, "mean", "variance")
    return ops.layer_norm.bind(match["x"], **settings) if settings else None


@_rewrites(_over_root(x, Made(ops.mean, _squared(x), name="mean")))
def _rms_norm(match: Match, graph: Graph) -> Call | None:
    settings = _norm_settings(match, "mean")
    return ops.rms_norm.bind(match["x"], **settings) if settings else None


def _with(norm: Node, name: str, value: Abstract, graph: Graph) -> Call | None:
    axes = rules.axes(norm.call["axis"], norm.call["x"].ndim)
    fits = value in graph.weights and value.shape == norm.call["x"].shape[-len(axes) :]
    is_free = norm.call[name] is None and norm.call.arguments.get("bias") is None
    return Call(norm.op, norm.call.arguments | {name: value}) if fits and is_free else None


@_rewrites((Made(ops.layer_norm, x, name="norm") | Made(ops.rms_norm, x, name="norm")) * weight)
def _scaled_norm(match: Match, graph: Graph) -> Call | None:
    return _with(match["norm"], "weight", match["weight"], graph)


@_rewrites(Made(ops.layer_norm, x, weight, name="norm") + bias)
def _shifted_norm(match: Match, graph: Graph) -> Call | None:
    return _with(match["norm"], "bias", match["bias"], graph)


@_rewrites(Made(ops.matmul, x, weight))
def _projection(match: Match, graph: Graph) -> Call | None:
    is_layer = match["weight"] in graph.weights and dtypes.is_float(match["x"].dtype)
    return ops.linear.bind(match["x"], match["weight"]) if is_layer else None


@_rewrites(Made(ops.linear, x, weight) + bias)
def _linear(match: Match, graph: Graph) -> Call | None:
    if match["bias"] in graph.weights and match["bias"].shape == match["weight"].shape[1:]:
        return ops.linear.bind(match["x"], match["weight"], match["bias"])
    return None


@_rewrites(Made(ops.unsqueeze, Made(ops.unsqueeze, x, name="inner"), name="outer"))
def _one_unsqueeze(match: Match, graph: Graph) -> Call:
    inner, outer = match["inner"], match["outer"]
    second = rules.axes(outer.call["axis"], outer.result.ndim)
    kept = [axis for axis in range(outer.result.ndim) if axis not in second]
    first = [kept[axis] for axis in rules.axes(inner.call["axis"], inner.result.ndim)]
    return ops.unsqueeze.bind(match["x"], sorted([*first, *second]))


@_rewrites(Made(ops.permute, x, name="permute"))
def _transpose(match: Match, graph: Graph) -> Call | None:
    rank = match["x"].ndim
    order = rules.axes(match["permute"].call["order"], rank)
    moved = [axis for axis in range(rank) if order[axis] != axis]
    if moved == [rank - 2, rank - 1]:
        return ops.transpose.bind(match["x"])
    return ops.transpose.bind(match["x"], *moved) if len(moved) == 2 else None
