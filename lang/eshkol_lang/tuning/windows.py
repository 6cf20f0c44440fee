"""Convolutions, and the gradient of a maximum pool."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from eshkol_lang.tuning.layouts import Laid, Order, positions

_FEW_CELLS = 9


def _channels_last(axes: Order) -> Order:
    return (axes[0], *axes[2:], axes[1])


def convolution(equation: JaxprEqn, x: Laid, kernel: Laid) -> Laid:
    """XLA's kernel takes the channels last. Its result stays so, for whatever follows."""
    given = equation.params["dimension_numbers"]
    of_x, of_kernel, of_result = orders = (
        _channels_last(given.lhs_spec),
        (*given.rhs_spec[2:], given.rhs_spec[1], given.rhs_spec[0]),
        _channels_last(given.out_spec),
    )
    numbers = lax.ConvDimensionNumbers(*map(positions, orders, given))
    settings = equation.params | {"dimension_numbers": numbers}
    result = equation.primitive.bind(x.in_order(of_x), kernel.in_order(of_kernel), **settings)
    return Laid.of(result, of_result)


def unpooling(equation: JaxprEqn, slopes: Laid, x: Laid) -> Laid | None:
    """Each slope goes to its window's first greatest cell. XLA would scatter them one by one."""
    window, strides, padding = (
        [equation.params[name][axis] for axis in x.order]
        for name in ("window_dimensions", "window_strides", "padding")
    )
    is_maximum = equation.params["select_prim"].name == "ge"
    if not is_maximum or math.prod(window) > _FEW_CELLS or not slopes.size:
        return None
    given, array = slopes.in_order(x.order), x.in_order(x.order)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    wide = lax.pad(array, jnp.array(-jnp.inf, array.dtype), [(a, b, 0) for a, b in padding])
    spans = [(count - 1) * step + 1 for count, step in zip(given.shape, strides, strict=True)]
    offsets = list(itertools.product(*map(range, window)))
    best, *others = (lax.slice(wide, at, [*map(add, at, spans)], strides) for at in offsets)
    winner = jnp.zeros(given.shape, "int8")
    for number, cell in enumerate(others, 1):
        stays = best >= cell
        best, winner = jnp.where(stays, best, cell), jnp.where(stays, winner, number)

    def spread(number: int, at: tuple[int, ...]) -> jnp.ndarray:
        axes = zip(at, padding, spans, array.shape, strides, strict=True)
        gaps = [(a - low, size - (a - low) - n, step - 1) for a, (low, _), n, size, step in axes]
        return lax.pad(jnp.where(winner == number, given, 0), jnp.zeros((), given.dtype), gaps)

    return Laid.of(reduce(add, itertools.starmap(spread, enumerate(offsets))), x.order)
