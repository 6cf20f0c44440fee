"""The bits of a tensor's elements: the module `eshkol/bits`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import Op, op
from eshkol_lang.tensors.parameters import Array, Length, Operand
from eshkol_lang.tensors.sizes import Dim

_op = partial(op, module="eshkol/bits", domain="integers")
_WORDS = dtypes.U8, dtypes.BY_NAME["u32"]


def _binary(name: str, compute: Callable[[Array, Array], Array], doc: str) -> Op:
    def function(a: Array, b: Array, /) -> Array:
        return compute(*jnp.broadcast_arrays(a, b))

    function.__doc__ = doc
    return _op(name)(function)


bit_and = _binary("bit-and", jnp.bitwise_and, "The bits that are set in both.")
bit_or = _binary("bit-or", jnp.bitwise_or, "The bits that are set in either.")
bit_xor = _binary("bit-xor", jnp.bitwise_xor, "The bits that are set in just one.")
shift_left = _binary(
    "shift-left", jnp.left_shift, "`a` moved `b` bits up. A negative `b` shifts every bit out."
)
shift_right = _binary(
    "shift-right", jnp.right_shift, "`a` moved `b` bits down. A negative `a` stays negative."
)


@_op("bit-not")
def bit_not(x: Array, /) -> Array:
    """`x` with every bit flipped."""
    return jnp.invert(x)


def _unwidened(dtype: dtypes.DType, other: dtypes.DType) -> dtypes.DType:
    """In a run that takes every float for a float64, the 32 bits are still those of a float32."""
    stands_in = dtype == dtypes.in_effect(dtypes.F32) and dtypes.width(other) == 32
    return dtypes.F32 if stands_in else dtype


def _reinterpreted(x: Abstract, dtype: dtypes.DType) -> TensorType:
    pair = x.dtype, dtype
    has_bits = not any(dtypes.is_complex(each) or each == dtypes.STRING for each in pair)
    rules.require(has_bits, "needs real numbers or booleans")
    old, new = dtypes.width(_unwidened(*pair)), dtypes.width(_unwidened(dtype, x.dtype))
    rules.require(old == new, f"cannot read {old} bits as {new}")
    return TensorType(dtype, x.shape)


@_op("bit-cast", rule=_reinterpreted)
def bit_cast(x: Operand, dtype: dtypes.DType, /) -> Array:
    """The same bits as another `dtype` of the same width. No gradient passes."""
    source = x.astype(dtypes.U8 if x.dtype == dtypes.BOOL else _unwidened(x.dtype, dtype))
    target = dtypes.U8 if dtype == dtypes.BOOL else _unwidened(dtype, x.dtype)
    return lax.bitcast_convert_type(source, target).astype(dtype)


def _group_width(radix: int, group: int) -> int:
    rules.require(2 <= radix <= 256, "needs a radix from 2 to 256")
    rules.require(0 < group < 63 and radix**group < 2**63, "needs groups that fit in 63 bits")
    return (radix**group - 1).bit_length()


def _word_count(count: Dim, radix: int, group: int, word: dtypes.DType) -> Any:
    rules.require(word in _WORDS, "needs words of u8 or u32")
    bits = _group_width(radix, group) * ((count + group - 1) // group)
    return (bits + dtypes.width(word) - 1) // dtypes.width(word)


def _packed(x: Abstract, radix: int, group: int, axis: int, dtype: dtypes.DType) -> TensorType:
    axis = rules.axis(axis, x.ndim)
    count = _word_count(x.shape[axis], radix, group, dtype)
    return TensorType(dtype, rules.replaced(x.shape, axis, count))


def _places(radix: int, count: int) -> np.ndarray:
    dtype = dtypes.U8 if radix**count <= 256 and radix < 256 else dtypes.I64
    return np.array([radix**place for place in range(count)], dtype)


def _joined(digits: Array, radix: int, count: int) -> Array:
    """Return the number that each `count` digits of the last axis spell, the lowest first."""
    *others, length = digits.shape
    padded = jnp.pad(digits, [*[(0, 0)] * len(others), (0, -length % count)])
    places = _places(radix, count)
    rows = padded.reshape(*others, -(-length // count), count).astype(places.dtype)
    return (rows * places).sum(-1, dtype=dtypes.in_effect(places.dtype))


def _digits(numbers: Array, radix: int, count: int) -> Array:
    places = _places(radix, count)
    digits = numbers[..., None].astype(places.dtype) // places % radix
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count).astype(dtypes.U8)


@_op("pack", rule=_packed)
def pack(
    x: Array, /, *, radix: int, group: int = 1, axis: int = -1, dtype: dtypes.DType = dtypes.U8
) -> Array:
    """The digits along `axis`, each below `radix`, as a stream of bits in words of `dtype`.

    Each `group` of digits is one number, which takes as few bits as it can. The lowest come first.
    """
    failures.require((x >= 0) & (x <= radix - 1), x, "out-of-range", f"{{}} is not below {radix}")
    numbers = _joined(jnp.moveaxis(x, axis, -1), radix, group)
    bits = _digits(numbers, 2, _group_width(radix, group))
    return jnp.moveaxis(_joined(bits, 2, dtypes.width(dtype)).astype(dtype), -1, axis)


def _unpacked(x: Abstract, count: Dim, radix: int, group: int, axis: int) -> TensorType:
    axis = rules.axis(axis, x.ndim)
    needed = _word_count(count, radix, group, x.dtype)
    rules.require(not sizes.differ(x.shape[axis], needed), f"needs {needed} words for {count}")
    return TensorType(dtypes.U8, rules.natural(rules.replaced(x.shape, axis, count)))


@_op("unpack", rule=_unpacked)
def unpack(x: Array, count: Length, /, *, radix: int, group: int = 1, axis: int = -1) -> Array:
    """The `count` digits that `pack` put in the words along `axis`, as u8."""
    words, width, word = jnp.moveaxis(x, axis, -1), _group_width(radix, group), 8 * x.itemsize
    if 8 % width:
        numbers = _joined(_digits(words, 2, word), 2, width)
    else:
        numbers = _digits(words, 2**width, word // width)
    return jnp.moveaxis(_digits(numbers, radix, group)[..., :count], -1, axis)
