"""Attention as simpler ops: for old opsets, and for the outputs that show its inner values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from eshkol_lang import ops
from eshkol_lang.ops.attention import ABSORBING
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.sizes import Dim


def positions(count: Dim) -> Abstract:
    return ops.arange(0, count, dtype=dtypes.I64)


def for_heads(x: Abstract, heads: Dim) -> Abstract:
    """Repeat each head of keys or values for the heads of queries that share it."""
    if x.ndim < 3 or x.shape[-3] in (1, heads):
        return x
    *batch, shared, length, width = x.shape
    copies = ops.expand(ops.unsqueeze(x, -3), [heads // shared, 1, 1])
    return ops.reshape(copies, [*batch, heads, length, width])


def _for_each_example(counts: Abstract) -> Abstract:
    counts = ops.cast(counts, dtypes.I64)
    return ops.unsqueeze(counts, [-3, -2, -1]) if counts.ndim else counts


@dataclass(frozen=True)
class Steps:
    """The arguments of `attention`. Each step includes those before it, in float32 or better."""

    queries: Abstract
    keys: Abstract
    values: Abstract
    mask: Abstract | None = None
    bias: Abstract | None = None
    causal: bool = False
    window: Sequence[int | None] | None = None
    lengths: Abstract | None = None
    offset: Abstract | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Abstract | None = None
    fill: float | None = None

    def visible(self) -> Abstract | None:
        """Return which keys each query sees, or None for all."""
        count, total = self.queries.shape[-2], self.keys.shape[-2]
        end = self.lengths and _for_each_example(self.lengths)
        kept = [self.mask, end and ops.less(positions(total), end)]
        before, after = self.window or (None, None)
        after = 0 if self.causal else after
        if (before, after, self.lengths, self.offset) == (None, 0, None, None):
            kept.append(ops.tril(ops.full([count, total], True), total - count))
        elif before is not None or after is not None:
            usual = ops.subtract(end, count) if end else total - count
            first = _for_each_example(self.offset) if self.offset else usual
            own = ops.add(ops.unsqueeze(positions(count), 1), first)
            ahead = ops.subtract(positions(total), own)
            kept.append(None if before is None else ops.greater_equal(ahead, -before))
            kept.append(None if after is None else ops.less_equal(ahead, after))
        given = [each for each in kept if each]
        return reduce(ops.logical_and, given) if given else None

    def _wide(self, x: Abstract) -> Abstract:
        return ops.cast(x, dtypes.accumulator(self.queries.dtype))

    def _for_heads(self, x: Abstract) -> Abstract:
        return for_heads(x, self.queries.shape[-3]) if x.ndim > 2 else x

    def products(self) -> Abstract:
        keys = ops.transpose(self._for_heads(self._wide(self.keys)))
        products, width = ops.matmul(self._wide(self.queries), keys), self.queries.shape[-1]
        if self.scale is None and isinstance(width, sizes.Size):
            return ops.divide(products, ops.sqrt(self._wide(ops.full([], width))))
        return ops.multiply(products, 1 / math.sqrt(width) if self.scale is None else self.scale)  # type: ignore[arg-type]

    def capped(self) -> Abstract:
        if self.softcap is None:
            return self.products()
        return ops.multiply(self.softcap, ops.tanh(ops.divide(self.products(), self.softcap)))

    def _added(self) -> Abstract | None:
        """Return the bias and the mask as one term, unless the mask must choose instead.

        Every layer can add the same tensor, and runtimes add faster than they choose.
        """
        bias, visible = self.bias and self._wide(self.bias), self.visible()
        fill = -math.inf if self.fill is None else self.fill
        if not visible or fill > ABSORBING:
            return bias
        return ops.where(visible, bias or literal(0, dtypes.accumulator(self.queries.dtype)), fill)

    def scores(self) -> Abstract:
        scores = ops.add(self.capped(), added) if (added := self._added()) else self.capped()
        visible = self.visible() if self.fill is not None and self.fill > ABSORBING else None
        return ops.where(visible, scores, self.fill) if visible else scores

    def shares(self, dtype: dtypes.DType | None = None, *, finite_bias: bool = False) -> Abstract:
        """Return the softmax of the scores, taken in `dtype` if that is given."""
        scores = ops.cast(self.scores(), dtype) if dtype else self.scores()
        if self.sinks:
            column = ops.unsqueeze(ops.cast(self.sinks, scores.dtype), [-2, -1])
            scores = ops.concat([scores, ops.expand(column, [*scores.shape[:-1], 1])], -1)
        shares = ops.softmax(scores)
        if self._may_see_nothing() or (self.bias and not finite_bias):
            shares = ops.where(self._is_blind(), 0, shares)
        return ops.slice_(shares, [0, -1], axis=-1) if self.sinks else shares

    def _is_blind(self) -> Abstract:
        """Return which queries see no key. Any other NaN is left to show."""
        is_added = self.fill is None or self.fill <= ABSORBING
        terms = self._added() if is_added else self.scores()
        assert terms
        return ops.equal(
            ops.reduce_max(terms, -1, keepdim=True) if terms.ndim else terms, -math.inf
        )

    def _may_see_nothing(self) -> bool:
        is_short = not sizes.is_natural(self.keys.shape[-2] - self.queries.shape[-2])
        is_limited = is_short and (self.causal or self.window is not None)
        return self.fill is None and any((self.mask, self.lengths, self.offset, is_limited))

    def result(self, dtype: dtypes.DType | None = None, *, finite_bias: bool = False) -> Abstract:
        shares = self._wide(self.shares(dtype, finite_bias=finite_bias))
        values = self._for_heads(self._wide(self.values))
        return ops.cast(ops.matmul(shares, values), self.values.dtype)

    def starting_at(self, first: Dim) -> Steps:
        """Return these with the first query at the key `first`, said only if it needs saying."""
        is_usual = first == self.keys.shape[-2] - self.queries.shape[-2]
        matters = self.causal or self.window is not None
        return replace(self, offset=size_tensor(first)) if matters and not is_usual else self


def size_tensor(size: Dim) -> Abstract:
    return ops.full([], size)
