"""How numbers are spelled, in both directions."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from fractions import Fraction

Real = int | Fraction | float

_SPECIAL = {"+inf.0": math.inf, "-inf.0": -math.inf, "+nan.0": math.nan, "-nan.0": math.nan}
_RADIXES = {"b": 2, "o": 8, "d": 10, "x": 16}
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_DIGITS_AT_ONCE = 600
_MAX_EXPONENT = 100_000  # An exact number any larger takes too long to build.
_DECIMAL = re.compile(r"[+-]?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")
_SIGN = re.compile(r"(?<![0-9.]e)[+-]")


def parse_number(text: str, radix: int = 10) -> Real | complex | None:
    """Return the number that `text` spells, or None."""
    text, exactness = text.lower(), None
    while text[:1] == "#" and text[1:2] in (*_RADIXES, "e", "i"):
        radix = _RADIXES.get(text[1], radix)
        exactness = text[1] if text[1] in "ei" else exactness
        text = text[2:]
    real = _parse_real(text, radix, exactness)
    return _parse_complex(text) if real is None and radix == 10 else real


def _parse_complex(text: str) -> complex | None:
    if not text.endswith("i") or not (signs := [sign.start() for sign in _SIGN.finditer(text)]):
        return None
    first, second = text[: signs[-1]], text[signs[-1] : -1]
    left = _parse_real(first or "0", 10, "i")
    right = _parse_real(second if second[1:] else second + "1", 10, "i")
    return None if left is None or right is None else complex(left, right)


def _parse_real(text: str, radix: int, exactness: str | None) -> Real | None:
    if text in _SPECIAL:
        return _SPECIAL[text]
    digits = f"[{_DIGITS[:radix]}]+"
    if ratio := re.fullmatch(f"([+-]?{digits})(?:/({digits}))?", text):
        top, bottom = (_parse_integer(part, radix) for part in ratio.groups("1"))
        if bottom == 0:
            return None
        number = simplest(Fraction(top, bottom))
        return nearest_float(number) if exactness == "i" else number
    if radix != 10 or not (decimal := _DECIMAL.fullmatch(text)):
        return None
    if exactness != "e":
        return float(text)
    exponent = float((decimal[2] or "e0")[1:])
    return simplest(Fraction(Decimal(text))) if abs(exponent) <= _MAX_EXPONENT else None


def _parse_integer(text: str, radix: int) -> int:
    """`int` would refuse more than a few thousand digits."""
    if len(text) <= _DIGITS_AT_ONCE:
        return int(text, radix)
    half = len(text) // 2
    high, low = _parse_integer(text[:-half], radix), _parse_integer(text[-half:], radix)
    return high * radix**half + (-low if text[0] == "-" else low)


def nearest_float(number: Real) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def simplest(number: Fraction) -> int | Fraction:
    return number.numerator if number.denominator == 1 else number


def spell_number(number: Real | complex, *, readable: bool = False) -> str:
    """Return `number` as `display` shows it. A `readable` float never looks like an integer."""
    if isinstance(number, complex):
        imaginary = spell_number(number.imag)
        return f"{spell_number(number.real)}{'' if imaginary[0] in '+-' else '+'}{imaginary}i"
    if isinstance(number, Fraction):
        return f"{spell_number(number.numerator)}/{spell_number(number.denominator)}"
    if isinstance(number, int):
        return str(Decimal(number))
    if not math.isfinite(number):
        return "+nan.0" if math.isnan(number) else "+inf.0" if number > 0 else "-inf.0"
    if readable or (number == 0 and math.copysign(1, number) < 0):
        return re.sub(r"e\+?(-?)0*", r"e\1", repr(number))
    return _shorter_form(number)


def spell_in_radix(number: int | Fraction, radix: int) -> str:
    """Return an exact number with digits in a base from 2 to 36."""
    if isinstance(number, Fraction):
        return "/".join(spell_in_radix(part, radix) for part in number.as_integer_ratio())
    digits, rest = [], abs(number)
    while rest:
        rest, digit = divmod(rest, radix)
        digits.append(_DIGITS[digit])
    return "-" * (number < 0) + ("".join(reversed(digits)) or "0")


def _shorter_form(number: float) -> str:
    digits = Decimal(repr(number)).normalize()
    mantissa, exponent = format(digits, "e").split("e")
    return min(format(digits, "f"), f"{mantissa}e{int(exponent):+03d}", key=len)
