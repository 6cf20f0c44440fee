"""A function of a point, differentiated on a tape of Scheme numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.evaluator.procedures import is_number
from eshkol_lang.library import elements
from eshkol_lang.library.kinds import inexact, is_exact
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.points import (
    Function,
    Point,
    numbers_of,
    packed,
)
from eshkol_lang.transforms.scalars import ReverseTape, attempt
from eshkol_lang.transforms.tape import TapedTensor

_MAX_TAPED_ELEMENTS = 1024


@dataclass
class Table:
    """What a tape found: the function's `result`, and the slopes of each of its numbers."""

    result: Any
    rows: list[list[Any]]


def _like_tensor(model: Tensor, numbers: Sequence[Any]) -> Tensor:
    return packed(numbers, elements.dtype_of(model), elements.shape_of(model))


def with_numbers(model: Any, numbers: Sequence[Any]) -> Any:
    if isinstance(model, Tensor):
        return _like_tensor(model, numbers)
    return trees.refill(model, is_number, numbers)


def on_tape(function: Function, point: Point) -> Table | None:
    tensors = [variable for variable in point.variables if type(variable) is Tensor]
    if not all(is_constant(tensor.array) for tensor in tensors):
        return None
    if sum(tensor.array.size for tensor in tensors) > _MAX_TAPED_ELEMENTS:
        return None
    stays_exact = is_number(point.tree) and is_exact(point.tree)
    seed = (lambda x: x) if stays_exact else inexact

    def tabulate() -> Table:
        tape = ReverseTape()
        variables = [
            _like_tensor(each, [tape.variable(x) for x in elements.numbers_in(each)])
            if isinstance(each, Tensor)
            else tape.variable(seed(each))
            for each in point.variables
        ]
        count = len(tape.steps)
        result = function(point.moved_to(variables))
        if isinstance(result, TapedTensor):
            outputs: Any = result.numbers
        else:
            outputs = [result] if is_number(result) else numbers_of(result)
        if outputs is None or any(type(elements.plain(y)) is complex for y in outputs):
            raise places.stop("the result is not real numbers in")
        rows = [[*map(seed, tape.slopes(output, count))] for output in outputs]
        return Table(with_numbers(result, [*map(tape.value_of, outputs)]), rows)

    return attempt(tabulate)


def regrouped(point: Point, row: Sequence[Any]) -> Any:
    """Return a tape's slopes in the structure of the point."""
    supply = iter(row)

    def next_like(variable: Any) -> Any:
        if not isinstance(variable, Tensor):
            return next(supply)
        return _like_tensor(variable, [next(supply) for _ in elements.numbers_in(variable)])

    return point.slopes(map(next_like, point.variables))
