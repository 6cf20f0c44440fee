"""Reductions, running sums and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_onnx_ops.table import Emitter, is_given, listed, reads, sizes_of, writes

Axes = int | Sequence[int] | None


def _reader(reduce: Callable[..., Abstract], *, in_floats: bool = False) -> Callable[..., Abstract]:
    def read(
        x: Abstract, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Abstract:
        chosen = sizes_of(axes) if is_given(axes) else [] if noop_with_empty_axes else None
        working = dtypes.F64 if in_floats and not dtypes.is_float(x.dtype) else x.dtype
        axis = chosen[0] if chosen and len(chosen) == 1 else chosen
        return ops.cast(reduce(ops.cast(x, working), axis, keepdim=bool(keepdims)), x.dtype)

    return read


def _row(op_type: str, op: Op) -> None:
    def write(out: Emitter, x: Abstract, axis: Axes, keepdim: bool) -> Any:
        is_fixed = not sizes.has_size(axis)
        axes = rules.axes(axis, x.ndim) if is_fixed else listed(axis)
        out.needs_opset(1 if is_fixed or op is ops.sum_ else 18, "axes that are not fixed")
        if not axes:
            return ops.absolute(x) if op is ops.norm else x
        if x.dtype == dtypes.BOOL:
            return ops.cast(op(ops.cast(x, dtypes.BY_NAME["u8"]), axis, keepdim=keepdim), x.dtype)
        if out.opset >= 18 or op is ops.sum_:
            return out.node(op_type, x, out.sizes(axes), keepdims=int(keepdim))
        return out.node(op_type, x, axes=axes, keepdims=int(keepdim))

    reads(op_type)(_reader(op, in_floats=op.domain == "floats"))
    writes(op)(write)


_row("ReduceL2", ops.norm)
_row("ReduceLogSumExp", ops.log_sum_exp)
_row("ReduceMax", ops.reduce_max)
_row("ReduceMean", ops.mean)
_row("ReduceMin", ops.reduce_min)
_row("ReduceProd", ops.product)
_row("ReduceSum", ops.sum_)

reads("ReduceL1")(_reader(lambda x, axis, **k: ops.sum_(ops.absolute(x), axis, **k)))
reads("ReduceSumSquare")(_reader(lambda x, axis, **k: ops.sum_(ops.square(x), axis, **k)))
reads("ReduceLogSum")(_reader(lambda x, axis, **k: ops.log(ops.sum_(x, axis, **k)), in_floats=True))
reads("GlobalAveragePool")(lambda x: ops.mean(x, list(range(2, x.ndim)), keepdim=True))
reads("GlobalMaxPool")(lambda x: ops.reduce_max(x, list(range(2, x.ndim)), keepdim=True))


@writes(ops.variance)
def _write_variance(out: Emitter, x: Abstract, axis: Axes, keepdim: bool) -> Any:
    wide = ops.cast(x, dtypes.accumulator(x.dtype))
    centered = ops.subtract(wide, ops.mean(wide, axis, keepdim=True))
    return ops.cast(ops.mean(ops.square(centered), axis, keepdim=keepdim), x.dtype)


def _position_row(op_type: str, op: Op) -> None:
    @reads(op_type)
    def read(x: Abstract, *, axis: int, keepdims: int, select_last_index: int = 0) -> Abstract:
        if not select_last_index:
            return op(x, axis, keepdim=bool(keepdims))
        from_end = op(ops.slice_(x, [None, None, -1], axis=axis), axis, keepdim=bool(keepdims))
        return ops.subtract(x.shape[axis] - 1, from_end)

    writes(op)(lambda out, x, axis, keepdim: out.node(op_type, x, axis=axis, keepdims=int(keepdim)))


_position_row("ArgMax", ops.argmax)
_position_row("ArgMin", ops.argmin)


def _running_row(op_type: str, op: Op) -> None:
    @reads(op_type)
    def read(x: Abstract, axis: Abstract, *, exclusive: int, reverse: int) -> Abstract:
        axes = sizes_of(axis)
        rules.require(len(axes) == 1, "needs one axis")
        return op(x, axes[0], exclusive=bool(exclusive), reverse=bool(reverse))

    @writes(op)
    def write(out: Emitter, x: Abstract, axis: int, exclusive: bool, reverse: bool) -> Any:
        return out.node(op_type, x, out.sizes(axis), exclusive=int(exclusive), reverse=int(reverse))


_running_row("CumSum", ops.cumsum)
_running_row("CumProd", ops.cumprod)


def _softmax_row(op_type: str, op: Op) -> None:
    writes(op)(lambda out, x, axis: out.node(op_type, x, axis=axis))

    @reads(op_type)
    def read(x: Abstract, *, axis: int, opset: int) -> Abstract:
        axis = rules.axis(axis, x.ndim)
        if axis == x.ndim - 1:
            return op(x)
        if opset >= 13:
            return op(x, axis)
        # It used to take every axis from `axis` on as one.
        rows = ops.reshape(x, [*x.shape[:axis], sizes.product(x.shape[axis:])])
        return ops.reshape(op(rows), x.shape)


_softmax_row("Softmax", ops.softmax)
_softmax_row("LogSoftmax", ops.log_softmax)
