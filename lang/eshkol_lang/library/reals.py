"""Arithmetic on plain numbers: exact where it can be, and else as hardware does it."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from eshkol_lang import limits
from eshkol_lang.syntax.numerals import nearest_float, simplest

EXACT = frozenset({int, Fraction})
_FREE_BITS = 4096


def ieee(function: Callable[..., Any], *numbers: Any) -> Any:
    """Compute with an infinity or NaN where Python would raise."""
    with np.errstate(all="ignore"):
        return function(*(n if type(n) is complex else nearest_float(n) for n in numbers)).item()


def divide(a: Any, b: Any) -> Any:
    if type(a) in EXACT and type(b) in EXACT:
        return Fraction(a, b) if b else a // b
    return a / b if b else ieee(np.divide, a, b)


def quotient(a: Any, b: Any) -> Any:
    whole = abs(a) // abs(b)
    return whole if (a < 0) == (b < 0) else -whole


def remainder(a: Any, b: Any) -> Any:
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


def sign(x: Any) -> Any:
    if type(x) in EXACT:
        return (x > 0) - (x < 0)
    return 1.0 if x > 0 else -1.0 if x < 0 else x


def paid_for(number: Any) -> Any:
    """A model's source pays by the bit for a huge number, so that it cannot square for ever."""
    bits = number.numerator.bit_length() + number.denominator.bit_length()
    if bits > _FREE_BITS:
        limits.spend_steps(bits)
    return number


def multiply(a: Any, b: Any) -> Any:
    is_huge = type(product := a * b) is int and product.bit_length() > _FREE_BITS
    return paid_for(product) if is_huge else product


def power(base: Any, exponent: Any) -> Any:
    if type(base) in EXACT and type(exponent) is int:
        bits = max(part.bit_length() for part in base.as_integer_ratio()) - 1
        limits.spend_steps(max(0, bits * abs(exponent) - _FREE_BITS))
        return Fraction(base) ** exponent
    try:
        return math.pow(base, exponent)
    except (ValueError, OverflowError, TypeError):
        return ieee(np.power, base, exponent)


def sqrt(x: Any) -> Any:
    """A negative float gives NaN, as it does in a tensor."""
    if type(x) in EXACT:
        if x < 0:
            return cmath.sqrt(x)
        root = Fraction(math.isqrt(x.numerator), math.isqrt(x.denominator))
        if root * root == x:
            return simplest(root)
    return math.sqrt(x) if type(x) is float and x >= 0 else ieee(np.sqrt, x)


def rounding(to_integer: Callable[[Any], int]) -> Callable[[Any], Any]:
    def rounded(x: Any) -> Any:
        if type(x) in EXACT:
            return to_integer(x)
        return math.copysign(to_integer(x), x) if math.isfinite(x) else x

    return rounded


def extreme(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def picked(a: Any, b: Any) -> Any:
        if type(a) in EXACT and type(b) in EXACT:
            return pick(a, b)
        return math.nan if a != a or b != b else nearest_float(pick(a, b))

    return picked


def transcendental(name: str) -> Callable[..., Any]:
    quick, careful = getattr(math, name), getattr(np, name)

    def compute(*numbers: Any) -> Any:
        try:
            return quick(*numbers)
        except (ValueError, OverflowError, TypeError):
            return ieee(careful, *numbers)

    return compute
