"""What passes between an Eshkol procedure and the Python function that does its work."""

from __future__ import annotations

import sys
from fractions import Fraction
from typing import Any

from eshkol_lang.data import Keyword, List, MutableString, Record, Symbol, Tensor
from eshkol_lang.syntax.writer import display
from eshkol_lang.tensors import dtypes


def plain(value: Any) -> Any:
    """Return an Eshkol value as a Python caller would give it."""
    if isinstance(value, Record):
        return {name: plain(each) for name, each in value.fields.items()}
    if isinstance(value, List):
        return [*map(plain, value)]
    if isinstance(value, Symbol | Keyword):
        return value.name
    if isinstance(value, dtypes.DType):
        return dtypes.name_of(value)
    if isinstance(value, Fraction | MutableString):
        return float(value) if isinstance(value, Fraction) else display(value)
    return value.array if isinstance(value, Tensor) else value


def print_note(text: str) -> None:
    print(f"note: {text if text.isprintable() else ascii(text)}", file=sys.stderr)
