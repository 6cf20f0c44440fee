"""Strings and symbols. A procedure that builds a string from parts makes one that can change."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import count
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Char, Keyword, MutableString, Symbol, Vector, make_list
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.scheme import checks, vectors
from eshkol_lang.library.scheme.checks import wrong_type

library = Library()

_BLANK = Char(" ")
_generated = count(1)


def stretch(name: str, text: str, start: int, end: int | None) -> str:
    return text[checks.part(name, len(text), start, end)]


def _spelled(name: str, characters: Iterable[Any]) -> MutableString:
    checked = (checks.expect(name, "characters", Char, each) for each in characters)
    return MutableString("".join(each.name for each in checked))


def _changeable(name: str, value: Any) -> MutableString:
    if isinstance(value, str):
        raise wrong_type(name, "a string that can change", value, "make one with string-copy")
    return checks.expect(name, "a string", MutableString, value)


def _store(name: str, target: MutableString, at: int, text: str) -> None:
    replaced = checks.part(name, len(target.text), at, at + len(text))
    places.before_write(target, name)
    target.text = target.text[: replaced.start] + text + target.text[replaced.stop :]


@library.define("string?")
def _is_string(value: Any) -> bool:
    """Whether `value` is a string."""
    return isinstance(value, str | MutableString)


@library.define("string")
def _string(*characters: Any) -> MutableString:
    """A new string of `characters`."""
    return _spelled("string", characters)


@library.define("make-string")
def _make_string(count: int, fill: Char = _BLANK) -> MutableString:
    """A new string of `count` times the character `fill`."""
    return MutableString(fill.name * checks.size("make-string", count))


@library.define("string-length")
def _length(text: str) -> int:
    """The number of characters."""
    return len(text)


@library.define("string-ref")
def _ref(text: str, index: int) -> Char:
    """The character at `index`, counting from 0."""
    return Char(text[checks.position("string-ref", index, len(text))])


@library.define("string-set!")
def _set(target: Any, index: int, character: Char) -> None:
    """Put `character` at `index`, counting from 0."""
    at = checks.position("string-set!", index, len(_changeable("string-set!", target).text))
    _store("string-set!", target, at, character.name)


@library.define("substring")
def _substring(text: str, start: int, end: int | None = None) -> MutableString:
    """A new string of the characters from `start` to just before `end`."""
    return MutableString(stretch("substring", text, start, end))


@library.define("string-copy")
def _copy(text: str, start: int = 0, end: int | None = None) -> MutableString:
    """A new string of all the characters, or of those from `start` to just before `end`."""
    return MutableString(stretch("string-copy", text, start, end))


@library.define("string-copy!")
def _copy_into(target: Any, at: int, source: str, start: int = 0, end: int | None = None) -> None:
    """Put the characters of `source` from `start` to just before `end` in `target`, from `at`."""
    name = "string-copy!"
    _store(name, _changeable(name, target), at, stretch(name, source, start, end))


@library.define("string-fill!")
def _fill(target: Any, fill: Char, start: int = 0, end: int | None = None) -> None:
    """Put `fill` at every index from `start` to just before `end`."""
    name = "string-fill!"
    replaced = stretch(name, _changeable(name, target).text, start, end)
    _store(name, target, start, fill.name * len(replaced))


@library.define("string-append")
def _append(*strings: str) -> MutableString:
    """A new string of the characters of all the strings."""
    checks.size("string-append", sum(map(len, strings)))
    return MutableString("".join(strings))


@library.define("string->list")
def _to_list(text: str, start: int = 0, end: int | None = None) -> Any:
    """A list of the characters from `start` to just before `end`."""
    return make_list(map(Char, stretch("string->list", text, start, end)))


@library.define("list->string")
def _from_list(characters: Any) -> MutableString:
    """A new string of a list of characters."""
    return _spelled("list->string", checks.items_of("list->string", characters))


@library.define("string->vector")
def _to_vector(text: str, start: int = 0, end: int | None = None) -> Vector:
    """A vector of the characters from `start` to just before `end`."""
    return Vector(map(Char, stretch("string->vector", text, start, end)))


@library.define("vector->string")
def _from_vector(characters: Any, start: int = 0, end: int | None = None) -> MutableString:
    """A new string of a vector's characters from `start` to just before `end`."""
    return _spelled("vector->string", vectors.contents("vector->string", characters, start, end))


