"""The handler that runs ops on abstract tensors.

A small result of literals is a literal too, even one that holds free sizes. That is how arithmetic
on shapes that was done with tensors turns into arithmetic on sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, as_abstract, literal
from eshkol_lang.tensors.containers import ListType, OptionalType, Unranked, instance
from eshkol_lang.tensors.op import Call, Op, execute
from eshkol_lang.tensors.parameters import Parameter
from eshkol_lang.tensors.sizes import Dim

LITERAL_LIMIT = 64
"""The most elements that a result may have and still be computed."""

# What folding may cost. A call that would cost more stays in the graph, and means the same.
_LONGEST_SIZE, _LONGEST_TEXT, _LARGEST_SETTING = 1000, 4096, 2**16
_I32_FACTOR_LIMIT = 4096


def _decided(test: Callable[[Any, Any], bool]) -> Callable[[Dim, Dim], bool | None]:
    return lambda a, b: sizes.compare(test, a, b)


def _unsigned(divide: Callable[[Any, Any], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: divide(a, b) if b != 0 and all(map(sizes.is_natural, (a, b))) else None


# What each op does to one element. None is "that depends".
ON_SIZES: dict[Op, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.negate: operator.neg,
    ops.quotient: _unsigned(operator.floordiv),
    ops.remainder: _unsigned(operator.mod),
    ops.floor_quotient: lambda a, b: a // b if b != 0 else None,
    ops.modulo: lambda a, b: a % b if b != 0 else None,
    ops.maximum: sizes.maximum,
    ops.minimum: sizes.minimum,
    ops.absolute: lambda x: sizes.maximum(x, -x),
    ops.square: lambda x: x * x,
    ops.equal: _decided(operator.eq),
    ops.less: _decided(operator.lt),
    ops.greater: _decided(operator.gt),
    ops.less_equal: _decided(operator.le),
    ops.greater_equal: _decided(operator.ge),
}
_ONLY_MOVE = {
    *(ops.reshape, ops.permute, ops.transpose, ops.squeeze, ops.unsqueeze, ops.expand, ops.tile),
    *(ops.concat, ops.stack, ops.slice_, ops.gather, ops.where, ops.full, ops.flip),
}


def abstracted(call: Call) -> Call:
    """Return `call` with each concrete tensor as a literal."""
    return call.map_tensors(lambda _, x: as_abstract(x))


def infer(call: Call) -> Any:
    """Return the result of a call on abstract tensors: a tensor, a list of them, or a size."""
    result = call.result_type()
    if isinstance(result, list):
        return list(map(_of_type, result))
    if isinstance(result, ListType | OptionalType | Unranked):
        return instance(result)
    known = all(tensor.content is not None for _, tensor in call.tensors())
    if not isinstance(result, TensorType):
        return call["x"].content.item() if known else result
    fixed = [size for size in result.shape if isinstance(size, int)]
    is_small = len(fixed) == len(result.shape) and math.prod(fixed) <= LITERAL_LIMIT
    if known and is_small and _is_cheap(call):
        content = _content(call, result)
        if content is not None and _is_brief(content) and not _may_wrap(content, result.dtype):
            return literal(content, result.dtype)
    return _of_type(result)


def _of_type(type_: TensorType) -> Abstract:
    """A size whose formula has grown too long is taken as unknown."""
    shape = (sizes.variable() if _is_long(size) else size for size in type_.shape)
    return Abstract(type_.dtype, tuple(shape))


def _is_long(element: Any) -> bool:
    if isinstance(element, sizes.Size):
        return element.length > _LONGEST_SIZE
    return isinstance(element, str) and len(element) > _LONGEST_TEXT


def _is_brief(content: np.ndarray) -> bool:
    return content.dtype.kind not in "OTU" or not any(map(_is_long, content.ravel().tolist()))


def _is_cheap(call: Call) -> bool:
    """A small result may still take a huge window or count to compute."""

    def numbers(setting: Any) -> Iterator[int]:
        for each in setting if isinstance(setting, tuple) else ():
            yield from numbers(each)
        yield from [abs(setting)] if isinstance(setting, int) else []

    largest = max(numbers(tuple(call.arguments.values())), default=0)
    return call.op in _ONLY_MOVE or largest <= _LARGEST_SETTING


def _may_wrap(content: np.ndarray, dtype: dtypes.DType) -> bool:
    """Sizes never wrap around, so what may outgrow its dtype is left to arithmetic on tensors."""

    def is_large(size: Dim) -> bool:
        if isinstance(size, sizes.Size):
            return dtype == dtypes.I32 and sum(map(abs, size.terms.values())) > _I32_FACTOR_LIMIT
        return not -bound <= size < bound

    bound = 2 ** (8 * dtype.itemsize - 1)
    return dtype.kind == "i" and content.dtype == object and any(map(is_large, content.flat))


def _content(call: Call, result: TensorType) -> np.ndarray | None:
    operands = [tensor for _, tensor in call.tensors()]
    if any(map(sizes.has_size, call.arguments.values())):
        return None
    if not any(operand.holds_sizes for operand in operands):
        return _computed(call.map_tensors(lambda _, tensor: tensor.content))
    if call.op is ops.cast:
        return (
            operands[0].content if result.dtype.kind == "i" and result.dtype.itemsize > 2 else None
        )
    if call.op is ops.product and operands[0].ndim == 1 and sizes.product(result.shape) == 1:
        return np.full(
            (1,) * len(result.shape), sizes.product(operands[0].content.tolist()), object
        )
    if call.op in ON_SIZES:
        each = np.frompyfunc(ON_SIZES[call.op], len(operands), 1)
        content = np.asarray(each(*(operand.content.astype(object) for operand in operands)))
        return None if any(element is None for element in content.flat) else content
    replaces = call.op is ops.scatter_nd and call["combine"] == "replace"
    return _moved(call) if call.op in _ONLY_MOVE or replaces else None


def _computed(call: Call) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(execute(call))


def _moved(call: Call) -> np.ndarray | None:
    """Run the op on the elements' positions, to see where each one ends up."""
    if any(tensor.holds_sizes for parameter, tensor in call.tensors() if parameter.kind != "array"):
        return None
    elements: list[Dim] = []

    def positions(parameter: Parameter, tensor: Any) -> np.ndarray:
        if parameter.kind != "array":
            return tensor.content
        first = len(elements)
        elements.extend(tensor.content.ravel().tolist())
        return np.arange(first, len(elements), dtype=dtypes.I64).reshape(tensor.shape)

    order = _computed(call.map_tensors(positions))
    return np.array([elements[position] for position in order.flat], object).reshape(order.shape)
