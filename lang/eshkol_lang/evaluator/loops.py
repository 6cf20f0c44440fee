"""The named `let`, on which the other loops are built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import expand, invoke
from eshkol_lang.evaluator.lambdas import expand_function
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive, wrong_count
from eshkol_lang.evaluator.scope import Local, Scope, Special
from eshkol_lang.library.arithmetic import library as arithmetic
from eshkol_lang.syntax.forms import Alias, Atom, Form, Group, Name, syntax_error


def named_let(
    name: Name,
    bindings: Sequence[tuple[Name, Form]],
    body: Sequence[Form],
    outer: Scope,
    form: Group,
) -> Node:
    scope = Scope(outer)
    variable = scope.local(name.identifier)
    parameters = tuple(parameter for parameter, _ in bindings)
    starts = [expand(value, outer) for _, value in bindings]
    match body:
        case [Atom(value=Keyword(name="max-steps")), limit, *rest]:
            function = _bounded(name, variable, parameters, rest, scope, form)
            starts += [nodes.Constant(0), expand(limit, outer)]
        case _:
            function = expand_function(name.text, Group(parameters), body, scope, form)
    made = nodes.Begin([nodes.Write(variable, function, defines=True), nodes.Read(variable)])
    return nodes.Apply(nodes.Block([variable], made), starts, form.span)


def _bounded(
    name: Name,
    variable: Local,
    parameters: Sequence[Name],
    body: Sequence[Form],
    scope: Scope,
    form: Group,
) -> nodes.Function:
    """Give the loop two hidden parameters: the steps taken, and their limit."""
    taken, limit = (Name(Alias(Symbol(text), object())) for text in ("taken", "limit"))

    def again(call: Group, inner: Scope) -> Node:
        if len(call.items) - 1 != len(parameters):
            error = wrong_count(name.text, len(parameters), len(parameters), len(call.items) - 1)
            raise syntax_error(call, error.message)
        counted = invoke(arithmetic["+"], [expand(taken, inner), nodes.Constant(1)])
        arguments = [
            *(expand(item, inner) for item in call.items[1:]),
            counted,
            expand(limit, inner),
        ]
        return nodes.Apply(nodes.Read(variable), arguments, call.span)

    scope.bind(name.identifier, Special(again))
    function = expand_function(name.text, Group((*parameters, taken, limit)), body, scope, form)
    counts = [nodes.Read(parameter) for parameter in function.parameters[-2:]]
    overrun = invoke(_OVERRUN, counts[1:], form.span)
    checked = nodes.If(
        invoke(arithmetic[">"], counts, form.span), overrun, function.body, form.span
    )
    return nodes.Function(function.code, function.parameters, checked)


def _overrun(limit: Any) -> None:
    raise EshkolError(
        "loop", f"this loop has not ended after {limit} steps", hint="raise :max-steps"
    )


_OVERRUN = Primitive(":max-steps", _overrun)