def _text(value: str | Char) -> str:
    return value.name if isinstance(value, Char) else value


@library.define("string-index")
def _index(text: str, part: str | Char) -> int:
    """The index at which `part` first occurs in `text`, or -1."""
    return text.find(_text(part))


@library.define("string-last-index")
def _last_index(text: str, part: str | Char) -> int:
    """The index at which `part` last occurs in `text`, or -1."""
    return text.rfind(_text(part))


@library.define("string-find", "string-contains")
def _find(text: str, part: str | Char) -> Any:
    """The index at which `part` first occurs in `text`, or `#f`."""
    return index if (index := _index(text, part)) >= 0 else False


@library.define("string-contains?")
def _contains(text: str, part: str | Char) -> bool:
    """Whether `part` occurs in `text`."""
    return _text(part) in text


@library.define("string-count")
def _count(text: str, part: str | Char) -> int:
    """The number of times that `part` occurs in `text` without overlapping."""
    return text.count(_text(part)) if part else 0


@library.define("string-starts-with?", "string-starts-with")
def _starts_with(text: str, prefix: str | Char) -> bool:
    """Whether `text` begins with `prefix`."""
    return text.startswith(_text(prefix))


@library.define("string-ends-with?", "string-ends-with")
def _ends_with(text: str, suffix: str | Char) -> bool:
    """Whether `text` ends with `suffix`."""
    return text.endswith(_text(suffix))


@library.define("string-split", "string-split-ordered")
def _split(text: str, separator: str | Char = _BLANK) -> Any:
    """A list of the strings between each `separator`, empty ones too."""
    return make_list(text.split(_text(separator)) if separator else text)


@library.define("string-join")
def _join(strings: Any, separator: str | Char = _BLANK) -> str:
    """The strings of a list in one, with `separator` between them."""
    parts = checks.items_of("string-join", strings)
    if not all(map(_is_string, parts)):
        raise wrong_type("string-join", "a list of strings", strings)
    return _text(separator).join(map(str, parts))


@library.define("string-replace")
def _replace(text: str, old: str | Char, new: str | Char) -> str:
    """`text` with `new` in place of every `old`."""
    return text.replace(_text(old), _text(new)) if old else text


@library.define("string-trim")
def _trim(text: str) -> str:
    """`text` without white space at either end."""
    return text.strip()


@library.define("string-trim-left")
def _trim_left(text: str) -> str:
    """`text` without white space at its start."""
    return text.lstrip()


@library.define("string-trim-right")
def _trim_right(text: str) -> str:
    """`text` without white space at its end."""
    return text.rstrip()


@library.define("string-reverse")
def _reverse(text: str) -> str:
    """The characters of `text`, last first."""
    return text[::-1]


@library.define("string-repeat")
def _repeat(text: str, count: int) -> str:
    """`text`, `count` times over."""
    checks.size("string-repeat", max(0, count) * max(1, len(text)))
    return text * max(0, count)


@library.define("symbol?")
def _is_symbol(value: Any) -> bool:
    """Whether `value` is a symbol."""
    return isinstance(value, Symbol)


@library.define("keyword?")
def _is_keyword(value: Any) -> bool:
    """Whether `value` is a keyword, such as `:axis`."""
    return isinstance(value, Keyword)


@library.define("symbol=?")
def _same_symbols(first: Symbol, second: Symbol, *rest: Symbol) -> bool:
    """Whether the symbols all have one name."""
    return checks.holds_between(operator.is_, first, second, *rest)


@library.define("string->symbol")
def _string_to_symbol(name: str) -> Symbol:
    """The symbol spelled `name`."""
    return Symbol(name)


@library.define("symbol->string")
def _symbol_to_string(symbol: Symbol) -> str:
    """The name of `symbol`."""
    return symbol.name


@library.define("gensym")
def _gensym(stem: str | Symbol = "g") -> Symbol:
    """A symbol that `gensym` has not given before, for a macro's own variables."""
    places.before_effect("gensym")
    return Symbol(f"%{stem if isinstance(stem, str) else stem.name}-{next(_generated)}")
