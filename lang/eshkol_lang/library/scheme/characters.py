"""Characters, and the order of characters and strings."""

from __future__ import annotations

import operator
import sys
import unicodedata
from collections.abc import Callable
from typing import Any

from eshkol_lang.data import Char
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.scheme.checks import documented, holds_between, out_of_range

library = Library()


@library.define("char?")
def _is_char(value: Any) -> bool:
    """Whether `value` is a character."""
    return isinstance(value, Char)


@library.define("char->integer")
def _code_point(character: Char) -> int:
    """The Unicode code point of `character`."""
    return ord(character.name)


@library.define("integer->char")
def _character(code: int) -> Char:
    """The character with the Unicode code point `code`."""
    if not 0 <= code <= sys.maxunicode or 0xD800 <= code <= 0xDFFF:
        raise out_of_range("integer->char", "the code point of a character", code)
    return Char(chr(code))


@library.define("digit-value")
def _digit_value(character: Char) -> Any:
    """The number from 0 to 9 that a decimal digit stands for, or `#f`."""
    return unicodedata.decimal(character.name, False)


def _class_test(name: str, test: Callable[[str], bool], noun: str) -> None:
    def is_in_class(character: Char) -> bool:
        return test(character.name)

    library.define(name)(documented(is_in_class, f"Whether `character` is {noun}."))


_class_test("char-alphabetic?", str.isalpha, "a letter")
_class_test("char-numeric?", str.isdecimal, "a decimal digit")
_class_test("char-whitespace?", str.isspace, "white space")
_class_test("char-upper-case?", str.isupper, "an upper-case letter")
_class_test("char-lower-case?", str.islower, "a lower-case letter")


def _case_changes(suffix: str, change: Callable[[str], str], manner: str) -> None:
    def of_character(character: Char) -> Char:
        changed = change(character.name)
        return Char(changed) if len(changed) == 1 else character  # The upper case of ß is SS.

    def of_string(text: str) -> str:
        return change(text)

    library.define(f"char-{suffix}")(documented(of_character, f"`character` {manner}."))
    library.define(f"string-{suffix}")(documented(of_string, f"`text` {manner}."))


_case_changes("upcase", str.upper, "in upper case")
_case_changes("downcase", str.lower, "in lower case")
_case_changes("foldcase", str.casefold, "in the case used to compare without regard to case")


def _comparisons(suffix: str, test: Callable[[Any, Any], bool], relation: str) -> None:
    key = str.casefold if suffix.startswith("-ci") else str

    def of_characters(first: Char, second: Char, *rest: Char) -> bool:
        return holds_between(test, *(key(each.name) for each in (first, second, *rest)))

    def of_strings(first: str, second: str, *rest: str) -> bool:
        return holds_between(test, *map(key, (first, second, *rest)))

    library.define(f"char{suffix}")(
        documented(of_characters, f"Whether each character {relation}.")
    )
    library.define(f"string{suffix}")(documented(of_strings, f"Whether each string {relation}."))


for _sign, _test, _relation in (
    ("=", operator.eq, "equals the next"),
    ("<", operator.lt, "comes before the next"),
    (">", operator.gt, "comes after the next"),
    ("<=", operator.le, "equals or comes before the next"),
    (">=", operator.ge, "equals or comes after the next"),
):
    _comparisons(f"{_sign}?", _test, _relation)
    _comparisons(f"-ci{_sign}?", _test, f"{_relation}, whatever their case")
