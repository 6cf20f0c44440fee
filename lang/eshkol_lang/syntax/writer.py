"""Values as text: what `display` and `write` print, and how messages mention a value."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from eshkol_lang.data import (
    NIL,
    Char,
    Keyword,
    Pair,
    Record,
    Scalar,
    Symbol,
    Tensor,
    Values,
    Vector,
)
from eshkol_lang.syntax.numerals import parse_number, spell_number
from eshkol_lang.syntax.reader import CHARACTER_NAMES, ESCAPES, WORD
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import concrete, type_of

_ESCAPED = {character: "\\" + letter for letter, character in ESCAPES.items()}
_NAMED = {character: name for name, character in CHARACTER_NAMES.items()}
_MENTION_WIDTH = 60


def display(value: Any) -> str:
    """Return `value` for people: strings and characters stand bare."""
    return _Writer(readable=False).text(value)


def write(value: Any) -> str:
    """Return `value` so that reading the text gives it back."""
    return _Writer(readable=True).text(value)


def mention(value: Any) -> str:
    """Return a short description of `value` for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor {type_of(value.array)}"
    if isinstance(value, Record):
        return f"the record {value.name}" if value.name else "a record"
    if isinstance(value, Values):
        return f"{len(value.items)} values"
    if isinstance(value, jax.Array | np.ndarray):
        return mention(Tensor(value))
    if isinstance(value, tuple | list):
        return f"[{' '.join(map(mention, value))}]"
    text = "no value" if value is None else _Writer(readable=True, elements=False).text(value)
    return text if len(text) <= _MENTION_WIDTH else text[: _MENTION_WIDTH - 1] + "…"


class _Writer:
    def __init__(self, *, readable: bool, elements: bool = True) -> None:
        self.readable = readable
        self.elements = elements
        self.enclosing: set[int] = set()

    def text(self, value: Any) -> str:
        match value:
            case bool():
                return "#t" if value else "#f"
            case int() | float() | Fraction() | complex():
                return spell_number(value, readable=self.readable)
            case str():
                return _quoted(value, '"') if self.readable else value
            case Symbol():
                return _symbol(value.name) if self.readable else value.name
            case Keyword():
                return ":" + (value.name if _is_word(value.name) else _quoted(value.name, "|"))
            case Char():
                return _character(value.name) if self.readable else value.name
            case Tensor() | Scalar():
                return self._array(value)
            case Pair() | Vector() | Record() | Values():
                return self._container(value)
            case np.dtype():
                return dtypes.name_of(value)
        return "()" if value is None or value is NIL else str(value)

    def _container(self, value: Pair | Vector | Record | Values) -> str:
        if id(value) in self.enclosing:
            return "…"
        self.enclosing.add(id(value))
        if isinstance(value, Pair):
            items, tail = value.unroll()
            end = "" if tail is NIL else " …" if isinstance(tail, Pair) else f" . {self.text(tail)}"
            text = f"({' '.join(map(self.text, items))}{end})"
        elif isinstance(value, Record):
            fields = "".join(f" :{name} {self.text(item)}" for name, item in value.fields.items())
            text = f"(record{fields})"
        else:
            text = " ".join(map(self.text, value.items))
            text = f"#({text})" if isinstance(value, Vector) else text
        self.enclosing.remove(id(value))
        return text

    def _array(self, value: Tensor | Scalar) -> str:
        array = concrete(value.array) if self.elements or isinstance(value, Scalar) else None
        if array is None:
            kind = "number" if isinstance(value, Scalar) else f"tensor {type_of(value.array)}"
            return f"#<{kind}>"
        return "#" * (array.ndim > 0) + self._elements(array)

    def _elements(self, array: Any) -> str:
        if array.ndim:
            return f"({' '.join(map(self._elements, array))})"
        return self.text(dtypes.shortest(array))


def _is_word(text: str) -> bool:
    return text.isprintable() and re.fullmatch(WORD, text) is not None


def _symbol(name: str) -> str:
    reads_back = _is_word(name) and not re.match(r"#|:.|\.$", name) and parse_number(name) is None
    return name if reads_back else _quoted(name, "|")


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
