"""The special forms that bind, branch, assign and quote."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eshkol_lang.data import NIL, BracketPair, List, Pair, Vector, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import (
    BEGIN,
    define_variable,
    definer,
    expand,
    expand_body,
    invoke,
    malformed,
    parts,
)
from eshkol_lang.evaluator.hoisting import hoisted
from eshkol_lang.evaluator.lambdas import Binder, ascribed, binder, check_distinct, expand_function
from eshkol_lang.evaluator.loops import named_let
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Cell, Local, Scope, Special
from eshkol_lang.syntax.forms import (
    Atom,
    Form,
    Group,
    Name,
    is_name,
    starts_with,
    syntax_error,
    to_datum,
)
from eshkol_lang.syntax.writer import mention


def _quote(form: Group, scope: Scope) -> Node:
    """`(quote datum)`, or `'datum`, is the datum itself."""
    return nodes.Constant(to_datum(parts(form, "(quote datum)", 1)[0]))


def _if(form: Group, scope: Scope) -> Node:
    """`(if test then else)`. Only `#f`, and a boolean tensor that holds it, choose `else`."""
    test, then, *otherwise = (expand(p, scope) for p in parts(form, "(if test then else)", 2, 3))
    return nodes.If(test, then, otherwise[0] if otherwise else nodes.Constant(None), form.span)


def _lambda(form: Group, scope: Scope) -> Node:
    """`(lambda (a [b default] [x : Type] :option c . rest) body …)` is a procedure."""
    signature, *body = parts(form, "(lambda (parameter …) body …)", 2, math.inf)
    return expand_function("lambda", signature, body, scope, form)


_ELEMENT = Primitive("element", operator.getitem)


def _named(name: Name, value: Form, scope: Scope) -> Node:
    node = expand(value, scope)
    if isinstance(node, nodes.Function) and node.code.name == "lambda":
        node.code.name = name.text
    return node


def _define(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define name value)`, or `(define (name parameter …) body …)`, binds a name."""
    usage = "(define name value) or (define (name parameter …) body …)"
    target, *rest = parts(form, usage, 2, math.inf)
    if isinstance(target, Group) and target.items and isinstance(name := target.items[0], Name):
        variable = define_variable(name, scope)
        signature = Group(target.items[1:], target.span, tail=target.tail)

        def function() -> Node:
            declared = scope.declared.pop(name.text, None)
            return expand_function(name.text, signature, rest, scope, form, declared)

        return lambda: nodes.Write(variable, function(), form.span, True)
    is_typed = is_name(rest[0], ":") and len(rest) > 1
    if not isinstance(target, Name) or len(rest) > (5 if is_typed else 1):
        raise malformed(form, usage)
    given = binder(Group((target, *rest), form.span))
    variable = define_variable(target, scope)

    def value() -> Node:
        declared = scope.declared.pop(target.text, None)
        return _value(replace(given, type=given.type or declared), scope)

    return lambda: nodes.Write(variable, value(), form.span, True)


def _value(given: Binder, scope: Scope) -> Node:
    node = _named(given.name, given.value, scope) if given.value else None
    if node and not given.type:
        return node
    return ascribed(given.name, given.annotation(), node, scope)


def _set(form: Group, scope: Scope) -> Node:
    """`(set! name value)` changes a variable."""
    name, value = parts(form, "(set! name value)", 2)
    if not isinstance(name, Name):
        raise malformed(form, "(set! name value)")
    variable = scope.lookup(name.identifier)
    if variable is None and "." in name.text:
        raise syntax_error(name, "a record cannot be changed", "make a new one with record-with")
    variable = variable or scope.home(name.identifier).placeholder(name.text)
    if isinstance(variable, Local):
        variable.assigned = True
    elif not isinstance(variable, Cell) or variable.fixed:
        raise syntax_error(name, f"{name.text} is built in", "to replace it, use define")
    return nodes.Write(variable, expand(value, scope), form.span)


def _bindings(form: Form) -> list[tuple[Name, Form]]:
    if not isinstance(form, Group) or form.tail:
        raise syntax_error(form, "expected a list of bindings, as in ([name value] …)")
    binders: list[Binder] = [binder(item) for item in form.items]
    for item, each in zip(form.items, binders, strict=True):
        if each.value is None:
            raise syntax_error(item, "a binding needs a value", "write [name value]")
    return [(each.name, _typed(each)) for each in binders]


def _typed(given: Binder) -> Form:
    """Return the binding's value, within a form that holds it to its type if it has one."""
    if given.value and not given.type:
        return given.value
    return Group((Atom(Special(lambda _, scope: _value(given, scope))),), given.name.span)


def _let(form: Group, outer: Scope) -> Node:
    """`(let ([name value] …) body …)` binds in parallel. `[[name …] list]` takes a list apart.

    `(let loop ([name value] …) body …)` is a loop, which `:max-steps n` before its body bounds.
    """
    first, *body = parts(form, "(let ([name value] …) body …)", 2, math.inf)
    if isinstance(first, Name):
        return named_let(first, _bindings(body[0]), hoisted(body[1:]), outer, form)
    bindings, scope = _list_bindings(first), Scope(outer)
    check_distinct([name for names, _ in bindings for name in _names(names)])
    bound = [pair for names, value in bindings for pair in _bind(names, value, outer, scope)]
    return nodes.Let(bound, expand_body(hoisted(body), scope, form))


