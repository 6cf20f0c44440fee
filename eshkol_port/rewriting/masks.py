"""What is done to attention's scores before the softmax, as the op's mask, bias and fill."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.attention import ABSORBING
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_port.rewriting.broadcasts import is_all, narrowed, uniform
from eshkol_port.rewriting.engine import Rewriter
from eshkol_port.rewriting.patterns import scalar
from eshkol_port.rewriting.positions import diagonal, stored_diagonal
from eshkol_port.rewriting.products import PRODUCTS
from eshkol_port.rewriting.views import is_computable

_MOST_TERMS = 4


@dataclass(frozen=True, eq=False)
class Term:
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


def is_scores(x: Abstract, known: Rewriter, depth: int = 2 * _MOST_TERMS) -> bool:
    """Return whether `x` is a product, but for scales, caps, biases and masks."""
    node = known.maker(x, *PRODUCTS, ops.add, ops.where, ops.multiply, ops.divide, ops.tanh)
    if not (node and depth and known.is_private(x)):
        return False
    return node.op in PRODUCTS or any(is_scores(y, known, depth - 1) for y in node.operands)


def peel_terms(scores: Abstract, known: Rewriter) -> tuple[Abstract, list[Term]]:
    """Return the scores before any mask or bias, and those in the order in which they apply."""
    terms: list[Term] = []
    while len(terms) < _MOST_TERMS and (node := known.maker(scores, ops.add, ops.where)):
        rules.require(known.is_private(scores), "is needed elsewhere")
        *test, first, second = node.operands
        is_first = is_scores(first, known)
        scores, other = (first, second) if is_first else (second, first)
        if node.op is ops.add:
            terms[:0] = [] if is_all(other, 0, known) else [_added(other, known)]
        elif (fill := scalar(other)) is not None:
            kept = test[0] if is_first else ops.logical_not(test[0])
            terms.insert(0, Term(kept=kept, fill=fill, replaces=True))
        else:
            raise rules.Mismatch("has no single fill")
    return scores, terms


def _added(bias: Abstract, known: Rewriter) -> Term:
    """A number so low that adding a score leaves it as it is might as well replace the score."""
    if node := known.maker(bias, ops.where):
        test, *sides = node.operands
        for (zero, low), negate in zip([sides, sides[::-1]], [False, True], strict=True):
            fill = scalar(low)
            if is_all(zero, 0, known) and fill is not None and fill <= ABSORBING:
                return Term(kept=ops.logical_not(test) if negate else test, fill=fill)
    if triangle := _hiding_later_keys(least := narrowed(bias, known), known):
        offset, fill = triangle
        return Term(kept=ops.tril(ops.full(least.shape[-2:], True), offset), fill=fill)
    return Term(bias)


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


def _one_mask(terms: Sequence[Term]) -> list[Term]:
    """Return the terms that the op's mask can stand for. It applies last, and has one fill."""
    masks = [term for term in terms if term.kept]
    if len(terms) == 1 or all(term.fill == -math.inf for term in masks):
        return masks
    return list(takewhile(lambda term: term.replaces and term.fill == terms[-1].fill, terms[::-1]))


def masking(terms: Sequence[Term], scores: Abstract, known: Rewriter) -> dict[str, Any]:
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
