"""Attention, where an exporter spelled it out: two products, with a softmax between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import ABSORBING, attention
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_port.rewriting.broadcasts import is_all, narrowed, uniform, widened
from eshkol_port.rewriting.engine import Rewriter, rewrites
from eshkol_port.rewriting.patterns import Made, Match, Named, scalar
from eshkol_port.rewriting.positions import diagonal, stored_diagonal
from eshkol_port.rewriting.views import VIEWS, is_computable

_MOST_TERMS = 4
_shares = Named("shares")
_WITHOUT_NAN = Made(ops.where, Made(ops.is_nan, _shares), 0, _shares)
_WITHOUT_BLIND = Made(
    ops.where,
    Made(ops.equal, Made(ops.reduce_max, Named("added"), name="top"), Named("low")),
    0,
    _shares,
)
_CAPPED = Made(ops.tanh, Named("scores") / Named("cap")) * Named("again")


@dataclass(frozen=True, eq=False)
class _Term:
    """A `bias` for the scores. Or, unless `kept`, `fill` is added to them or `replaces` them."""

    bias: Abstract | None = None
    kept: Abstract | None = None
    fill: float = -math.inf
    replaces: bool = False

    def as_bias(self, dtype: dtypes.DType) -> Abstract:
        if self.bias:
            return self.bias
        rules.require(not self.replaces or self.fill <= ABSORBING, "is not a sum")
        return ops.where(self.kept, literal(0, dtype), literal(self.fill, dtype))


@rewrites(ops.matmul)
def _attention(node: Node, known: Rewriter) -> Abstract | None:
    shares, values = node.operands
    if not (softmax := _softmax(shares, known)):
        return None
    scores, terms = _terms(_uncast(softmax.call["x"], known), known)
    scores, softcap = _uncapped(scores, known)
    scores, scale = _unscaled(scores, known)
    product = known.maker(scores, ops.matmul)
    if not (product and known.is_private(scores)) or scores.dtype != values.dtype:
        return None
    queries, first = _unscaled(product.operands[0], known)
    keys, second = _unscaled(product.operands[1], known)
    keys = ops.transpose(keys)
    rules.require(queries.ndim == keys.ndim and keys.shape[:-2] == values.shape[:-2], "differ")
    rules.require(keys.ndim < 3 or keys.shape[-3] in (1, queries.shape[-3]), "may not be heads")
    options = _masking(terms, scores, known)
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
    readers = 1
    rules.require(known.is_private(shares), "is needed elsewhere")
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


def _comes_from_product(x: Abstract, known: Rewriter, depth: int = 2 * _MOST_TERMS) -> bool:
    node = known.maker(x, ops.matmul, ops.add, ops.where, ops.multiply, ops.divide, ops.tanh)
    if not (node and depth and known.is_private(x)):
        return False
    return node.op is ops.matmul or any(
        _comes_from_product(y, known, depth - 1) for y in node.operands
    )


def _terms(scores: Abstract, known: Rewriter) -> tuple[Abstract, list[_Term]]:
    """Return the scores before any mask or bias, and those in the order in which they apply."""
    terms: list[_Term] = []
    while len(terms) < _MOST_TERMS and (node := known.maker(scores, ops.add, ops.where)):
        rules.require(known.is_private(scores), "is needed elsewhere")
        *test, first, second = node.operands
        is_first = _comes_from_product(first, known)
        scores, other = (first, second) if is_first else (second, first)
        if node.op is ops.add:
            terms[:0] = [] if is_all(other, 0, known) else [_added(other, known)]
        elif (fill := scalar(other)) is not None:
            kept = test[0] if is_first else ops.logical_not(test[0])
            terms.insert(0, _Term(kept=kept, fill=fill, replaces=True))
        else:
            raise rules.Mismatch("has no single fill")
    return scores, terms


def _added(bias: Abstract, known: Rewriter) -> _Term:
    """A number so low that adding a score leaves it as it is might as well replace the score."""
    if node := known.maker(bias, ops.where):
        test, *sides = node.operands
        for (zero, low), negate in zip([sides, sides[::-1]], [False, True], strict=True):
            fill = scalar(low)
            if is_all(zero, 0, known) and fill is not None and fill <= ABSORBING:
                return _Term(kept=ops.logical_not(test) if negate else test, fill=fill)
    if triangle := _hiding_later_keys(least := narrowed(bias, known), known):
        offset, fill = triangle
        return _Term(kept=ops.tril(ops.full(least.shape[-2:], True), offset), fill=fill)
    return _Term(bias)


def _hiding_later_keys(bias: Abstract, known: Rewriter) -> tuple[sizes.Dim, float] | None:
    """Return the diagonal above which `bias` is one very low number, and that, if 0 is below."""
    if bias.ndim < 2 or set(bias.shape[:-2]) - {1} or not is_computable(bias.shape):
        return None
    if node := known.maker(bias, ops.triu):
        low = uniform(node.call["x"], known)
        offset, fill = node.call["diagonal"] - 1, scalar(low) if low else None
    elif (content := known.elements(bias)) is not None and len(np.unique(content)) == 2:
        offset, fill = stored_diagonal(content == 0), dtypes.shortest(content.min())
    else:
        return None
    return (offset, fill) if offset is not None and fill and fill <= ABSORBING else None


def _one_mask(terms: Sequence[_Term]) -> list[_Term]:
    """Return the terms that the op's mask can stand for. It applies last, and has one fill."""
    masks = [term for term in terms if term.kept]
    if len(terms) == 1 or all(term.fill == -math.inf for term in masks):
        return masks
    return list(takewhile(lambda term: term.replaces and term.fill == terms[-1].fill, terms[::-1]))


def _masking(terms: Sequence[_Term], scores: Abstract, known: Rewriter) -> dict[str, Any]:
    masks = _one_mask(terms)
    added = [term for term in terms if term not in masks]
    rules.require(not any(term.replaces for term in added[1:]), "replaces what was added")
    biases = [term.as_bias(scores.dtype) for term in added]
    parts = [part for term in masks for part in _conditions(term.kept, known)]
    kept = [part for part in parts if not _is_causal(part, scores, known)]
    fill = masks[0].fill if parts else -math.inf
    each_sees_itself = not (kept or biases) and sizes.is_natural(
        scores.shape[-1] - scores.shape[-2]
    )
    return {
        "bias": reduce(ops.add, biases) if biases else None,
        "mask": reduce(ops.logical_and, kept) if kept else None,
        "causal": len(kept) < len(parts),
        "fill": None if fill == -math.inf or (each_sees_itself and fill <= ABSORBING) else fill,
    }


def _conditions(mask: Any, known: Rewriter) -> Iterator[Abstract]:
    mask = narrowed(mask, known)
    if node := known.maker(mask, ops.logical_and):
        for operand in node.operands:
            yield from _conditions(operand, known)
    elif not is_all(mask, True, known):
        yield mask


def _is_causal(mask: Abstract, scores: Abstract, known: Rewriter) -> bool:
    """The op puts the last query at the last key."""
    if (offset := diagonal(mask, known)) is None:
        return False
    (rows, columns), (queries, keys) = mask.shape[-2:], scores.shape[-2:]
    # Each layer's cache may have a length of its own name, though all must be equal.
    are_caches = all(
        isinstance(getattr(n - queries, "factor", None), sizes.Variable) for n in (columns, keys)
    )
    if rows == queries and are_caches:
        return offset == columns - rows
    fits = rules.broadcast((rows, columns), (queries, keys)) == (queries, keys)
    return fits and offset == keys - queries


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
