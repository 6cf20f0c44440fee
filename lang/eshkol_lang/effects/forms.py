"""Effects and handlers: the forms that define and use them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.effects.definitions import Effect, Handler, Operation
from eshkol_lang.effects.performing import Clause, Resumes, install
from eshkol_lang.errors import EshkolError, Span, counted, listing
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import (
    define_variable,
    definer,
    expand,
    invoke,
    malformed,
    parts,
    sequence,
)
from eshkol_lang.evaluator.lambdas import binder, expand_function
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Control, Primitive, Transformed
from eshkol_lang.evaluator.scope import Scope, Special
from eshkol_lang.syntax.forms import Alias, Atom, Form, Group, Name, syntax_error
from eshkol_lang.syntax.writer import mention

_EFFECT = "(define-effect Name (operation parameter …) …)"
_CLAUSES = "[(operation parameter …) resume body …], [(return value) body …] or [Effect -> handler]"


def _define_effect(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-effect Name (operation parameter …) …)` defines an effect and its operations.

    `[(operation parameter …) body …]` gives one a body for when nothing handles it. An effect that
    lists no operation is itself one, which takes any arguments.
    """
    name, *listed = parts(form, _EFFECT, 1, math.inf)
    if not isinstance(name, Name):
        raise malformed(form, _EFFECT)
    signatures = [*map(_signature, listed)]
    variables = [define_variable(each, scope) for each, _, _ in signatures]
    effect = define_variable(name, scope)

    def operation(own: Name, parameters: Group, body: Sequence[Form]) -> Node:
        names = [binder(each).name.text for each in parameters.items]
        make = Primitive(
            "operation", lambda *default: Operation(own.text, name.text, names, *default)
        )
        default = [expand_function(own.text, parameters, body, scope, form)] if body else []
        return invoke(make, default)

    def made(*operations: Any) -> Effect:
        return Effect(name.text, operations or [Operation(name.text, name.text)])

    def expanded() -> Node:
        values = [operation(*each) for each in signatures]
        values.append(invoke(Primitive("effect", made), [*map(nodes.Read, variables)]))
        pairs = zip([*variables, effect], values, strict=True)
        return sequence([nodes.Write(each, value, form.span, True) for each, value in pairs])

    return expanded


def _signature(form: Form) -> tuple[Name, Group, Sequence[Form]]:
    match form:
        case Group(items=[Group(items=[Name() as name, *parameters], tail=None), *body]) if body:
            return name, Group(tuple(parameters)), body
        case Group(items=[Name() as name, *parameters], tail=None):
            return name, Group(tuple(parameters)), ()
    raise malformed(form, "(operation parameter …), or [(operation parameter …) body …]")


def _operation(value: Any, span: Span | None = None) -> Operation:
    if isinstance(value, Effect) and len(value.operations) == 1:
        return value.operations[0]
    if isinstance(value, Operation):
        return value
    names = listing(each.name for each in value.operations) if isinstance(value, Effect) else None
    hint = f"name one of its operations: {names}" if names else f"define one with {_EFFECT}"
    raise EshkolError("wrong-type", f"{mention(value)} is no operation", hint=hint, span=span)


_PERFORM = Control("perform", lambda k, which, *given: _operation(which).enter(given, k))


def _perform(form: Group, scope: Scope) -> Node:
    """`(perform operation argument …)` gives what the nearest handler of `operation` resumes with.

    `(perform (operation argument …))` and a plain call of the operation do the same.
    """
    call = parts(form, "(perform operation argument …)", 1, math.inf)
    if len(call) == 1 and isinstance(call[0], Group) and call[0].items:
        call = call[0].items
    return invoke(_PERFORM, [expand(each, scope) for each in call], form.span)


def _hidden(text: str) -> Name:
    return Name(Alias(Symbol(text), object()))


def _how_it_resumes(function: nodes.Function) -> Resumes:
    resume = function.parameters[0]
    uses = sum(nodes.reads(node, resume) for node in nodes.inside(function.body))
    tail_calls = sum(nodes.is_call_of(node, resume) for node in nodes.tails(function.body))
    if not uses:
        return Resumes.NEVER
    return Resumes.FREELY if uses > tail_calls or resume.assigned else Resumes.IN_TAIL_POSITION


def _answer(k: Frame, procedure: Procedure, given: Sequence[Any]) -> Step:
    resume, _, *arguments = given
    return procedure.enter(arguments, machine.push(k, lambda x, f: resume.enter([x], f[PARENT])))


