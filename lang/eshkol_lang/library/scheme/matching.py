"""`match`.

A pattern becomes a test that stores what it binds in the variables of its clause's block. So a
clause is an ordinary `if`, and its body is in tail position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from eshkol_lang.data import NIL, Keyword, Pair, Record, Symbol, Vector, make_list
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import expand, expand_body, invoke, malformed, parts
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Control, Lambda, Primitive
from eshkol_lang.evaluator.scope import Local, Macro, Scope, Special
from eshkol_lang.library.scheme.definitions import PART
from eshkol_lang.library.scheme.equivalence import is_equal, rows
from eshkol_lang.library.scheme.lists import pairs
from eshkol_lang.syntax.forms import (
    Atom,
    Form,
    Group,
    Identifier,
    Name,
    is_name,
    starts_with,
    syntax_error,
    to_datum,
)
from eshkol_lang.syntax.writer import mention

Split = Callable[[Any], Sequence[Any] | None]
"""Gives the parts of a value, or None if it is of another kind."""

_KEYWORDS = {"quote", "quasiquote", "list", "list*", "cons", "vector", "?", "and", "or", "not"}
_YES, _NO = nodes.Constant(True), nodes.Constant(False)
_EQUAL = Primitive("equal?", is_equal)
_VECTOR = Primitive("vector", lambda *items: Vector(items))


@dataclass(frozen=True)
class _Repeated:
    """A pattern before an ellipsis. Its subject is the list of the elements that it covers."""

    pattern: Form


class _Pattern:
    """One pattern's `variables`, and which of them are `bound` on the path compiled so far."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.variables: dict[Identifier, Local] = {}
        self.temporaries: list[Local] = []
        self.bound: list[Identifier] = []

    def block(self, body: Node) -> Node:
        return nodes.Block([*self.variables.values(), *self.temporaries], body)

    def test(self, pattern: Form | _Repeated, subject: Node) -> Node:
        """Return the test of `subject`, which is cheap to evaluate and has no effect."""
        if isinstance(pattern, _Repeated):
            return self._repeated(pattern.pattern, subject)
        if isinstance(pattern, Atom):
            return invoke(_EQUAL, [subject, nodes.Constant(pattern.value)])
        if isinstance(pattern, Name):
            return self._variable(pattern, subject)
        if pattern.opener == "#(":
            return self._sequence(rows, pattern.items, subject)
        if _is_bare_list(pattern, self.scope):
            return self._list(pattern.items, pattern.tail, subject)
        return self._compound(pattern, subject)

    def _variable(self, name: Name, subject: Node) -> Node:
        if name.text in ("_", "else"):
            return _YES
        if name.text == "...":
            raise syntax_error(name, "a list or vector can have one ellipsis, after a pattern")
        variable = self.variables.setdefault(name.identifier, Local(name.text))
        if name.identifier in self.bound:
            return invoke(_EQUAL, [subject, nodes.Read(variable)])
        self.bound.append(name.identifier)
        return nodes.Begin([nodes.Write(variable, subject, defines=True), _YES])

    def _compound(self, pattern: Group, subject: Node) -> Node:
        head, *rest = pattern.items
        assert isinstance(head, Name)
        match head.text, rest, pattern.tail:
            case "list", _, tail:
                return self._list(rest, tail, subject)
            case "quote", [datum], None:
                return self.test(Atom(to_datum(datum)), subject)
            case "quasiquote", [template], None:
                return self.test(_unquoted(template), subject)
            case ("cons", [_, _], None) | ("list*", [_, *_], None):
                return self._list(rest[:-1], rest[-1], subject)
            case "vector", _, None:
                return self._sequence(rows, rest, subject)
            case "?", [predicate, *more], None:
                asked = nodes.Apply(expand(predicate, self.scope), [subject], pattern.span)
                return _all([asked, *(self.test(each, subject) for each in more)])
            case "and", _, None:
                return _all([self.test(each, subject) for each in rest])
            case "or", _, None:
                return self._either(rest, subject)
            case "not", _, None:
                before = list(self.bound)
                found, self.bound = self._either(rest, subject), before
                return nodes.If(found, _NO, _YES)
            case name, _, None if name not in _KEYWORDS:
                tag = self.scope.module.interpreter.record_types.get(name, name)
                return self._split(partial(_fields, tag, len(rest)), rest, subject)
        raise syntax_error(pattern, f"this {head.text} pattern is malformed")

    def _either(self, alternatives: Sequence[Form], subject: Node) -> Node:
        """Only a name that every alternative binds is bound afterwards."""
        before, tests, outcomes = self.bound, [], []
        for alternative in alternatives:
            self.bound = list(before)
            tests.append(self.test(alternative, subject))
            outcomes.append(self.bound)
        self.bound = [name for name in self.bound if all(name in each for each in outcomes)]
        found: Node = _NO
        for test in reversed(tests):
            found = nodes.If(test, _YES, found)
        return found

    def _list(self, items: Sequence[Form], tail: Form | None, subject: Node) -> Node:
        if tail is None and any(is_name(item, "...") for item in items):
            return self._sequence(_elements, items, subject)
        return self._split(partial(_leading, len(items)), [*items, tail or Atom(NIL)], subject)

    def _sequence(self, split: Split, items: Sequence[Form], subject: Node) -> Node:
        at = next((i for i, item in enumerate(items[1:]) if is_name(item, "...")), None)
        if at is None:
            return self._split(split, items, subject)
        before, after = items[:at], items[at + 2 :]

        def regroup(value: Any) -> Sequence[Any] | None:
            if (found := split(value)) is None or (end := len(found) - len(after)) < len(before):
                return None
            return [*found[:at], make_list(found[at:end]), *found[end:]]

        return self._split(regroup, [*before, _Repeated(items[at]), *after], subject)

    def _split(self, split: Split, patterns: Sequence[Form | _Repeated], subject: Node) -> Node:
        def take_apart(value: Any) -> Any:
            found = split(value)
            return found is not None and len(found) == len(patterns) and Vector(found)

        return self._each(patterns, invoke(Primitive("match", take_apart), [subject]))

    def _each(self, patterns: Sequence[Form | _Repeated], vector_or_false: Node) -> Node:
        self.temporaries.append(held := Local("parts"))
        tests = [
            self.test(pattern, invoke(PART, [nodes.Read(held), nodes.Constant(index)]))
            for index, pattern in enumerate(patterns)
        ]
        keep = nodes.Write(held, vector_or_false, defines=True)
        return nodes.Begin([keep, _all([nodes.Read(held), *tests])])

    def _repeated(self, pattern: Form, subject: Node) -> Node:
        """Bind each of the pattern's names to a list of what it matched in each element."""
        if isinstance(pattern, Name):
            return self._variable(pattern, subject)
        inner, element = _Pattern(self.scope), Local("element")
        test = inner.test(pattern, nodes.Read(element))
        row = invoke(_VECTOR, [nodes.Read(inner.variables[name]) for name in inner.bound])
        body = inner.block(nodes.If(test, row, _NO))
        matcher = nodes.Function(Lambda("match", ["element"]), [element], body)
        columns = invoke(_COLUMNS, [matcher, nodes.Constant(len(inner.bound)), subject])
        return self._each([Name(name) for name in inner.bound], columns)


