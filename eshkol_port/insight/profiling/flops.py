"""The arithmetic of a traced function. A multiplication and an addition count as two."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from eshkol_lang.tuning.steps import steps_of, types_of

_FOR_EACH_RESULT = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "clamp", "sign"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "round", "floor", "ceil"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "rounded_div", "one_minus_square"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
_FOR_EACH_OPERAND = "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin"
_UNCOUNTED = {"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve", "ffi_call"}
_CAVEATS = {
    "scan": "calls inside a compiled loop are counted as they are traced, and not for each turn",
    "while": "the FLOPs and calls of a loop whose length the data decides leave out most turns",
    "cond": "the FLOPs of a branch are those of its costlier side",
    **{name: f"the FLOPs of {name} are not counted" for name in (*_UNCOUNTED, "pure_callback")},
}


def _product(equation: JaxprEqn, lhs: Any, _: Any, result: Any) -> float:
    (summed, _), _ = equation.params["dimension_numbers"]
    return 2 * result.size * math.prod(lhs.shape[axis] for axis in summed)


def _convolution(equation: JaxprEqn, _: Any, kernel: Any, result: Any) -> float:
    """The zeros that a transposed convolution puts between its inputs are not counted."""
    filters = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    spread = math.prod(equation.params["lhs_dilation"])
    return 2 * result.size * kernel.size / max(1, filters) / spread


def _windows(equation: JaxprEqn, *types: Any) -> float:
    return types[-1].size * math.prod(equation.params["window_dimensions"])


def _transform(equation: JaxprEqn, x: Any, _: Any) -> float:
    return 5 * x.size * math.log2(max(1, math.prod(equation.params["fft_lengths"])))


_COUNTERS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(_FOR_EACH_RESULT, lambda _, *types: types[-1].size),
    **dict.fromkeys((*_FOR_EACH_OPERAND, "cumsum", "cumprod"), lambda _, x, *types: x.size),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _windows),
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "scatter-add": lambda _, x, indices, updates, result: updates.size,
    "fft": _transform,
}


def flops_by_scope(closed: ClosedJaxpr, notes: dict[str, None]) -> Iterator[tuple[str, float]]:
    """Yield the count of each step that a result needs, with its scope. Caveats go to `notes`."""
    for step in steps_of(closed, [None] * len(closed.in_avals))[0]:
        settings = step.equation.params
        if step.name in _CAVEATS:
            notes[_CAVEATS[step.name]] = None
        if step.name in _COUNTERS:
            yield step.scope, _COUNTERS[step.name](step.equation, *types_of(step.equation))
            continue
        yield step.scope, 0
        bodies = [[*flops_by_scope(body, notes)] for body in _bodies(settings)]
        if step.name == "cond":
            bodies = [max(bodies, key=lambda body: sum(count for _, count in body))]
        turns = settings["length"] if step.name == "scan" else 1
        yield from ((f"{step.scope}/{x}", turns * count) for body in bodies for x, count in body)


def _bodies(settings: dict[str, Any]) -> Iterator[ClosedJaxpr]:
    for setting in (*settings.values(), *settings.get("branches", ())):
        if isinstance(setting, ClosedJaxpr):
            yield setting
        elif isinstance(setting, Jaxpr):
            yield ClosedJaxpr(setting, [0] * len(setting.constvars))


def with_every_result(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return the function with nothing in it that is computed in vain."""
    made = [x for equation in closed.jaxpr.eqns for x in equation.outvars]
    return closed.replace(jaxpr=closed.jaxpr.replace(outvars=made))
