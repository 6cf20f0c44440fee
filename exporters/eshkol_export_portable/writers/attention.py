"""Attention. The built-in procedures take no heads, and no mask for each example."""

from __future__ import annotations

import math
from collections.abc import Sequence

from eshkol_export_portable.terms import Lacking, Term, as_number
from eshkol_export_portable.writers.table import WRITERS, writes
from eshkol_lang.ops import attention
from eshkol_lang.tensors.abstract import Abstract

WRITERS |= {
    attention.split_heads: lambda _, x, heads: ("split-heads", x, heads),
    attention.merge_heads: lambda _, x: ("merge-heads", x),
    attention.rotary: lambda _, x, cos, sin, interleaved: ("rotary", x, cos, sin, interleaved),
}


@writes(attention.attention)
def _attention(
    _: Abstract,
    queries: Abstract,
    keys: Abstract,
    values: Abstract,
    mask: Abstract | None,
    bias: Abstract | None,
    causal: bool,
    window: Sequence[int | None] | None,
    offset: Abstract | None,
    scale: float | None,
    softcap: float | None,
    fill: float | None,
    **others: Abstract | None,
) -> Term:
    lacking = [f":{name}" for name, value in others.items() if value is not None]
    start = None if offset is None else as_number(offset)
    if offset is not None and start is None:
        lacking.append("an :offset that is not one fixed number")
    if lacking:
        raise Lacking(f"attention with {' and '.join(lacking)}")

    factor = ("/", 1.0, ("sqrt", queries.shape[-1])) if scale is None else float(scale)
    scores: Term = "match-scores", queries, _for_each_head(keys, queries), factor
    if softcap is not None:
        scores = "tensor-scale", ("tanh", ("tensor-scale", scores, 1 / softcap)), float(softcap)
    if bias is not None:
        scores = "tensor-add", scores, bias

    rows, columns = queries.shape[-2], keys.shape[-2]
    first = columns - rows if start is None else int(start)
    before, after = window or (None, None)
    after = 0 if causal else after
    seen: list[Term] = [] if mask is None else [mask]
    if before is not None:
        seen.append(("opposite", ("lower-triangle", rows, columns, first - before - 1)))
    if after is not None:
        seen.append(("lower-triangle", rows, columns, first + after))
    for kept in seen:
        scores = "choose", kept, scores, ("scalar", -math.inf if fill is None else fill)
    return "attend", scores, _for_each_head(values, queries)


def _for_each_head(x: Abstract, queries: Abstract) -> Term:
    if x.ndim < 3 or x.shape[-3] in (1, queries.shape[-3]):
        return x
    return "repeat-heads", x, queries.shape[-3] // x.shape[-3]
