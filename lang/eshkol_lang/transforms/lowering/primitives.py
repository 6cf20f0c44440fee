"""JAX's primitives in terms of ops.

A lowering takes the operands, the type of the `result`, and the primitive's parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, literal
from eshkol_lang.tensors.sizes import Dim

LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: LOWERINGS.setdefault(name, function)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


def _over_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, **_: function(x, axes) if axes else x


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        op.name: op for op in (ops.exp, ops.log, ops.sqrt, ops.erf, ops.sign, ops.floor, ops.square)
    },
    **{op.name: op for op in (ops.sin, ops.cos, ops.tan, ops.asin, ops.acos, ops.atan)},
    **{op.name: op for op in (ops.sinh, ops.cosh, ops.tanh, ops.asinh, ops.acosh, ops.atanh)},
    "stop_gradient": ops.stop_gradient,
    **dict.fromkeys(("copy", "keep"), lambda x: x),
    **dict.fromkeys(("add", "add_any"), ops.add),
    "sub": ops.subtract,
    "mul": ops.multiply,
    "div": lambda a, b: (ops.divide if dtypes.is_float(a.dtype) else ops.quotient)(a, b),
    "rounded_div": ops.divide,
    "rem": ops.remainder,
    "pow": ops.power,
    "neg": ops.negate,
    "abs": ops.absolute,
    "ceil": ops.ceiling,
    "max": ops.maximum,
    "min": ops.minimum,
    "logistic": ops.sigmoid,
    "rsqrt": lambda x: ops.divide(1, ops.sqrt(x)),
    "one_minus_square": lambda x: ops.multiply(ops.add(1, x), ops.subtract(1, x)),
    "fmuladd": lambda a, b, c: ops.add(ops.multiply(a, b), c),
    "polynomial": lambda x, *factors: reduce(
        lambda total, factor: ops.add(ops.multiply(total, x), factor), reversed(factors)
    ),
    "log2": lambda x: ops.divide(ops.log(x), math.log(2)),
    "log1p": ops.log1p,
    "expm1": ops.expm1,
    "eq": ops.equal,
    "ne": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "and": ops.logical_and,
    "or": ops.logical_or,
    "xor": ops.logical_xor,
    "not": ops.logical_not,
    "is_finite": lambda x: ops.less(ops.absolute(x), math.inf),
    "select_n": lambda test, otherwise, then: ops.where(test, then, otherwise),
    "clamp": lambda low, x, high: ops.clip(x, low, high),
}
LOWERINGS |= {name: _plain(function) for name, function in _ELEMENTWISE.items()}
LOWERINGS |= {
    "reduce_sum": _over_axes(ops.sum_),
    "reduce_prod": _over_axes(ops.product),
    "reduce_max": _over_axes(ops.reduce_max),
    "reduce_min": _over_axes(ops.reduce_min),
    "reduce_or": _over_axes(ops.reduce_max),
    "reduce_and": _over_axes(ops.reduce_min),
    "argmax": lambda x, axes, result, **_: ops.cast(ops.argmax(x, *axes), result.dtype),
    "argmin": lambda x, axes, result, **_: ops.cast(ops.argmin(x, *axes), result.dtype),
    "cumsum": lambda x, axis, reverse, **_: ops.cumsum(x, axis, reverse=reverse),
    "convert_element_type": lambda x, result, **_: ops.cast(x, result.dtype),
    "transpose": lambda x, permutation, **_: ops.permute(x, permutation),
    "squeeze": lambda x, dimensions, **_: ops.squeeze(x, dimensions),
    "concatenate": lambda *tensors, dimension, **_: ops.concat(tensors, dimension),
    "stack": lambda *tensors, axis, **_: ops.stack(tensors, axis),
    "split": lambda x, sizes, axis, **_: ops.split(x, [*map(as_size, sizes)], axis),
    "unstack": lambda x, axis, **_: [ops.gather(x, i, axis=axis) for i in range(x.shape[axis])],
    "tile": lambda x, reps, **_: ops.tile(x, reps),
    "rev": lambda x, dimensions, **_: reduce(_reversed, dimensions, x),
    "dim_as_value": lambda dim, result, **_: literal(np.array(dim, object), result.dtype),
}


def as_size(size: Any) -> Dim:
    return size if isinstance(size, sizes.Size) else int(size)


def _reversed(x: Abstract, axis: int) -> Abstract:
    return ops.slice_(x, [None, None, -1], axis=axis)


def along(x: Abstract, axes: Sequence[int], rank: int) -> Abstract:
    """Return `x` at a higher `rank`, with its own axes at the positions `axes`."""
    added = [axis for axis in range(rank) if axis not in axes]
    return ops.unsqueeze(x, added) if added and x.ndim else x


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def counting(size: Dim, axis: int, rank: int) -> Abstract:
    return along(ops.arange(0, size, dtype=dtypes.I64), [axis], rank)


@lowers("integer_pow")
def _integer_pow(x: Abstract, y: int, **_: Any) -> Abstract:
    return x if y == 1 else ops.square(x) if y == 2 else ops.power(x, y)


@lowers("reshape")
def _reshape(x: Abstract, dimensions: Any, result: TensorType, **_: Any) -> Abstract:
    return ops.reshape(ops.permute(x, dimensions) if dimensions else x, result.shape)


@lowers("broadcast_in_dim")
def _broadcast(x: Abstract, broadcast_dimensions: Any, result: TensorType, **_: Any) -> Abstract:
    return ops.expand(along(x, broadcast_dimensions, len(result.shape)), result.shape)


@lowers("iota")
def _iota(dimension: int, result: TensorType, **_: Any) -> Abstract:
    positions = counting(result.shape[dimension], dimension, len(result.shape))
    return ops.expand(ops.cast(positions, result.dtype), result.shape)


@lowers("slice")
def sliced(x: Abstract, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Abstract:
    for axis, bounds in enumerate(
        zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    ):
        x = (
            x
            if bounds == (0, x.shape[axis], 1)
            else ops.slice_(x, [*map(as_size, bounds)], axis=axis)
        )
    return x


def _spaced(x: Abstract, axis: int, gap: int, value: Any) -> Abstract:
    """Return `x` with `gap` copies of `value` between its neighbours on `axis`."""
    widths = [(0, gap if at == axis + 1 else 0) for at in range(x.ndim + 1)]
    shape = [*x.shape[:axis], x.shape[axis] * (gap + 1), *x.shape[axis + 1 :]]
    wide = ops.reshape(ops.pad(ops.unsqueeze(x, axis + 1), widths, value), shape)
    return ops.slice_(wide, [0, -gap], axis=axis)


@lowers("pad")
def padded(x: Abstract, value: Any, padding_config: Any, **_: Any) -> Abstract:
    for axis, (*_ends, gap) in enumerate(padding_config):
        x = _spaced(x, axis, int(gap), value) if gap else x
    return ops.pad(x, [[as_size(low), as_size(high)] for low, high, _ in padding_config], value)


@lowers("dot_general")
def _dot(
    a: Abstract, b: Abstract, dimension_numbers: Any, result: TensorType, **_: Any
) -> Abstract:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]

    def matrices(x: Abstract, batch: Any, *sides: Any) -> Abstract:
        lengths = [sizes.product(x.shape[axis] for axis in side) for side in sides]
        arranged = ops.permute(ops.cast(x, result.dtype), [*batch, *sides[0], *sides[1]])
        return ops.reshape(arranged, [*(x.shape[axis] for axis in batch), *lengths])

    left, right = matrices(a, a_batch, a_free, a_summed), matrices(b, b_batch, b_summed, b_free)
    return ops.reshape(ops.matmul(left, right), result.shape)
