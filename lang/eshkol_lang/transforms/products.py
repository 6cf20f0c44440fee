"""`jvp` and `vjp`: products with a Jacobian that is never formed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang.data import Tensor, Values
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Transformed, wrong_count
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of, differentiate, is_real, like
from eshkol_lang.transforms.points import (
    Function,
    Lifted,
    Point,
    call_at,
    fitted,
    misfit,
)

library = Library()


def _push(f: Any, inputs: list[Any], tangents: list[Any]) -> Any:
    outputs, pushed, aux = jax.jvp(f, (inputs,), (tangents,), has_aux=True)
    return (outputs, pushed), aux


def push_forward(function: Function, point: Point, tangent: Any) -> Values:
    lifted = Lifted(function, point)
    outputs, pushed = differentiate(
        _push, "forward", lifted, point.arrays(), point.direction(tangent)
    )
    return Values((lifted.value(outputs), lifted.slopes([*map(like, lifted.outputs, pushed)])))


@library.define("jvp")
def jvp(f: Procedure, point: Any, tangent: Any) -> Values:
    """Two values: `(f point)`, and how it changes as the point moves along `tangent`."""
    return push_forward(lambda x: call_at(f, x), Point("jvp", point), tangent)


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
    lifted = Lifted(lambda x: call_at(f, x), at)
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
    arrays = [residual.array for residual in saved], _cotangents(result, _only(given))

    def pulled() -> Any:
        residuals, cotangents = jax.tree.map(jnp.asarray, arrays)
        return jax.tree.unflatten(layout, residuals)(cotangents)

    (slopes,) = as_op("pullback", pulled)
    return machine.give(Point("vjp", point).slopes_from(slopes), k)


def _pull_again(k: Frame, f: Procedure, given: Sequence[Any], point: Any) -> Step:
    """Recorded code is pure, so its pullback can run the function once more."""

    def pull(f: Any, inputs: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(f, inputs, has_aux=True)[1](cotangents)[0], None

    at, cotangents = Point("vjp", point), _cotangents(call_at(f, point), _only(given))
    slopes = differentiate(
        pull, "reverse", Lifted(lambda x: call_at(f, x), at), at.arrays(), cotangents
    )
    return machine.give(at.slopes_from(slopes), k)
