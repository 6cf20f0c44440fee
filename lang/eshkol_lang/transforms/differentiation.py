"""Derivatives of functions over numbers, tensors, and lists, vectors and records of them.

Each is tried on a tape of Scheme numbers first, and is otherwise left to JAX.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops, places
from eshkol_lang.data import Tensor, Values, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Transformed, is_number, wrong_count
from eshkol_lang.library import elements
from eshkol_lang.library.kinds import inexact, is_exact
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of, differentiate, is_real, like
from eshkol_lang.transforms.points import (
    Point,
    call_at,
    fitted,
    is_numeric,
    misfit,
    numbers_of,
    packed,
)
from eshkol_lang.transforms.scalars import ReverseTape, attempt
from eshkol_lang.transforms.staging import compiled_when_repeated
from eshkol_lang.transforms.tape import TapedTensor

library = Library()
shaped_library = Library()

Function = Callable[[Any], Any]

_MAX_TAPED_ELEMENTS = 1024


@dataclass
class _Table:
    """What a tape found: the function's `result`, and the slopes of each of its numbers."""

    result: Any
    rows: list[list[Any]]


def _like_tensor(model: Tensor, numbers: Sequence[Any]) -> Tensor:
    return packed(numbers, elements.dtype_of(model), elements.shape_of(model))


def _with_numbers(model: Any, numbers: Sequence[Any]) -> Any:
    if isinstance(model, Tensor):
        return _like_tensor(model, numbers)
    return trees.refill(model, is_number, numbers)


def _on_tape(function: Function, point: Point) -> _Table | None:
    tensors = [variable for variable in point.variables if type(variable) is Tensor]
    if not all(is_constant(tensor.array) for tensor in tensors):
        return None
    if sum(tensor.array.size for tensor in tensors) > _MAX_TAPED_ELEMENTS:
        return None
    stays_exact = is_number(point.tree) and is_exact(point.tree)
    seed = (lambda x: x) if stays_exact else inexact

    def tabulate() -> _Table:
        tape = ReverseTape()
        variables = [
            _like_tensor(each, [tape.variable(x) for x in elements.numbers_in(each)])
            if isinstance(each, Tensor)
            else tape.variable(seed(each))
            for each in point.variables
        ]
        count = len(tape.steps)
        result = function(point.moved_to(variables))
        if isinstance(result, TapedTensor):
            outputs: Any = result.numbers
        else:
            outputs = [result] if is_number(result) else numbers_of(result)
        if outputs is None or any(type(elements.plain(y)) is complex for y in outputs):
            raise places.stop("the result is not real numbers in")
        rows = [[*map(seed, tape.slopes(output, count))] for output in outputs]
        return _Table(_with_numbers(result, [*map(tape.value_of, outputs)]), rows)

    return attempt(tabulate)


def _regrouped(point: Point, row: Sequence[Any]) -> Any:
    """Return a tape's slopes in the structure of the point."""
    supply = iter(row)

    def next_like(variable: Any) -> Any:
        if not isinstance(variable, Tensor):
            return next(supply)
        return _like_tensor(variable, [next(supply) for _ in elements.numbers_in(variable)])

    return point.slopes(map(next_like, point.variables))


class _Lifted:
    """A function of a point as a function of arrays. It keeps the `result` that it gave."""

    def __init__(self, function: Function, point: Point) -> None:
        self.function, self.point = function, point
        self.result: Any = None
        self.outputs: list[Any] = []

    def __call__(self, arrays: list[Any]) -> list[Any]:
        self.result = self.function(self.point.traced(arrays))
        self.outputs = trees.leaves(self.result, is_real)
        if not self.outputs:
            message = (
                f"{self.point.name} needs a function that gives floats, got {mention(self.result)}"
            )
            raise EshkolError("not-differentiable", message)
        return [array_of(output) for output in self.outputs]

    def value(self, arrays: Sequence[Any]) -> Any:
        return trees.refill(self.result, is_real, map(like, self.outputs, arrays))

    def slopes(self, values: Sequence[Any]) -> Any:
        supply = iter(values)
        leaves = [is_real(leaf) and next(supply) for leaf in trees.leaves(self.result, is_numeric)]
        return trees.refill(self.result, is_numeric, leaves)


def _one_float(name: str, result: Any) -> Any:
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
    if table := _on_tape(lambda x: _one_float(name, call_at(procedure, x)), point):
        return Values((table.result, _regrouped(point, table.rows[0])))
    return machine.call(compiled_when_repeated(Transformed(_by_jax, procedure, name)), at)


def _by_jax(k: Frame, procedure: Procedure, arguments: Sequence[Any], name: str) -> Step:
    point = Point(name, *arguments)
    lifted = _Lifted(lambda x: _one_float(name, call_at(procedure, x)), point)
    outputs, slopes = differentiate(_pull_ones, "reverse", lifted, point.arrays())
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


def _push(f: Any, inputs: list[Any], tangents: list[Any]) -> Any:
    outputs, pushed, aux = jax.jvp(f, (inputs,), (tangents,), has_aux=True)
    return (outputs, pushed), aux


def _pushed(function: Function, point: Point, tangent: Any) -> Values:
    lifted = _Lifted(function, point)
    outputs, pushed = differentiate(
        _push, "forward", lifted, point.arrays(), point.direction(tangent)
    )
    return Values((lifted.value(outputs), lifted.slopes([*map(like, lifted.outputs, pushed)])))


