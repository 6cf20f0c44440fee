"""Convolutions, and the gradient of a maximum pool."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import add, mul

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from eshkol_lang.tuning.layouts import Laid, Order, positions
from eshkol_lang.tuning.products import product
from eshkol_lang.tuning.steps import types_of

_MOST_POOLED, _MOST_CONVOLVED = 9, 49
"""Each cell of a window is a slice to compile."""

_FEW_EXAMPLES = 4


def _channels_last(axes: Order) -> Order:
    return (axes[0], *axes[2:], axes[1])


def _slice(x: Array, starts: Sequence[int], spans: Sequence[int], steps: Sequence[int]) -> Array:
    return lax.slice(x, starts, [*map(add, starts, spans)], steps)


def convolution(equation: JaxprEqn, x: Laid, kernel: Laid) -> Laid:
    """XLA's kernel takes the channels last. Its result stays so, for whatever follows."""
    if _is_of_few_examples(equation):
        return _weight_gradient(equation, x, kernel)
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


def _is_of_few_examples(equation: JaxprEqn) -> bool:
    """In a weight's gradient the examples stand for channels, of which XLA's kernel needs many."""
    settings, (x, kernel, result) = equation.params, types_of(equation)
    numbers = settings["dimension_numbers"]
    cells = math.prod(result.shape[axis] for axis in numbers.out_spec[2:])
    places = math.prod(kernel.shape[axis] for axis in numbers.rhs_spec[2:])
    groups = settings["feature_group_count"], settings["batch_group_count"]
    return (
        {*groups, *settings["lhs_dilation"]} == {1}
        and x.dtype == result.dtype == "float32"
        and all(each.size for each in (x, kernel, result))
        and cells <= min(_MOST_CONVOLVED, places - 1)
        and x.shape[numbers.lhs_spec[1]] < _FEW_EXAMPLES
    )


def _weight_gradient(equation: JaxprEqn, x: Laid, kernel: Laid) -> Laid:
    """Return it as one product, of the kernel with all that it meets at each place."""
    settings = equation.params
    of_x, of_kernel, of_result = settings["dimension_numbers"]
    rank, shape = len(of_x) - 2, types_of(equation)[2].shape
    gaps = [(0, 0, 0), *((a, b, 0) for a, b in settings["padding"]), (0, 0, 0)]
    wide = lax.pad(x.in_order((*of_x[1:], of_x[0])), jnp.float32(0), gaps)
    cells, steps = [shape[axis] for axis in of_result[2:]], settings["rhs_dilation"]
    spans = [(kernel.shape[axis] - 1) * n + 1 for axis, n in zip(of_kernel[2:], steps, strict=True)]
    starts = ([*map(mul, at, settings["window_strides"])] for at in np.ndindex(*cells))
    met = [
        _slice(wide, [0, *at, 0], [len(wide), *spans, wide.shape[-1]], [1, *steps, 1])
        for at in starts
    ]
    patches = jnp.stack(met, -2).reshape(*met[0].shape[:-1], *cells, wide.shape[-1])
    inner = of_kernel[1:], tuple(range(rank + 1))
    order = of_result[1], *of_result[2:], of_result[0]
    whole = product(kernel, Laid.of(patches), (inner, ((), ())), precision=settings["precision"])
    return whole.transposed(positions(order, range(rank + 2)))


def unpooling(equation: JaxprEqn, slopes: Laid, x: Laid) -> Laid | None:
    """Each slope goes to its window's first greatest cell. XLA would scatter them one by one."""
    window, strides, padding = (
        [equation.params[name][axis] for axis in x.order]
        for name in ("window_dimensions", "window_strides", "padding")
    )
    is_maximum = equation.params["select_prim"].name == "ge"
    if not is_maximum or math.prod(window) > _MOST_POOLED or not slopes.size:
        return None
    given, array = slopes.in_order(x.order), x.in_order(x.order)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    wide = lax.pad(array, jnp.array(-jnp.inf, array.dtype), [(a, b, 0) for a, b in padding])
    spans = [(count - 1) * step + 1 for count, step in zip(given.shape, strides, strict=True)]
    offsets = list(itertools.product(*map(range, window)))
    best, *others = (_slice(wide, at, spans, strides) for at in offsets)
    winner = jnp.zeros(given.shape, "int8")
    for number, cell in enumerate(others, 1):
        stays = best >= cell
        best, winner = jnp.where(stays, best, cell), jnp.where(stays, winner, number)

    def spread(number: int, at: tuple[int, ...]) -> Array:
        axes = zip(at, padding, spans, array.shape, strides, strict=True)
        gaps = [(a - low, size - (a - low) - n, step - 1) for a, (low, _), n, size, step in axes]
        return lax.pad(jnp.where(winner == number, given, 0), jnp.zeros((), given.dtype), gaps)

    return Laid.of(reduce(add, itertools.starmap(spread, enumerate(offsets))), x.order)
