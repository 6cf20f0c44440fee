"""Rounding that a gradient passes, for training a model that will be quantised."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import codes
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array


def shared_axes(rank: int, axis: int | None) -> tuple[int, ...]:
    """Return the axes along which elements have one scale."""
    own = None if axis is None else rules.axis(axis, rank)
    return tuple(each for each in range(rank) if each != own)


def largest_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _unchanged(x: Abstract, bits: int, axis: int | None) -> TensorType:
    rules.require(2 <= bits <= 16, f"needs from 2 to 16 bits, got {bits}")
    shared_axes(x.ndim, axis)
    return type_of(x)


@op("fake-quantize", rule=_unchanged)
def fake_quantize(x: Array, /, *, bits: int = 8, axis: int | None = None) -> Array:
    """`x` rounded to signed codes of `bits` and back. Its gradient is that of `x` itself.

    The largest magnitude, in all of `x` or in each slice along `axis`, gets the largest code.
    """
    fixed = lax.stop_gradient(x)
    wide = fixed.astype(codes.working_type(x))
    reach = jnp.max(jnp.abs(wide), shared_axes(x.ndim, axis), keepdims=True, initial=0)
    scale = codes.ratio(reach, largest_code(bits))
    scale = jnp.where(scale == 0, 1, scale)
    return (jnp.round(codes.ratio(wide, scale)) * scale).astype(x.dtype) + (x - fixed)
