"""Integers, fractions and complex numbers taken apart, and numbers as text."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

from eshkol_lang.data import Scalar, Values
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, is_number
from eshkol_lang.library.elements import plain
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.checks import documented, out_of_range, whole, wrong_type
from eshkol_lang.syntax import numerals
from eshkol_lang.syntax.numerals import Real, nearest_float, simplest

library = Library()


def _like(result: int | Fraction, *arguments: Any) -> Real:
    """Return `result`, inexact if any argument is."""
    is_inexact = any(type(plain(argument)) is float for argument in arguments)
    return nearest_float(result) if is_inexact else simplest(Fraction(result))


def _real(name: str, value: Any) -> Real:
    """Return a plain real number. One that is traced is refused: its gradient would be lost."""
    if isinstance(value, Scalar):
        raise EshkolError("wrong-type", f"{name} cannot be differentiated or compiled")
    if not is_number(value) or isinstance(value, complex):
        raise wrong_type(name, "a real number", value)
    return plain(value)


def _ratio(name: str, value: Any) -> Fraction:
    if isinstance(number := _real(name, value), float) and not math.isfinite(number):
        raise out_of_range(name, "a finite number", number)
    return Fraction(number)


@library.define("gcd")
def _gcd(*integers: Any) -> Real:
    """The greatest common divisor, which is 0 for no integers."""
    return _like(math.gcd(*(whole("gcd", each) for each in integers)), *integers)


@library.define("lcm")
def _lcm(*integers: Any) -> Real:
    """The least common multiple, which is 1 for no integers."""
    return _like(math.lcm(*(whole("lcm", each) for each in integers)), *integers)


@library.define("exact-integer-sqrt")
def _integer_sqrt(n: int) -> Values:
    """Two values: the greatest integer whose square is at most `n`, and what is left over."""
    if n < 0:
        raise out_of_range("exact-integer-sqrt", "an integer that is not negative", n)
    return Values((root := math.isqrt(n), n - root * root))


@library.define("numerator")
def _numerator(number: Any) -> Real:
    """The top of `number` as a fraction in lowest terms."""
    return _like(_ratio("numerator", number).numerator, number)


@library.define("denominator")
def _denominator(number: Any) -> Real:
    """The bottom of `number` as a fraction in lowest terms, which is positive."""
    return _like(_ratio("denominator", number).denominator, number)


@library.define("rationalize")
def _rationalize(number: Any, tolerance: Any) -> Real:
    """The simplest fraction within `tolerance` of `number`."""
    middle, radius = _ratio("rationalize", number), abs(_ratio("rationalize", tolerance))
    low, high = abs(middle) - radius, abs(middle) + radius
    size = _simplest_between(low, high) if low > 0 else 0
    return _like(size if middle > 0 else -size, number, tolerance)


def _simplest_between(low: Fraction, high: Fraction) -> Fraction:
    """Follow the continued fractions of two positive numbers for as long as they agree."""
    terms = []
    while math.ceil(low) > high:
        terms.append(term := math.floor(low))
        low, high = 1 / (high - term), 1 / (low - term)
    return reduce(lambda rest, term: term + 1 / rest, reversed(terms), Fraction(math.ceil(low)))


def _bitwise(name: str, combine: Callable[[int, int], int], empty: int, rule: str) -> None:
    def bits(*integers: int) -> int:
        return reduce(combine, integers, empty)

    library.define(name)(documented(bits, f"The integer with the bits that are set in {rule}."))


_bitwise("bitwise-and", operator.and_, -1, "all the integers")
_bitwise("bitwise-or", operator.or_, 0, "any of the integers")
_bitwise("bitwise-xor", operator.xor, 0, "an odd number of the integers")


@library.define("bitwise-not")
def _bitwise_not(n: int) -> int:
    """`n` with every bit flipped, in two's complement."""
    return ~n


@library.define("arithmetic-shift", "bit-shift-left")
def _shift(n: int, places: int) -> int:
    """`n` times 2 to the power `places`, rounded down."""
    return n << checks.size("arithmetic-shift", places) if places >= 0 else n >> -places


@library.define("bit-shift-right")
def _shift_right(n: int, places: int) -> int:
    """`n` divided by 2 to the power `places`, rounded down."""
    return _shift(n, -places)


@library.define("bit-count", "popcount")
def _bit_count(n: int) -> int:
    """The number of bits that are set; for a negative `n`, -1 less the number that are clear."""
    return n.bit_count() if n >= 0 else -1 - (~n).bit_count()


@library.define("make-rectangular")
def _rectangular(real: Any, imaginary: Any) -> Any:
    """The complex number with these two parts."""
    x, y = (_real("make-rectangular", part) for part in (real, imaginary))
    return x if type(y) is int and y == 0 else complex(nearest_float(x), nearest_float(y))


@library.define("make-polar")
def _polar(magnitude: Any, angle: Any) -> Any:
    """The complex number at the distance `magnitude` from 0, in the direction `angle`."""
    radius, turn = _real("make-polar", magnitude), _real("make-polar", angle)
    if type(turn) is int and turn == 0:
        return radius
    if math.isinf(turn := nearest_float(turn)):
        return complex(math.nan, math.nan)
    return cmath.rect(nearest_float(radius), turn)


def _number(name: str, value: Any) -> Any:
    if not is_number(value) and not isinstance(value, complex):
        raise wrong_type(name, "a number", value)
    return value


@library.define("real-part")
def _real_part(z: Any) -> Any:
    """The real part of a number."""
    return z.real if isinstance(z, complex) else _number("real-part", z)


@library.define("imag-part")
def _imaginary_part(z: Any) -> Any:
    """The imaginary part of a number."""
    return z.imag if isinstance(_number("imag-part", z), complex) else 0


@library.define("%modulus")
def _modulus(z: Any) -> Any:
    """Return the magnitude of a complex number, or false for a real one."""
    return isinstance(_number("magnitude", z), complex) and math.hypot(z.real, z.imag)


@library.define("%directly")
def _directly(name: Any, x: Any) -> Any:
    """Return `math`'s function of a plain positive number, which rounds less than a formula."""
    return type(x) in (int, float) and 0 < x < 2**1023 and getattr(math, name)(x)


@library.define("angle")
def _angle(z: Any) -> Real:
    """The direction of a number from 0, in radians from -π to π."""
    if isinstance(number := plain(_number("angle", z)), float | complex):
        return math.atan2(number.imag, number.real)
    return math.pi if number < 0 else 0


def _radix(name: str, radix: int) -> int:
    if not 2 <= radix <= 36:
        raise out_of_range(name, "a radix from 2 to 36", radix)
    return radix


@library.define("number->string")
def _number_to_string(number: Any, radix: int = 10) -> str:
    """`number` as `display` shows it. Only an exact number can have another `radix`."""
    value = plain(_number("number->string", number))
    if _radix("number->string", radix) == 10:
        return numerals.spell_number(value)
    if not isinstance(value, int | Fraction):
        raise wrong_type("number->string", f"an exact number for the radix {radix}", value)
    return numerals.spell_in_radix(value, radix)


@library.define("string->number")
def _string_to_number(text: str, radix: int = 10) -> Any:
    """The number that `text` spells, or `#f`."""
    number = numerals.parse_number(text, _radix("string->number", radix))
    return False if number is None else number
