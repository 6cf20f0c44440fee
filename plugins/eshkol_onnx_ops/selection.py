"""Choosing elements by their values."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, reads, sizes_of, writes
from eshkol_onnx_ops.types import to_dtype


def _flat_unless(axis: int | None, x: Abstract) -> Abstract:
    return ops.reshape(x, [-1]) if axis is None else x


reads("NonZero")(lambda x: ops.nonzero(x))


@writes(ops.nonzero)
def _write_nonzero(out: Emitter, x: Abstract) -> Any:
    is_common = x.dtype in (dtypes.F32, dtypes.I64, dtypes.STRING)  # Runtimes have few types.
    return out.node("NonZero", x if is_common else ops.cast(x, dtypes.BOOL))


@reads("Compress")
def _read_compress(x: Abstract, condition: Abstract, *, axis: int | None = None) -> Abstract:
    rules.require(condition.ndim == 1, "needs a vector as its condition")
    x, axis = _flat_unless(axis, x), axis or 0
    within = ops.slice_(condition, [0, x.shape[rules.axis(axis, x.ndim)]])
    return ops.gather(x, ops.squeeze(ops.nonzero(within), 0), axis=axis)


@reads("Unique")
def _read_unique(x: Abstract, *, sorted: int, axis: int | None = None) -> Any:
    return ops.unique(_flat_unless(axis, x), axis=axis or 0, in_order=not sorted)


@writes(ops.unique)
def _write_unique(out: Emitter, x: Abstract, axis: int, in_order: bool) -> Any:
    along = {"axis": axis} if x.ndim > 1 else {}
    return out.node("Unique", x, sorted=int(not in_order), outputs=4, **along)


@reads("TopK")
def _read_top(x: Abstract, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    """Unsorted results may come in any order, and so in this one."""
    counts = sizes_of([k] if isinstance(k, int) else k)
    rules.require(len(counts) == 1, "needs a single k")
    return ops.top_k(x, counts[0], axis=axis, least=not largest)


@writes(ops.top_k)
def _top(out: Emitter, x: Abstract, count: Dim, axis: int, least: bool) -> list[Any]:
    return out.node("TopK", x, out.sizes([count]), axis=axis, largest=int(not least), outputs=2)


def _sorted(out: Emitter, x: Abstract, axis: int, descending: bool) -> list[Any]:
    return _top(out, x, x.shape[axis], axis, not descending)


writes(ops.sort)(lambda out, **arguments: _sorted(out, **arguments)[0])
writes(ops.argsort)(lambda out, **arguments: _sorted(out, **arguments)[1])


def _positions(count: Dim, axis: int, rank: int) -> Abstract:
    """Return 0 to `count` - 1 along `axis`, for a tensor of `rank` to broadcast against."""
    trailing = [1] * (rank - 1 - rules.axis(axis, rank))
    return ops.reshape(row := ops.arange(0, count, dtype=dtypes.I64), [*row.shape, *trailing])


@reads("OneHot", fixed=(1, 2))
def _read_one_hot(indices: Abstract, depth: Abstract, values: Abstract, *, axis: int) -> Abstract:
    classes = sizes_of(ops.cast(depth, dtypes.I64))
    rules.require(len(classes) == 1, "needs a single depth")
    at = ops.unsqueeze(ops.cast(indices, dtypes.I64), axis)
    at = ops.where(ops.less(at, 0), ops.add(at, classes[0]), at)
    is_hot = ops.equal(at, _positions(classes[0], axis, at.ndim))
    return ops.gather(values, ops.cast(is_hot, dtypes.I64))


@reads("Hardmax")
def _read_hardmax(x: Abstract, *, axis: int, opset: int) -> Abstract:
    axis = rules.axis(axis, x.ndim)
    rows = x if opset >= 13 else ops.reshape(x, [*x.shape[:axis], -1])
    first = ops.argmax(rows, axis, keepdim=True)
    is_first = ops.equal(first, _positions(rows.shape[axis], axis, rows.ndim))
    return ops.reshape(ops.cast(is_first, x.dtype), x.shape)


@reads("EyeLike")
def _read_eye(x: Abstract, *, k: int, dtype: int | None = None) -> Abstract:
    rules.require(x.ndim == 2, "needs a matrix")
    rows = _positions(x.shape[0], 0, 2)
    is_diagonal = ops.equal(ops.add(rows, k) if k else rows, _positions(x.shape[1], 1, 2))
    return ops.cast(is_diagonal, x.dtype if dtype is None else to_dtype(dtype))
