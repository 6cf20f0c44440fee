"""The names that both dialects have. Each takes the arguments of either, by count or by kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import NIL, Keyword, List, Pair, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import (
    Library,
    OpProcedure,
    as_number,
    boxed,
    is_number,
    wrong_count,
)
from eshkol_lang.library.tensor.making import identity
from eshkol_lang.library.tensor.operands import (
    COLLECTIONS,
    array_of,
    arrays_of,
    items_of,
    sizes_of,
    whole,
    wrong_type,
)
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.abstract import type_of
from eshkol_lang.tensors.op import Op
from eshkol_lang.transforms.inspection import traced_call


class OnTensor(OpProcedure):
    """An op whose first argument is a tensor, or a vector or list that stands for one."""

    def _call(self, *arguments: Any) -> Any:
        first = [array_of(self.name, x) for x in arguments[:1]]
        return super()._call(*first, *arguments[1:])


class _Reshaping(OnTensor):
    """An op whose first `counts` settings are sizes or axes, which may be inexact."""

    def __init__(self, op: Op, counts: int) -> None:
        super().__init__(op)
        self.counts = counts

    def _call(self, *arguments: Any) -> Any:
        return super()._call(
            *(
                whole(self.name, each) if 0 < at <= self.counts and type(each) is float else each
                for at, each in enumerate(arguments)
            )
        )


_COUNTS = {ops.pad: 1, ops.split: 2, ops.squeeze: 1, ops.transpose: 2, ops.unsqueeze: 1}
library = Library({op.name: _Reshaping(op, counts) for op, counts in _COUNTS.items()})
library["tensor-transpose"] = library["transpose"]
library["expand-dims"] = library["unsqueeze"]


def flat(array: Any) -> Any:
    return array if array.ndim == 1 else ops.reshape(array, [sizes.product(array.shape)])


@library.define("reshape", "tensor-reshape")
def _reshape(x: Any, size: Any, *more: Any, zero_copies: bool = False) -> Tensor:
    """The elements of `x` in a shape given size by size, or as a list. A -1 is "the rest"."""
    shape = sizes_of("reshape", (size, *more))
    return Tensor(ops.reshape(array_of("reshape", x), shape, zero_copies=zero_copies))


def _atoms(tree: Any) -> Iterator[Any]:
    waiting = [tree]
    while waiting:
        if isinstance(item := waiting.pop(), Pair):
            waiting += reversed(list(item))
        elif item is not NIL:
            yield item


@library.define("flatten")
def _flatten(x: Any) -> Any:
    """The elements of a tensor along one axis, or those of nested lists in one list."""
    return make_list(_atoms(x)) if isinstance(x, List) else Tensor(flat(array_of("flatten", x)))


@library.define("slice")
def _slice(x: Any, bounds: Any, stop: Any = None, *, axis: Any = 0) -> Tensor:
    """The part of `x` along `axis` in `[from to step]`, or its flat elements from `bounds` on.

    In a list, a bound beyond the end stops at the end, and `#f` or nothing leaves a side open.
    """
    array, axis = array_of("slice", x), whole("slice", axis)
    if stop is None and isinstance(bounds, List):
        parts = [None if part is False else whole("slice", part) for part in bounds]
        return Tensor(ops.slice_(array, [*parts, None] if len(parts) == 1 else parts, axis=axis))
    if stop is None:
        raise wrong_type("slice", "[from to], or both from and to", bounds)
    array, start, stop = flat(array), whole("slice", bounds), whole("slice", stop)
    gaps = start, stop - start, array.shape[0] - stop
    if any(isinstance(gap, int) and gap < 0 for gap in gaps):
        message = f"slice cannot take {start} to {stop} of {array.shape[0]} elements"
        raise EshkolError("out-of-range", message)
    return Tensor(ops.slice_(array, [start, stop], axis=axis))


@library.define("tile")
def _tile(x: Any, count: Any, *more: Any) -> Tensor:
    """Copies of `x`, with a count for each of its last axes, one by one or in a list."""
    array, counts = array_of("tile", x), sizes_of("tile", (count, *more))
    return Tensor(ops.tile(array, [1] * (array.ndim - len(counts)) + counts))


def _joined(name: str, op: Op, first: Any, rest: tuple[Any, ...]) -> Tensor:
    if is_number(first):
        is_one_list = len(rest) == 1 and isinstance(rest[0], Pair) and not is_number(rest[0].car)
        axis, parts = first, list(rest[0]) if is_one_list else rest
    elif isinstance(first, COLLECTIONS) and not isinstance(first, Tensor) and len(rest) < 2:
        axis, parts = rest[0] if rest else 0, items_of(first)
    else:
        raise wrong_type(name, "an axis and tensors, or a list of tensors and an axis", first)
    parts = list(parts) if all(map(is_number, parts)) else arrays_of(name, parts)
    return Tensor(op(parts, whole(name, axis)))


@library.define("stack")
def _stack(axis: Any, *tensors: Any) -> Tensor:
    """Tensors joined along a new axis: `(stack axis a b …)` or `(stack [a b …] axis)`."""
    return _joined("stack", ops.stack, axis, tensors)


@library.define("concatenate")
def _concatenate(axis: Any, *tensors: Any) -> Any:
    """Tensors joined end to end, given as for `stack`; or a list of lists appended."""
    if not tensors and isinstance(axis, List) and all(isinstance(part, List) for part in axis):
        return make_list([item for part in axis for item in part])
    return _joined("concatenate", ops.concat, axis, tensors)


@library.define("matmul", "tensor-matmul", "batch-matmul")
def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product over the last two axes. Two vectors give a tensor of one element."""
    product = ops.matmul(*arrays_of("matmul", (a, b)))
    return Tensor(product if product.ndim else ops.reshape(product, [1]))


