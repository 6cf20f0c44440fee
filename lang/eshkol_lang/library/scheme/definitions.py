"""`define-values` and `define-record-type`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Symbol, Vector, make_list
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import (
    define_variable,
    definer,
    expand,
    invoke,
    malformed,
    parts,
    sequence,
)
from eshkol_lang.evaluator.lambdas import check_distinct
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive, wrong_count
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.library.scheme.checks import wrong_type
from eshkol_lang.library.scheme.control import counted_values
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, syntax_error

PART = Primitive("part", lambda vector, index: vector.items[index])
"""Reads a vector that only expanded code can reach, and so checks nothing."""

_RECORD_USAGE = "(define-record-type name (make field …) predicate? (field accessor [modifier]) …)"


def _names(forms: Sequence[Form], whole: Form, usage: str) -> list[Name]:
    names = [form for form in forms if isinstance(form, Name)]
    if len(names) < len(forms):
        raise malformed(whole, usage)
    return names


def _define_values(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-values (name …) expression)` defines a name for each value of `expression`."""
    usage = "(define-values (name …) expression)"
    formals, value = parts(form, usage, 2)
    fixed, rest = (formals.items, formals.tail) if isinstance(formals, Group) else ((), formals)
    names = _names([*fixed, rest] if rest else fixed, form, usage)
    check_distinct(names)
    variables = [define_variable(name, scope) for name in names]

    def gather(result: Any) -> Vector:
        values = counted_values(result, len(fixed), math.inf if rest else len(fixed))
        return Vector([*values[: len(fixed)], make_list(values[len(fixed) :])])

    def expand_rest() -> Node:
        gathered = invoke(Primitive("define-values", gather), [expand(value, scope)], form.span)
        if not variables:
            return gathered
        holder = variables[-1]  # It keeps all the values until it gets its own, last.
        shares = [
            (variable, invoke(PART, [nodes.Read(holder), nodes.Constant(index)]))
            for index, variable in enumerate(variables)
        ]
        writes = [(holder, gathered), *shares]
        return sequence([nodes.Write(each, node, form.span, defines=True) for each, node in writes])

    return expand_rest


@dataclass(frozen=True)
class _RecordType:
    """An instance is a vector of the `tag` and then the fields."""

    tag: Symbol
    fields: Sequence[Name]

    def includes(self, value: Any) -> bool:
        is_sized = isinstance(value, Vector) and len(value.items) == len(self.fields) + 1
        return is_sized and value.items[0] is self.tag

    def slot(self, field: Name) -> int:
        for slot, each in enumerate(self.fields, 1):
            if each.identifier == field.identifier:
                return slot
        raise syntax_error(field, f"{self.tag.name} has no field {field.text}")

    def constructor(self, name: str, given: Sequence[Name]) -> Primitive:
        check_distinct(given)
        slots = [self.slot(field) for field in given]

        def construct(*values: Any) -> Vector:
            if len(values) != len(slots):
                raise wrong_count(name, len(slots), len(slots), len(values))
            record = Vector([self.tag, *[False] * len(self.fields)])
            for slot, value in zip(slots, values, strict=True):
                record.items[slot] = value
            return record

        return Primitive(name, construct)

    def accessor(self, name: str, slot: int) -> Primitive:
        return Primitive(name, lambda record: self._checked(name, record).items[slot])

    def modifier(self, name: str, slot: int) -> Primitive:
        def modify(record: Any, value: Any) -> None:
            places.before_write(self._checked(name, record), name)
            record.items[slot] = value

        return Primitive(name, modify)

    def _checked(self, name: str, value: Any) -> Vector:
        if not self.includes(value):
            raise wrong_type(name, f"a record of the type {self.tag.name}", value)
        return value


def _listed_names(form: Form) -> list[Name]:
    """Return the names in `name` or `(name …)`, and none for `#f`."""
    if isinstance(form, Atom) and form.value is False:
        return []
    is_list = isinstance(form, Group) and form.items and not form.tail
    return _names(
        form.items if isinstance(form, Group) and is_list else [form], form, _RECORD_USAGE
    )


def _record_procedures(
    tag: Symbol, constructor: Form, predicate: Form, specifications: Sequence[Form]
) -> Iterator[tuple[Name, Primitive]]:
    fields = [_listed_names(each) for each in specifications]
    for specification, names in zip(specifications, fields, strict=True):
        if not 1 <= len(names) <= 3:
            raise malformed(specification, "(field accessor) or (field accessor modifier)")
    kind = _RecordType(tag, [names[0] for names in fields])
    check_distinct(kind.fields)
    if signature := _listed_names(constructor):
        given = signature[1:] if isinstance(constructor, Group) else kind.fields
        yield signature[0], kind.constructor(signature[0].text, given)
    for name in _listed_names(predicate)[:1]:
        yield name, Primitive(name.text, kind.includes)
    for slot, (_, *names) in enumerate(fields, 1):
        for name, make in zip(names, (kind.accessor, kind.modifier), strict=False):
            yield name, make(name.text, slot)


def _define_record_type(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-record-type name (make field …) predicate? (field accessor [modifier]) …)`.

    It defines these procedures. An instance is a vector of the type's name and then the fields.
    """
    name, constructor, predicate, *fields = parts(form, _RECORD_USAGE, 3, math.inf)
    if not isinstance(name, Name):
        raise malformed(form, _RECORD_USAGE)
    tag = Symbol(name.text)
    writes = [
        nodes.Write(define_variable(each, scope), nodes.Constant(procedure), form.span, True)
        for each, procedure in _record_procedures(tag, constructor, predicate, fields)
    ]
    spellings = name.text, name.text.strip("<>"), *(n.text for n in _listed_names(constructor)[:1])
    scope.module.interpreter.record_types |= dict.fromkeys(spellings, name.text)
    return lambda: sequence(writes)


FORMS = {
    "define-record-type": definer(_define_record_type),
    "define-values": definer(_define_values),
}
