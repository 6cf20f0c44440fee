"""`jacobian` and `hessian`."""

from __future__ import annotations

from typing import Any

import jax

from eshkol_lang.data import Tensor
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, is_number
from eshkol_lang.library import elements
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.differentiation import operator, value_and_slopes
from eshkol_lang.transforms.lifting import differentiate
from eshkol_lang.transforms.points import (
    Function,
    Lifted,
    Point,
    call_at,
    is_numeric,
    numbers_of,
    packed,
)
from eshkol_lang.transforms.tables import on_tape

library = Library()
shaped_library = Library()


def _as_tensors(tree: Any) -> Any:
    return trees.tree_map(
        lambda part: packed(numbers) if (numbers := numbers_of(part)) else part, tree, numbers_of
    )


def _shape(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return elements.shape_of(value)
    return (len(numbers),) if (numbers := numbers_of(value)) else ()


def jacobian_of(name: str, function: Function, at: Any) -> Any:
    """A list or vector of numbers counts as one tensor, in the point and in the result."""
    point = Point(name, at)
    is_flat = is_numeric(at) or numbers_of(at)
    if is_flat and (table := on_tape(function, point)):
        if is_number(table.result) and is_number(at):
            return table.rows[0][0]
        shape = (*_shape(table.result), *_shape(at))
        dtype = elements.dtype_of(at) if isinstance(at, Tensor) else dtypes.F64
        return packed([slope for row in table.rows for slope in row], dtype, shape)

    def on_tensors(x: Tensor) -> Any:
        given = trees.rebuilt(at, elements.numbers_in(x)) if numbers_of(at) else x
        return _as_tensors(function(given))

    point = Point(name, _as_tensors(at)) if numbers_of(at) else point
    lifted = Lifted(on_tensors, point)
    blocks = differentiate(
        lambda f, inputs: jax.jacrev(f, has_aux=True)(inputs), "reverse", lifted, point.arrays()
    )
    rows = zip(lifted.outputs, blocks, strict=True)
    return lifted.slopes(
        [
            point.slopes(map(Tensor, row)) if isinstance(y, Tensor) else point.slopes_from(row)
            for y, row in rows
        ]
    )


@operator(library, "jacobian")
def _matrix(f: Procedure, point: Any) -> Any:
    """The derivatives of `f` at `point`, with a row for each number in its result."""
    found = jacobian(f, point)
    if (
        is_number(point)
        or not isinstance(found, Tensor)
        or len(shape := elements.shape_of(found)) != 1
    ):
        return found
    return packed(elements.numbers_in(found), elements.dtype_of(found), (1, *shape))


@operator(shaped_library, "jacobian")
def jacobian(f: Procedure, point: Any) -> Any:
    """The derivatives of `f` at `point`, with the result's axes and then the point's."""
    return jacobian_of("jacobian", lambda x: call_at(f, x), point)


@operator(library, "hessian")
def hessian(f: Procedure, point: Any) -> Any:
    """The second derivatives of `f` at `point`, with the point's axes twice."""

    return jacobian_of("hessian", lambda x: value_and_slopes("hessian", f, x).items[1], point)
