"""How JAX and Flax spell means, norms and activations, as what the common rules know."""

from __future__ import annotations

import math
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.activations import along_one_axis
from eshkol_port.rewriting.broadcasts import is_all, uniform
from eshkol_port.rewriting.engine import Rewriter, Rules
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar
from eshkol_port.rewriting.views import RESHAPES

RULES = Rules()

x, weight = Named("x"), Named("weight")
REDUCTIONS = ops.mean, ops.sum_, ops.reduce_max, ops.reduce_min, ops.variance


def axes_of(reduction: Node) -> list[int]:
    return sorted(rules.axes(reduction.call["axis"], reduction.call["x"].ndim))


def reduced(op: Any, x: Abstract, axes: list[int], *, keepdim: bool) -> Abstract:
    """One spelling of the axes lets equal reductions be one node."""
    axis = -1 if axes == [x.ndim - 1] else axes if axes[1:] else axes[0]
    return op(x, axis, keepdim=keepdim)


def _count(value: Abstract, known: Rewriter) -> Any:
    """Return the number or the free size that `value` is."""
    value = node.call["x"] if (node := known.maker(value, ops.cast)) else value
    number = uniform(value, known)
    return None if number is None or number.content is None else number.content.item()


@RULES.rewrites(*REDUCTIONS)
def _plainly(node: Node, known: Rewriter) -> Abstract | None:
    axes = axes_of(node)
    return reduced(node.op, node.call["x"], axes, keepdim=node.call["keepdim"]) if axes else None


@RULES.rewrites(ops.divide)
def _mean(node: Node, known: Rewriter) -> Abstract | None:
    if not (total := known.maker(node.call["a"], ops.sum_)):
        return None
    count = sizes.product(total.call["x"].shape[axis] for axis in axes_of(total))
    return ops.mean(**total.call.arguments) if _count(node.call["b"], known) == count else None


@RULES.rewrites_matches(x * Named("cells") / Named("again"))
def _mean_of_a_window(match: Match, known: Rewriter) -> Abstract | None:
    """A pool's sum was made of its mean."""
    node = known.maker(match["x"], ops.permute, ops.transpose)
    is_pool = known.maker(node.call["x"] if node else match["x"], ops.avg_pool)
    cells = scalar(match["cells"])
    return match["x"] if is_pool and cells and cells == scalar(match["again"]) else None


@RULES.rewrites(*RESHAPES)
def _keeping_axes(node: Node, known: Rewriter) -> Abstract | None:
    """This has the reshape's type only if that puts the axes back where they were."""
    reduction = known.maker(node.call["x"], *REDUCTIONS)
    if not (reduction and (axes := axes_of(reduction))):
        return None
    return reduced(reduction.op, reduction.call["x"], axes, keepdim=True)


@RULES.rewrites(ops.subtract)
def _less_nothing(node: Node, known: Rewriter) -> Abstract | None:
    """Flax's RMS norm is its layer norm with a mean of 0."""
    return node.call["a"] if is_all(node.call["b"], 0, known) else None


@RULES.rewrites(ops.maximum)
def _at_least_anything(node: Node, known: Rewriter) -> Abstract | None:
    return node.call["b"] if is_all(node.call["a"], -math.inf, known) else None


_squares = Made(ops.mean, Made(ops.square, x), name="squares")
_excess = _squares - Made(ops.square, Made(ops.mean, x, name="mean"))


@RULES.rewrites(ops.maximum)
def _variance(node: Node, known: Rewriter) -> Abstract | None:
    """Flax takes it as the mean square less the squared mean, which loses more digits."""
    for match in Made(ops.maximum, 0, _excess).matches(node.tensors[0], known.producers, Match()):
        mean, squares = match["mean"].call, match["squares"].call
        if (mean["axis"], mean["keepdim"]) == (squares["axis"], squares["keepdim"]):
            return ops.variance(**mean.arguments)
    return None


_spread = Named("spread")
_inverse_root = Made(ops.rsqrt, _spread + Named("eps"), name="root")


@RULES.rewrites_matches(x * (_inverse_root * weight))
def _scaled_last(match: Match, known: Rewriter) -> Abstract | None:
    return ops.multiply(ops.multiply(match["x"], match["root"].result), match["weight"])


@RULES.rewrites_matches((x - Named("mean")) * _inverse_root)
def _layer_norm(match: Match, known: Rewriter) -> Abstract | None:
    mean, spread = known.maker(match["mean"], ops.mean), known.maker(match["spread"], ops.variance)
    if not (mean and spread and (eps := scalar(match["eps"])) is not None):
        return None
    is_own = mean.call["x"] is spread.call["x"] is match["x"] and axes_of(mean) == axes_of(spread)
    if not (is_own and mean.call["keepdim"] and spread.call["keepdim"]):
        return None
    return ops.layer_norm(match["x"], eps=eps, axis=mean.call["axis"])


@RULES.rewrites_matches(x * 0.5 * Made(ops.erfc, Made(ops.negate, x) * math.sqrt(0.5)))
def _gelu(match: Match, known: Rewriter) -> Abstract:
    return ops.gelu(match["x"])


_shifted = x - Made(ops.stop_gradient, Made(ops.reduce_max, x, name="max"))
_total = Made(ops.sum_, Made(ops.exp, _shifted), name="sum")


@RULES.rewrites_matches(_shifted - Made(ops.log, _total))
def _log_softmax(match: Match, known: Rewriter) -> Abstract | None:
    return along_one_axis(ops.log_softmax, match)


# Newer JAX gives softmax a gradient of its own, and so does not stop that of the maximum.
_raised = Made(ops.exp, x - Made(ops.reduce_max, x, name="max"))


@RULES.rewrites_matches(Made(ops.exp, _shifted) / _total)
@RULES.rewrites_matches(_raised / Made(ops.sum_, _raised, name="sum"))
def _softmax(match: Match, known: Rewriter) -> Abstract | None:
    return along_one_axis(ops.softmax, match)
