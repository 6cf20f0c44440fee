"""Numbers as people write them in a file: with a decimal point, or with a decimal comma."""

from __future__ import annotations

import json
import re
import reprlib
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.data.records import Records
from eshkol_port.data.table import ragged, refusal

_WHOLE = re.compile(r"[+-]?\d{1,18}")
_WITH_POINT = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_TRUTHS = {"false": 0, "true": 1}


def _tidied(text: str) -> str:
    return text.strip().replace("\N{MINUS SIGN}", "-")


def is_numeral(value: Any) -> bool:
    if not isinstance(value, str):
        return True
    text = _tidied(value)
    is_number = _WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text)
    return bool(is_number) or text.casefold() in _TRUTHS or text.startswith("[")


class Numerals:
    """Reads the columns of one file, whose numbers all have the same decimal mark."""

    def __init__(self, records: Records) -> None:
        self.records = records

    def column(self, name: str) -> np.ndarray:
        """Return an array with a row for each record. It is ragged if their lists differ."""
        rows = [self._array(x, name, row) for row, x in enumerate(self.records.column(name))]
        if len({each.shape for each in rows}) == 1:
            return np.stack(rows)
        if any(each.ndim != 1 for each in rows):
            odd = next(row for row, each in enumerate(rows) if each.shape != rows[0].shape)
            message = f"{name} has another shape on {self.records.place(odd)} than above"
            raise refusal(message, "give each example the same shape")
        return ragged(rows)

    def _array(self, value: Any, name: str, row: int) -> np.ndarray:
        with suppress(ValueError, OverflowError, RecursionError):
            array = np.asarray(self._read(value, name, row) if isinstance(value, str) else value)
            if array.dtype.kind in "bif" and array.size:
                return array
        raise self._refusal(value, name, row, "is not a number", None)

    def _read(self, value: str, name: str, row: int) -> Any:
        text = _tidied(value)
        if _WHOLE.fullmatch(text):
            return int(text)
        if not (_WITH_COMMA.fullmatch(text) or _WITH_POINT.fullmatch(text)):
            return json.loads(text) if text.startswith("[") else _TRUTHS.get(text.casefold())
        if "." in text and "," in self._marks:
            problem = "has a point, though other numbers have decimal commas"
            raise self._refusal(value, name, row, problem, "use one or the other")
        # Those who part fields by semicolons often part thousands by points.
        doubtful = ",." if self.records.delimiter == ";" else ","
        if any(mark in text and mark not in self._marks for mark in doubtful):
            hint = "add a 0 to a fraction, or take the mark out of thousands"
            raise self._refusal(value, name, row, "may be a fraction or thousands", hint)
        return float(text.replace(",", "."))

    @cached_property
    def _marks(self) -> set[str]:
        """Those that some number of the file shows to be decimal."""
        cells = (x for values in self.records.fields.values() for x in values)
        texts = {_tidied(x) for x in cells if isinstance(x, str)}
        numbers = (x for x in texts if _WITH_COMMA.fullmatch(x) or _WITH_POINT.fullmatch(x))
        return {mark for x in numbers if not _THOUSANDS.fullmatch(x) for mark in ",." if mark in x}

    def _refusal(self, value: Any, name: str, row: int, why: str, hint: str | None) -> EshkolError:
        message = f"{name} is {reprlib.repr(value)} on {self.records.place(row)}, which {why}"
        return refusal(message, hint or "correct it, or remove that example")
