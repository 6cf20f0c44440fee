"""Asking about a tensor, and reading and changing its elements. A vector serves as a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops, places
from eshkol_lang.data import List, Scalar, Symbol, Tensor, Vector, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, is_number
from eshkol_lang.library import elements
from eshkol_lang.library.tensor.operands import array_of, converted, whole
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.sizes import Dim, Shape, show_shape

library = Library()


def _tensor(name: str, value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(array_of(name, value))


def shape_of(name: str, value: Any) -> Shape:
    if isinstance(value, Vector) and all(map(is_number, value.items)):
        return (len(value.items),)
    return elements.shape_of(_tensor(name, value))


@library.define("tensor?")
def _is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor. A vector of numbers is not."""
    return isinstance(value, Tensor)


@library.define("tensor-shape")
def _shape(tensor: Any) -> Any:
    """The list of the sizes of `tensor`."""
    return make_list(shape_of("tensor-shape", tensor))


@library.define("tensor-length", "tensor-size")
def _length(tensor: Any) -> Dim:
    """The number of elements in `tensor`."""
    return sizes.product(shape_of("tensor-length", tensor))


@library.define("tensor-rank")
def _rank(tensor: Any) -> int:
    """The number of axes of `tensor`."""
    return len(shape_of("tensor-rank", tensor))


@library.define("tensor-dtype")
def _dtype(tensor: Any) -> Symbol:
    """The name of the dtype of `tensor`, as a symbol."""
    return Symbol(dtypes.name_of(array_of("tensor-dtype", tensor).dtype))


@library.define("tensor-cast")
def _cast(tensor: Any, dtype: Any) -> Tensor:
    """`tensor` converted to a dtype such as `'f32`."""
    return Tensor(converted("tensor-cast", array_of("tensor-cast", tensor), dtype))


@library.define("tensor-copy", "vector->tensor")
def _copy(tensor: Any) -> Tensor:
    """A new tensor that has the elements of a tensor, or of a vector of numbers."""
    return Tensor(array_of("tensor-copy", tensor))


@library.define("tensor->vector", "tensor-data")
def _to_vector(tensor: Any) -> Vector:
    """A vector of the elements of `tensor`, row by row."""
    return Vector(elements.numbers_in(_tensor("tensor->vector", tensor)))


@library.define("tensor->list")
def _to_list(tensor: Any) -> Any:
    """A list of the elements of `tensor`, row by row."""
    return make_list(elements.numbers_in(_tensor("tensor->list", tensor)))


def _position(name: str, vector: Vector, index: Any) -> int:
    position = elements.plain(whole(name, index))
    if not 0 <= position < len(vector.items):
        message = f"{name} got index {position} for a size of {len(vector.items)}"
        raise EshkolError("out-of-range", message)
    return position


def _flat_ref(name: str, tensor: Any, index: Any) -> Any:
    if isinstance(tensor, Vector) and (type(index) is not Scalar or elements.is_known(index)):
        return tensor.items[_position(name, tensor, index)]
    return elements.flat_ref(name, _tensor(name, tensor), index)


@library.define("vref")
def _vref(tensor: Any, index: Any) -> Any:
    """The element of a tensor or a vector at `index`, counting row by row."""
    if type(tensor) is Vector and type(index) is int and 0 <= index < len(tensor.items):
        return tensor.items[index]
    return _flat_ref("vref", tensor, index)


def _spread(indices: Sequence[Any]) -> Sequence[Any]:
    return list(indices[0]) if len(indices) == 1 and isinstance(indices[0], List) else indices


@library.define("tensor-ref")
def _ref(tensor: Any, index: Any, *more: Any) -> Any:
    """The element at one index, counting row by row, or at an index for each axis."""
    if more or isinstance(index, List):
        return elements.ref("tensor-ref", _tensor("tensor-ref", tensor), _spread((index, *more)))
    return _flat_ref("tensor-ref", tensor, index)


@library.define("tensor-get")
def _get(tensor: Any, *indices: Any) -> Any:
    """The element at `indices`, or with fewer of them than axes, a copy of that part."""
    return elements.ref("tensor-get", _tensor("tensor-get", tensor), _spread(indices))


@library.define("tensor-set!", "tensor-set")
def _set(tensor: Tensor | Vector, index: Any, value: Any, *more: Any) -> None:
    """Put the last argument at one index, counting row by row, or at an index for each axis."""
    name = "tensor-set!"
    *indices, value = index, value, *more
    is_flat = not more and not isinstance(index, List)
    if isinstance(tensor, Tensor) and is_flat:
        elements.flat_set(name, tensor, index, value)
    elif isinstance(tensor, Tensor):
        elements.set_at(name, tensor, _spread(indices), value)
    elif is_flat:
        position = _position(name, tensor, index)
        places.before_write(tensor, name)
        tensor.items[position] = value
    else:
        raise EshkolError("shape-mismatch", f"{name} takes one index for a vector")


def conformed(name: str, value: Any, model: Any) -> Any:
    """Return `value` in the dtype and shape of the array `model`.

    It may be flat, as a gradient is, or differ in axes of size 1. It never broadcasts.
    """
    array = array_of(name, value)
    given, wanted = ([size for size in each.shape if size != 1] for each in (array, model))
    if min(len(given), len(wanted)) < 2:
        given, wanted = [sizes.product(given)], [sizes.product(wanted)]
    if len(given) != len(wanted) or any(map(sizes.differ, given, wanted)):
        shapes = f"{show_shape(model.shape)} and {show_shape(array.shape)}"
        raise EshkolError("shape-mismatch", f"{name} needs tensors of one shape, got {shapes}")
    array = array if array.shape == model.shape else ops.reshape(array, model.shape)
    return converted(name, array, model.dtype)


@library.define("tensor-assign!")
def _assign(tensor: Tensor | Vector, source: Any) -> None:
    """Give `tensor` the elements of `source`, for all who share it."""
    name = "tensor-assign!"
    array = conformed(name, source, array_of(name, tensor))
    if isinstance(tensor, Tensor):
        elements.assign(name, tensor, array)
    elif array.ndim == 1:
        places.before_write(tensor, name)
        tensor.items[:] = elements.numbers_in(Tensor(array))
    else:
        raise EshkolError("wrong-type", "a vector of vectors cannot be changed as one tensor")
