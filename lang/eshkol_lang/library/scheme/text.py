"""Strings and symbols."""

from __future__ import annotations

from typing import Any

from eshkol_lang.data import Symbol
from eshkol_lang.evaluator.procedures import Library

library = Library()


@library.define("string?")
def _is_string(value: Any) -> bool:
    return isinstance(value, str)


@library.define("symbol?")
def _is_symbol(value: Any) -> bool:
    return isinstance(value, Symbol)


@library.define("string-append")
def _string_append(*strings: str) -> str:
    return "".join(strings)


@library.define("string->symbol")
def _string_to_symbol(name: str) -> Symbol:
    return Symbol(name)


@library.define("symbol->string")
def _symbol_to_string(symbol: Symbol) -> str:
    return symbol.name
