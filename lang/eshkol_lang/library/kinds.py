"""What kind of number or boolean a value is. Of a traced one, the answer may be traced too."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import jax

from eshkol_lang import ops, places
from eshkol_lang.data import Scalar, Tensor, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.branching import Truth, verdict
from eshkol_lang.evaluator.procedures import Library, as_number, is_number
from eshkol_lang.library import reals
from eshkol_lang.library.arithmetic import ON_NUMBERS, multiply
from eshkol_lang.library.elements import is_known, plain
from eshkol_lang.syntax.numerals import nearest_float, simplest
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms.tape import Taped

library = Library()

_equal, _less = ON_NUMBERS[ops.equal], ON_NUMBERS[ops.less]


def _number(name: str, value: Any) -> Any:
    if not is_number(value) and not isinstance(value, Tensor):
        raise EshkolError("wrong-type", f"{name} needs a number, got {mention(value)}")
    return value


@library.define("number?", "complex?")
def _is_number(value: Any) -> bool:
    """Whether `value` is a number."""
    return is_number(value)


@library.define("real?")
def _is_real(value: Any) -> bool:
    """Whether `value` is a number with no imaginary part."""
    return is_number(value) and type(value) is not complex


@library.define("rational?")
def _is_rational(value: Any) -> Any:
    """Whether `value` is a finite real number."""
    return _is_real(value) and _is_finite(value)


@library.define("integer?")
def _is_integer(value: Any) -> Any:
    """Whether `value` is a whole number, exact or not."""
    if type(value) in (int, Size) or not _is_real(value):
        return type(value) in (int, Size)
    return _equal(ON_NUMBERS[ops.subtract](value, ON_NUMBERS[ops.floor](value)), 0)


@library.define("exact?")
def _asks_exact(number: Any) -> bool:
    """Whether `number` is an integer or a fraction, and not a float."""
    if isinstance(number, Scalar) and not is_known(number) and not is_exact(number):
        raise places.needs_constant("a number that may or may not be exact is a variable of")
    return is_exact(number)


def is_exact(number: Any) -> bool:
    if isinstance(number, Taped):
        return is_exact(number.value)
    if isinstance(_number("exact?", number), Scalar | Tensor):
        return dtypes.is_integer(number.array.dtype)
    return type(number) in (int, Fraction, Size)


@library.define("inexact?")
def _is_inexact(number: Any) -> bool:
    """Whether `number` is a float."""
    return not _asks_exact(number)


@library.define("exact-integer?")
def _is_exact_integer(value: Any) -> Any:
    """Whether `value` is an exact whole number."""
    return is_number(value) and _asks_exact(value) and _is_integer(value)


@library.define("exact-rational?")
def _is_exact_rational(value: Any) -> bool:
    """Whether `value` is an exact integer or fraction."""
    return is_number(value) and _asks_exact(value)


@library.define("finite?")
def _is_finite(x: Any) -> Any:
    """Whether `x` is neither infinite nor NaN."""
    return _less(ON_NUMBERS[ops.absolute](_number("finite?", x)), math.inf)


@library.define("zero?")
def _is_zero(x: Any) -> Any:
    """Whether `x` is 0."""
    return _equal(_number("zero?", x), 0)


@library.define("positive?")
def _is_positive(x: Any) -> Any:
    """Whether `x` is above 0."""
    return _less(0, _number("positive?", x))


@library.define("negative?")
def _is_negative(x: Any) -> Any:
    """Whether `x` is below 0."""
    return _less(_number("negative?", x), 0)


def _has_parity(name: str, n: Any, parity: int) -> Any:
    if type(n) is int:
        return n & 1 == parity
    if not isinstance(_number(name, n), Tensor) and _is_integer(n) is False:
        raise EshkolError("wrong-type", f"{name} needs an integer, got {mention(n)}")
    return _equal(ON_NUMBERS[ops.modulo](n, 2), parity)


@library.define("even?")
def _is_even(n: Any) -> Any:
    """Whether the integer `n` is a multiple of 2."""
    return _has_parity("even?", n, 0)


@library.define("odd?")
def _is_odd(n: Any) -> Any:
    """Whether the integer `n` is no multiple of 2."""
    return _has_parity("odd?", n, 1)


@library.define("inexact", "exact->inexact")
def inexact(x: Any) -> Any:
    """`x` as a float."""
    if type(x) in reals.EXACT:
        return nearest_float(x)
    return multiply(x if isinstance(x, Vector) else _number("inexact", x), 1.0)


@library.define("exact", "inexact->exact")
def _exact(x: Any) -> Any:
    """The integer or fraction that equals `x`. A number being differentiated stays as it is."""
    if isinstance(x, Tensor) or not _is_real(x):
        raise EshkolError("wrong-type", f"exact needs a real number, got {mention(x)}")
    if type(x) is float:
        if not math.isfinite(x):
            raise EshkolError("out-of-range", f"no exact number equals {mention(x)}")
        return simplest(Fraction(x))
    if is_exact(x) or is_known(x):
        return x
    whole = ops.cast(x, dtypes.I64)
    if not isinstance(whole, jax.Array):
        raise places.stop("a float becomes exact in", "use (cast x i64)")
    message = "compiled code has no exact number but an integer of fixed width"
    failures.require(
        ops.equal(ops.cast(whole, x.array.dtype), x.array), whole, "out-of-range", message
    )
    return as_number(whole)


@library.define("boolean?")
def _is_boolean(value: Any) -> bool:
    """Whether `value` is `#t` or `#f`."""
    return isinstance(value, bool | Truth)


@library.define("boolean=?")
def _same_booleans(a: Any, b: Any, *more: Any) -> bool:
    """Whether the booleans are all `#t` or all `#f`."""
    for value in (a, b, *more):
        if not _is_boolean(value):
            raise EshkolError("wrong-type", f"boolean=? needs booleans, got {mention(value)}")
    return len({plain(value) for value in (a, b, *more)}) == 1


@library.define("not")
def _not(value: Any) -> Any:
    """Whether `value` counts as false."""
    if type(value) is bool:
        return not value
    holds = verdict(value)
    return not holds if type(holds) is bool else Truth(ops.logical_not(holds))