def _let_star(form: Group, outer: Scope) -> Node:
    """`(let* ([name value] …) body …)` binds in order. `[[name …] list]` takes a list apart."""
    first, *body = parts(form, "(let* ([name value] …) body …)", 2, math.inf)
    scope = Scope(outer)
    bound = [
        pair for names, value in _list_bindings(first) for pair in _bind(names, value, scope, scope)
    ]
    return nodes.Let(bound, expand_body(hoisted(body), scope, form))


def _list_bindings(form: Form) -> list[tuple[Name | Group, Form]]:
    """Return the bindings, of which some may have a list of names in place of one."""
    if not isinstance(form, Group) or form.tail:
        return [*_bindings(form)]
    found: list[tuple[Name | Group, Form]] = []
    for item in form.items:
        match item:
            case Group(items=[Group(opener="[", tail=None) as names, value]) if all(
                isinstance(each, Name) and each.text != ":" for each in names.items
            ):
                check_distinct(_names(names))
                found.append((names, value))
            case _:
                found += _bindings(Group((item,)))
    return found


def _names(target: Name | Group) -> list[Name]:
    """`_` in a list of names binds nothing."""
    if isinstance(target, Name):
        return [target]
    return [each for each in target.items if isinstance(each, Name) and each.text != "_"]


def _bind(
    target: Name | Group, value: Form, outer: Scope, scope: Scope
) -> list[tuple[Local, Node]]:
    if isinstance(target, Name):
        node = _named(target, value, outer)
        return [(scope.local(target.identifier), node)]

    def elements(items: Any) -> tuple[Any, ...]:
        if not isinstance(items, List) or len(found := tuple(items)) != len(target.items):
            message = f"these names need a list of {len(target.items)}, got {mention(items)}"
            raise EshkolError("wrong-type", message, span=target.span)
        return found

    whole = Local("list")
    checked = invoke(Primitive("let", elements), [expand(value, outer)], target.span)
    return [(whole, checked)] + [
        (scope.local(name.identifier), invoke(_ELEMENT, [nodes.Read(whole), nodes.Constant(at)]))
        for at, name in enumerate(target.items)
        if isinstance(name, Name) and name.text != "_"
    ]


def _letrec(form: Group, outer: Scope) -> Node:
    """`(letrec ([name value] …) body …)` binds names that the values can see."""
    first, *body = parts(form, "(letrec ([name value] …) body …)", 2, math.inf)
    bindings, scope = _bindings(first), Scope(outer)
    check_distinct([name for name, _ in bindings])
    variables = [define_variable(name, scope) for name, _ in bindings]
    steps = [
        nodes.Write(variable, _named(name, value, scope), defines=True)
        for variable, (name, value) in zip(variables, bindings, strict=True)
    ]
    locals_ = [variable for variable in variables if isinstance(variable, Local)]
    return nodes.Block(locals_, nodes.Begin([*steps, expand_body(hoisted(body), scope, form)]))


def _quasiquote(form: Group, scope: Scope) -> Node:
    """`(quasiquote datum)` is the datum, with the values of its `,x` and `,@items` put in."""
    return _template(*parts(form, "`datum", 1), scope=scope, depth=1)


_NESTING = {"quasiquote": 1, "unquote": -1, "unquote-splicing": -1}


def _template(form: Form, *, scope: Scope, depth: int) -> Node:
    if not isinstance(form, Group):
        return nodes.Constant(to_datum(form))
    items, tail = form.items, form.tail
    if len(items) == 2 and isinstance(items[0], Name) and items[0].text in _NESTING:
        depth += _NESTING[items[0].text]
        if depth == 0:
            return expand(items[1], scope)
    elif len(items) > 2 and is_name(items[-2], "unquote"):  # `(a . ,b)
        items, tail = items[:-2], Group(items[-2:], form.span)
    spliced = [depth == 1 and starts_with(item, "unquote-splicing") for item in items]

    def build(end: Any, *values: Any) -> Any:
        elements = []
        for value, splice in zip(values, spliced, strict=True):
            if splice and not isinstance(value, List):
                raise EshkolError("wrong-type", f",@ needs a list, got {mention(value)}")
            elements += list(value) if splice else [value]
        if form.opener == "#(":
            return Vector(elements)
        made = make_list(elements, end)
        is_bracketed = form.opener == "[" and isinstance(made, Pair)
        return BracketPair(made.car, made.cdr) if is_bracketed else made

    end = _template(tail, scope=scope, depth=depth) if tail else nodes.Constant(NIL)
    values = [_template(item, scope=scope, depth=depth) for item in items]
    return invoke(Primitive("quasiquote", build), [end, *values], form.span)


FORMS = {
    "begin": BEGIN,
    "define": definer(_define),
    "if": Special(_if),
    "lambda": Special(_lambda),
    "let": Special(_let),
    "let*": Special(_let_star),
    "letrec": Special(_letrec),
    "letrec*": Special(_letrec),
    "quasiquote": Special(_quasiquote),
    "quote": Special(_quote),
    "set!": Special(_set),
}
