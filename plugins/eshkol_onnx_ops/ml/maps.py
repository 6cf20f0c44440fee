"""Operators whose input is a map. A port takes a map as two vectors, of keys and of values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.ml.common import constant, one_of
from eshkol_onnx_ops.ml.ops import look_up
from eshkol_onnx_ops.table import Unsupported, reads

_CASTS = {"TO_FLOAT": dtypes.F32, "TO_INT64": dtypes.I64, "TO_STRING": dtypes.STRING}


def _placed(values: Abstract, at: Abstract, count: int, filler: object) -> Abstract:
    """Return a row of `count` cells. A value whose place is `count` is left out."""
    cells = ops.expand(literal(np.array(filler, values.dtype)), [count + 1])
    return ops.unsqueeze(ops.slice_(ops.put_along(cells, at, values), [0, count]), 0)


@reads("ai.onnx.ml.DictVectorizer")
def _read_dict_vectorizer(
    keys: Abstract,
    values: Abstract,
    *,
    int64_vocabulary: Sequence[int] | None = None,
    string_vocabulary: Sequence[str] | None = None,
) -> Abstract:
    known = one_of("keys", ints=int64_vocabulary, strings=string_vocabulary)
    if len(set(known.tolist())) < (count := len(known)):
        raise Unsupported("a key twice in its vocabulary")
    columns = ops.arange(0, count, dtype=dtypes.I64)
    at = look_up(keys, constant("keys", known), columns, literal(count, dtypes.I64))
    return _placed(values, at, count, "" if values.dtype == dtypes.STRING else 0)


@reads("ai.onnx.ml.CastMap")
def _read_cast_map(
    keys: Abstract, values: Abstract, *, cast_to: str, map_form: str, max_map: int
) -> Abstract:
    if cast_to not in _CASTS or map_form not in ("DENSE", "SPARSE"):
        raise Unsupported(f"cast_to = {cast_to} and map_form = {map_form}")
    if _CASTS[cast_to] == dtypes.STRING != values.dtype:
        raise Unsupported("floats that become strings")
    values = ops.cast(values, _CASTS[cast_to])
    if map_form == "DENSE":
        return ops.unsqueeze(ops.gather(values, ops.argsort(keys)), 0)
    at = ops.ensure(keys, ops.greater_equal(keys, 0), "the key {} is negative")
    filler = "0.f" if values.dtype == dtypes.STRING else 0
    return _placed(values, ops.minimum(at, max_map), max_map, filler)
