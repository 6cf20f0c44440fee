"""The procedures that make tensors. Each dialect has its own set, with its own default dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import Scalar, Tensor, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library import draws, elements
from eshkol_lang.library.tensor.operands import COLLECTIONS, converted, real, sizes_of, whole
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.sizes import Size


def constructors(default: dtypes.DType, *, has_rank_zero: bool) -> Library:
    """Return the constructors. If not `has_rank_zero`, `(tensor 1.5)` is a vector of one."""
    library = Library()

    @library.define("tensor")
    def tensor(*data: Any, dtype: Any = default) -> Tensor:
        """A tensor of a nested list, or of numbers, of which the first few may be its shape."""
        if len(data) == 1 and (has_rank_zero or isinstance(data[0], COLLECTIONS)):
            return Tensor(converted("tensor", data[0], dtype))
        rank = _leading_sizes(data)
        numbers = converted("tensor", Vector(data[rank:]), dtype)
        return Tensor(ops.reshape(numbers, data[:rank]) if rank > 1 else numbers)

    @library.define("full", "make-tensor")
    def full(shape: Any, value: Any = 0, *, dtype: Any = None) -> Tensor:
        """A tensor of `shape` in which every element is `value`."""
        if dtype is None:
            dtype = value.array.dtype if isinstance(value, Tensor) else default
        return Tensor(ops.full(sizes_of("a shape", [shape]), converted("a tensor", value, dtype)))

    @library.define("zeros")
    def zeros(*shape: Any, dtype: Any = default) -> Tensor:
        """A tensor of zeros. Its sizes come one by one, or in a list."""
        return Tensor(ops.full(sizes_of("zeros", shape), converted("zeros", 0, dtype)))

    @library.define("ones")
    def ones(*shape: Any, dtype: Any = default) -> Tensor:
        """A tensor of ones. Its sizes come one by one, or in a list."""
        return Tensor(ops.full(sizes_of("ones", shape), converted("ones", 1, dtype)))

    @library.define("eye")
    def eye(rows: Any, columns: Any = None, *, dtype: Any = default) -> Tensor:
        """A matrix with ones on its diagonal and zeros elsewhere."""
        shape = sizes_of("eye", [rows, rows if columns is None else columns])
        return Tensor(ops.cast(identity(shape), dtype))

    @library.define("arange")
    def arange(first: Any, stop: Any = None, step: Any = 1, *, dtype: Any = default) -> Tensor:
        """The numbers from `first` to just before `stop`, or from 0 to just before `first`."""
        bounds = (0, first, step) if stop is None else (first, stop, step)
        if all(type(bound) in (int, Size) for bound in bounds):
            return Tensor(ops.arange(*bounds, dtype=dtype))
        start, stop, step = (_wide("arange", bound) for bound in bounds)
        return Tensor(ops.cast(_progression(start, step, _count(start, stop, step)), dtype))

    @library.define("linspace")
    def linspace(first: Any, last: Any, count: Any, *, dtype: Any = default) -> Tensor:
        """`count` evenly spaced numbers from `first` to `last`."""
        first, last = (_wide("linspace", end) for end in (first, last))
        count = whole("linspace", count)
        gaps = sizes.maximum(count - 1, 1)
        numbers = _progression(first, ops.divide(ops.subtract(last, first), gaps), count)
        is_last = ops.equal(ops.arange(0, count, dtype=dtypes.I64), gaps)
        return Tensor(ops.cast(ops.where(is_last, last, numbers), dtype))

    @library.define("rand", row=["Random"])
    def rand(*shape: Any, dtype: Any = default, key: Tensor | None = None) -> Tensor:
        """Draws from 0 up to just before 1."""
        return draws.uniform(sizes_of("rand", shape), dtype=dtype, key=key)

    @library.define("randn", row=["Random"])
    def randn(*shape: Any, dtype: Any = default, key: Tensor | None = None) -> Tensor:
        """Draws from the standard normal distribution."""
        return draws.normal(sizes_of("randn", shape), dtype=dtype, key=key)

    return library


def identity(shape: Sequence[sizes.Dim]) -> Any:
    """Return the boolean matrix that holds on its diagonal."""
    rows, columns = (_positions(size, dtypes.I64) for size in shape)
    return ops.equal(ops.unsqueeze(rows, 1), columns)


def _positions(count: sizes.Dim, dtype: dtypes.DType) -> Any:
    if isinstance(count, int) and count < 0:
        raise EshkolError("out-of-range", f"a tensor cannot have a size of {count}")
    return ops.arange(0, count, dtype=dtype)


def _leading_sizes(data: Sequence[Any]) -> int:
    """Return how many integers at the front multiply to the count of what follows them."""
    product = 1
    for rank, size in enumerate(data, 1):
        if type(size) is not int or size < 1:
            break
        if (product := product * size) == len(data) - rank:
            return rank
    return 0


def _wide(name: str, number: Any) -> Any:
    return converted(name, real(name, number), dtypes.F64)


def _count(*bounds: Any) -> int:
    start, stop, step = (elements.plain(Scalar(bound)) for bound in bounds)
    if step == 0 or not math.isfinite(count := (stop - start) / step):
        raise EshkolError("out-of-range", f"arange cannot go from {start} to {stop} by {step}")
    return max(0, math.ceil(count))


def _progression(first: Any, step: Any, count: sizes.Dim) -> Any:
    return ops.add(first, ops.multiply(_positions(count, dtypes.F64), step))
