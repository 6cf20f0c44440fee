"""Derivatives of functions over numbers, tensors, and lists, vectors and records of them.

Each is tried on a tape of Scheme numbers first, and is otherwise left to JAX.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.data import Tensor, Values, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Transformed, is_number
from eshkol_lang.library import draws, elements
from eshkol_lang.syntax.writer import mention
from eshkol_lang.transforms.lifting import differentiate, is_real
from eshkol_lang.transforms.loss_scaling import scaled_slopes
from eshkol_lang.transforms.points import (
    Lifted,
    Point,
    call_at,
    numbers_of,
    packed,
)
from eshkol_lang.transforms.products import push_forward
from eshkol_lang.transforms.staging import compiled_when_repeated
from eshkol_lang.transforms.tables import on_tape, regrouped, with_numbers
from eshkol_lang.transforms.tape import TapedTensor

library = Library()
shaped_library = Library()


def one_float(name: str, result: Any) -> Any:
    numbers = numbers_of(result)
    if numbers and len(numbers) == 1:
        return numbers[0]
    shape = elements.shape_of(result) if isinstance(result, Tensor) else ()
    if not is_real(result) or any(size != 1 for size in shape):
        message = f"{name} needs a function that returns one float, got {mention(result)}"
        raise EshkolError("not-differentiable", message, hint="reduce it with sum or mean")
    return result


def _pull_ones(f: Any, inputs: list[Any]) -> Any:
    outputs, pull, aux = jax.vjp(f, inputs, has_aux=True)
    return (outputs, *pull([jnp.ones_like(outputs[0])])), aux


def value_and_slopes(name: str, procedure: Procedure, at: Any) -> Values:
    point = Point(name, at)
    procedure = draws.estimated(procedure)
    if table := on_tape(lambda x: one_float(name, call_at(procedure, x)), point):
        return Values((table.result, regrouped(point, table.rows[0])))
    return machine.call(compiled_when_repeated(Transformed(_by_jax, procedure, name)), at)


def _by_jax(k: Frame, procedure: Procedure, arguments: Sequence[Any], name: str) -> Step:
    point = Point(name, *arguments)
    lifted = Lifted(lambda x: one_float(name, call_at(procedure, x)), point)
    arrays = point.arrays()
    scaled = None if name == "hessian" else scaled_slopes(lifted, arrays)
    outputs, slopes = scaled or differentiate(_pull_ones, "reverse", lifted, arrays)
    return machine.give(Values((lifted.value(outputs), point.slopes_from(slopes))), k)


def _flat(slopes: Any) -> Any:
    if numbers := numbers_of(slopes):
        return packed(numbers)
    if not isinstance(slopes, Tensor) or len(elements.shape_of(slopes)) < 2:
        return slopes
    if isinstance(slopes, TapedTensor):
        return packed(slopes.numbers, slopes.dtype)
    return Tensor(ops.reshape(slopes, [-1]))


def operator(into: Library, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define `(name f point)`, which without a point gives a function of one.

    Several arguments after `f` are one point.
    """

    def define(at: Callable[[Procedure, Any], Any]) -> Callable[..., Any]:
        def act(k: Frame, f: Procedure, point: Sequence[Any]) -> Step:
            return machine.give(at(f, point[0] if len(point) == 1 else make_list(point)), k)

        def control(k: Frame, f: Procedure, *point: Any) -> Step:
            return act(k, f, point) if point else machine.give(Transformed(act, f), k)

        control.__doc__ = at.__doc__
        into.control(*names)(control)
        return at

    return define


@operator(library, "gradient")
def _flat_gradient(f: Procedure, point: Any) -> Any:
    """The gradient of `f` at `point`: a flat tensor for a tensor, a vector or a list of numbers."""
    return _flat(value_and_slopes("gradient", f, point).items[1])


@operator(shaped_library, "gradient")
def gradient(f: Procedure, point: Any) -> Any:
    """The gradient of `f` at `point`, in the point's own structure."""
    return value_and_slopes("gradient", f, point).items[1]


@operator(library, "value-and-gradient")
def _value_and_gradient(f: Procedure, point: Any) -> Values:
    """Two values: `(f point)`, and its gradient in the point's own structure."""
    return value_and_slopes("value-and-gradient", f, point)


@operator(library, "derivative", "D")
def derivative(f: Procedure, x: Any) -> Any:
    """The derivative of `f` at the number `x`, in the structure of its result."""
    if not is_number(x) and not (isinstance(x, Tensor) and not elements.shape_of(x)):
        message = f"derivative needs a number, got {mention(x)}"
        raise EshkolError("wrong-type", message, hint="for several, use gradient or jacobian")
    point = Point("derivative", x)
    if table := on_tape(lambda x: machine.call(f, x), point):
        return with_numbers(table.result, [slope for (slope,) in table.rows])
    return push_forward(lambda x: machine.call(f, x), point, 1).items[1]
