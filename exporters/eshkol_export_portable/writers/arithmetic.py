"""Elementwise ops, activations and reductions. A boolean is 0 or 1."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from eshkol_export_portable.names import plain
from eshkol_export_portable.terms import (
    ONE,
    ZERO,
    Lacking,
    Term,
    Text,
    as_number,
    permuted,
    reshaped,
    with_last,
)
from eshkol_export_portable.writers.table import WRITERS, writes
from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract

# Those that take the op's tensors, in order.
_PROCEDURES = {
    ops.add: "tensor-add",
    ops.subtract: "tensor-sub",
    ops.divide: "tensor-div",
    ops.power: "power",
    ops.maximum: "greater",
    ops.minimum: "lesser",
    ops.negate: "tensor-neg",
    ops.absolute: "tensor-abs",
    ops.square: "squared",
    ops.sqrt: "tensor-sqrt",
    ops.exp: "tensor-exp",
    ops.log: "tensor-log",
    ops.sin: "tensor-sin",
    ops.cos: "tensor-cos",
    ops.logical_and: "tensor-mul",
    ops.logical_or: "greater",
    ops.logical_not: "opposite",
    ops.where: "choose",
    **{op: op.name for op in (ops.tanh, ops.relu, ops.sigmoid, ops.silu, ops.softplus, ops.mish)},
}
for _op, _name in _PROCEDURES.items():
    WRITERS[_op] = partial(lambda name, _, **tensors: (name, *tensors.values()), _name)

WRITERS |= {
    ops.stop_gradient: lambda _, x: x,
    ops.rsqrt: lambda _, x: ("tensor-div", ONE, ("tensor-sqrt", x)),
    ops.sign: lambda _, x: ("tensor-sub", ("compare", ">", x, ZERO), ("compare", "<", x, ZERO)),
    ops.equal: lambda _, a, b: ("compare", "=", a, b),
    ops.less: lambda _, a, b: ("compare", "<", a, b),
    ops.greater: lambda _, a, b: ("compare", ">", a, b),
    ops.less_equal: lambda _, a, b: _at_most(a, b),
    ops.greater_equal: lambda _, a, b: _at_most(b, a),
    ops.is_nan: lambda _, x: ("opposite", ("compare", "=", x, x)),
    ops.logical_xor: lambda _, a, b: ("tensor-abs", ("tensor-sub", a, b)),
    ops.ensure: lambda _, x, valid, message: ("ensure", x, valid, Text(plain(message))),
    ops.hard_sigmoid: lambda _, x, alpha, beta: ("ramp", x, float(alpha), float(beta)),
    ops.hard_swish: lambda _, x: ("tensor-mul", x, ("ramp", x, 1 / 6, 0.5)),
}


def _at_most(a: Abstract, b: Abstract) -> Term:
    """The opposite of `>` would be true of NaN."""
    return "tensor-add", ("compare", "<", a, b), ("compare", "=", a, b)


@writes(ops.multiply)
def _multiply(_: Abstract, a: Abstract, b: Abstract) -> Term:
    for tensor, other in (a, b), (b, a):
        if (factor := as_number(other)) is not None:
            return "tensor-scale", tensor, factor
    return "tensor-mul", a, b


@writes(ops.clip)
def _clip(_: Abstract, x: Abstract, low: Abstract | None, high: Abstract | None) -> Term:
    bounds = [bound and as_number(bound) for bound in (low, high)]
    if None not in bounds:
        return "clip", x, *bounds
    raised = x if low is None else ("greater", x, low)
    return raised if high is None else ("lesser", raised, high)


@writes(ops.cast)
def _cast(_: Abstract, x: Abstract, dtype: dtypes.DType) -> Term:
    name = dtypes.name_of(dtype)
    if dtype == dtypes.BOOL:
        return "opposite", ("compare", "=", x, ZERO)
    is_whole = dtypes.is_integer(x.dtype)
    if x.dtype == dtypes.BOOL or name == "f64" or (is_whole and name == "f32"):
        return x
    if (is_whole or dtypes.is_float(dtype)) and np.can_cast(x.dtype, dtype):
        return x
    if name in ("f32", "f16", "bf16"):
        return "tensor-cast", ("tensor-cast", x, ("quote", name)), ("quote", "f64")
    raise Lacking(f"cast from {dtypes.name_of(x.dtype)} to {name}")


@writes(ops.gelu)
def _gelu(_: Abstract, x: Abstract, approximate: bool) -> Term:
    if not approximate:
        raise Lacking("gelu without :approximate #t, since it has only the form with tanh")
    return "gelu", x


@writes(ops.leaky_relu)
def _leaky_relu(_: Abstract, x: Abstract, alpha: float) -> Term:
    return ("leaky-relu", x) if alpha == 0.01 else ("sloped-relu", x, float(alpha))


@writes(ops.elu)
def _elu(_: Abstract, x: Abstract, alpha: float) -> Term:
    return ("elu", x) if alpha == 1 else ("scaled-elu", x, float(alpha))


@writes(ops.softmax)
def _softmax(_: Abstract, x: Abstract, axis: int) -> Term:
    return "softmax", x, axis % x.ndim


@writes(ops.log_softmax)
def _log_softmax(_: Abstract, x: Abstract, axis: int) -> Term:
    order = with_last([axis % x.ndim], x.ndim)
    return permuted(("log-of-softmax", permuted(x, order)), np.argsort(order).tolist())


# What each gives for a matrix: a vector, with one number for each row.
_OF_ROWS = {
    ops.sum_: lambda rows: ("tensor-sum", rows, 1),
    ops.mean: lambda rows: ("tensor-mean", rows, 1),
    ops.reduce_max: lambda rows: ("tensor-max", rows, 1),
    ops.reduce_min: lambda rows: ("tensor-min", rows, 1),
    ops.norm: lambda rows: ("tensor-sqrt", ("tensor-sum", ("squared", rows), 1)),
    ops.variance: lambda rows: ("row-variances", rows),
    ops.std: lambda rows: ("tensor-sqrt", ("row-variances", rows)),
    ops.log_sum_exp: lambda rows: ("row-log-sum-exps", rows),
    ops.argmax: lambda rows: ("best-indices", ">", rows),
    ops.argmin: lambda rows: ("best-indices", "<", rows),
}


def _reduce(
    of_rows: Callable[[Term], Term], result: Abstract, x: Abstract, axis: Any, keepdim: bool
) -> Term:
    axes = rules.axes(axis, x.ndim)
    rows = permuted(x, with_last(axes, x.ndim))
    is_matrix = x.ndim == 2 and len(axes) == 1
    reduced = of_rows(rows if is_matrix else ("as-rows", rows, len(axes)))
    return reshaped(reduced, [sizes.product(result.shape)], result.shape)


WRITERS |= {op: partial(_reduce, of_rows) for op, of_rows in _OF_ROWS.items()}