def _all(tests: Sequence[Node]) -> Node:
    result: Node = _YES
    for test in reversed(tests):
        result = nodes.If(test, result, _NO)
    return result


def _is_bare_list(pattern: Group, scope: Scope) -> bool:
    """Return whether `pattern` is `[p …]`, or a `(p …)` that starts with no keyword or type."""
    if pattern.opener != "(" or not pattern.items or not isinstance(head := pattern.items[0], Name):
        return pattern.opener != "#("
    is_type = head.text[:1].isupper() or head.text in scope.module.interpreter.record_types
    return not is_type and head.text not in _KEYWORDS


def _unquoted(template: Form) -> Form:
    """Return the ordinary pattern that a backquoted one stands for."""
    if not isinstance(template, Group):
        return template if is_name(template, "...") else Atom(to_datum(template))
    if starts_with(template, "unquote") and len(template.items) == 2:
        return template.items[1]
    items, tail = template.items, template.tail and _unquoted(template.tail)
    if len(items) > 2 and is_name(items[-2], "unquote"):  # `(a . ,b)
        items, tail = items[:-2], items[-1]
    patterns: list[Form] = []
    for item in items:
        if starts_with(item, "unquote-splicing"):
            patterns += [*item.items[1:], Name(Symbol("..."), item.span)]
        else:
            patterns.append(_unquoted(item))
    return Group(tuple(patterns), template.span, "#(" if template.opener == "#(" else "[", tail)


def _leading(count: int, value: Any) -> Sequence[Any]:
    """Return up to `count` elements and then the rest, without walking all of a long list."""
    found = list(islice(pairs(value), count))
    return [*(pair.car for pair in found), found[-1].cdr if found else value]


def _elements(value: Any) -> Sequence[Any] | None:
    items, end = value.unroll() if isinstance(value, Pair) else ([], value)
    return items if end is NIL else None


