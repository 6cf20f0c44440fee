"""Custom rules of differentiation: `xla/defvjp` and `xla/defjvp`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import UnexpectedTracerError

from eshkol_lang import places
from eshkol_lang.data import List, Scalar, Tensor, Values, make_list
from eshkol_lang.effects import stack
from eshkol_lang.effects.tensor_ops import BoundOp
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import Definer, definer, expand, invoke, malformed, parts
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Closure, Library, Transformed
from eshkol_lang.evaluator.scope import Cell, Local, Scope
from eshkol_lang.syntax.forms import Group, Name
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import failures, tagged
from eshkol_lang.tensors.abstract import concrete, is_constant
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes, trees
from eshkol_lang.transforms.lifting import array_of, is_real, like
from eshkol_lang.transforms.points import fitted, is_numeric, misfit

library = Library()


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Scalar) and not is_constant(leaf.array) and is_real(leaf)


@contextmanager
def _sealed(arguments: Any) -> Iterator[None]:
    """JAX may trace a rule at any time. Only on known values is it run just once."""
    arrays = [leaf.array for leaf in trees.leaves(arguments, _is_traced)]
    is_known = all(concrete(array) is not None for array in arrays)
    purpose = None if is_known else "part of a custom rule"
    with places.tracing(purpose, staged=not is_known, journal={} if is_known else None) as trace:
        trace.pinned.update(trees.leaves(arguments, lambda leaf: isinstance(leaf, Tensor)))
        yield
        trace.pinned.clear()


def _span_of(rule: Procedure) -> Span | None:
    return rule.code.span if isinstance(rule, Closure) else site.span


def _copied(arguments: Sequence[Any]) -> Any:
    """A rule runs later, when the caller may have changed its tensors."""
    return trees.tree_map(
        lambda x: Tensor(x.array) if isinstance(x, Tensor) else x, make_list(arguments)
    )


class _Call:
    """One call of a procedure that has a rule, as functions of its traced arrays.

    Whenever JAX runs them, they have the `handlers` of the call.
    """

    def __init__(self, procedure: Procedure, rule: Procedure, arguments: Sequence[Any]) -> None:
        self.procedure, self.rule, self.name = procedure, rule, f"the rule of {procedure.name}"
        self.arguments = _copied(arguments)
        self.variables = trees.leaves(self.arguments, _is_traced)
        self.result: Any = None
        self.handlers = stack.top.get()
        self.known: tuple[list[Any], Any] | None = None

    def _is_variable(self, leaf: Any) -> bool:
        return any(leaf is variable for variable in self.variables)

    def _given(self, arrays: Sequence[Any]) -> Any:
        return trees.refill(self.arguments, self._is_variable, map(like, self.variables, arrays))

    def value(self, *arrays: Any) -> tuple[list[Any], Any]:
        if self.known:
            return self.known
        with stack.using(self.handlers), _sealed(given := self._given(arrays)):
            self.result, failure = failures.collect(lambda: machine.call(self.procedure, *given))
        leaves = trees.leaves(self.result, is_numeric)
        if not all(map(is_real, leaves)):
            raise EshkolError("not-differentiable", f"{self.name} needs a result of floats")
        return [jnp.asarray(array_of(leaf)) for leaf in leaves], failure

    def returned(self, arrays: Sequence[Any]) -> Any:
        leaves = trees.leaves(self.result, is_numeric)
        return trees.refill(self.result, is_numeric, map(like, leaves, arrays))

    def _apply_rule(
        self, arguments: Sequence[Any], read: Callable[[Any], list[Any]], models: Sequence[Any]
    ) -> list[Any]:
        with stack.using(self.handlers), _sealed(make_list(arguments)):
            result, failure = failures.collect(lambda: machine.call(self.rule, *arguments))
        try:
            pairs = zip(read(result), models, strict=True)
            arrays = [jnp.asarray(fitted(self.name, part, model)) for part, model in pairs]
        except EshkolError as error:
            error.span = error.span or _span_of(self.rule)
            raise
        # A rule has no result in which to return a failure.
        poison = None if failure is None else jnp.where(failure.code == 0, 1, jnp.nan)
        return arrays if poison is None else [x * poison.astype(x.dtype) for x in arrays]

    def _misfit(self, expected: Any, found: Any) -> EshkolError:
        return misfit(self.name, mention(expected), found)

    def pull(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        def read(result: Any) -> list[Any]:
            several = result.items if isinstance(result, Values) else result
            slopes = list(several) if isinstance(several, List | tuple) else [result]
            if len(slopes) != len(list(self.arguments)):
                message = f"{self.name} must give a gradient or #f for each argument"
                raise EshkolError("arity", f"{message}, got {mention(result)}")
            return trees.matched(self.arguments, self._is_variable, make_list(slopes), self._misfit)

        return self._apply_rule([*self._given(arrays), self.returned(cotangents)], read, arrays)

    def push(
        self, arrays: Sequence[Any], tangents: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Any]:
        moving = dict(zip(map(id, self.variables), tangents, strict=True))

        def tangent(leaf: Any) -> Any:
            if id(leaf) in moving or not is_real(leaf):
                return id(leaf) in moving and like(leaf, moving[id(leaf)])
            return like(leaf, jnp.zeros_like(array_of(leaf)))

        leaves = trees.leaves(self.arguments, is_numeric)
        return self._apply_rule(
            [*self._given(arrays), *trees.refill(self.arguments, is_numeric, map(tangent, leaves))],
            lambda result: trees.matched(self.result, is_numeric, result, self._misfit),
            outputs,
        )

    def push_by_transposing(
        self, arrays: Sequence[Any], tangents: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Any]:
        """A pullback that is linear in its gradient is the transpose of the pushforward."""
        try:
            return jax.linear_transpose(lambda g: self.pull(arrays, g), outputs)(list(tangents))[0]
        except (NotImplementedError, AssertionError, ValueError):
            message = f"{self.name} is not linear in its gradient, so it has no forward form"
            raise EshkolError("not-differentiable", message, hint="use gradient or vjp") from None


def _with_pullback(call: _Call) -> Any:
    function = jax.custom_vjp(lambda *arrays: call.value(*arrays))
    function.defvjp(
        lambda *arrays: (function(*arrays), arrays),
        lambda arrays, cotangents: tuple(call.pull(arrays, cotangents[0])),
    )
    return function


def _with_pushforward(call: _Call, push: Callable[..., list[Any]]) -> Any:
    function = jax.custom_jvp(lambda *arrays: call.value(*arrays))

    @function.defjvp
    def _(arrays: Any, tangents: Any) -> Any:
        outputs, failure = function(*arrays)
        still = jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), failure)
        return (outputs, failure), (push(arrays, tangents, outputs), still)

    return function


@contextmanager
def _refusing_closures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        leaked = isinstance(error, UnexpectedTracerError) or getattr(error, "code", "") == "leaked"
        if not leaked and not type(error).__name__.startswith("Custom"):  # JAX exports neither.
            raise
        message = f"{name} covers its arguments, but the procedure uses another variable"
        raise EshkolError("not-differentiable", message, hint="make that an argument") from None


@dataclass(frozen=True)
class Use:
    """A call of a procedure that has a rule. `span` is the rule's, if that is in a source."""

    procedure: Procedure
    with_rule: Procedure
    arguments: Any
    span: Span | None


