"""Forms: data as it was written, with its brackets and its place in the source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeGuard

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
    size: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class Name:
    identifier: Identifier
    span: Span | None = None
    size: ClassVar[int] = 1

    @property
    def text(self) -> str:
        return self.identifier.name


@dataclass(frozen=True, slots=True)
class Group:
    """Forms between brackets. `tail` is the form after a dot.

    `size` counts the forms in it. One that a macro put in several places counts in each.
    """

    items: tuple[Form, ...]
    span: Span | None = None
    opener: str = "("
    tail: Form | None = None
    size: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        size = 1 + sum([item.size for item in self.items]) + (self.tail.size if self.tail else 0)
        object.__setattr__(self, "size", size)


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
    known = dict(origins or {})  # A part that is shared is converted once.

    def convert(part: Any) -> Form:
        if isinstance(part, Symbol):
            return Name(part, span)
        if part is NIL:
            return Group((), span)
        if not isinstance(part, Pair | Vector):
            return Atom(part, span)
        if id(part) not in known:
            known[id(part)] = part, grouped(part)
        return known[id(part)][1]

    def grouped(part: Pair | Vector) -> Group:
        if isinstance(part, Vector):
            return Group(tuple(map(convert, part.items)), span, "#(")
        items, tail = part.unroll()
        if isinstance(tail, Pair):
            raise EshkolError("syntax", "a circular list is not code", span=span)
        opener = "[" if isinstance(part, BracketPair) else "("
        return Group(
            tuple(map(convert, items)), span, opener, None if tail is NIL else convert(tail)
        )

    return convert(datum)
