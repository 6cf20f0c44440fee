"""Vector calculus and higher derivatives, built on the first ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import Scalar, Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Transformed, as_number, is_number
from eshkol_lang.library import arithmetic, elements
from eshkol_lang.library.kinds import inexact, is_exact
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import sizes
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.differentiation import operator
from eshkol_lang.transforms.jacobians import hessian, jacobian
from eshkol_lang.transforms.points import is_numeric, packed
from eshkol_lang.transforms.products import jvp
from eshkol_lang.transforms.scalars import SeriesTape, attempt
from eshkol_lang.transforms.tape import TapedTensor

library = Library()

_HIGHEST_ORDER = 170  # The next factorial is beyond a float.


def _trace(name: str, derivatives: Any) -> Any:
    """Return the sum of the diagonal of derivatives that have the same axes twice."""
    if is_number(derivatives):
        return derivatives
    shape = elements.shape_of(derivatives) if isinstance(derivatives, Tensor) else (0,)
    half = len(shape) // 2
    if len(shape) % 2 or shape[:half] != shape[half:]:
        message = f"{name} needs a vector or tensor, and a function that keeps its shape"
        raise EshkolError(
            "shape-mismatch", message, label=f"the derivatives are {mention(derivatives)}"
        )
    side: Any = sizes.product(shape[:half])
    if isinstance(derivatives, TapedTensor):
        return arithmetic.add(*derivatives.numbers[:: side + 1])
    return as_number(ops.einsum("ii->", [ops.reshape(derivatives, [side, side])]))


@operator(library, "divergence")
def _divergence(f: Procedure, point: Any) -> Any:
    """The trace of the Jacobian of the field `f` at `point`."""
    return _trace("divergence", jacobian(f, point))


@operator(library, "laplacian")
def _laplacian(f: Procedure, point: Any) -> Any:
    """The trace of the Hessian of `f` at `point`."""
    return _trace("laplacian", hessian(f, point))


@operator(library, "curl")
def _curl(f: Procedure, point: Any) -> Tensor:
    """The curl of the field `f` at `point`. A field in two dimensions is taken as flat in three."""
    matrix = jacobian(f, point)
    shape = elements.shape_of(matrix) if isinstance(matrix, Tensor) else None
    if shape not in ((2, 2), (3, 3)):
        message = (
            f"curl needs a field of 2 or 3 dimensions, whose Jacobian is not {mention(matrix)}"
        )
        raise EshkolError("shape-mismatch", message)

    def turning(i: int, j: int) -> Any:
        if max(i, j) == shape[0]:
            return 0.0
        return arithmetic.subtract(*(elements.ref("curl", matrix, at) for at in ((j, i), (i, j))))

    return packed([turning(1, 2), turning(2, 0), turning(0, 1)], elements.dtype_of(matrix))


@library.define("directional-derivative")
def _directional_derivative(f: Procedure, point: Any, direction: Any) -> Any:
    """The gradient of `f` at `point` times `direction`, which is not normalised."""
    return jvp(f, point, direction).items[1]


def _series(f: Procedure, x: Any, order: int) -> list[Any] | None:
    if order < 0 or (order > _HIGHEST_ORDER and not is_exact(x)):
        message = f"the order of a derivative is from 0 to {_HIGHEST_ORDER}, got {order}"
        raise EshkolError("out-of-range", message)

    def expand() -> list[Any] | None:
        tape = SeriesTape()
        result = machine.call(f, tape.number([x, 1, *[0] * order][: order + 1]))
        if not is_number(result):
            return None
        found = tape.coefficients(result, order + 1)
        return [*(found if is_exact(x) else map(inexact, found))]

    return attempt(expand) if is_number(x) else None


def _nested(k: Frame, f: Procedure, point: Sequence[Any], order: int) -> Step:
    """Give the list of `f`'s derivatives up to `order`, from one call of it."""
    if order == 0:
        return machine.give(make_list([machine.call(f, *point)]), k)
    lower, slopes = jvp(Transformed(_nested, f, order - 1), point[0], 1).items
    return machine.give(make_list([*lower, list(slopes)[-1]]), k)


@library.define("derivative-n")
def _derivative_n(f: Procedure, x: Any, order: int) -> Any:
    """The derivative of `f` of the given `order` at the number `x`."""
    if series := _series(f, x, order):
        return arithmetic.multiply(series[-1], math.factorial(order))
    return list(machine.call(Transformed(_nested, f, order), x))[-1]


@library.define("taylor")
def _taylor(f: Procedure, x: Any, order: int) -> Any:
    """The list of the Taylor coefficients of `f` at the number `x`, up to `order`."""
    if series := _series(f, x, order):
        return make_list(series)
    derivatives = enumerate(machine.call(Transformed(_nested, f, order), x))
    return make_list([arithmetic.divide(each, math.factorial(n)) for n, each in derivatives])


@library.define("stop-gradient")
def _stop_gradient(value: Any) -> Any:
    """`value`, with each of its tensors and numbers as a constant."""

    def constant(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Tensor(ops.stop_gradient(leaf))
        if isinstance(leaf, Scalar) and not elements.is_known(leaf):
            return as_number(ops.stop_gradient(leaf.array))
        return elements.plain(leaf) if isinstance(leaf, Scalar) else leaf

    return trees.refill(value, is_numeric, map(constant, trees.leaves(value, is_numeric)))
