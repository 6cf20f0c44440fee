"""The `tensor-…` arithmetic and the activations that every file has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import Tensor
from eshkol_lang.evaluator.procedures import Library, as_number, is_number
from eshkol_lang.library.tensor.operands import array_of, arrays_of, real, whole
from eshkol_lang.library.tensor.shared import OnTensor, flat, matmul
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Op, as_array

_ACTIVATIONS = (
    *(ops.relu, ops.leaky_relu, ops.elu, ops.sigmoid, ops.silu, ops.mish),
    *(ops.hard_sigmoid, ops.hard_swish),
)
library = Library({op.name: OnTensor(op) for op in _ACTIVATIONS})


@library.define("gelu")
def _gelu(x: Any, *, approximate: bool = True) -> Tensor:
    """GELU in the form with `tanh`. The `gelu` of `eshkol/xla` is exact."""
    return Tensor(ops.gelu(array_of("gelu", x), approximate=approximate))


@library.define("softplus")
def _softplus(x: Any, beta: Any = None) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, without overflow. `beta` is 1 unless given."""
    array = array_of("softplus", x)
    if beta is None:
        return Tensor(ops.softplus(array))
    return Tensor(ops.divide(ops.softplus(ops.multiply(array, real("softplus", beta))), beta))


@library.define("softmax")
def _softmax(x: Any, axis: int | None = None) -> Tensor:
    """Exponentials that sum to 1 along `axis`, or over the whole of `x`."""
    array = array_of("softmax", x)
    if axis is None and array.ndim != 1:
        return Tensor(ops.reshape(ops.softmax(flat(array)), array.shape))
    return Tensor(ops.softmax(array, -1 if axis is None else axis))


def _unary(name: str, op: Op) -> Callable[..., Any]:
    def compute(tensor: Any) -> Tensor:
        return Tensor(op(array_of(name, tensor)))

    compute.__doc__ = f"`{op.name}` of each element."
    return compute


def _binary(name: str, op: Op) -> Callable[..., Any]:
    def compute(a: Any, b: Any) -> Tensor:
        left = a if is_number(a) and not is_number(b) else array_of(name, a)
        right = b if is_number(b) else array_of(name, b)
        if not is_number(a) and not is_number(b) and left.dtype != right.dtype:
            left, right = _widened(left, right)
        return Tensor(op(left, right))

    compute.__doc__ = f"`{op.name}` of each pair of elements. The operands broadcast."
    return compute


def _widened(*arrays: Any) -> list[Any]:
    """Here a float dtype only says how the elements were rounded, so two of them may mix."""
    if not all(dtypes.is_float(array.dtype) for array in arrays):
        return list(arrays)
    widest = max((dtypes.accumulator(a.dtype) for a in arrays), key=lambda dtype: dtype.itemsize)
    return [as_array(array, widest) for array in arrays]


def _reduction(name: str, op: Op) -> Callable[..., Any]:
    def compute(tensor: Any, axis: Any = None) -> Any:
        array = array_of(name, tensor)
        if axis is None:
            return as_number(op(flat(array), 0))
        reduced = op(array, whole(name, axis), keepdim=array.ndim == 1)
        is_index = op in (ops.argmax, ops.argmin)
        return Tensor(ops.cast(reduced, dtypes.F64) if is_index else reduced)

    compute.__doc__ = f"The `{op.name}` of all the elements as a number, or along `axis`."
    return compute


_FAMILIES = {
    _unary: {
        "neg": ops.negate,
        "abs": ops.absolute,
        "exp": ops.exp,
        "log": ops.log,
        "sqrt": ops.sqrt,
        "sin": ops.sin,
        "cos": ops.cos,
    },
    _binary: {
        "add": ops.add,
        "sub": ops.subtract,
        "mul": ops.multiply,
        "scale": ops.multiply,
        "div": ops.divide,
        "pow": ops.power,
        "maximum": ops.maximum,
        "minimum": ops.minimum,
    },
    _reduction: {
        "sum": ops.sum_,
        "mean": ops.mean,
        "max": ops.reduce_max,
        "min": ops.reduce_min,
        "argmax": ops.argmax,
        "argmin": ops.argmin,
        "var": ops.variance,
        "std": ops.std,
        "norm": ops.norm,
    },
}
for _make, _members in _FAMILIES.items():
    for _suffix, _op in _members.items():
        library.define(f"tensor-{_suffix}")(_make(f"tensor-{_suffix}", _op))


def _factors(a: Any, b: Any) -> list[Any]:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.array.dtype != b.array.dtype:
        return [Tensor(array) for array in _widened(a.array, b.array)]
    return [a, b]


@library.define("matmul", "tensor-matmul", "batch-matmul")
def _matmul(a: Any, b: Any) -> Tensor:
    """The matrix product over the last two axes. Two vectors give a tensor of one element."""
    return matmul(*_factors(a, b))


@library.define("tensor-dot")
def _dot(a: Any, b: Any) -> Any:
    """The inner product of two vectors as a number, or else the matrix product."""
    return as_number(ops.matmul(*arrays_of("tensor-dot", _factors(a, b))))


@library.define("tensor-flatten")
def _flatten(tensor: Any) -> Tensor:
    """The elements of `tensor` along one axis, row by row."""
    return Tensor(flat(array_of("tensor-flatten", tensor)))
