"""Parameter lists: `(a [b default] [x : Type] :option c . rest)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import XLA_MODULE, expand, expand_body, invoke
from eshkol_lang.evaluator.hoisting import hoisted
from eshkol_lang.evaluator.machine import Frame, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import MISSING, Control, Lambda, Primitive
from eshkol_lang.evaluator.scope import Local, Scope
from eshkol_lang.signatures.expanding import Header, annotated, internal, split_header, spread
from eshkol_lang.signatures.reading import is_where
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, is_name, starts_with, syntax_error

_IS_MISSING = internal("missing?", lambda value: value is MISSING)


@dataclass(frozen=True)
class Binder:
    """`name`, `[name value]`, `[name : Type]` or `[name : Type value]`.

    `:where test` may follow the type.
    """

    name: Name
    type: Form | None = None
    value: Form | None = None
    keyword: str | None = None
    where: Sequence[Form] = ()

    def annotation(self) -> Sequence[Form]:
        """A parameter whose default is `#f` may be that, whatever its type."""
        if self.type and isinstance(self.value, Atom) and self.value.value is False:
            return Group((Name(Symbol("Optional")), self.type), self.type.span), *self.where
        return (self.type, *self.where) if self.type else ()


def binder(form: Form) -> Binder:
    items = form.items if isinstance(form, Group) and not form.tail else (form,)
    match items:
        case [Name() as name] if name is form:
            return Binder(name)
        case [Name() as name, Name(text=":"), type_, where, test, *value] if (
            is_where(where) and len(value) < 2
        ):
            return Binder(name, type_, value[0] if value else None, where=(where, test))
        case [Name() as name, colon, type_, *value] if is_name(colon, ":") and len(value) < 2:
            return Binder(name, type_, value[0] if value else None)
        case [Name() as name, value]:
            return Binder(name, None, value)
        case [Group(items=[Name() as name, colon, type_]), value] if is_name(colon, ":"):
            return Binder(name, type_, value)
    raise syntax_error(form, "expected a name, [name value] or [name : Type]")


def check_distinct(names: Sequence[Name]) -> None:
    seen = set()
    for name in names:
        if name.identifier in seen:
            raise syntax_error(name, f"{name.text} is bound twice here")
        seen.add(name.identifier)


def _binders(forms: Sequence[Form]) -> list[Binder]:
    binders, remaining = [], iter(forms)
    for form in remaining:
        if isinstance(form, Atom) and isinstance(form.value, Keyword):
            binders.append(replace(binder(next(remaining, form)), keyword=form.value.name))
            continue
        if is_name(form, ":") and binders and (type_ := next(remaining, None)):  # (x : real)
            binders[-1] = replace(binders[-1], type=type_)
            continue
        binders.append(binder(form))
        if binders[-1].value is None and any(b.value and not b.keyword for b in binders):
            raise syntax_error(form, "a required parameter cannot follow an optional one")
    return sorted(binders, key=lambda b: b.keyword is not None)


def expand_function(
    name: str,
    signature: Form,
    body: Sequence[Form],
    outer: Scope,
    whole: Form,
    declared: Form | None = None,
) -> nodes.Function:
    """`declared` is the type that a `(: name type)` gave it."""
    fixed, rest = (
        (signature.items, signature.tail) if isinstance(signature, Group) else ((), signature)
    )
    if rest is not None and not isinstance(rest, Name):
        raise syntax_error(rest, "expected a name or a list of parameters")
    binders = _binders(fixed)
    names = [b.name for b in binders] + ([rest] if rest else [])
    check_distinct(names)
    code = Lambda(
        name,
        required=[b.name.text for b in binders if not b.value and not b.keyword],
        optional=[b.name.text for b in binders if b.value and not b.keyword],
        keywords=[b.keyword for b in binders if b.keyword],
        keyword_names=[b.name.text for b in binders if b.keyword],
        has_rest=rest is not None,
        span=whole.span,
    )
    scope = Scope(outer)
    parameters = [scope.local(each.identifier) for each in names]
    defaults = [
        _default(name, b, given, scope)
        for b, given in zip(binders, parameters, strict=False)
        if b.value or b.keyword
    ]
    header, forms = split_header(body)
    if XLA_MODULE in scope.module.required and rest is None and len(code.required) == len(binders):
        _require_fit(declared, name, len(binders))
    typed, header = _annotations(binders, header, declared, forms)

    def inner() -> Node:
        return expand_body(hoisted(forms), scope, whole)

    expanded = (
        annotated(code, typed, header, scope, inner) if typed or header != Header() else inner()
    )
    return nodes.Function(code, parameters, nodes.Let(defaults, expanded) if defaults else expanded)


def _require_fit(declared: Form | None, name: str, count: int) -> None:
    if declared and starts_with(declared, "->") and not spread(declared, count):
        raise syntax_error(declared, f"{name} has {counted(count, 'parameter')}, unlike its type")


def _annotations(
    binders: Sequence[Binder], header: Header, declared: Form | None, body: Sequence[Form]
) -> tuple[dict[Name, Sequence[Form]], Header]:
    """After a row, a type like `(-> …)` is the function's own, unless it returns a `lambda`."""
    typed: dict[Name, Sequence[Form]] = {b.name: b.annotation() for b in binders if b.type}
    may_be_whole = header.row and not typed and body and not starts_with(body[-1], "lambda")
    if may_be_whole and (whole := spread(header.result, len(binders))):
        header = replace(header, result=None)
    elif not (whole := spread(declared, len(binders))):
        return typed, header
    given = {b.name: (type_,) for b, type_ in zip(binders, whole[0], strict=True)}
    result, row = header.result or whole[1].result, header.row or whole[1].row
    return {**given, **typed}, replace(header, result=result, row=row)


def ascribed(name: Name, type_: Sequence[Form], value: Node | None, scope: Scope) -> Node:
    """Return `value`, held to a type. Only `check` can do without a value."""
    parameter = Group((name, Name(Symbol(":")), *type_))
    function = expand_function("", Group((parameter,)), [name], scope, name)
    if value is not None:
        return nodes.Apply(function, [value], name.span)

    def declared(k: Frame, procedure: Any) -> Step:
        if not (inspector := places.inspector.get()):
            hint = "give it one after the type; only eshkol-port check does without"
            raise EshkolError("undefined", f"{name.text} has a type but no value", hint=hint)
        return inspector.declared(procedure, k)

    return invoke(Control("define", declared), [function], name.span)


def _default(function: str, parameter: Binder, given: Local, scope: Scope) -> tuple[Local, Node]:
    def refuse() -> None:
        raise EshkolError("arity", f"{function} needs a value for :{parameter.keyword}")

    del scope.names[parameter.name.identifier]
    value = expand(parameter.value, scope) if parameter.value else invoke(Primitive("", refuse), [])
    choice = nodes.If(invoke(_IS_MISSING, [nodes.Read(given)]), value, nodes.Read(given))
    return scope.local(parameter.name.identifier), choice
