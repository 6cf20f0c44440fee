"""Functions that are accurate, and have finite derivatives, where the textbook's are 0/0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

_SERIES_BELOW = 0.01
_TERMS = range(8)  # The first one left out is below float64's rounding.


def dot(a: Array, b: Array) -> Array:
    """Return the inner product along the last axis, which is kept with size 1."""
    return jnp.sum(a * b, -1, keepdims=True)


def first(x: Array) -> Array:
    return jax.lax.slice(x, [0] * x.ndim, [1] * x.ndim).reshape(())


@jax.custom_jvp
def _inverse_root(squared: Array) -> Array:
    """Return `1 / √squared`, or 0 at 0."""
    is_zero = squared <= jnp.finfo(squared.dtype).tiny
    return jnp.where(is_zero, 0, jax.lax.rsqrt(jnp.where(is_zero, 1, squared)))


@_inverse_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The slope alone, which is a cube, overflows for small gaps. Its product does not."""
    inverse = _inverse_root(*primals)
    return inverse, tangents[0] * jnp.square(inverse) * (inverse / -2)


@jax.custom_jvp
def root(squared: Array) -> Array:
    """Return the square root, with the slope 0 at 0."""
    return jnp.sqrt(jnp.where(squared <= jnp.finfo(squared.dtype).tiny, 0, squared))


@root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return root(*primals), tangents[0] * (_inverse_root(*primals) / 2)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _even(
    closed: Callable[[Array], Array], series: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Return an even function of `r` as a smooth function of `r²`."""

    def function(squared: Array) -> Array:
        is_small = squared < _SERIES_BELOW
        near, far = jnp.where(is_small, squared, 0), jnp.where(is_small, 0.25, squared)
        return jnp.where(is_small, series(near), closed(jnp.sqrt(far)))

    return function


def _series(coefficient: Callable[[int], float], sign: int = 1) -> Callable[[Array], Array]:
    return lambda squared: _polynomial(squared, [sign**n * coefficient(n) for n in _TERMS])


def _of_sine(n: int) -> float:
    return 1 / math.factorial(2 * n + 1)


def _of_cosine(n: int) -> float:
    return 1 / math.factorial(2 * n)


def _of_arcsine(n: int) -> float:
    return math.comb(2 * n, n) / 4**n / (2 * n + 1)


def _arcsine(r: Array) -> Array:
    """In float64, Newton's method doubles the digits of float32's twice."""
    if r.dtype != "float64":
        return jnp.arcsin(r)
    angle = jnp.arcsin(jax.lax.stop_gradient(r).astype("float32")).astype(r.dtype)
    for _ in range(2):
        angle -= (jnp.sin(angle) - r) / jnp.cos(angle)
    return angle


# Each takes r². They avoid `sinh`, `asinh` and `asin`, which ONNX Runtime lacks in float64.
cos = _even(jnp.cos, _series(_of_cosine, -1))
cosh = _even(lambda r: (jnp.exp(r) + jnp.exp(-r)) / 2, _series(_of_cosine))
sin_ratio = _even(lambda r: jnp.sin(r) / r, _series(_of_sine, -1))
sinh_ratio = _even(lambda r: (jnp.expm1(r) - jnp.expm1(-r)) / (2 * r), _series(_of_sine))
tanh_ratio = _even(
    lambda r: jnp.tanh(r) / r, lambda s: _series(_of_sine)(s) / _series(_of_cosine)(s)
)
asin_ratio = _even(lambda r: _arcsine(r) / r, _series(_of_arcsine))
asinh_ratio = _even(lambda r: jnp.log(r + jnp.sqrt(1 + r * r)) / r, _series(_of_arcsine, -1))


@jax.custom_jvp
def hyperbolic_length(q: Array, c: Array) -> Array:
    """Return `2 asinh(√(c q)) / √c`, which is `2 √q` at `c = 0`. Its slope at `q = 0` is 0."""
    squared, length, scale = c * q, root(q), jnp.sqrt(c)
    near = length * _series(_of_arcsine, -1)(squared)
    far = jnp.log(scale * length + jnp.sqrt(1 + squared)) * (1 / scale)
    return 2 * jnp.where(squared < _SERIES_BELOW, near, far)


@hyperbolic_length.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The closed form spares attention's backward pass most of its arrays."""
    (q, c), (dq, dc) = primals, tangents
    slope = _inverse_root(q * (1 + c * q))
    bend = jax.jvp(asinh_ratio, (c * q,), (q,))[1]
    return hyperbolic_length(q, c), slope * dq + 2 * root(q) * bend * dc


def shortened(x: Array, c: Array, limit: float) -> tuple[Array, Array]:
    """Return `x` scaled down, without overflow, to `c |x|² ≤ limit²`, and where it had to be."""
    largest = jnp.max(jnp.abs(x), -1, keepdims=True)
    unit = jax.lax.stop_gradient(jnp.maximum(1, largest * jnp.sqrt(c) / limit))
    squared = c * dot(x / unit, x / unit)
    is_long = (unit > 1) | (squared > limit**2)
    return jnp.where(
        is_long, x / unit * (limit * jax.lax.rsqrt(jnp.where(is_long, squared, 1))), x
    ), is_long


def room(x: Array, c: Array) -> Array:
    """Return `1 - c |x|²`, to full precision even where that cancels.

    The leading bits of each coordinate lie on a grid so coarse that their squares add exactly.
    """
    grid = 2.0 ** (jnp.finfo(x.dtype).nmant // 2)
    scaled = jax.lax.stop_gradient(x * jnp.sqrt(c))
    leading = jnp.floor(scaled * grid + 0.5) / grid
    exact = (1 - dot(leading, leading)) - dot(scaled - leading, scaled + leading)
    rough = c * dot(x, x)
    return exact - (rough - jax.lax.stop_gradient(rough))