class _Builder:
    """It expands a handler's clauses, and later makes the handler of what they evaluate to."""

    def __init__(self, name: str, forms: Sequence[Form], scope: Scope) -> None:
        self.name, self.scope, self.state = name, scope, _hidden("state")
        self.operands: list[Node] = []
        self.steps: list[Callable[[dict[str, Any], Iterator[Any]], None]] = []
        match forms:
            case [Atom(value=Keyword(name="state")), Group(items=[Name() as state, start]), *rest]:
                self._setting("start", Group(()), [start], start)
                self.state, forms = state, rest
            case [Atom(value=Keyword(name="state")) as keyword, *_]:
                raise malformed(keyword, ":state [name value]")
        for form in forms:
            self._clause(form)

    def _clause(self, form: Form) -> None:
        match form:
            case Group(items=[effect, Name(text="->"), target]):
                self._passing(effect, target, form.span)
            case Group(items=[Group(items=[Name(text="return"), value]), *body]):
                self._setting("finish", Group((self.state, value)), body, form)
            case Group(items=[Group(items=[which, *given]) as head, Name() as resume, _, *_]):
                parameters = Group((resume, self.state, *given), tail=head.tail)
                self._operation(which, self._function(parameters, form.items[2:], form), form.span)
            case _:
                raise syntax_error(form, "this clause is malformed", f"write {_CLAUSES}")

    def _function(self, parameters: Group, body: Sequence[Form], whole: Form) -> nodes.Function:
        return expand_function(self.name, parameters, body, self.scope, whole)

    def _setting(self, field: str, parameters: Group, body: Sequence[Form], whole: Form) -> None:
        self.operands.append(self._function(parameters, body, whole))
        self.steps.append(lambda fields, values: fields.update({field: next(values)}))

    def _operation(self, which: Form, function: nodes.Function, span: Span | None) -> None:
        code, resumes = function.code, _how_it_resumes(function)
        least = len(code.required) - 2

        def add(fields: dict[str, Any], values: Iterator[Any]) -> None:
            operation = _operation(next(values), which.span)
            if not operation.takes(
                least, math.inf if code.has_rest else least + len(code.optional)
            ):
                count = counted(len(operation.parameters or ()), "argument")
                message = f"{operation.name} has {count}, but this clause takes {least}"
                raise EshkolError("arity", message, span=span)
            self._add(fields, operation, Clause(next(values), resumes), span)

        self.operands += [expand(which, self.scope), function]
        self.steps.append(add)

    def _passing(self, which: Form, target: Form, span: Span | None) -> None:
        def add(fields: dict[str, Any], values: Iterator[Any]) -> None:
            effect, to = next(values), next(values)
            if isinstance(to, Procedure):
                clause = Clause(Transformed(_answer, to), Resumes.IN_TAIL_POSITION)
                self._add(fields, _operation(effect, which.span), clause, span)
            elif (
                isinstance(to, Handler)
                and isinstance(effect, Effect)
                and effect.name in to.effects()
            ):
                fields["parts"].append(to)
            else:
                message = f"{mention(to)} does not handle {mention(effect)}"
                raise EshkolError("wrong-type", message, span=span)

        self.operands += [expand(which, self.scope), expand(target, self.scope)]
        self.steps.append(add)

    def _add(self, fields: dict[str, Any], key: Operation, new: Clause, span: Span | None) -> None:
        if fields["clauses"].setdefault(key, new) is not new:
            raise EshkolError("syntax", f"{self.name} has two clauses for {key.name}", span=span)

    def node(self, span: Span | None) -> Node:
        def make(*operands: Any) -> Handler:
            fields: dict[str, Any] = {"clauses": {}, "parts": []}
            values = iter(operands)
            for step in self.steps:
                step(fields, values)
            return Handler(self.name, **fields)

        return invoke(Primitive("handler", make), self.operands, span)


def _handler(form: Group, scope: Scope) -> Node:
    """`(handler clause …)` is a handler without a name. Its clauses are `define-handler`'s."""
    return _Builder("lambda", form.items[1:], scope).node(form.span)


def _define_handler(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-handler name clause …)` defines a handler, and `(name parameter …)` a maker of one.

    A clause is `[(operation parameter …) resume body …]`, `[(return value) body …]` or
    `[Effect -> handler]`. After `:state [name value]`, `resume` may take the next state too.
    """
    usage = "(define-handler name clause …)"
    header, *clauses = parts(form, usage, 1, math.inf)
    name = header.items[0] if isinstance(header, Group) and header.items else header
    if not isinstance(name, Name):
        raise malformed(form, usage)
    variable = define_variable(name, scope)

    def expanded() -> Node:
        if not isinstance(header, Group):
            return _Builder(name.text, clauses, scope).node(form.span)
        made = Special(lambda _, inner: _Builder(name.text, clauses, inner).node(form.span))
        parameters = Group(header.items[1:], header.span, tail=header.tail)
        return expand_function(name.text, parameters, [Group((Atom(made),))], scope, form)

    return lambda: nodes.Write(variable, expanded(), form.span, True)


def _install(k: Frame, handler: Any, body: Procedure) -> Step:
    if not isinstance(handler, Handler):
        hint = f"call it: ({handler.name} …)" if isinstance(handler, Procedure) else None
        message = f"with-handler needs a handler, got {mention(handler)}"
        raise EshkolError("wrong-type", message, hint=hint)
    return install(handler, body, k)


INSTALL = Control("with-handler", _install)


def _with_handler(form: Group, scope: Scope) -> Node:
    """`(with-handler handler body …)` runs its body, whose operations go to `handler` first."""
    handler, *body = parts(form, "(with-handler handler body …)", 2, math.inf)
    thunk = expand_function("with-handler", Group(()), body, scope, form)
    return invoke(INSTALL, [expand(handler, scope), thunk], form.span)


def handling_form(name: str, make: Callable[..., Handler], *required: str) -> Special:
    """Return the form `(name required … :option value … body …)`, with the docstring of `make`.

    Its body runs under the handler that `make` gives for the rest.
    """
    maker, usage = Primitive(name, make), f"({' '.join((name, *required))} :option value … body …)"

    def expanded(form: Group, scope: Scope) -> Node:
        items, count = parts(form, usage, len(required) + 1, math.inf), len(required)
        while count < len(items) and isinstance(getattr(items[count], "value", None), Keyword):
            count += 2
        if count >= len(items):
            raise malformed(form, usage)
        handler = invoke(maker, [expand(each, scope) for each in items[:count]], form.span)
        thunk = expand_function(name, Group(()), items[count:], scope, form)
        return invoke(INSTALL, [handler, thunk], form.span)

    expanded.__doc__ = make.__doc__
    return Special(expanded)


FORMS = {
    "define-effect": definer(_define_effect),
    "define-handler": definer(_define_handler),
    "handler": Special(_handler),
    "perform": Special(_perform, value=_PERFORM),
    "with-handler": Special(_with_handler),
}
