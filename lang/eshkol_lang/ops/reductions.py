"""Ops that combine the elements along axes. Sums of floats are taken in float32 or better."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import Domain, Op, op
from eshkol_lang.tensors.parameters import Array, Length

Axes = Length | Sequence[Length] | None


def _reduced(x: Abstract, axis: Axes, keepdim: bool) -> TensorType:
    gone = rules.axes(axis, x.ndim)
    shape = (1 if i in gone else s for i, s in enumerate(x.shape) if keepdim or i not in gone)
    return TensorType(x.dtype, tuple(shape))


def _reduction(
    name: str,
    compute: Callable[..., Array],
    result: str,
    domain: Domain,
    takes_complex: bool = False,
) -> Op:
    def function(x: Array, axis: Axes = None, /, *, keepdim: bool = False) -> Array:
        wide = x.astype(dtypes.accumulator(x.dtype))
        return compute(wide, axis=rules.axes(axis, x.ndim), keepdims=keepdim).astype(x.dtype)

    function.__doc__ = f"{result} over one axis, a list of axes, or all."
    return op(name, rule=_reduced, domain=domain, takes_complex=takes_complex)(function)


def _limits(dtype: dtypes.DType) -> tuple[float, float]:
    rules.require(not dtypes.is_complex(dtype), "cannot order complex numbers")
    if dtypes.is_integer(dtype):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == dtypes.BOOL else (-jnp.inf, jnp.inf)


def _greatest(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    least, _ = _limits(x.dtype)
    return jnp.max(x, axis, keepdims=keepdims, initial=None if x.size else least)


def _least(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    _, greatest = _limits(x.dtype)
    return jnp.min(x, axis, keepdims=keepdims, initial=None if x.size else greatest)


def _mean(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    """`jnp.mean` multiplies by a reciprocal, which makes the mean of 1 to 5 more than 3."""
    total = jnp.sum(x, axis, keepdims=keepdims)
    return as_written.divide(total, math.prod(x.shape[position] for position in axis))


def _variance(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    return _mean(jnp.square(x - _mean(x, axis, True)), axis, keepdims)


def _root(squared: Array) -> Array:
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def _length(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    return _root(jnp.sum(x * x, axis, keepdims=keepdims))


def _deviation(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    return _root(_variance(x, axis, keepdims))


def _log_sum_exp(x: Array, axis: Sequence[int], keepdims: bool) -> Array:
    return jax.nn.logsumexp(x, axis, keepdims=keepdims)


sum_ = _reduction("sum", jnp.sum, "The sum", "numbers", takes_complex=True)
product = _reduction("product", jnp.prod, "The product", "numbers", takes_complex=True)
mean = _reduction("mean", _mean, "The mean", "floats", takes_complex=True)
variance = _reduction("variance", _variance, "The mean squared distance from the mean", "floats")
reduce_max = _reduction("reduce-max", _greatest, "The greatest element", "anything")
reduce_min = _reduction("reduce-min", _least, "The least element", "anything")
norm = _reduction("norm", _length, "The Euclidean length, whose gradient at 0 is 0,", "floats")
std = _reduction("std", _deviation, "The root of the variance, whose gradient at 0 is 0,", "floats")
log_sum_exp = _reduction("log-sum-exp", _log_sum_exp, "`log(sum(exp(x)))`", "floats")


def _position(x: Abstract, axis: int, keepdim: bool) -> TensorType:
    rules.require(x.shape[rules.axis(axis, x.ndim)] != 0, "needs at least one element")
    return TensorType(dtypes.in_effect(dtypes.I64), _reduced(x, axis, keepdim).shape)


@op("argmax", rule=_position, domain="numbers")
def argmax(x: Array, axis: int = -1, /, *, keepdim: bool = False) -> Array:
    """The index of the first greatest element along `axis`. No gradient passes."""
    return jnp.argmax(x, axis, keepdims=keepdim)


@op("argmin", rule=_position, domain="numbers")
def argmin(x: Array, axis: int = -1, /, *, keepdim: bool = False) -> Array:
    """The index of the first least element along `axis`. No gradient passes."""
    return jnp.argmin(x, axis, keepdims=keepdim)


def _running(name: str, compute: Callable[..., Array], start: int, results: str) -> Op:
    def function(
        x: Array, axis: Length = -1, /, *, exclusive: bool = False, reverse: bool = False
    ) -> Array:
        axis %= x.ndim
        if exclusive and x.shape[axis]:
            shift = (-1, 1, 0) if reverse else (1, -1, 0)
            widths = [shift if i == axis else (0, 0, 0) for i in range(x.ndim)]
            x = lax.pad(x, jnp.full((), start, x.dtype), widths)
        return compute(x.astype(dtypes.accumulator(x.dtype)), axis, reverse).astype(x.dtype)

    function.__doc__ = f"Running {results} along `axis`. An `exclusive` one leaves out the element."
    return op(name, rule=rules.along_axis, domain="numbers", takes_complex=True)(function)


cumsum = _running("cumsum", lax.cumsum, 0, "sums")
cumprod = _running("cumprod", lax.cumprod, 1, "products")
