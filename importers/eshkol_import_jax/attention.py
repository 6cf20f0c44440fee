"""What keeps Flax's attention from looking like any other: its axes, its biases and its masks."""

from __future__ import annotations

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.broadcasts import ELEMENTWISE
from eshkol_port.rewriting.engine import Rewriter, Rules
from eshkol_port.rewriting.patterns import Made, Match, Named
from eshkol_port.rewriting.views import RESHAPES

RULES = Rules()

_GROUPED_RANK = 5
_product = Made(ops.linear, Named("x"), Named("weight")) | Made(ops.matmul, Named("x"), Named("weight"))


@RULES.rewrites_matches(Made(ops.reshape, _product, name="heads") + Named("bias"))
def _bias_for_each_head(match: Match, known: Rewriter) -> Abstract | None:
    y, shape, bias = match["heads"].call["x"], match["heads"].result.shape, match["bias"]
    fits = shape == (*y.shape[:-1], *bias.shape) and match["weight"].ndim == 2
    if not (fits and bias in known.weights):
        return None
    return ops.reshape(ops.linear(match["x"], match["weight"], ops.reshape(bias, y.shape[-1:])), shape)


@RULES.rewrites(ops.matmul)
def _reshaped_kernel(node: Node, known: Rewriter) -> Abstract | None:
    x, kernel = node.operands
    view = known.maker(kernel, *RESHAPES)
    is_stored = view and view.call["x"] in known.weights and kernel.ndim == 2
    return ops.linear(x, kernel) if is_stored and dtypes.is_float(x.dtype) else None


@RULES.rewrites(*ELEMENTWISE, ops.softmax)
def _without_groups_of_one(node: Node, known: Rewriter) -> Abstract | None:
    (y,) = node.tensors
    ones = [axis - y.ndim for axis, size in enumerate(y.shape[:-1]) if size == 1]
    is_by_row = node.op is not ops.softmax or node.call["axis"] == -1
    if y.ndim != _GROUPED_RANK or not (ones and is_by_row and ops.einsum in known.ops):
        return None
    axis = ones[-1]
    call = node.call.map_tensors(lambda _, x: ops.squeeze(x, axis) if x.ndim >= -axis else x)
    return ops.unsqueeze(call.op(**call.arguments), axis)


def _counted(x: Abstract, known: Rewriter) -> Abstract:
    """Return in 64 bits, which the common rules reason about, positions that JAX counts in 32."""
    node = known.maker(x, ops.cast, ops.expand, *RESHAPES)
    if node is None:
        raise rules.Mismatch("holds no positions")
    if node.op is not ops.cast:
        return node.op(**node.call.arguments | {"x": _counted(node.call["x"], known)})
    source = node.call["x"]
    while view := known.maker(source, *RESHAPES):
        source = view.call["x"]
    rules.require(x.dtype == dtypes.I32 and known.maker(source, ops.arange), "holds no positions")
    return node.call["x"]


@RULES.rewrites(ops.less, ops.less_equal, ops.greater, ops.greater_equal)
def _of_positions(node: Node, known: Rewriter) -> Abstract:
    return node.op(*(_counted(x, known) for x in node.operands))


@RULES.rewrites(ops.gather)
def _at_positions(node: Node, known: Rewriter) -> Abstract:
    return ops.gather(**node.call.arguments | {"indices": _counted(node.call["indices"], known)})
