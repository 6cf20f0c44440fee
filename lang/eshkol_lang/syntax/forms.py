"""Forms: data as it was written, with its brackets and its place in the source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from eshkol_lang.data import NIL, BracketPair, Pair, Symbol, Vector, make_list
from eshkol_lang.errors import EshkolError, Span

CLOSERS = {"(": ")", "[": "]", "{": "}", "#(": ")", "#u8(": ")"}


@dataclass(frozen=True, slots=True)
class Alias:
    """A name that a macro's template introduced, kept apart from the names around its use."""

    original: Identifier
    expansion: Any

    @property
    def name(self) -> str:
        return self.original.name


Identifier = Symbol | Alias


@dataclass(frozen=True, slots=True)
class Atom:
    value: Any
    span: Span | None = None


@dataclass(frozen=True, slots=True)
class Name:
    identifier: Identifier
    span: Span | None = None

    @property
    def text(self) -> str:
        return self.identifier.name


@dataclass(frozen=True, slots=True)
class Group:
    """Forms between brackets. `tail` is the form after a dot."""

    items: tuple[Form, ...]
    span: Span | None = None
    opener: str = "("
    tail: Form | None = None


Form = Atom | Name | Group


def respell(identifier: Identifier, text: str) -> Identifier:
    """Return the identifier `text`, as if written where `identifier` was."""
    if isinstance(identifier, Alias):
        return Alias(respell(identifier.original, text), identifier.expansion)
    return Symbol(text)


def is_name(form: Form | None, text: str) -> bool:
    return isinstance(form, Name) and form.text == text


def starts_with(form: Form, text: str) -> TypeGuard[Group]:
    return isinstance(form, Group) and bool(form.items) and is_name(form.items[0], text)


def names_in(form: Form) -> Iterator[str]:
    waiting = [form]
    while waiting:
        if isinstance(part := waiting.pop(), Group):
            waiting += part.items
        elif isinstance(part, Name):
            yield part.text


def syntax_error(form: Form, message: str, hint: str | None = None) -> EshkolError:
    return EshkolError("syntax", message, span=form.span, hint=hint)


def to_datum(form: Form, origins: dict[int, tuple[Any, Form]] | None = None) -> Any:
    """Return the value that quoting `form` gives. `origins` learns which form each list was."""
    made: list[Any] = []
    waiting: list[tuple[Form, int | None]] = [(form, None)]  # With where its parts start in `made`.
    while waiting:
        form, start = waiting.pop()
        if not isinstance(form, Group):
            made.append(form.value if isinstance(form, Atom) else Symbol(form.text))
        elif start is None:
            parts = (*form.items, form.tail or Atom(NIL))
            waiting += [(form, len(made)), *((part, None) for part in reversed(parts))]
        else:
            made[start:] = [_assemble(form.opener, made[start:-1], made[-1])]
            if form.items and origins is not None:
                origins[id(made[-1])] = made[-1], form
    return made[0]


def _assemble(opener: str, items: list[Any], tail: Any) -> Any:
    if opener == "#(":
        return Vector(items)
    datum = make_list(items, tail)
    return BracketPair(datum.car, datum.cdr) if items and opener == "[" else datum


def to_form(
    datum: Any, span: Span | None = None, origins: dict[int, tuple[Any, Form]] | None = None
) -> Form:
    """Return `datum` as code. A list in `origins` gets its own form back, the rest get `span`."""
    if origins and id(datum) in origins:
        return origins[id(datum)][1]
    if isinstance(datum, Symbol):
        return Name(datum, span)
    if datum is NIL:
        return Group((), span)
    if isinstance(datum, Vector):
        return Group(tuple(to_form(item, span, origins) for item in datum.items), span, "#(")
    if not isinstance(datum, Pair):
        return Atom(datum, span)
    items, tail = datum.unroll()
    if isinstance(tail, Pair):
        raise EshkolError("syntax", "a circular list is not code", span=span)
    return Group(
        tuple(to_form(item, span, origins) for item in items),
        span,
        "[" if isinstance(datum, BracketPair) else "(",
        None if tail is NIL else to_form(tail, span, origins),
    )
