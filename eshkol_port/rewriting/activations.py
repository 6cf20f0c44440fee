"""Activations and softmax, where an exporter spelled them out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_port.rewriting.engine import Rewriter, rewrites, rewrites_matches
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar

Polynomial = Mapping[tuple[int, int], float]
"""The coefficient of each power of `x` times each power of the gate."""

_ARITHMETIC = (ops.add, ops.multiply, ops.divide, ops.power, ops.square)
_DEEPEST = 6
_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_GATES: dict[Op, Polynomial] = {
    ops.erf: {(1, 0): math.sqrt(0.5)},
    ops.tanh: {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE},
}


def _behind(value: Abstract, known: Rewriter, depth: int) -> Iterator[Abstract]:
    """Yield `value`, and the tensors that a few steps of arithmetic make it from."""
    if value.content is None:
        yield value
        for operand in (
            node.operands if depth and (node := known.maker(value, *_ARITHMETIC)) else ()
        ):
            yield from _behind(operand, known, depth - 1)


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Counter[tuple[int, int]] = Counter()
    for (i, j), left in a.items():
        product.update({(i + k, j + m): left * right for (k, m), right in b.items()})
    return product


class _Expansion:
    """Arithmetic as a polynomial in `x` and `gate`, however it was bracketed."""

    def __init__(self, x: Abstract, gate: Abstract | None, known: Rewriter) -> None:
        self.x, self.gate, self.known = x, gate, known
        self.nodes: list[Node] = []

    def equals(self, value: Abstract, expected: Polynomial) -> bool:
        try:
            found = self._of(value, _DEEPEST)
        except rules.Mismatch:
            return False
        rounding = 2 * float(jnp.finfo(value.dtype).eps)
        return found.keys() == expected.keys() and all(
            math.isclose(found[key], factor, rel_tol=rounding) for key, factor in expected.items()
        )

    def _of(self, value: Abstract, depth: int) -> Polynomial:
        if value in (self.x, self.gate):
            return {(1, 0) if value is self.x else (0, 1): 1}
        if (number := scalar(value)) is not None:
            return {(0, 0): number}
        if not depth or (node := self.known.maker(value, *_ARITHMETIC)) is None:
            raise rules.Mismatch("is no polynomial")
        self.nodes.append(node)
        a, b = self._of(node.operands[0], depth - 1), scalar(node.operands[-1])
        if node.op is ops.square or (node.op is ops.power and b in (2, 3)):
            return _times(_times(a, a), a if b == 3 else {(0, 0): 1})
        if node.op is ops.divide and b:
            return _times(a, {(0, 0): 1 / b})
        rules.require(node.op in (ops.add, ops.multiply), "is no polynomial")
        other = self._of(node.operands[1], depth - 1)
        if node.op is ops.multiply:
            return _times(a, other)
        return {key: a.get(key, 0) + other.get(key, 0) for key in a.keys() | other.keys()}


@rewrites(ops.multiply, ops.divide, ops.add)
def _gelu(node: Node, known: Rewriter) -> Abstract | None:
    (y,) = node.tensors
    gates = (known.maker(x, *_GATES) for x in _behind(y, known, 3) if dtypes.is_float(y.dtype))
    for gate in filter(None, gates):
        for x in dict.fromkeys(_behind(gate.call["x"], known, 3)):
            outer, inner = _Expansion(x, gate.tensors[0], known), _Expansion(x, None, known)
            is_gelu = outer.equals(y, _GATED) and inner.equals(gate.call["x"], _GATES[gate.op])
            if is_gelu and known.encloses([*outer.nodes, gate, *inner.nodes]):
                return ops.gelu(x, approximate=gate.op is ops.tanh)
    return None


x = Named("x")


@rewrites_matches(x * Made(ops.sigmoid, x) | x / (Made(ops.exp, Made(ops.negate, x)) + 1))
def _silu(match: Match, known: Rewriter) -> Abstract:
    return ops.silu(match["x"])


_shifted = x - Made(ops.reduce_max, x, name="max")
_total = Made(ops.sum_, Made(ops.exp, _shifted), name="sum")


def along_one_axis(op: Op, match: Match) -> Abstract | None:
    rank, calls = match["x"].ndim, (match["max"].call, match["sum"].call)
    axes, *others = {rules.axes(call["axis"], rank) for call in calls}
    if others or len(axes) != 1 or not all(call["keepdim"] for call in calls):
        return None
    return op(match["x"], -1 if axes[0] == rank - 1 else axes[0])


@rewrites_matches(_shifted - Made(ops.log, _total))
def _log_softmax(match: Match, known: Rewriter) -> Abstract | None:
    return along_one_axis(ops.log_softmax, match)


@rewrites_matches(Made(ops.exp, _shifted) / _total)
def _softmax(match: Match, known: Rewriter) -> Abstract | None:
    return along_one_axis(ops.softmax, match)
