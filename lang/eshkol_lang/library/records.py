"""Records: named fields, read with a dot."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from eshkol_lang.data import Keyword, Record, Symbol, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.fields import read_fields
from eshkol_lang.evaluator.procedures import Library

library = Library()


def _fields(name: str, arguments: Sequence[Any]) -> dict[str, Any]:
    keys = arguments[::2]
    if len(arguments) % 2 or not all(isinstance(key, Keyword) for key in keys):
        raise EshkolError("arity", f"{name} needs a value after each field, as in :bias b")
    if len(set(keys)) < len(keys):
        raise EshkolError("arity", f"{name} got a field twice")
    return {key.name: value for key, value in zip(keys, arguments[1::2], strict=True)}


@library.define("record")
def _record(*fields: Any) -> Record:
    """A record of `:field value` pairs."""
    return Record(_fields("record", fields))


@library.define("record?")
def _is_record(value: Any) -> bool:
    """Whether `value` is a record."""
    return isinstance(value, Record)


@library.define("record-with")
def _record_with(record: Record, *fields: Any) -> Record:
    """A copy of `record` with the given `:field value` pairs replaced or added."""
    return replace(record, fields={**record.fields, **_fields("record-with", fields)})


@library.define("record-ref")
def _record_ref(record: Record, field: Symbol | Keyword) -> Any:
    """The value of a `field` that is named at run time."""
    return read_fields(record, ("the record", field.name))


@library.define("numbered")
def _numbered(record: Record, stem: Symbol | None = None) -> Any:
    """The list of the fields that are named by a number, after `stem` if given, in that order."""
    names = (
        re.fullmatch(f"{re.escape(stem.name if stem else '')}([0-9]+)", n) for n in record.fields
    )
    ordered = sorted(filter(None, names), key=lambda name: int(name[1]))
    return make_list([record.fields[name[0]] for name in ordered])


@library.define("record-fields")
def _record_fields(record: Record) -> Any:
    """The list of the fields of `record`, as keywords."""
    return make_list([Keyword(name) for name in record.fields])
