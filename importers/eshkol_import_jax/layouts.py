"""Flax has an image's channels last, and the ops have them first.

The permutation after each convolution moves down the graph, until the next one undoes it.
"""

from __future__ import annotations

from typing import Any

from eshkol_import_jax.idioms import REDUCTIONS, axes_of, reduced
from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.structure import swap_order
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.broadcasts import ELEMENTWISE
from eshkol_port.rewriting.engine import Rewriter, Rules
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar

RULES = Rules()

_WINDOWED = ops.conv, ops.conv_transpose, ops.max_pool, ops.avg_pool


def _last_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _channels_last(x: Abstract) -> Abstract:
    return ops.permute(x, _last_order(x.ndim))


def _before(x: Abstract, known: Rewriter) -> Abstract:
    """Return the tensor whose channels were moved last to make `x`."""
    if x.ndim == 2:
        return x
    if not (node := known.maker(x, ops.permute, ops.transpose)):
        raise rules.Mismatch("is not permuted")
    source, *settings = node.call.arguments.values()
    order = swap_order(x.ndim, *settings) if settings[1:] else rules.axes(settings[0], x.ndim)
    rules.require(tuple(order) == _last_order(x.ndim), "is permuted in another way")
    return source


def _is_by_channel(vector: Abstract, x: Abstract, known: Rewriter) -> bool:
    return vector in known.weights and vector.shape == x.shape[-1:] and vector.dtype == x.dtype


@RULES.rewrites_matches(
    (Named("x") - Named("mean")) * Made(ops.rsqrt, Named("variance") + Named("eps"))
)
def _batch_norm(match: Match, known: Rewriter) -> Abstract | None:
    x, eps = match["x"], scalar(match["eps"])
    statistics = {name: match[name] for name in ("mean", "variance")}
    if (
        x.ndim < 2
        or eps is None
        or not all(_is_by_channel(v, x, known) for v in statistics.values())
    ):
        return None
    first = ops.permute(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])
    return _channels_last(ops.batch_norm(first, **statistics, eps=eps))


@RULES.rewrites(ops.multiply, ops.add)
def _scale_or_bias(node: Node, known: Rewriter) -> Abstract | None:
    y, vector = node.operands
    name = "bias" if node.op is ops.add else "weight"
    layer = known.maker(_before(y, known), ops.conv, ops.conv_transpose, ops.batch_norm)
    if not layer or layer.call[name] or layer.call["bias"] or not _is_by_channel(vector, y, known):
        return None
    return (
        _channels_last(layer.op(**layer.call.arguments | {name: vector}))
        if known.is_private(y)
        else None
    )


def _unpermuted(node: Node, known: Rewriter) -> dict[str, Any]:
    """Return a call's arguments, with their channels first."""
    rank = node.operands[0].ndim if node.op in REDUCTIONS else node.tensors[0].ndim
    rules.require(rank > 2 and not known.ops.isdisjoint(_WINDOWED), "is no image")
    rules.require({x.ndim for x in node.operands} <= {0, rank}, "is broadcast")
    return node.call.map_tensors(lambda _, x: _before(x, known) if x.ndim else x).arguments


@RULES.rewrites(*ELEMENTWISE)
def _elementwise(node: Node, known: Rewriter) -> Abstract:
    return _channels_last(node.op(**_unpermuted(node, known)))


@RULES.rewrites(ops.concat)
def _joined(node: Node, known: Rewriter) -> Abstract:
    axis = _last_order(node.tensors[0].ndim)[node.call["axis"]]
    return _channels_last(ops.concat(**_unpermuted(node, known) | {"axis": axis}))


@RULES.rewrites(*REDUCTIONS)
def _pooled(node: Node, known: Rewriter) -> Abstract | None:
    x = _unpermuted(node, known)["x"]
    if axes_of(node) != list(range(1, x.ndim - 1)) or node.call["keepdim"]:
        return None
    return reduced(node.op, x, list(range(2, x.ndim)), keepdim=False)
