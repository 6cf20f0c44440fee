"""Random draws as pure functions of a key, which is two `u32`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import Op, op
from eshkol_lang.tensors.parameters import Array, Length, Operand
from eshkol_lang.tensors.sizes import Shape

_KEY = TensorType(dtypes.BY_NAME["u32"], (2,))


def _drawn(key: Abstract, shape: Shape, dtype: dtypes.DType) -> TensorType:
    is_key = (key.dtype, key.shape) == (_KEY.dtype, _KEY.shape)
    rules.require(is_key, "needs a key", "make one with (random-key seed)")
    return TensorType(dtypes.in_effect(dtype), rules.natural(shape))


def _floats(key: Abstract, shape: Shape, dtype: dtypes.DType) -> TensorType:
    rules.require(dtypes.is_float(dtype), f"cannot draw {dtypes.name_of(dtype)}")
    return _drawn(key, shape, dtype)


def _keys(key: Abstract, count: int) -> list[TensorType]:
    return [_KEY] * len(range(*_drawn(key, (count,), _KEY.dtype).shape))  # type: ignore[arg-type]


def _below(key: Abstract, shape: Shape, limit: int) -> TensorType:
    rules.require(0 < limit < 2**63, f"cannot draw an integer below {limit}")
    return _drawn(key, shape, dtypes.I64)


def _draw(how: Callable[..., Array], key: Array, *arguments: Any) -> Array:
    """Name the algorithm and its variant, so that no setting of JAX changes what a key draws."""
    with jax.threefry_partitionable(True):
        return how(jax.random.wrap_key_data(key, impl="threefry2x32"), *arguments)


@jax.jit(static_argnums=1)
def _split(key: Array, count: int) -> list[Array]:
    return list(jax.random.key_data(_draw(jax.random.split, key, count)))


@op("split-key", rule=_keys)
def split_key(key: Operand, count: int, /) -> list[Array]:
    return _split(key, count)


@op("random-uniform", rule=_floats)
def uniform(key: Operand, shape: Sequence[Length], dtype: dtypes.DType, /) -> Array:
    return _draw(jax.random.uniform, key, shape, dtype)


@op("random-normal", rule=_floats)
def normal(key: Operand, shape: Sequence[Length], dtype: dtypes.DType, /) -> Array:
    return _draw(jax.random.normal, key, shape, dtype)


def _unkeyed(name: str) -> Op:
    """A recorded draw has no key: whatever runs the export has a generator of its own."""

    def draw(shape: Sequence[Length], /, *, dtype: dtypes.DType = dtypes.F32) -> Array:
        raise places.stop("a random draw is transformed in")

    unkeyed = op(name, rule=lambda shape, dtype: _floats(_KEY, shape, dtype))(draw)  # type: ignore[arg-type]
    unkeyed.is_random = True
    return unkeyed


any_uniform, any_normal = _unkeyed(uniform.name), _unkeyed(normal.name)


@op("dropout-mask", rule=lambda shape, rate: _floats(_KEY, shape, rate.dtype))  # type: ignore[arg-type]
def any_dropout_mask(shape: Sequence[Length], rate: Array, /) -> Array:
    raise places.stop("a random draw is transformed in")


any_dropout_mask.is_random = True


@op("random-integers", rule=_below)
def integers(key: Operand, shape: Sequence[Length], limit: int, /) -> Array:
    return _draw(jax.random.randint, key, shape, 0, limit)


@op("random-permutation", rule=lambda key, count: _drawn(key, (count,), dtypes.I64))
def permutation(key: Operand, count: int, /) -> Array:
    return _draw(jax.random.permutation, key, count)


@jax.jit
def fold_in(key: Array, number: Array) -> Array:
    """Return the key that `number` picks among those that `key` can be split into."""
    return jax.random.key_data(_draw(jax.random.fold_in, key, number))
