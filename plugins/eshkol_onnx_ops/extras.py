"""Writers of the ops that no reader gives: they come only from source written by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, writes

writes(ops.rsqrt)(lambda out, x: out.node("Reciprocal", ops.sqrt(x)))


@writes(ops.std)
def _write_std(out: Emitter, x: Abstract, axis: int | Sequence[int] | None, keepdim: bool) -> Any:
    wide = ops.cast(x, dtypes.accumulator(x.dtype))
    return ops.cast(ops.sqrt(ops.variance(wide, axis, keepdim=keepdim)), x.dtype)


@writes(ops.flip)
def _write_flip(out: Emitter, x: Abstract, axis: int | Sequence[int] | None) -> Any:
    for position in rules.axes(axis, x.ndim):
        x = ops.slice_(x, [None, None, -1], axis=position)
    return x


@writes(ops.one_hot)
def _write_one_hot(out: Emitter, indices: Abstract, classes: Dim, dtype: dtypes.DType) -> Any:
    # OneHot gives zeros for an index out of range. Gather refuses it, as the op does.
    positions = ops.arange(0, classes, dtype=dtypes.I64)
    return ops.cast(ops.equal(ops.unsqueeze(ops.gather(positions, indices), -1), positions), dtype)


@writes(ops.ensure)
def _write_ensure(out: Emitter, x: Abstract, valid: Abstract, message: str) -> Any:
    """ONNX cannot raise an error, but runtimes refuse an index that is out of range."""
    has_failed = ops.reduce_max(ops.cast(ops.logical_not(valid), dtypes.I64))
    at = ops.maximum(has_failed, 0) if valid.ndim else has_failed
    return out.node("Gather", out.node("Unsqueeze", x, out.sizes([0])), at)
