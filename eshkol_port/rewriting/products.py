"""An einsum of two tensors, read as a product of matrices whose axes lie in another order."""

from __future__ import annotations

from string import digits

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract

PRODUCTS = (ops.matmul, ops.einsum)


def factors(node: Node) -> tuple[Abstract, Abstract]:
    """Return the operands of the `matmul` that gives what a product does."""
    if node.op is ops.matmul:
        return node.call["a"], node.call["b"]
    *operands, (_, result) = _terms(node)
    rules.require(len(result) > 1, "gives no matrix")
    (left, rows), (right, columns) = sorted(operands, key=lambda x: result[-2] not in x[1])
    inner = _single(rows, result)
    pair = (
        _arranged(left, rows, result[:-1] + inner),
        _arranged(right, columns, result[:-2] + inner + result[-1]),
    )
    rules.require(pair[0].shape[-1] == pair[1].shape[-2], "may broadcast the axis that it sums")
    return pair


def applied(node: Node, left: Abstract) -> tuple[Abstract, list[int]]:
    """Return what an einsum multiplies `left` by, and the order that it then gives the axes."""
    *operands, (_, result) = _terms(node)
    (_, rows), (right, columns) = sorted(operands, key=lambda x: x[0] is not left)
    rules.require(len(set(rows)) == len(rows) > 1, "takes no matrix")
    product = rows[:-1] + _single(columns, rows)
    rules.require(sorted(product) == sorted(result), "sums another axis than the last")
    right = _arranged(right, columns, rows[:-2] + rows[-1] + product[-1])
    rules.require(left.shape[-1] == right.shape[-2], "may broadcast the axis that it sums")
    return right, [*map(product.index, result)]


def _terms(node: Node) -> list[tuple[Abstract, str]]:
    """Return each operand and the result with a character for each axis: digits stand for `...`."""
    given, arrow, result = node.call["equation"].replace(" ", "").partition("->")
    rules.require(arrow and len(node.operands) == 2, "is no product of two tensors")
    found = []
    for x, term in zip([*node.operands, *node.tensors], [*given.split(","), result], strict=True):
        spare = digits[: x.ndim - len(term.replace("...", ""))]
        found.append((x, term.replace("...", spare[::-1])))
    return found


def _single(term: str, others: str) -> str:
    own = set(term) - set(others)
    rules.require(len(own) == 1, "needs one axis of its own")
    return own.pop()


def _arranged(x: Abstract, term: str, wanted: str) -> Abstract:
    """Any axis but the last two that `x` lacks gets the size 1."""
    kept = [axis for axis in wanted if axis in term]
    is_complete = len(kept) == x.ndim and set(wanted[-2:]) <= set(term)
    rules.require(is_complete, "has other axes")
    x = ops.permute(x, [*map(term.index, kept)])
    lacking = [position for position, axis in enumerate(wanted) if axis not in term]
    return ops.unsqueeze(x, lacking) if lacking else x