_uses: ContextVar[list[Use] | None] = ContextVar("uses", default=None)


@contextmanager
def noting() -> Iterator[list[Use]]:
    uses: list[Use] = []
    token = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(token)


def call_with_rule(
    k: Frame, procedure: Procedure, arguments: Sequence[Any], rule: Procedure, pulls: bool
) -> Step:
    if (uses := _uses.get()) is not None:
        whole = Transformed(call_with_rule, procedure, rule, pulls)
        uses.append(Use(procedure, whole, _copied(arguments), _span_of(rule)))
    if current_handler() is not execute and modes.current() and not places.is_checking():
        message = f"a gradient through the custom rule of {procedure.name} cannot be exported"
        raise EshkolError(
            "unsupported", message, hint="export a function that calls the rule itself"
        )
    if current_handler() is not execute or not trees.leaves(make_list(arguments), _is_traced):
        return procedure.enter(arguments, k)
    call = _Call(procedure, rule, arguments)
    if pulls and "forward" not in modes.current():
        function = _with_pullback(call)
    else:
        function = _with_pushforward(call, call.push_by_transposing if pulls else call.push)

    def run(arrays: list[Any]) -> list[Any]:
        with _refusing_closures(call.name), tagged.owned_by():
            outputs, failure = function(*map(jnp.asarray, arrays))
        failures.report(failure)
        if is_taped and not call.known:  # A tape runs it again, but must not repeat its effects.
            call.known = jax.lax.stop_gradient(outputs), None
        return outputs

    is_taped, arrays = bool(tagged.owners()), [variable.array for variable in call.variables]
    outputs = BoundOp(procedure.name, run, len(arrays)).on(arrays)
    return machine.give(call.returned(outputs), k)


@library.define("custom-vjp")
def _custom_vjp(f: Procedure, rule: Procedure) -> Procedure:
    """`f`, differentiated by `(rule argument … g)`, a list of each one's gradient or `#f`."""
    return Transformed(call_with_rule, f, rule, True)


@library.define("custom-jvp")
def _custom_jvp(f: Procedure, rule: Procedure) -> Procedure:
    """`f`, differentiated by `(rule argument … tangent …)`: the tangent of its result."""
    return Transformed(call_with_rule, f, rule, False)


def _defining(keyword: str, attach: str) -> Definer:
    usage = f"({keyword} name rule)"

    def declare(form: Group, scope: Scope) -> Callable[[], Node]:
        name, rule = parts(form, usage, 2)
        if not isinstance(name, Name):
            raise malformed(form, usage)
        variable = scope.lookup(name.identifier)
        if isinstance(variable, Local):
            variable.assigned = True
        elif variable is None or isinstance(variable, Cell):
            variable = scope.module.declare(name.text)
        else:
            raise malformed(form, usage)
        return lambda: nodes.Write(
            variable,
            invoke(
                library[attach], [nodes.Read(variable, name.span), expand(rule, scope)], form.span
            ),
            form.span,
        )

    declare.__doc__ = f"`{usage}` makes the procedure `name` a `{attach}` of itself."
    return definer(declare)


library["xla/defvjp"] = _defining("xla/defvjp", "custom-vjp")
library["xla/defjvp"] = _defining("xla/defjvp", "custom-jvp")
