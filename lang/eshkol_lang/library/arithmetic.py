"""Arithmetic that takes Scheme numbers, free sizes and tensors alike.

Numbers are computed in Python and exactly where they can be. Anything else goes to an op.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.branching import is_true
from eshkol_lang.evaluator.procedures import Library, Primitive, as_number, boxed, is_number
from eshkol_lang.ops.inference import ON_SIZES
from eshkol_lang.syntax.numerals import simplest
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Size

library = Library()

_PLAIN = frozenset({int, float, Fraction})
_EXACT = frozenset({int, Fraction})


def _operand(op: Op, value: Any) -> Any:
    if not is_number(value) and not isinstance(value, Tensor):
        raise EshkolError("wrong-type", f"{op.name} needs numbers or tensors, got {mention(value)}")
    return value


def _through(op: Op, *values: Any) -> Any:
    operands = [_operand(op, value) for value in values]
    if all(type(operand) in (int, Size) for operand in operands):
        on_sizes = sizes.exact_quotient if op is ops.divide else ON_SIZES.get(op)
        if on_sizes and (size := on_sizes(*operands)) is not None:
            return size
    result = op(*operands)
    return as_number(result) if all(map(is_number, operands)) else boxed(result)


def _unary(op: Op, compute: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: compute(x) if type(x) in _PLAIN else _through(op, x)


def _binary(op: Op, compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def combine(a: Any, b: Any) -> Any:
        if type(a) not in _PLAIN or type(b) not in _PLAIN:
            return _through(op, a, b)
        try:
            result = compute(a, b)
        except ZeroDivisionError:
            raise EshkolError("division-by-zero", f"{op.name} got a divisor of 0") from None
        except OverflowError:
            result = compute(to_float(a), to_float(b))
        return simplest(result) if type(result) is Fraction else result

    return combine


def to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _ieee(function: Callable[..., Any], *numbers: Any) -> float:
    """Compute as hardware does, with an infinity or NaN where Python would raise."""
    with np.errstate(all="ignore"):
        return float(function(*map(to_float, numbers)))


def _divide(a: Any, b: Any) -> Any:
    if type(a) in _EXACT and type(b) in _EXACT:
        return Fraction(a, b)
    return a / b if b else _ieee(np.divide, a, b)


def _quotient(a: Any, b: Any) -> Any:
    whole = abs(a) // abs(b)
    return whole if (a < 0) == (b < 0) else -whole


def _power(base: Any, exponent: Any) -> Any:
    if type(base) in _EXACT and type(exponent) is int:
        return Fraction(base) ** exponent
    return _ieee(np.power, base, exponent)


def _sqrt(x: Any) -> Any:
    if type(x) in _EXACT and x >= 0:
        root = Fraction(math.isqrt(x.numerator), math.isqrt(x.denominator))
        if root * root == x:
            return simplest(root)
    return _ieee(np.sqrt, x)


def _rounding(to_integer: Callable[[Any], int]) -> Callable[[Any], Any]:
    def rounded(x: Any) -> Any:
        if type(x) in _EXACT:
            return to_integer(x)
        return math.copysign(to_integer(x), x) if math.isfinite(x) else x

    return rounded


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def extreme(a: Any, b: Any) -> Any:
        if type(a) in _EXACT and type(b) in _EXACT:
            return pick(a, b)
        return math.nan if a != a or b != b else to_float(pick(a, b))

    return extreme


def _folding(op: Op, compute: Any, empty: Any = None, single: Any = None) -> Callable[..., Any]:
    combine = _binary(op, compute)

    def fold(*numbers: Any) -> Any:
        if len(numbers) == 2:
            return combine(*numbers)
        if len(numbers) == 1:
            return single(numbers[0]) if single else _operand(op, numbers[0])
        if not numbers and empty is None:
            raise EshkolError("arity", f"{op.name} takes at least 1 argument, got 0")
        return reduce(combine, numbers) if numbers else empty

    return fold


def _chain(op: Op, compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    test = _binary(op, compare)

    def chain(first: Any, second: Any, *rest: Any) -> Any:
        if not rest:
            return test(first, second)
        verdicts = [test(a, b) for a, b in pairwise((first, second, *rest))]
        if any(isinstance(verdict, Tensor) for verdict in verdicts):
            return Tensor(reduce(ops.logical_and, verdicts))
        return all(verdicts)

    return chain


_negate = _unary(ops.negate, operator.neg)
_ratio = _binary(ops.divide, _divide)

_PROCEDURES: dict[Op, Callable[..., Any]] = {
    ops.add: _folding(ops.add, operator.add, 0),
    ops.multiply: _folding(ops.multiply, operator.mul, 1),
    ops.subtract: _folding(ops.subtract, operator.sub, single=_negate),
    ops.divide: _folding(ops.divide, _divide, single=lambda x: _ratio(1, x)),
    ops.maximum: _folding(ops.maximum, _extreme(max)),
    ops.minimum: _folding(ops.minimum, _extreme(min)),
}
_PROCEDURES |= {
    op: _chain(op, compare)
    for op, compare in {
        ops.equal: operator.eq,
        ops.less: operator.lt,
        ops.greater: operator.gt,
        ops.less_equal: operator.le,
        ops.greater_equal: operator.ge,
    }.items()
}
_PROCEDURES |= {
    op: _binary(op, compute)
    for op, compute in {
        ops.quotient: _quotient,
        ops.floor_quotient: operator.floordiv,
        ops.remainder: lambda a, b: a - b * _quotient(a, b),
        ops.modulo: operator.mod,
        ops.power: _power,
    }.items()
}
_PROCEDURES |= {
    op: _unary(op, compute)
    for op, compute in {
        ops.absolute: abs,
        ops.square: lambda x: x * x,
        ops.sqrt: _sqrt,
        ops.floor: _rounding(math.floor),
        ops.ceiling: _rounding(math.ceil),
        ops.round_: _rounding(round),
        ops.is_nan: lambda x: x != x,
        ops.is_infinite: lambda x: x in (math.inf, -math.inf),
    }.items()
}


def _transcendental(op: Op) -> Callable[[Any], Any]:
    def compute(x: Any) -> float:
        try:
            return getattr(math, op.name)(x)
        except (ValueError, OverflowError):
            return _ieee(getattr(np, op.name), x)

    return _unary(op, compute)


_PROCEDURES |= {
    op: _transcendental(op)
    for op in (
        *(ops.exp, ops.log, ops.sin, ops.cos, ops.tan, ops.asin, ops.acos, ops.atan),
        *(ops.sinh, ops.cosh, ops.tanh, ops.asinh, ops.acosh, ops.atanh),
    )
}
GENERIC_OPS = frozenset(_PROCEDURES)
library |= {op.name: Primitive(op.name, function) for op, function in _PROCEDURES.items()}


@library.define("number?")
def _is_number(value: Any) -> bool:
    return is_number(value)


@library.define("integer?")
def _is_integer(value: Any) -> bool:
    return type(value) in (int, Size) or (type(value) is float and value.is_integer())


@library.define("inexact")
def _inexact(x: Any) -> Any:
    return x if isinstance(x, Scalar) else _PROCEDURES[ops.multiply](x, 1.0)


@library.define("not")
def _not(value: Any) -> bool:
    return value is False or not is_true(value)
