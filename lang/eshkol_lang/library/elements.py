"""A tensor's elements as Scheme numbers, one at a time.

These work on numbers that are being differentiated or compiled, and are quick on plain ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from eshkol_lang import ops, places
from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import as_number, is_number
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures, sizes
from eshkol_lang.tensors.abstract import concrete, is_constant
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.op import as_array, current_handler, execute
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.tensors.sizes import Dim, Shape, Size
from eshkol_lang.transforms.tape import Taped, TapedTensor


def elements_of(value: Tensor | Scalar | Size) -> np.ndarray:
    """Return the numbers in a tensor, for code that decides something by them."""
    if isinstance(value, Taped):
        return np.asarray(plain(value))
    elements = None if isinstance(value, Size) else concrete(value.array)
    if elements is None:
        raise places.stop("this needs the values of a tensor or of a free size in")
    return elements


def plain(value: Any) -> Any:
    """Return a traced number as a Python one, which no gradient passes through."""
    while isinstance(value, Taped):
        value = value.value
    return elements_of(value).item() if isinstance(value, Scalar | Size) else value


def is_known(number: Scalar) -> bool:
    """Return whether `plain` can give the number: under `gradient`, but not under `jit`."""
    while isinstance(number, Taped):
        number = number.value
    return not isinstance(number, Scalar) or concrete(number.array) is not None


def shape_of(tensor: Tensor) -> Shape:
    if not isinstance(tensor, TapedTensor) and isinstance(tensor.array, Container):
        raise places.stop(f"this needs the shape of {mention(tensor.array)} in")
    return tensor.shape if isinstance(tensor, TapedTensor) else tuple(tensor.array.shape)


def dtype_of(tensor: Tensor) -> dtypes.DType:
    return tensor.dtype if isinstance(tensor, TapedTensor) else tensor.array.dtype


def _is_plain(tensor: Tensor) -> bool:
    return is_constant(tensor.array) and current_handler() is execute


def _position(name: str, index: Any, size: Dim) -> Any:
    """Return `index` as an operand, having checked that it lies from 0 to just before `size`."""
    if isinstance(index, Scalar) and is_known(index):
        index = plain(index)
    if isinstance(index, Scalar):
        array = ops.cast(index.array, dtypes.I64)
        if isinstance(array, jax.Array):
            valid = (array >= 0) & ops.equal(ops.cast(array, index.array.dtype), index.array)
            failures.require(valid, array, "out-of-range", f"{name} cannot use the index {{}}")
        return array
    if type(index) is float and index.is_integer():
        index = int(index)
    if type(index) not in (int, Size):
        raise EshkolError("wrong-type", f"{name} needs a whole index, got {mention(index)}")
    if type(index) is int and (index < 0 or (type(size) is int and index >= size)):
        raise EshkolError("out-of-range", f"{name} got index {mention(index)} for a size of {size}")
    return index


def flat_ref(name: str, tensor: Tensor, index: Any) -> Any:
    """Return the element at `index`, counting row by row."""
    at = _position(name, index, sizes.product(shape_of(tensor)))
    if type(at) is int and isinstance(tensor, TapedTensor):
        return tensor.numbers[at]
    if type(at) is int and _is_plain(tensor):
        return np.asarray(tensor.array).flat[at].item()
    flat = tensor if tensor.array.ndim == 1 else ops.reshape(tensor, [-1])
    if type(at) is int and type(sizes.product(tensor.array.shape)) is int:
        return as_number(ops.reshape(ops.slice_(flat, [at, at + 1]), []))  # It needs no check.
    return as_number(ops.gather(flat, at))


def _positions(name: str, tensor: Tensor, indices: Sequence[Any]) -> list[Any]:
    shape = shape_of(tensor)
    if len(indices) > len(shape):
        message = f"{name} got {len(indices)} indices for a tensor of rank {len(shape)}"
        raise EshkolError("shape-mismatch", message)
    return [_position(name, index, size) for index, size in zip(indices, shape, strict=False)]


def ref(name: str, tensor: Tensor, indices: Sequence[Any]) -> Any:
    """Return the element at `indices`, or with fewer than its rank, a copy of that part."""
    if len(indices) == len(shape_of(tensor)) == 1:
        return flat_ref(name, tensor, indices[0])
    positions, shape = _positions(name, tensor, indices), shape_of(tensor)
    if isinstance(tensor, TapedTensor) and len(positions) == len(shape):
        return tensor.numbers[np.ravel_multi_index(positions, tensor.shape) if shape else 0]
    part = tensor.array
    if _is_plain(tensor) and all(type(at) is int for at in positions):
        return as_number(np.asarray(np.asarray(part)[tuple(positions)]))
    for at in positions:
        part = ops.gather(part, at)
    return as_number(part)


def flat_set(name: str, tensor: Tensor, index: Any, value: Any) -> None:
    """Put the number `value` at `index`, counting row by row."""
    array = tensor.array
    at = _position(name, index, sizes.product(array.shape))
    if not is_number(value) and not isinstance(value, bool | Tensor):
        raise EshkolError("wrong-type", f"a tensor holds numbers, but {name} got {mention(value)}")
    element = ops.reshape(value, []) if isinstance(value, Tensor) else operand(value)
    element = as_array(element, array.dtype)
    if type(at) is int and _is_plain(tensor) and is_constant(element):
        changed = np.array(array)
        changed.flat[at] = element
    else:
        flat = ops.scatter_nd(ops.reshape(array, [-1]), ops.reshape(at, [1]), element)
        changed = ops.reshape(flat, array.shape)
    assign(name, tensor, changed)


def set_at(name: str, tensor: Tensor, indices: Sequence[Any], value: Any) -> None:
    """Put the number `value` at `indices`, one for each axis."""
    shape, index = shape_of(tensor), 0
    if len(indices) != len(shape):
        message = f"{name} got {len(indices)} indices for a tensor of rank {len(shape)}"
        raise EshkolError("shape-mismatch", message)
    for at, size in zip(_positions(name, tensor, indices), shape, strict=True):
        if isinstance(at, jax.Array) and isinstance(size, int):
            message = f"{name} got index {{}} for a size of {size}"
            failures.require(at < size, at, "out-of-range", message)
        index = index * size + at
    flat_set(name, tensor, index if isinstance(index, int | Size) else Scalar(index), value)


def assign(name: str, tensor: Tensor, array: Any) -> None:
    """Make `tensor` hold `array`, of the same shape, for all who share it."""
    places.before_write(tensor, name)
    tensor.array = array


def numbers_in(tensor: Tensor) -> list[Any]:
    """Return every element, row by row."""
    if isinstance(tensor, TapedTensor):
        return list(tensor.numbers)
    if is_constant(tensor.array):
        return np.asarray(tensor.array).ravel().tolist()
    flat = Tensor(ops.reshape(tensor, [-1]))
    return [flat_ref("", flat, at) for at in range(math.prod(map(plain, tensor.array.shape)))]
