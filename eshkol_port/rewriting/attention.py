"""Attention, where an exporter spelled it out: two products, with a softmax between them."""

from __future__ import annotations

import math

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import attention
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.broadcasts import widened
from eshkol_port.rewriting.engine import Rewriter, rewrites
from eshkol_port.rewriting.masks import masking, peel_terms
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar
from eshkol_port.rewriting.products import PRODUCTS, applied, factors
from eshkol_port.rewriting.views import VIEWS

_shares = Named("shares")
_WITHOUT_NAN = Made(ops.where, Made(ops.is_nan, _shares), 0, _shares)
_WITHOUT_BLIND = Made(
    ops.where,
    Made(ops.equal, Made(ops.reduce_max, Named("added"), name="top"), Named("low")),
    0,
    _shares,
)
_CAPPED = Made(ops.tanh, Named("scores") / Named("cap")) * Named("again")


@rewrites(ops.matmul)
def _mixed_by_matmul(node: Node, known: Rewriter) -> Abstract | None:
    return _attention(node.call["a"], node.call["b"], known)


@rewrites(ops.einsum)
def _mixed_by_einsum(node: Node, known: Rewriter) -> Abstract | None:
    shares = next((x for x in node.operands if _softmax(x, known)), None)
    if shares is None:
        return None
    values, order = applied(node, shares)
    mixed = _attention(shares, values, known)
    return mixed and ops.permute(mixed, order)


def _attention(shares: Abstract, values: Abstract, known: Rewriter) -> Abstract | None:
    if not (softmax := _softmax(shares, known)):
        return None
    scores, terms = peel_terms(_uncast(softmax.call["x"], known), known)
    scores, softcap = _uncapped(scores, known)
    scores, scale = _unscaled(scores, known)
    product = known.maker(scores, *PRODUCTS)
    if not (product and known.is_private(scores)) or scores.dtype != values.dtype:
        return None
    (queries, first), (keys, second) = (_unscaled(x, known) for x in factors(product))
    keys = ops.transpose(keys)
    rules.require(queries.ndim == keys.ndim and keys.shape[:-2] == values.shape[:-2], "differ")
    rules.require(keys.ndim < 3 or keys.shape[-3] in (1, queries.shape[-3]), "may not be heads")
    options = masking(terms, scores, known)
    options |= {"softcap": softcap, "scale": _unless_usual(scale * first * second, queries)}
    return attention(queries, *_ungrouped(keys, values, known), **options)


def _uncast(x: Abstract, known: Rewriter) -> Abstract:
    """The softmax is taken in float32 or better anyway."""
    node = known.maker(x, ops.cast)
    ends = {x.dtype, node.call["x"].dtype} if node and known.is_private(x) else set()
    is_usual = len(ends) == 2 and {*map(dtypes.accumulator, ends)} == {dtypes.F32}
    is_usual = is_usual and dtypes.F32 in ends and all(map(dtypes.is_float, ends))
    return node.call["x"] if node and is_usual else x


def _softmax(shares: Abstract, known: Rewriter) -> Node | None:
    """PyTorch gives zeros to a query that sees no key, as the op does, by replacing NaN."""
    if not known.is_private(shares):
        return None
    readers = 1
    for match in _WITHOUT_NAN.matches(shares, known.producers, Match()):
        shares, readers = match["shares"], 2
    for match in _WITHOUT_BLIND.matches(shares, known.producers, Match()):
        shares = match["shares"] if _tests_for_blindness(match, known) else shares
    shares = _uncast(shares, known)
    node = known.maker(shares, ops.softmax)
    return node if node and node.call["axis"] == -1 and known.is_private(shares, readers) else None


def _tests_for_blindness(match: Match, known: Rewriter) -> bool:
    """Our own exports give zeros to a row in which all that is added to the scores is -inf."""
    softmax, top = known.maker(match["shares"], ops.softmax), match["top"].call
    total = softmax and known.maker(softmax.call["x"], ops.add)
    is_over_keys = top["keepdim"] and rules.axes(top["axis"], top["x"].ndim) == (top["x"].ndim - 1,)
    is_added = total is not None and total.call["b"] is match["added"]
    return is_added and is_over_keys and scalar(match["low"]) == -math.inf


def _uncapped(scores: Abstract, known: Rewriter) -> tuple[Abstract, float | None]:
    for match in _CAPPED.matches(scores, known.producers, Match()):
        cap = scalar(match["cap"])
        if cap and cap > 0 and cap == scalar(match["again"]) and known.encloses(match.nodes):
            return match["scores"], cap
    return scores, None


def _unscaled(x: Abstract, known: Rewriter) -> tuple[Abstract, float]:
    """Return what `x` is a multiple of, and the factor."""
    node = known.maker(x, ops.multiply, ops.divide, *VIEWS)
    if not (node and known.is_private(x)):
        return x, 1
    if node.op in VIEWS:
        inner, factor = _unscaled(node.call["x"], known)
        return (x, 1) if factor == 1 else (node.op(**node.call.arguments | {"x": inner}), factor)
    for other, number in [node.operands, node.operands[::-1]][: 1 + (node.op is ops.multiply)]:
        if (scale := scalar(number)) and math.isfinite(scale):
            return widened(other, x.shape), scale if node.op is ops.multiply else 1 / scale
    return x, 1


def _unless_usual(scale: float, queries: Abstract) -> float | None:
    width, rounding = queries.shape[-1], 3 * float(jnp.finfo(queries.dtype).eps)
    if isinstance(width, int) and width and math.isclose(scale, width**-0.5, rel_tol=rounding):
        return None
    return dtypes.shortest(dtypes.accumulator(queries.dtype).type(scale))


def _ungrouped(keys: Abstract, values: Abstract, known: Rewriter) -> list[Abstract]:
    """Return keys and values without the copies that each group of heads got."""
    shared = [_before_copying(x, known) for x in (keys, values)]
    return shared if shared[0].shape[:-2] == shared[1].shape[:-2] else [keys, values]


def _before_copying(x: Abstract, known: Rewriter) -> Abstract:
    merging = known.maker(x, ops.reshape)
    copying = merging and known.maker(merging.call["x"], ops.expand)
    if not copying or x.ndim < 3:
        return x
    single, copies = copying.call["x"], copying.tensors[0]
    if single.ndim != x.ndim + 1 or copies.ndim != single.ndim:
        return x
    *batch, heads, count, length, width = copies.shape
    is_group = single.shape == (*batch, heads, 1, length, width)
    fits = x.shape == (*batch, heads * count, length, width)
    return ops.squeeze(single, -3) if is_group and fits else x