def _fields(tag: str, count: int, value: Any) -> Sequence[Any] | None:
    if isinstance(value, Record) and value.name == tag:
        fields = list(value.fields.values())
    elif isinstance(value, Vector) and value.items and value.items[0] is Symbol(tag):
        fields = value.items[1:]
    else:
        return None
    if len(fields) != count:
        message = f"{tag} has {counted(len(fields), 'field')}, but a pattern for it has {count}"
        raise EshkolError("arity", message)
    return fields


def _columns(k: Frame, matcher: Any, width: Any, elements: Any) -> Step:
    """Return a vector of lists: the columns of the rows that `matcher` gives. Or else false."""

    def proceed(rest: Any, found: Any, k: Frame) -> Step:
        if rest is not NIL:
            return matcher.enter([rest.car], machine.push(k, resume, (rest.cdr, found)))
        table = [row.items for row in found][::-1]
        return machine.give(Vector(make_list(row[i] for row in table) for i in range(width)), k)

    def resume(row: Any, frame: Frame) -> Step:
        if row is False:
            return machine.give(False, frame[PARENT])
        rest, found = frame[DATA]
        return proceed(rest, Pair(row, found), frame[PARENT])

    return proceed(elements, NIL, k)


def _call_or_list(k: Frame, first: Any, *rest: Any) -> Step:
    if isinstance(first, Procedure):
        return first.enter(rest, k)
    return machine.give(make_list((first, *rest)), k)


def _refuse(value: Any) -> None:
    hint = "add a clause for it, or a last one with the pattern _"
    raise EshkolError("no-match", f"no clause of this match fits {mention(value)}", hint=hint)


_COLUMNS = Control("match", _columns)
_CALL_OR_LIST = Control("match", _call_or_list)
_REFUSE = Primitive("match", _refuse)


def _subject(form: Form, clauses: Sequence[Group], scope: Scope) -> Node:
    """`(a b)` is two subjects if a pattern is written `(p q)` and `a` is not a procedure."""
    if not isinstance(form, Group) or form.opener != "(" or form.tail or len(form.items) < 2:
        return expand(form, scope)
    head, patterns = form.items[0], (clause.items[0] for clause in clauses)
    is_syntax = isinstance(head, Name) and isinstance(
        scope.lookup(head.identifier), Macro | Special
    )
    if is_syntax or not any(
        isinstance(each, Group)
        and (each.opener, len(each.items)) == ("(", len(form.items))
        and _is_bare_list(each, scope)
        for each in patterns
    ):
        return expand(form, scope)
    return invoke(_CALL_OR_LIST, [expand(item, scope) for item in form.items], form.span)


def _guard_and_body(forms: Sequence[Form]) -> tuple[Sequence[Form], Sequence[Form]]:
    match forms:
        case [Atom(value=Keyword(name="when")), guard, *body]:
            return [guard], body
        case [Group(items=[keyword, guard]), *body] if is_name(keyword, "when") and body:
            return [guard], body
    return [], forms


def _clause(clause: Group, subject: Node, outer: Scope) -> Callable[[Node], Node]:
    """Return what puts the clause before the code that runs if it does not fit."""
    pattern, scope = _Pattern(outer), Scope(outer)
    test = pattern.test(clause.items[0], subject)
    for name in pattern.bound:
        scope.bind(name, pattern.variables[name])
    guards, forms = _guard_and_body(clause.items[1:])
    for guard in guards:
        test = nodes.If(test, expand(guard, scope), _NO)
    body = expand_body(forms, scope, clause)
    return lambda otherwise: pattern.block(nodes.If(test, body, otherwise, clause.span))


def _match(form: Group, scope: Scope) -> Node:
    """`(match subject [pattern body …] …)` runs the body of the first pattern that fits.

    A pattern is `_`, a name, a literal, `'datum`, a backquoted datum, `[p …]`, `(list p …)`,
    `(cons p p)`, `(list* p … rest)`, `(vector p …)`, `(Type p …)`, `(? predicate p …)`, or `and`,
    `or` or `not` of patterns. `p ...` fits any number of elements. `:when test` may follow it.
    """
    usage = "(match subject [pattern body …] …)"
    subject, *rest = parts(form, usage, 1, math.inf)
    clauses = [each for each in rest if isinstance(each, Group) and each.items and not each.tail]
    if len(clauses) < len(rest):
        raise malformed(form, usage)
    held, value = Local("subject"), _subject(subject, clauses, scope)
    result = invoke(_REFUSE, [nodes.Read(held)], form.span)
    for place_before in reversed([_clause(each, nodes.Read(held), scope) for each in clauses]):
        result = place_before(result)
    return nodes.Let([(held, value)], result)


FORMS = {"match": Special(_match)}
