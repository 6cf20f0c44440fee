"""Values as text: what `display` and `write` print, and how messages mention a value."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np

from eshkol_lang import places
from eshkol_lang.data import (
    NIL,
    Bytevector,
    Char,
    Keyword,
    MutableString,
    Pair,
    Record,
    Scalar,
    Symbol,
    Tensor,
    TracedList,
    TracedOptional,
    Values,
    Vector,
)
from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.numerals import parse_number, spell_number
from eshkol_lang.syntax.reader import CHARACTER_NAMES, ESCAPES, WORD
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import ARRAYS, concrete, type_of
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.sizes import Size

_ESCAPED = {character: "\\" + letter for letter, character in ESCAPES.items()}
_NAMED = {character: name for name, character in CHARACTER_NAMES.items()}
_MENTION_WIDTH = 60

_Container = Pair | Vector | Record | Values


def display(value: Any) -> str:
    """Return `value` for people: strings and characters stand bare."""
    return "".join(_Writer(readable=False, labelled=_repeated(value)).pieces(value))


def write(value: Any, *, shared: bool = False) -> str:
    """Return `value` so that reading the text gives it back.

    A part that contains itself gets a label, and with `shared` so does any that occurs twice.
    """
    return "".join(_Writer(readable=True, labelled=_repeated(value, shared)).pieces(value))


def in_message(value: Any) -> str:
    """Return `value` as `write` does, or a description if a trace hides its numbers."""
    try:
        return write(value)
    except places.TraceStopped:
        return mention(value)


def mention(value: Any) -> str:
    """Return a short description of `value` for an error message."""
    if isinstance(value, TracedList | TracedOptional):
        return mention(value.array)
    if isinstance(value, Container):
        return f"a value of type {value.type}"
    if isinstance(value, Tensor):
        return f"a tensor {type_of(value.array)}"
    if isinstance(value, Record):
        return f"the record {value.name}" if value.name else "a record"
    if isinstance(value, Values):
        return f"{len(value.items)} values"
    if isinstance(value, ARRAYS):
        return mention(Tensor(value))
    if isinstance(value, tuple | list):
        return f"[{' '.join(map(mention, value))}]"
    if value is None:
        return "no value"
    text = "".join(islice(_Writer(readable=True, elements=False).pieces(value), 2 * _MENTION_WIDTH))
    return text if len(text) <= _MENTION_WIDTH else text[: _MENTION_WIDTH - 1] + "…"


@dataclass(slots=True)
class _Leaving:
    container: int


def _children(value: _Container) -> Sequence[Any]:
    if isinstance(value, Pair):
        return value.car, value.cdr
    return list(value.fields.values()) if isinstance(value, Record) else value.items


def _repeated(value: Any, shared: bool = False) -> set[int]:
    """Return the ids of the containers inside themselves, or with `shared` of all met twice."""
    found: set[int] = set()
    is_open: dict[int, bool] = {}
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) is _Leaving:
            is_open[value.container] = False
        elif id(value) in is_open:
            if (shared or is_open[id(value)]) and isinstance(value, Pair | Vector):
                found.add(id(value))
        elif isinstance(value, _Container):
            is_open[id(value)] = True
            waiting += (_Leaving(id(value)), *reversed(_children(value)))
    return found


class _Mark(str):
    """Punctuation among the values that wait to be printed."""


_SPACE, _OPEN, _CLOSE, _DOT = map(_Mark, (" ", "(", ")", " . "))


class _Writer:
    def __init__(
        self, *, readable: bool, elements: bool = True, labelled: Collection[int] = ()
    ) -> None:
        self.readable = readable
        self.elements = elements
        self.labelled = labelled
        self.labels: dict[int, int] = {}

    def pieces(self, value: Any) -> Iterator[str]:
        """Yield the text bit by bit, from a stack of our own, so that no nesting is too deep."""
        waiting = [iter([value])]
        while waiting:
            for part in waiting[-1]:
                if isinstance(part, _Container):
                    waiting.append(self._parts(part))
                    break
                yield part if type(part) is _Mark else self._atom(part)
            else:
                waiting.pop()

    def _parts(self, value: _Container) -> Iterator[Any]:
        if id(value) in self.labels:
            yield _Mark(f"#{self.labels[id(value)]}#")
            return
        if id(value) in self.labelled:
            yield _Mark(f"#{self.labels.setdefault(id(value), len(self.labels))}=")
        if isinstance(value, Pair):
            yield from (_OPEN, value.car)
            rest = value.cdr
            while isinstance(rest, Pair) and id(rest) not in self.labelled:
                yield from (_SPACE, rest.car)
                rest = rest.cdr
            yield from (_CLOSE,) if rest is NIL else (_DOT, rest, _CLOSE)
        elif isinstance(value, Record):
            yield _Mark(f"({value.name if value.is_typed else 'record'}")
            for name, item in value.fields.items():
                yield from (_Mark(" " if value.is_typed and name.isdigit() else f" :{name} "), item)
            yield _CLOSE
        else:
            yield _Mark("#(" * isinstance(value, Vector))
            for position, item in enumerate(value.items):
                yield from (_SPACE, item) if position else (item,)
            yield _Mark(")" * isinstance(value, Vector))

    def _atom(self, value: Any) -> str:
        match value:
            case bool():
                return "#t" if value else "#f"
            case int() | float() | Fraction() | complex():
                return spell_number(value, readable=self.readable)
            case str() | MutableString():
                return _string(str(value)) if self.readable else str(value)
            case Symbol():
                return _symbol(value.name) if self.readable else value.name
            case Keyword():
                return ":" + (value.name if _is_word(value.name) else _quoted(value.name, "|"))
            case Char():
                return _character(value.name) if self.readable else value.name
            case Tensor() | Scalar():
                return self._array(value)
            case Size() if self.elements:
                raise places.stop("a free size becomes text in")
            case Bytevector():
                return f"#u8({' '.join(map(str, value.items))})"
            case EshkolError():
                return "#<exception>"
            case np.dtype():
                return dtypes.name_of(value)
        return "()" if value is None or value is NIL else str(value)

    def _array(self, value: Tensor | Scalar) -> str:
        array = concrete(value.array) if self.elements or isinstance(value, Scalar) else None
        if array is None and self.elements:
            raise places.stop("a traced value becomes text in")
        if array is None:
            kind = "number" if isinstance(value, Scalar) else f"tensor {type_of(value.array)}"
            return f"#<{kind}>"
        return "#" * (array.ndim > 0) + self._elements(array)

    def _elements(self, array: Any) -> str:
        if array.ndim:
            return f"({' '.join(map(self._elements, array))})"
        return self._atom(dtypes.shortest(array) if self.readable else array.item())


def _is_word(text: str) -> bool:
    return text.isprintable() and re.fullmatch(WORD, text) is not None


def _symbol(name: str) -> str:
    reads_back = _is_word(name) and not re.match(r"#|:.|\.$", name) and parse_number(name) is None
    return name if reads_back else _quoted(name, "|")


def _string(text: str) -> str:
    return _quoted(text, '"').replace("~{", "~\\x7b;")  # Or it would be read as an expression.


def _quoted(text: str, mark: str) -> str:
    def escape(character: str) -> str:
        if character in (mark, "\\"):
            return "\\" + character
        if character.isprintable():
            return character
        return _ESCAPED.get(character, f"\\x{ord(character):x};")

    return mark + "".join(map(escape, text)) + mark


def _character(character: str) -> str:
    spelled = character if character.isprintable() else f"x{ord(character):x}"
    return "#\\" + _NAMED.get(character, spelled)
