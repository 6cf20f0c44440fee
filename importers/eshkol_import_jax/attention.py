"""What keeps Flax's attention from looking like any other: its axes, its biases and its masks."""

from __future__ import annotations

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.broadcasts import ELEMENTWISE, widened
from eshkol_port.rewriting.engine import Rewriter, Rules
from eshkol_port.rewriting.patterns import Made, Match, Named
from eshkol_port.rewriting.views import RESHAPES

RULES = Rules()

_GROUPED_RANK = 5
_product = Made(ops.linear, Named("x"), Named("weight")) | Made(
    ops.matmul, Named("x"), Named("weight")
)


@RULES.rewrites_matches(Made(ops.reshape, _product, name="heads") + Named("bias"))
def _bias_for_each_head(match: Match, known: Rewriter) -> Abstract | None:
    y, shape, bias = match["heads"].call["x"], match["heads"].result.shape, match["bias"]
    fits = shape == (*y.shape[:-1], *bias.shape) and match["weight"].ndim == 2
    if not (fits and bias in known.weights):
        return None
    return ops.reshape(
        ops.linear(match["x"], match["weight"], ops.reshape(bias, y.shape[-1:])), shape
    )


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
    """Return positions that JAX counts in 32 bits in 64, as the common rules know them."""
    node = known.maker(x, ops.cast, ops.expand, ops.unsqueeze)
    if node is None:
        raise rules.Mismatch("holds no positions")
    source = node.call["x"]
    if node.op is ops.cast:
        count = view.call["x"] if (view := known.maker(source, *RESHAPES)) else source
        is_count = (source.dtype, x.dtype) == (dtypes.I64, dtypes.I32) and known.maker(
            count, ops.arange
        )
        rules.require(is_count, "holds no positions")
        return source
    least = _counted(source, known)
    if node.op is ops.unsqueeze:
        return ops.unsqueeze(least, node.call["axis"])
    return _at_rank(least, x.ndim)


@RULES.rewrites(ops.less, ops.less_equal, ops.greater, ops.greater_equal)
def _of_positions(node: Node, known: Rewriter) -> Abstract:
    return widened(node.op(*(_counted(x, known) for x in node.operands)), node.tensors[0].shape)


@RULES.rewrites(ops.gather)
def _at_positions(node: Node, known: Rewriter) -> Abstract:
    indices = _counted(node.call["indices"], known)
    return widened(ops.gather(**node.call.arguments | {"indices": indices}), node.tensors[0].shape)


@RULES.rewrites(ops.unsqueeze, ops.squeeze)
def _expanded_last(node: Node, known: Rewriter) -> Abstract | None:
    """A mask is then seen to be the same for the whole batch."""
    mask, axis = node.call["x"], node.call["axis"]
    expansion = known.maker(mask, ops.expand)
    if not expansion or mask.dtype != dtypes.BOOL or axis is None:
        return None
    return widened(node.op(_at_rank(expansion.call["x"], mask.ndim), axis), node.tensors[0].shape)


def _at_rank(x: Abstract, rank: int) -> Abstract:
    return ops.reshape(x, [*[1] * (rank - x.ndim), *x.shape])
