"""`format` and `printf`: values set into a template."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang.data import MutableString
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.elements import plain
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.port_kinds import Port
from eshkol_lang.library.scheme.ports import put
from eshkol_lang.syntax.numerals import Real, nearest_float, spell_in_radix
from eshkol_lang.syntax.writer import display, write

library = Library()

_TILDE = re.compile(r"~(?P<width>\d{0,3})(?:,(?P<digits>\d{1,3}))?(?P<letter>.?)", re.DOTALL)
_PERCENT = re.compile(
    r"%(?P<flags>[-+ 0]*\d{0,3}(?:\.\d{1,3})?)l{0,2}(?P<letter>[dioxXeEfgGsc%])", re.ASCII
)
_FIXED = {"%": "\n", "n": "\n", "~": "~"}
_RADIXES = {"b": 2, "o": 8, "x": 16}

Take = Callable[[], Any]


def _float(name: str, value: Any) -> float:
    if isinstance(number := plain(value), bool) or not isinstance(number, Real):
        raise checks.wrong_type(name, "a real number for this directive", value)
    return nearest_float(number)


def _tilde(name: str, directive: re.Match[str], take: Take) -> str:
    letter, width = directive["letter"].lower(), int(directive["width"] or 0)
    if letter in _FIXED:
        return _FIXED[letter]
    if letter in ("a", "s", "c"):
        return (write if letter == "s" else display)(take()).ljust(width)
    if letter in _RADIXES:
        return spell_in_radix(checks.whole(name, take()), _RADIXES[letter]).rjust(width)
    if letter == "f" and directive["digits"]:
        number, digits = _float(name, take()), int(directive["digits"])
        return (f"{number:.{digits}f}" if math.isfinite(number) else display(number)).rjust(width)
    if letter in ("d", "f"):
        return display(take()).rjust(width)
    hint = "it knows ~a ~s ~c ~d ~b ~o ~x ~f ~8,3f ~% ~n, and ~~ for a tilde"
    raise EshkolError("format", f"{name} has no directive {directive[0]}", hint=hint)


def _percent(name: str, directive: re.Match[str], take: Take) -> str:
    letter, start = directive["letter"], "%" + directive["flags"]
    if letter == "%":
        return "%"
    if letter in "sc":
        return (start + "s") % display(take())
    if letter in "eEfgG":
        return (start + letter) % _float(name, take())
    if abs(number := checks.whole(name, take())) >= 2**64:
        raise checks.out_of_range(name, f"an integer of 64 bits for {directive[0]}", number)
    return (start + letter) % number


def _fill(name: str, template: str, values: Sequence[Any], *, as_c: bool = False) -> str:
    pattern, spell = (_PERCENT, _percent) if as_c else (_TILDE, _tilde)
    waiting, given = list(reversed(values)), counted(len(values), "value")

    def take() -> Any:
        if not waiting:
            raise EshkolError("format", f"{name} got {given}, too few for {write(template)}")
        return waiting.pop()

    text = pattern.sub(lambda directive: spell(name, directive, take), template)
    if waiting:
        raise EshkolError("format", f"{name} got {given}, too many for {write(template)}")
    return text


@library.define("format")
def _format(template: str | bool | Port, *values: Any) -> str | None:
    """`template` with a value for each `~a` or `~s`; given `#t` or a port first, it is printed."""
    if isinstance(template, str):
        return _fill("format", template, values)
    if not values or not isinstance(values[0], str | MutableString):
        raise checks.wrong_type("format", "a template", values[0] if values else None)
    if template is False:
        return _fill("format", str(values[0]), values[1:])
    port = template if isinstance(template, Port) else None
    put("format", lambda: _fill("format", str(values[0]), values[1:]), port)
    return None


@library.define("printf")
def _printf(template: str, *values: Any) -> None:
    """Print what `format` gives. A template with no tilde may use C's `%d`, `%s` and `%.3f`."""
    as_c = bool(values) and "~" not in template
    put("printf", lambda: _fill("printf", template, values, as_c=as_c), None)


@library.define("string-interpolate")
def _interpolate(*values: Any) -> str:
    """The values as `display` shows them, in one string: what `"x is ~{x}"` is read as."""
    return "".join(map(display, values))