@library.define("jvp")
def jvp(f: Procedure, point: Any, tangent: Any) -> Values:
    """Two values: `(f point)`, and how it changes as the point moves along `tangent`."""
    return _pushed(lambda x: call_at(f, x), Point("jvp", point), tangent)


@operator(library, "derivative", "D")
def derivative(f: Procedure, x: Any) -> Any:
    """The derivative of `f` at the number `x`, in the structure of its result."""
    if not is_number(x) and not (isinstance(x, Tensor) and not elements.shape_of(x)):
        message = f"derivative needs a number, got {mention(x)}"
        raise EshkolError("wrong-type", message, hint="for several, use gradient or jacobian")
    point = Point("derivative", x)
    if table := _on_tape(lambda x: machine.call(f, x), point):
        return _with_numbers(table.result, [slope for (slope,) in table.rows])
    return _pushed(lambda x: machine.call(f, x), point, 1).items[1]


def _cotangents(result: Any, cotangent: Any) -> list[Any]:
    parts = trees.matched(result, is_real, cotangent, lambda a, b: misfit("vjp", mention(a), b))
    pairs = zip(parts, trees.leaves(result, is_real), strict=True)
    return [fitted("vjp", part, array_of(output)) for part, output in pairs]


def _linearize(f: Any, inputs: list[Any]) -> Any:
    outputs, pull, aux = jax.vjp(f, inputs, has_aux=True)
    return (outputs, pull), aux


@library.define("vjp")
def _vjp(f: Procedure, point: Any, cotangent: Any = None) -> Values:
    """Two values: `(f point)`, and the gradient of its product with `cotangent`.

    Without a `cotangent`, the second value is a function from one to that gradient.
    """
    at = Point("vjp", point)
    lifted = _Lifted(lambda x: call_at(f, x), at)
    if current_handler() is not execute:
        result, pullback = call_at(f, point), Transformed(_pull_again, f, point)
    else:
        outputs, pull = differentiate(_linearize, "reverse", lifted, at.arrays())
        result, (residuals, layout) = lifted.value(outputs), jax.tree.flatten(pull)
        pullback = Transformed(_pull_back, f, point, result, layout, *map(Tensor, residuals))
    return Values((result, pullback if cotangent is None else machine.call(pullback, cotangent)))


def _only(arguments: Sequence[Any]) -> Any:
    if len(arguments) != 1:
        raise wrong_count("a pullback", 1, 1, len(arguments))
    return arguments[0]


def _pull_back(
    k: Frame,
    f: Procedure,
    given: Sequence[Any],
    point: Any,
    result: Any,
    layout: Any,
    *saved: Tensor,
) -> Step:
    pull = jax.tree.unflatten(layout, [residual.array for residual in saved])
    (slopes,) = pull([*map(jnp.asarray, _cotangents(result, _only(given)))])
    return machine.give(Point("vjp", point).slopes_from(slopes), k)


def _pull_again(k: Frame, f: Procedure, given: Sequence[Any], point: Any) -> Step:
    """Recorded code is pure, so its pullback can run the function once more."""

    def pull(f: Any, inputs: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(f, inputs, has_aux=True)[1](cotangents)[0], None

    at, cotangents = Point("vjp", point), _cotangents(call_at(f, point), _only(given))
    slopes = differentiate(
        pull, "reverse", _Lifted(lambda x: call_at(f, x), at), at.arrays(), cotangents
    )
    return machine.give(at.slopes_from(slopes), k)


def _as_tensors(tree: Any) -> Any:
    return trees.tree_map(
        lambda part: packed(numbers) if (numbers := numbers_of(part)) else part, tree, numbers_of
    )


def _shape(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return elements.shape_of(value)
    return (len(numbers),) if (numbers := numbers_of(value)) else ()


def jacobian_of(name: str, function: Function, at: Any) -> Any:
    """A list or vector of numbers counts as one tensor, in the point and in the result."""
    point = Point(name, at)
    is_flat = is_numeric(at) or numbers_of(at)
    if is_flat and (table := _on_tape(function, point)):
        if is_number(table.result) and is_number(at):
            return table.rows[0][0]
        shape = (*_shape(table.result), *_shape(at))
        dtype = elements.dtype_of(at) if isinstance(at, Tensor) else dtypes.F64
        return packed([slope for row in table.rows for slope in row], dtype, shape)

    def on_tensors(x: Tensor) -> Any:
        given = trees.rebuilt(at, elements.numbers_in(x)) if numbers_of(at) else x
        return _as_tensors(function(given))

    point = Point(name, _as_tensors(at)) if numbers_of(at) else point
    lifted = _Lifted(on_tensors, point)
    blocks = differentiate(
        lambda f, inputs: jax.jacrev(f, has_aux=True)(inputs), "reverse", lifted, point.arrays()
    )
    rows = zip(lifted.outputs, blocks, strict=True)
    return lifted.slopes(
        [
            point.slopes(map(Tensor, row)) if isinstance(y, Tensor) else point.slopes_from(row)
            for y, row in rows
        ]
    )


@operator(library, "jacobian")
def jacobian(f: Procedure, point: Any) -> Any:
    """The derivatives of `f` at `point`, with the result's axes and then the point's."""
    return jacobian_of("jacobian", lambda x: call_at(f, x), point)


@operator(library, "hessian")
def hessian(f: Procedure, point: Any) -> Any:
    """The second derivatives of `f` at `point`, with the point's axes twice."""

    return jacobian_of("hessian", lambda x: value_and_slopes("hessian", f, x).items[1], point)
