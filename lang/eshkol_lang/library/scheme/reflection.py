"""The name of a value's type."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from eshkol_lang import data
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.machine import Continuation, Procedure
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.elements import plain
from eshkol_lang.library.scheme.parameters import Parameter
from eshkol_lang.library.scheme.port_kinds import Port
from eshkol_lang.library.scheme.promises import Promise
from eshkol_lang.library.scheme.tables import HashTable

library = Library()

_TYPES: dict[str, Any] = {  # A subclass comes before its base.
    "boolean": bool,
    "integer": int,
    "rational": Fraction,
    "real": float,
    "complex": complex,
    "char": data.Char,
    "string": str | data.MutableString,
    "symbol": data.Symbol,
    "keyword": data.Keyword,
    "pair": data.Pair,
    "null": data.Nil,
    "vector": data.Vector,
    "tensor": data.Tensor,
    "bytevector": data.Bytevector,
    "record": data.Record,
    "hash-table": HashTable,
    "continuation": Continuation,
    "parameter": Parameter,
    "procedure": Procedure,
    "port": Port,
    "promise": Promise,
    "exception": EshkolError,
    "unspecified": type(None),
    "unknown": object,
}


@library.define("type-name")
def _type_name(value: Any) -> data.Symbol:
    """A symbol for the type of `value`, such as `integer`, `pair` or `tensor`."""
    value = plain(value)
    return data.Symbol(next(name for name, kind in _TYPES.items() if isinstance(value, kind)))
