"""`define-type`: names for types, and constructors for records and unions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from eshkol_lang.data import Record, Symbol
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import (
    Definer,
    define_variable,
    definer,
    malformed,
    parts,
    sequence,
)
from eshkol_lang.evaluator.lambdas import Binder, binder, expand_function
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.signatures.expanding import internal
from eshkol_lang.signatures.reading import Definition, is_where
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, is_name, respell, starts_with

_USAGE = "(define-type Name (Record [field : Type] …)), or with a (Union …) or any other type"

Definitions = dict[str, Callable[[], Node]]


def _define_type(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-type Name type)` names a type. `(Name parameter …)` and `:where test` may be given.

    `(Record [field : Type default] …)` also defines `Name?`, and `Name` or `make-Name`, which take
    the fields in order or as `:field value`. `(Union (Variant Type …) …)` defines each `Variant`.
    """
    header, *rest = parts(form, _USAGE, 1, math.inf)
    name = header.items[0] if isinstance(header, Group) and header.items else header
    if not isinstance(name, Name):
        raise malformed(form, _USAGE)
    _name_type(name, header, rest, scope)
    definitions: Definitions = {}
    for body in rest:
        if starts_with(body, "Record"):
            definitions = _record(name, [*map(binder, body.items[1:])], scope, form, _where(rest))
        elif starts_with(body, "Union"):
            definitions = _union(name, body.items[1:], scope)
    variables = {
        text: define_variable(Name(respell(name.identifier, text)), scope) for text in definitions
    }
    return lambda: sequence(
        [
            nodes.Write(variables[text], value(), form.span, True)
            for text, value in definitions.items()
        ]
    )


def _where(forms: Sequence[Form]) -> Sequence[Form]:
    return next(([a, b] for a, b in pairwise(forms) if is_where(a)), [])


def _name_type(name: Name, header: Form, rest: Sequence[Form], scope: Scope) -> None:
    """A definition may lack a type, and have only options such as `:where`, or `: kind`."""
    bodies = [
        form
        for before, form in pairwise([header, *rest])
        if not (is_name(before, ":") or is_name(form, ":") or Atom in (type(before), type(form)))
    ]
    if bodies:
        parameters = (
            [binder(each).name for each in header.items[1:]] if isinstance(header, Group) else []
        )
        scope.types[name.text] = Definition(parameters, [bodies[0], *_where(rest)], scope)


def _record(
    name: Name, fields: Sequence[Binder], scope: Scope, form: Form, where: Sequence[Form] = ()
) -> Definitions:
    scope.module.interpreter.record_types[name.text] = name.text

    def constructor() -> Node:
        return _constructor(name.text, fields, where, scope, form)

    return {
        name.text: constructor,
        f"make-{name.text}": constructor,
        f"{name.text}?": _predicate(name.text, [name.text]),
    }


def _union(name: Name, variants: Sequence[Form], scope: Scope) -> Definitions:
    definitions: Definitions = {}
    members = []
    for variant in variants:
        match variant:
            case Group(items=[Name() as head, *types]):
                fields = [_field(position, each) for position, each in enumerate(types)]
                definitions |= _record(head, fields, scope, variant)
                members.append(head.text)
            case Name() if scope.lookup(variant.identifier) is None:
                definitions[variant.text] = _constant(Record({}, variant.text, is_typed=True))
                members.append(variant.text)
    return definitions | {f"{name.text}?": _predicate(name.text, members)} if members else {}


def _field(position: int, form: Form) -> Binder:
    if isinstance(form, Group) and len(form.items) > 2 and is_name(form.items[1], ":"):
        return binder(form)
    return Binder(Name(Symbol(str(position))), form)


def _constant(value: Any) -> Callable[[], Node]:
    return lambda: nodes.Constant(value)


def _predicate(name: str, members: Sequence[str]) -> Callable[[], Node]:
    def is_member(value: Any) -> bool:
        """Whether `value` is of that type."""
        return isinstance(value, Record) and value.name in members

    return _constant(Primitive(f"{name}?", is_member))


def _constructor(
    name: str, fields: Sequence[Binder], where: Sequence[Form], scope: Scope, form: Form
) -> Node:
    """Every parameter is optional, so that it can be given by its keyword."""

    def parameter(field: Binder) -> Form:
        def refuse() -> None:
            raise EshkolError("arity", f"{name} needs a value for its field {field.name.text}")

        annotation = (Name(Symbol(":")), field.type, *field.where) if field.type else ()
        return Group(
            (field.name, *annotation, field.value or Group((Atom(Primitive(name, refuse)),)))
        )

    def make(*values: Any) -> Record:
        pairs = zip(fields, values, strict=True)
        return Record({field.name.text: value for field, value in pairs}, name, is_typed=True)

    body = Group((Atom(internal(name, make)), *(field.name for field in fields)))
    return expand_function(name, Group(tuple(map(parameter, fields))), [*where, body], scope, form)


def _declaration(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(: name type)` gives a type to the definition of `name` that follows."""
    name, type_, *_ = parts(form, "(: name type)", 2, math.inf)
    if isinstance(name, Name):
        scope.declared[name.text] = type_
    return lambda: nodes.Constant(None)


FORMS = {
    "define-type": definer(_define_type),
    ":": Definer(lambda form, scope: _declaration(form, Scope(scope))(), _declaration),
}
