"""Gradients of functions over numbers, tensors, and lists and records of them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang.data import Scalar, Tensor, Values
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, as_number, is_number
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import as_array, current_handler, execute
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.transforms.trees import leaves, refill

library = Library()


def _varies(leaf: Any) -> bool:
    return dtypes.is_float(leaf.array.dtype) if isinstance(leaf, Tensor) else is_number(leaf)


def _array(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return jnp.asarray(leaf.array)
    return jnp.asarray(as_array(operand(leaf), dtypes.in_effect(dtypes.F64)))


def _like(leaf: Any, array: Any) -> Any:
    return Tensor(array) if isinstance(leaf, Tensor) else as_number(array)


@library.define("value-and-gradient")
def value_and_gradient(function: Procedure, point: Any) -> Values:
    """Two values: `(function point)`, and its `gradient`."""
    if current_handler() is not execute:
        raise EshkolError("unsupported", "gradient cannot be exported or run on free sizes")
    variables = leaves(point, _varies)
    if not variables:
        raise EshkolError(
            "not-differentiable",
            f"there is no gradient with respect to {mention(point)}",
            hint="integers have none: differentiate with respect to the embedding that they index",
        )
    results = []

    def scalar(arrays: list[Any]) -> tuple[Any, Any]:
        traced = (
            Tensor(a) if isinstance(v, Tensor) else Scalar(a)
            for v, a in zip(variables, arrays, strict=True)
        )
        result, failure = failures.collect(
            lambda: machine.call(function, refill(point, _varies, traced))
        )
        if not _varies(result) or _array(result).size != 1:
            message = f"gradient needs a function that returns one float, got {mention(result)}"
            raise EshkolError("not-differentiable", message, hint="reduce it with sum or mean")
        results.append(result)
        return _array(result).reshape(()), failure

    (value, failure), slopes = jax.value_and_grad(scalar, has_aux=True)([*map(_array, variables)])
    failures.report(failure)
    return Values((_like(results[0], value), refill(point, _varies, map(_like, variables, slopes))))


@library.define("gradient")
def _gradient(function: Procedure, point: Any) -> Any:
    """The gradient of `function` at `point`, in the point's own structure."""
    return value_and_gradient(function, point).items[1]
