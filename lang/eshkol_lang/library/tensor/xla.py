"""What only `eshkol/xla` has, besides the ops themselves."""

from __future__ import annotations

from string import ascii_lowercase, ascii_uppercase
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import NIL, List, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, OpProcedure, as_number
from eshkol_lang.library import elements
from eshkol_lang.library.tensor.access import conformed, shape_of
from eshkol_lang.library.tensor.operands import array_of, sizes_of
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import type_of
from eshkol_lang.tensors.sizes import show_shape

library = Library(dtypes.BY_NAME)
library |= {
    f"xla/{name}": OpProcedure(op)
    for name, op in {
        "add": ops.add,
        "subtract": ops.subtract,
        "multiply": ops.multiply,
        "divide": ops.divide,
        "remainder": ops.remainder,
        "power": ops.power,
        "maximum": ops.maximum,
        "minimum": ops.minimum,
        "negate": ops.negate,
    }.items()
}


@library.define("shape")
def _shape(x: Tensor, axis: int | None = None) -> Any:
    """The list of the sizes of `x`, or its size on one axis."""
    shape = elements.shape_of(x)
    return make_list(shape) if axis is None else shape[_checked_axis(x, axis)]


def _checked_axis(x: Tensor, axis: int) -> int:
    if not -_rank(x) <= axis < _rank(x):
        raise EshkolError("shape-mismatch", f"a tensor {type_of(x.array)} has no axis {axis}")
    return axis % _rank(x)


@library.define("rank")
def _rank(x: Tensor) -> int:
    """The number of axes of `x`."""
    return len(elements.shape_of(x))


@library.define("dtype")
def _dtype(x: Tensor) -> dtypes.DType:
    """The type of the elements of `x`."""
    return x.array.dtype


@library.define("item")
def _item(x: Tensor) -> Any:
    """The one element of `x`, as a Scheme number."""
    return as_number(ops.reshape(x, []) if x.array.ndim else x.array)


@library.define("as-tensor")
def _as_tensor(x: Any, *, like: Tensor | None = None) -> Tensor:
    """A tensor, or a vector or list as one of `f64`; or in the shape and dtype of `like`."""
    name = "this call"
    return Tensor(array_of(name, x) if like is None else conformed(name, x, like.array))


@library.define("call-in-float64")
def _call_in_float64(thunk: Procedure) -> Any:
    """The result of `thunk`, computed in `f64` whatever float dtype its tensors have."""
    with dtypes.widened():
        return machine.call(thunk)


@library.define("gather-nd")
def _gather_nd(x: Any, indices: Any, *, batch_axes: int | None = None) -> Tensor:
    """The slices of `x` at the coordinates that lie along the last axis of `indices`.

    Without `batch-axes`, indices of one axis fewer than `x` each pick from its last axis, as the
    targets of a loss do.
    """
    array = array_of("gather-nd", x)
    shape = shape_of("gather-nd", indices)
    if batch_axes is not None or len(shape) != array.ndim - 1:
        return Tensor(ops.gather_nd(array, indices, batch_axes=batch_axes))
    if any(map(sizes.differ, shape, array.shape)):
        message = f"gather-nd cannot pick from {type_of(array)} at {sizes.show_shape(shape)}"
        raise EshkolError("shape-mismatch", message, hint="for coordinates, add :batch-axes 0")
    return Tensor(ops.squeeze(ops.take_along(array, ops.unsqueeze(indices, -1)), -1))


@library.define("dot-general", "xla/dot-general")
def _dot_general(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_contracting_dims: List = NIL,
    rhs_contracting_dims: List = NIL,
    lhs_batch_dims: List | None = None,
    rhs_batch_dims: List | None = None,
) -> Tensor:
    """The sum of products over pairs of axes. Batch axes come first, then the rest of each.

    With no batch axes named, contracting `[-1]` with `[-2]` is `matmul`, whose batch axes are all
    but the last two. Name them as `[]` to have none.
    """
    contracted = _axes(lhs, lhs_contracting_dims), _axes(rhs, rhs_contracting_dims)
    is_matmul = contracted == ([lhs.array.ndim - 1], [rhs.array.ndim - 2])
    if is_matmul and lhs_batch_dims is None and rhs_batch_dims is None:
        return Tensor(ops.matmul(lhs, rhs))
    batched = _axes(lhs, lhs_batch_dims or NIL), _axes(rhs, rhs_batch_dims or NIL)
    left, right = (batch + summed for batch, summed in zip(batched, contracted, strict=True))
    if (
        len(left) != len(right)
        or len(batched[0]) != len(batched[1])
        or any(len(set(axes)) < len(axes) for axes in (left, right))
        or any(
            sizes.differ(lhs.array.shape[i], rhs.array.shape[j])
            for i, j in zip(left, right, strict=True)
        )
    ):
        operands = f"{type_of(lhs.array)} with {show_shape(right)} of {type_of(rhs.array)}"
        message = f"dot-general cannot pair the axes {show_shape(left)} of {operands}"
        raise EshkolError("shape-mismatch", message)
    equation = _equation(lhs.array.ndim, rhs.array.ndim, left, right, len(batched[0]))
    return Tensor(ops.einsum(equation, [lhs, rhs]))


def _axes(x: Tensor, positions: List) -> list[int]:
    axes = [elements.plain(axis) for axis in sizes_of("dot-general", [positions])]
    return [_checked_axis(x, axis) for axis in axes]


def _equation(left_rank: int, right_rank: int, left: list[int], right: list[int], kept: int) -> str:
    """Return the einsum that pairs the axes `left` and `right`, and keeps the first `kept`."""
    first, second = list(ascii_lowercase[:left_rank]), list(ascii_uppercase[:right_rank])
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    batch = [first[i] for i in left[:kept]]
    free = [letter for letter in first + second if (first + second).count(letter) == 1]
    return f"{''.join(first)},{''.join(second)}->{''.join(batch + free)}"
