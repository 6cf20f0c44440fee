"""Figures and names, as people read them."""

from __future__ import annotations

import json
import math
from html import escape
from typing import Any

_PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def in_units(amount: float, unit: str) -> str:
    """Return three digits and a prefix, as in `1.25 ms`."""
    if not (amount := float(f"{amount:.3g}")):
        return f"0 {unit}".rstrip()
    power = min(max(math.floor(math.log10(amount) / 3), min(_PREFIXES)), max(_PREFIXES))
    return f"{amount / 1000**power:.3g} {_PREFIXES[power]}{unit}".rstrip()


def printable(text: str) -> str:
    """XML has no way to write a control character, so such a one is spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def shortened(text: str, width: int) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def as_json(result: Any) -> str:
    """JSON has no NaN, infinity or complex number, so such a one is written as text."""
    return json.dumps(json.loads(json.dumps(result, default=str), parse_constant=str), indent=2)


class AsText:
    """A result that shows as its table, at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(printable(str(self)))}</pre>"