@library.define("outer")
def _outer(a: Any, b: Any) -> Tensor:
    """The matrix of the products of each element of the vector `a` with each of `b`."""
    return Tensor(ops.einsum("i,j->ij", arrays_of("outer", (a, b))))


@library.define("trace")
def trace(matrix: Any, *inputs: Any) -> Any:
    """The sum of the diagonal of a square matrix, as a number.

    `(trace f input …)` is a record of that call, with its `result` and the `ops` that it performed.
    """
    if isinstance(matrix, Procedure):
        return traced_call(matrix, inputs)
    if inputs:
        raise wrong_count("trace", 1, 1, 1 + len(inputs))
    array = array_of("trace", matrix)
    if array.ndim != 2 or sizes.differ(*array.shape):
        raise EshkolError("shape-mismatch", f"trace needs a square matrix, got {type_of(array)}")
    return as_number(ops.sum_(ops.where(identity(array.shape), array, 0)))


_layer_norm, _batch_norm = OnTensor(ops.layer_norm), OnTensor(ops.batch_norm)


def _are_positional(arguments: tuple[Any, ...], *counts: int) -> bool:
    return len(arguments) in counts and not any(isinstance(a, Keyword) for a in arguments)


def _along(name: str, x: Any, gamma: Any, beta: Any, eps: Any, axis: Any = None) -> Tensor:
    """Normalise over one axis or all. A vector as long as that axis lies along it."""
    array = array_of(name, x)
    axes = axis if isinstance(axis, List | None) else whole(name, axis)

    def laid(factor: Any) -> Any:
        if not isinstance(factor, COLLECTIONS):
            return factor
        factor = ops.cast(array_of(name, factor), array.dtype)
        if axes is None and factor.shape == (sizes.product(array.shape),):
            return ops.reshape(factor, array.shape)
        if isinstance(axes, int) and factor.shape == array.shape[axes:][:1]:
            return ops.reshape(factor, [*factor.shape, *[1] * len(array.shape[axes:][1:])])
        return factor

    over = list(range(array.ndim)) if axes is None else axes
    return Tensor(ops.layer_norm(array, laid(gamma), laid(beta), eps, over))


@library.define("layer-norm")
def _normalize_features(x: Any, *weight_bias_eps_axis: Any) -> Tensor:
    """`(x - mean) / sqrt(variance + eps)` over `axis`, times `weight`, plus `bias`.

    A record may hold the weight and bias. `:eps` is 1e-5 and `:axis` the last, unless given.
    """
    if _are_positional(weight_bias_eps_axis, 4):
        return _along("layer-norm", x, *weight_bias_eps_axis)
    return _layer_norm.function(x, *weight_bias_eps_axis)


@library.define("batch-norm")
def _normalize_batch(x: Any, *weight_bias_eps_axis: Any) -> Tensor:
    """`x` standardised over `axis` or all its elements, times `weight`, plus `bias`.

    Given `:mean` and `:variance`, or a record with `running_mean` and `running_var`, it
    standardises each channel of `[batch channels …]` by those instead.
    """
    if _are_positional(weight_bias_eps_axis, 3, 4):
        return _along("batch-norm", x, *weight_bias_eps_axis)
    return _batch_norm.function(x, *weight_bias_eps_axis)


def reductions(*, has_rank_zero: bool) -> Library:
    """Return those whose result may have rank 0. If not `has_rank_zero`, it is a number then."""
    library = Library()

    def result(array: Any, operands: Any) -> Any:
        stays_tensor = has_rank_zero and any(isinstance(x, Tensor) for x in operands)
        return boxed(array) if stays_tensor else as_number(array)

    def reducing(op: Op) -> Callable[..., Any]:
        def reduce(x: Any, axis: Any = None, *, keepdim: bool = False) -> Any:
            return result(op(array_of(op.name, x), axis, keepdim=keepdim), [x])

        reduce.__doc__ = op.doc
        return reduce

    for op in (ops.norm, ops.variance, ops.std):
        library.define(op.name)(reducing(op))

    @library.define("einsum")
    def einsum(equation: str, first: Any, *more: Any) -> Any:
        """The sum of products in Einstein's notation, of tensors given one by one or in a list."""
        is_one_list = not more and isinstance(first, Pair) and not is_number(first.car)
        operands = list(first) if is_one_list else [first, *more]
        return result(ops.einsum(equation, arrays_of("einsum", operands)), operands)

    return library
