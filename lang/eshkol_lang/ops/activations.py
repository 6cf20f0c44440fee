"""Activation functions."""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp

from eshkol_lang.ops import as_written, error_function
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array


@jax.custom_jvp
def _rectified(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


# The slope is read from the result, which the next layer keeps in any case.
_rectified.defjvps(lambda slope, y, _: jnp.where(y <= 0, 0, slope))


@op("relu", domain="numbers")
def relu(x: Array, /) -> Array:
    """`x` where it is positive, and 0 elsewhere. Its slope at 0 is 0."""
    return _rectified(x) if dtypes.is_float(x.dtype) else jnp.maximum(x, 0)


@op("leaky-relu")
def leaky_relu(x: Array, /, alpha: float = 0.01) -> Array:
    """Scale the negative entries of `x` by `alpha`."""
    return jnp.where(x > 0, x, alpha * x)


@op("elu")
def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return jax.nn.elu(x, alpha)


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        # 1 + tanh(u) cancels for negative x, and twice the sigmoid of 2u is the same.
        wide = x.astype(dtypes.accumulator(x.dtype))
        gate = jax.nn.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
        return (wide * gate).astype(x.dtype)
    return 0.5 * x * (1 + error_function.erf(x * math.sqrt(0.5)))


_lean_gelu = jax.custom_jvp(_gelu, nondiff_argnums=(1,))


@_lean_gelu.defjvp
def _(approximate: bool, point: tuple[Array], tangent: tuple[Array]) -> tuple[Array, Array]:
    """The slope shares nothing with the value, so that XLA keeps only `x` for it."""
    x = as_written.kept(*point)
    slope = jax.jvp(partial(_gelu, approximate=approximate), (x,), (jnp.ones_like(x),))[1]
    return _gelu(*point, approximate), slope * tangent[0]


@op("gelu")
def gelu(x: Array, /, *, approximate: bool = False) -> Array:
    """`x` times the normal distribution's CDF at `x`; if `approximate`, the form with `tanh`."""
    return _lean_gelu(x, approximate)


@op("sigmoid")
def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return jax.nn.sigmoid(x)


@op("silu")
def silu(x: Array, /) -> Array:
    """`x` times its sigmoid, also called swish."""
    return jax.nn.silu(x)


@op("softplus")
def softplus(x: Array, /) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return jax.nn.softplus(x)


@op("mish")
def mish(x: Array, /) -> Array:
    """`x * tanh(softplus(x))`."""
    return jax.nn.mish(x)


@op("hard-sigmoid")
def hard_sigmoid(x: Array, /, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`alpha * x + beta`, clipped to between 0 and 1."""
    return jnp.clip(alpha * x + beta, 0, 1)


@op("hard-swish")
def hard_swish(x: Array, /) -> Array:
    """`x` times its `hard-sigmoid`."""
    return jax.nn.hard_swish(x)


def _below_greatest(x: Array, axis: int) -> tuple[Array, Array]:
    """Return `x` less its row's greatest, and what to add to the result: NaN for a row of `-inf`.

    Such a row is worked on as zeros, so that its gradient is 0 if a `where` discards it.
    """
    wide = x.astype(dtypes.accumulator(x.dtype))
    greatest = jnp.max(jax.lax.stop_gradient(wide), axis, keepdims=True, initial=-jnp.inf)
    is_masked = greatest == -jnp.inf
    undefined = jnp.where(is_masked, jnp.nan, jnp.zeros_like(greatest))
    return jnp.where(is_masked, 0, wide - greatest), undefined


@op("softmax", rule=rules.along_axis)
def softmax(x: Array, axis: int = -1, /) -> Array:
    """Exponentials that sum to 1 along `axis`. A row that is all `-inf.0` gives NaN."""
    shifted, undefined = _below_greatest(x, axis)
    terms = jnp.exp(shifted)
    return (terms / terms.sum(axis, keepdims=True) + undefined).astype(x.dtype)


@op("log-softmax", rule=rules.along_axis)
def log_softmax(x: Array, axis: int = -1, /) -> Array:
    """The logarithm of `softmax`, without underflow."""
    shifted, undefined = _below_greatest(x, axis)
    # The greatest term is 1. Adding the others to it would round away a logarithm near 0.
    is_greatest = (shifted == 0).astype(shifted.dtype)
    others = jnp.sum(jnp.exp(shifted) - is_greatest, axis, keepdims=True)
    total = jnp.log1p(others + (is_greatest.sum(axis, keepdims=True) - 1))
    return (shifted - (total + undefined)).astype(x.dtype)
