"""Leaving to broadcasting what an exporter spelled out, and dropping steps that change nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops import recurrent
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Shape
from eshkol_port.rewriting.engine import Rewriter, rewrites
from eshkol_port.rewriting.views import VIEWS, is_computable

ELEMENTWISE = [
    op
    for op in vars(ops).values()
    if getattr(op, "rule", None) in (rules.elementwise, rules.predicate) or op is ops.cast
]


def uniform(value: Abstract, known: Rewriter) -> Abstract | None:
    """Return the literal of rank 0 that each element of `value` is, if there is one."""
    value = node.call["value"] if (node := known.maker(value, ops.full)) else value
    content = value.content
    if content is None or not content.size or value.dtype == dtypes.STRING:
        return None
    first = content.ravel()[:1]
    if value.holds_sizes:
        return literal(first.reshape(()), value.dtype) if content.size == 1 else None
    is_uniform = content.tobytes() == first.tobytes() * content.size
    return literal(first.reshape(())) if is_uniform else None


def is_all(value: Abstract, number: float, known: Rewriter) -> bool:
    found = uniform(value, known)
    return found is not None and bool(found.content == number)


def narrowed(value: Abstract, known: Rewriter) -> Abstract:
    """Return the least tensor that broadcasts to `value`."""
    if number := uniform(value, known):
        return number
    if node := known.maker(value, ops.expand):
        return narrowed(node.call["x"], known)
    if node := known.maker(value, ops.unsqueeze):
        x = node.call["x"]
        return narrowed(x, known) if value.shape[value.ndim - x.ndim :] == x.shape else value
    return value


def widened(value: Abstract, shape: Shape) -> Abstract:
    if value.shape == shape:
        return value
    rules.require(is_computable(shape), "needs sizes that can be computed")
    return ops.expand(value, shape)


@rewrites(ops.expand)
def _expansion(node: Node, known: Rewriter) -> Abstract | None:
    x, shape = narrowed(node.call["x"], known), node.tensors[0].shape
    added = len(shape) - x.ndim
    if x.content is not None and not x.ndim and is_computable(shape):
        return ops.full(shape, x)
    if shape == (1,) * added + x.shape:
        return ops.unsqueeze(x, list(range(added)))
    return None if x is node.call["x"] else widened(x, shape)


@rewrites(ops.tile)
def _tiled_ones(node: Node, known: Rewriter) -> Abstract | None:
    pairs = zip(node.call["x"].shape, node.call["repeats"], strict=True)
    return widened(node.call["x"], node.tensors[0].shape) if all(1 in p for p in pairs) else None


@rewrites(*VIEWS, ops.slice_, ops.cumsum)
def _still_uniform(node: Node, known: Rewriter) -> Abstract | None:
    number, shape = uniform(node.call["x"], known), node.tensors[0].shape
    if not number or (node.op is ops.cumsum and number.content != 0):
        return None
    # A slice or a reshape may give a new size, which only its own result has.
    is_known = all(isinstance(size, int) or size in node.call["x"].shape for size in shape)
    return widened(number, shape) if is_known else None


@rewrites(*ELEMENTWISE)
def _before_expanding(node: Node, known: Rewriter) -> Abstract | None:
    """Move an expansion past the op, where the other operands often make it needless."""
    call, shape = node.call.map_tensors(lambda _, x: narrowed(x, known)), node.tensors[0].shape
    changed = [x for x in node.operands if narrowed(x, known).shape != x.shape]
    if not changed:
        return None
    if call.result_type().shape == shape:
        return call.op(**call.arguments)
    stays = (x.content is None and not (uniform(x, known) or known.is_private(x)) for x in changed)
    return None if any(stays) else widened(call.op(**call.arguments), shape)


@rewrites(ops.gather)
def _gather_before_expanding(node: Node, known: Rewriter) -> Abstract | None:
    x, given = node.call["x"], node.call["indices"]
    indices = narrowed(given, known)
    if rules.axis(node.call["axis"], x.ndim) or given.content is not None or indices is given:
        return None
    return widened(ops.gather(x, indices), node.tensors[0].shape)


@rewrites(ops.add, ops.subtract, ops.logical_and, ops.logical_or)
def _neutral(node: Node, known: Rewriter) -> Abstract | None:
    """Adding 0.0 is not neutral: it turns -0.0 into 0.0."""
    a, b = node.operands
    if not dtypes.is_inexact(a.dtype):
        for x, other in [(a, b), (b, a)][: 1 if node.op is ops.subtract else 2]:
            if is_all(other, node.op is ops.logical_and, known):
                return widened(x, node.tensors[0].shape)
    return None


@rewrites(ops.logical_not)
def _not_not(node: Node, known: Rewriter) -> Abstract | None:
    return inner.call["x"] if (inner := known.maker(node.call["x"], ops.logical_not)) else None


@rewrites(ops.where)
def _where_not(node: Node, known: Rewriter) -> Abstract | None:
    test, then, otherwise = node.operands
    inner = known.maker(test, ops.logical_not)
    return ops.where(inner.call["x"], otherwise, then) if inner else None


@rewrites(ops.cast)
def _one_cast(node: Node, known: Rewriter) -> Abstract | None:
    """Skip a cast to a type that holds every value."""
    inner, last = known.maker(node.call["x"], ops.cast), node.call["dtype"]
    if not inner:
        return None
    x, between = inner.call["x"], inner.call["dtype"]
    kinds = {x.dtype.kind, between.kind, last.kind}
    is_widening = x.dtype.kind in ("b", between.kind) and np.can_cast(x.dtype, between)
    return ops.cast(x, last) if kinds <= set("bif") and is_widening else None


@rewrites(recurrent.rnn, recurrent.gru, recurrent.lstm)
def _usual_start(node: Node, known: Rewriter) -> Any:
    given = {name: node.call.arguments.get(name) for name in ("state", "cell")}
    zeros = [name for name, state in given.items() if state and is_all(state, 0, known)]
    return node.op(**node.call.arguments | dict.fromkeys(zeros)) if zeros else None
