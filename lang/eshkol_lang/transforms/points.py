"""The point at which a function is differentiated: a tree, of which some leaves vary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops, places
from eshkol_lang.data import List, Record, Scalar, Tensor, Vector, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import code_of, is_number
from eshkol_lang.library import elements
from eshkol_lang.library.kinds import is_exact
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import Size, differ, show_shape
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of, is_real, like
from eshkol_lang.transforms.tape import Taped, TapedTensor

Function = Callable[[Any], Any]


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or is_number(leaf)


def numbers_of(value: Any) -> list[Any] | None:
    """Return the elements of a list or vector that holds numbers and nothing else."""
    items = value.items if isinstance(value, Vector) else value if isinstance(value, List) else ()
    numbers = list(items)
    return numbers if numbers and all(map(is_number, numbers)) else None


def packed(numbers: Sequence[Any], dtype: dtypes.DType = dtypes.F64, shape: Any = None) -> Tensor:
    """Return the tensor that has `numbers` row by row: a vector, unless it has another `shape`."""
    dtype, shape = dtypes.in_effect(dtype), (len(numbers),) if shape is None else shape
    if any(type(number) is Taped for number in numbers):
        return TapedTensor(numbers, shape, dtype)
    array = array_of(make_list(numbers), dtype)
    return Tensor(
        array.reshape(shape) if isinstance(array, np.ndarray) else ops.reshape(array, shape)
    )


def _varying(tree: Any, in_record: bool = False) -> Iterable[bool]:
    """An exact number in a record is a setting, such as a count of heads."""
    if is_numeric(tree):
        is_setting = type(tree) is Size or (in_record and is_number(tree) and is_exact(tree))
        yield is_real(tree) and not is_setting
    for child in (trees.branch(tree) or ((), ()))[1]:
        yield from _varying(child, in_record or isinstance(tree, Record))


class Point:
    def __init__(self, name: str, tree: Any) -> None:
        self.name, self.tree = name, tree
        self._leaves = list(zip(trees.leaves(tree, is_numeric), _varying(tree), strict=True))
        self.variables = [leaf for leaf, varies in self._leaves if varies]
        if not self.variables:
            hint = "integers have none: differentiate with respect to the embedding that they index"
            raise EshkolError(
                "not-differentiable",
                f"{name} cannot differentiate with respect to {mention(tree)}",
                hint=hint
                if self._leaves
                else "give a number, a tensor, or a list or record of them",
            )

    def arrays(self) -> list[Any]:
        return [array_of(variable) for variable in self.variables]

    def moved_to(self, values: Iterable[Any]) -> Any:
        """Return the tree with `values` for its variables."""
        supply = iter(values)
        leaves = [next(supply) if varies else leaf for leaf, varies in self._leaves]
        return trees.refill(self.tree, is_numeric, leaves)

    def traced(self, arrays: Iterable[Any]) -> Any:
        pairs = zip(self.variables, arrays, strict=True)
        tree = self.moved_to((Tensor if isinstance(v, Tensor) else Scalar)(a) for v, a in pairs)
        if checker := places.inspector.get():
            checker.lend(trees.leaves(tree, is_numeric))
        return tree

    def slopes(self, values: Iterable[Any]) -> Any:
        """Return the tree with `values` for its variables, and `#f` where there is no gradient."""
        supply = iter(values)
        return trees.refill(self.tree, is_numeric, [v and next(supply) for _, v in self._leaves])

    def slopes_from(self, arrays: Iterable[Any]) -> Any:
        return self.slopes(map(like, self.variables, arrays))

    def direction(self, tree: Any) -> list[Any]:
        """Return an array for each variable, from a tree like this one."""
        if numbers_of(self.tree) and not isinstance(tree, type(self.tree)) and tree is not False:
            numbers = elements.numbers_in(tree) if isinstance(tree, Tensor) else numbers_of(tree)
            tree = trees.rebuilt(self.tree, numbers) if numbers else tree
        parts = trees.matched(self.tree, is_numeric, tree, self._misfit)
        pairs = zip(parts, self._leaves, strict=True)
        return [self._fitted(leaf, part) for part, (leaf, varies) in pairs if varies]

    def _fitted(self, leaf: Any, part: Any) -> Any:
        return fitted(self.name, part, array_of(leaf))

    def _misfit(self, expected: Any, found: Any) -> EshkolError:
        return misfit(self.name, mention(expected), found)


class Lifted:
    """A function of a point as a function of arrays. It keeps the `result` that it gave."""

    def __init__(self, function: Function, point: Point) -> None:
        self.function, self.point = function, point
        self.result: Any = None
        self.outputs: list[Any] = []

    def __call__(self, arrays: list[Any]) -> list[Any]:
        self.result = self.function(self.point.traced(arrays))
        self.outputs = trees.leaves(self.result, is_real)
        if not self.outputs:
            message = (
                f"{self.point.name} needs a function that gives floats, got {mention(self.result)}"
            )
            raise EshkolError("not-differentiable", message)
        return [array_of(output) for output in self.outputs]

    def value(self, arrays: Sequence[Any]) -> Any:
        return trees.refill(self.result, is_real, map(like, self.outputs, arrays))

    def slopes(self, values: Sequence[Any]) -> Any:
        supply = iter(values)
        leaves = [is_real(leaf) and next(supply) for leaf in trees.leaves(self.result, is_numeric)]
        return trees.refill(self.result, is_numeric, leaves)


def misfit(name: str, expected: str, found: Any) -> EshkolError:
    return EshkolError(
        "shape-mismatch", f"{name} needs the like of {expected}, got {mention(found)}"
    )


def fitted(name: str, value: Any, model: Any) -> Any:
    """Return `value` as an array of the type of the array `model`. `#f` gives zeros."""
    if value is False:
        return ops.full(model.shape, array_of(0, model.dtype))
    array = array_of(value, model.dtype) if is_numeric(value) or numbers_of(value) else None
    if array is None or array.ndim != model.ndim or any(map(differ, array.shape, model.shape)):
        raise misfit(
            name, f"a tensor {show_shape(model.shape)}" if model.ndim else "a number", value
        )
    return array


def call_at(procedure: Procedure, point: Any) -> Any:
    """Call `procedure` on `point`, or on its elements if it has several parameters."""
    code = code_of(procedure)
    if code is not None and len(code.required) > 1:
        if isinstance(point, Tensor):
            return machine.call(procedure, *elements.numbers_in(point))
        if isinstance(point, List | Vector):
            return machine.call(procedure, *(point.items if isinstance(point, Vector) else point))
    return machine.call(procedure, point)
