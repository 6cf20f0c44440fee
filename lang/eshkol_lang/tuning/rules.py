"""JAX's primitives, applied to tensors as they lie.

A rule takes an equation and its operands. It returns None if it has nothing better than JAX's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn

from eshkol_lang.tuning import windows
from eshkol_lang.tuning.layouts import Laid, positions
from eshkol_lang.tuning.products import is_tunable, product
from eshkol_lang.tuning.steps import types_of

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "select_n"),
    *("erf", "exp", "log", "log1p", "logistic", "tanh", "pow", "integer_pow", "rsqrt", "sqrt"),
    *("eq", "ne", "ge", "gt", "le", "lt", "and", "or", "not"),
    *("square", "one_minus_square", "convert_element_type", "stop_gradient", "keep", "rounded_div"),
}
_WINDOW = "window_dimensions", "window_strides", "padding"
_FOR_EACH_AXIS: dict[str, Sequence[str]] = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_max": (*_WINDOW, "base_dilation", "window_dilation"),
    "reduce_window_sum": (*_WINDOW, "base_dilation", "window_dilation"),
}
"""The primitives that treat all axes alike, with their settings that have an entry for each."""


def _elementwise(equation: JaxprEqn, *operands: Laid) -> Laid:
    """It follows the first operand that lies in memory whole. If none does, neither need it."""
    shape = types_of(equation)[-1].shape
    leader = next((x for x in operands if x.shape == shape and not x.is_free), None)
    order = leader.order if leader else tuple(range(len(shape)))
    arrays = (x.in_order(order if x.shape else ()) for x in operands)
    return Laid.of(equation.primitive.bind(*arrays, **equation.params), order, is_free=not leader)


def _along_each_axis(equation: JaxprEqn, x: Laid, *numbers: Laid) -> Laid:
    settings = dict(equation.params)
    for name in _FOR_EACH_AXIS[equation.primitive.name]:
        settings[name] = settings[name] and tuple(settings[name][axis] for axis in x.order)
    arrays = x.in_order(x.order), *(each.plain() for each in numbers)
    return Laid.of(equation.primitive.bind(*arrays, **settings), x.order)


def _reduction(equation: JaxprEqn, x: Laid) -> Laid:
    axes = equation.params["axes"]
    settings = equation.params | {"axes": tuple(sorted(positions(x.order, axes)))}
    kept = [axis for axis in x.order if axis not in axes]
    result = equation.primitive.bind(x.in_order(x.order), **settings)
    return Laid.of(result, positions(sorted(kept), kept))


def _reshaped(equation: JaxprEqn, x: Laid) -> Laid | None:
    is_permuted = equation.primitive.name == "reshape" and equation.params["dimensions"]
    return None if is_permuted else x.with_unit_axes(types_of(equation)[-1].shape)


def _broadcast(equation: JaxprEqn, x: Laid) -> Laid:
    axes = [*equation.params["broadcast_dimensions"]]
    if axes == sorted(axes) and (same := x.with_unit_axes(types_of(equation)[-1].shape)):
        return same
    return Laid.of(equation.primitive.bind(x.plain(), **equation.params), is_free=True)


def _product(equation: JaxprEqn, lhs: Laid, rhs: Laid) -> Laid | None:
    return product(lhs, rhs, **equation.params) if is_tunable(equation) else None


RULES: dict[str, Callable[..., Laid | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_FOR_EACH_AXIS, _along_each_axis),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _reduction),
    "transpose": lambda equation, x: x.transposed(equation.params["permutation"]),
    **dict.fromkeys(("reshape", "squeeze"), _reshaped),
    "broadcast_in_dim": _broadcast,
    "dot_general": _product,
    "conv_general_dilated": windows.convolution,
    "select_and_scatter_add": windows.unpooling,
}
