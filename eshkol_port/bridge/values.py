"""Eshkol's values as a plugin's Python code has them, and back."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from eshkol_lang import data, places
from eshkol_lang.data import Keyword, List, MutableString, Record, Scalar, Tensor, Values, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import code_of
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures, tagged
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms import modes


class Symbol(str):
    """A symbol or a keyword. It equals its name."""


@jax.tree_util.register_pytree_node_class
class Fields(dict[str, Any]):
    """A record. Unlike a plain dict, it keeps its order and its type through JAX."""

    def __init__(self, items: Iterable[tuple[str, Any]], type_: tuple[str | None, bool]) -> None:
        super().__init__(items)
        self.type = type_

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [*self.values()], (tuple(self), self.type)

    @classmethod
    def tree_unflatten(cls, layout: Any, values: Iterable[Any]) -> Fields:
        return cls(zip(layout[0], values, strict=True), layout[1])


class Callback:
    """An Eshkol procedure that a plugin's was given. `arity` counts its required arguments."""

    def __init__(self, procedure: Procedure, taker: str) -> None:
        code = code_of(procedure)
        self._procedure, self._taker = procedure, taker
        self.arity = len(code.required) if code else None

    def __call__(self, *arguments: Any) -> Any:
        return to_python(machine.call(self._procedure, *map(to_eshkol, arguments)), self._taker)

    def traced(self, *examples: Any) -> Partial:
        """Return it as a pure JAX function of arrays like `examples`, on which it is checked now.

        The function is a pytree of the tensors that it reads, so it can be an argument that has a
        gradient. Where a check in it fails later, its floats are NaN.
        """
        if current_handler() is not execute:
            raise _only_runs(self._taker)

        def as_array(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array | Number):
                message = f"{self._taker} needs a procedure that gives tensors or numbers"
                raise EshkolError("wrong-type", f"{message}, got {mention(to_eshkol(leaf))}")
            return jnp.asarray(float(leaf) if isinstance(leaf, Fraction) else leaf)

        def run(*arguments: Any) -> Any:
            with (
                places.tracing(f"given to {self._taker}", staged=True),
                modes.differentiating("unknown"),
            ):
                return failures.collect(lambda: jax.tree.map(as_array, self(*arguments)))

        closed, shapes = jax.make_jaxpr(run, return_shape=True)(*examples)

        def evaluate(captured: list[Any], *arguments: Any) -> Any:
            results = jax.core.eval_jaxpr(closed.jaxpr, captured, *jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        def function(captured: list[Any], *arguments: Any) -> Any:
            result, failure = evaluate(captured, *arguments)
            return failures.poisoned(result, failure.code == 0) if failure else result

        captured = [*map(jnp.asarray, closed.consts)]
        if shapes[1] is not None:
            failures.report(jax.jit(evaluate)(*jax.lax.stop_gradient((captured, *examples)))[1])
        return Partial(function, captured)


def _only_runs(name: str) -> places.TraceStopped:
    return places.stop(f"{name} stands in", "it runs only on JAX, and cannot be written to a file")


def to_python(value: Any, taker: str) -> Any:
    """`taker` is the procedure that gets it."""
    match value:
        case Size() | Tensor(array=Abstract()) | Scalar(array=Abstract()):
            raise _only_runs(taker)
        case Tensor() | Scalar():
            array = tagged.resolved(value.array)
            return array if array.dtype == dtypes.STRING else jnp.asarray(array)
        case data.Symbol() | Keyword():
            return Symbol(value.name)
        case MutableString():
            return value.text
        case Record():
            fields = ((name, to_python(each, taker)) for name, each in value.fields.items())
            return Fields(fields, (value.name, value.is_typed))
        case Vector() | Values():
            return tuple(to_python(each, taker) for each in value.items)
        case Procedure():
            return Callback(value, taker)
    return [to_python(each, taker) for each in value] if isinstance(value, List) else value


def to_eshkol(value: Any) -> Any:
    match value:
        case jax.Array() | np.ndarray() | tagged.Tagged():
            return Tensor(value)
        case np.generic():
            return value.item()
        case Symbol():
            return data.Symbol(str(value))
        case dict():
            fields = {name: to_eshkol(each) for name, each in value.items()}
            return Record(fields, *value.type) if isinstance(value, Fields) else Record(fields)
        case list():
            return data.make_list([*map(to_eshkol, value)])
        case tuple():
            return Vector([*map(to_eshkol, value)])
        case Callback():
            return value._procedure
    return value
