"""Arithmetic that takes Scheme numbers, free sizes, vectors and tensors alike.

Plain numbers are computed in Python. A number on a tape goes to its tape, and the rest to an op.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.data import Tensor, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, as_number, boxed, is_number
from eshkol_lang.library import reals
from eshkol_lang.library.exactness import checked_number
from eshkol_lang.ops.inference import ON_SIZES
from eshkol_lang.syntax.numerals import nearest_float, simplest
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.op import Op, op
from eshkol_lang.tensors.parameters import Array
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms.tape import Taped

library = Library()

ON_NUMBERS: dict[Op, Callable[..., Any]] = {}
"""Each op that is also arithmetic, as a function of just its own count of operands."""

_PLAIN = frozenset({int, float, Fraction, complex})


@op("atan2")
def atan2(y: Array, x: Array, /) -> Array:
    """The angle of the point `x`, `y`, from -π to π."""
    return jnp.arctan2(y, x)


def _operand(op: Op, value: Any) -> Any:
    if not is_number(value) and not isinstance(value, Tensor | Vector):
        raise EshkolError("wrong-type", f"{op.name} needs numbers or tensors, got {mention(value)}")
    return value


def _through(op: Op, *operands: Any) -> Any:
    tapes = [x.tape for x in operands if type(x) is Taped]
    if tapes and all(map(is_number, operands)):
        return max(tapes, key=lambda tape: tape.level).apply(op, operands)
    kinds = {type(_operand(op, operand)) for operand in operands}
    if Vector in kinds and not any(issubclass(kind, Tensor) for kind in kinds):
        return _elementwise(op, operands)
    if kinds <= {int, Size}:
        on_sizes = sizes.exact_quotient if op is ops.divide else ON_SIZES.get(op)
        if on_sizes and (size := on_sizes(*operands)) is not None:
            return size
    result = op(*operands)
    return checked_number(op, operands, result) if all(map(is_number, operands)) else boxed(result)


def _elementwise(op: Op, operands: Sequence[Any]) -> Vector:
    length, *others = {len(x.items) for x in operands if isinstance(x, Vector)}
    if others:
        message = f"{op.name} needs vectors of one length, got {length} and {others[0]}"
        raise EshkolError("shape-mismatch", message)
    columns = (x.items if isinstance(x, Vector) else [x] * length for x in operands)
    return Vector(map(ON_NUMBERS[op], *columns))


def _not_real(op: Op) -> EshkolError:
    return EshkolError("wrong-type", f"{op.name} needs real numbers, got a complex one")


def _unary(op: Op, compute: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        try:
            return compute(x) if type(x) in _PLAIN else _through(op, x)
        except TypeError:
            if type(x) is complex:
                raise _not_real(op) from None
            raise

    function.__doc__, ON_NUMBERS[op] = op.doc, function
    return function


def _binary(op: Op, compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        if type(a) not in _PLAIN or type(b) not in _PLAIN:
            return _through(op, a, b)
        try:
            result = compute(a, b)
        except ZeroDivisionError:
            raise EshkolError("division-by-zero", f"{op.name} got a divisor of 0") from None
        except OverflowError:
            result = function(*(x if type(x) is complex else nearest_float(x) for x in (a, b)))
        except TypeError:
            raise _not_real(op) from None
        return simplest(reals.paid_for(result)) if type(result) is Fraction else result

    function.__doc__, ON_NUMBERS[op] = op.doc, function
    return function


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

    fold.__doc__ = op.doc
    return fold


def _chain(op: Op, compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    test = _binary(op, compare)

    def chain(a: Any, b: Any, *more: Any) -> Any:
        verdict = test(a, b)
        if type(verdict) is bool and not more:
            return verdict
        verdicts = [verdict, *(test(left, right) for left, right in pairwise((b, *more)))]
        if all(type(each) is bool for each in verdicts):
            return all(verdicts)
        if not more and not isinstance(verdict, Vector):  # A vector would count as true.
            return verdict
        joined = reduce(ops.logical_and, verdicts, True)
        has_many = any(isinstance(each, Tensor | Vector) for each in verdicts)
        return boxed(joined) if has_many else as_number(joined)

    chain.__doc__ = op.doc
    return chain


negate = _unary(ops.negate, operator.neg)
sign = _unary(ops.sign, reals.sign)
add = _folding(ops.add, operator.add, 0)
subtract = _folding(ops.subtract, operator.sub, single=negate)
multiply = _folding(ops.multiply, reals.multiply, 1)
divide = _folding(ops.divide, reals.divide, single=lambda x: ON_NUMBERS[ops.divide](1, x))

_PROCEDURES: dict[Op, Callable[..., Any]] = {
    ops.negate: negate,
    ops.sign: sign,
    ops.add: add,
    ops.subtract: subtract,
    ops.multiply: multiply,
    ops.divide: divide,
    ops.maximum: _folding(ops.maximum, reals.extreme(max)),
    ops.minimum: _folding(ops.minimum, reals.extreme(min)),
    ops.equal: _chain(ops.equal, operator.eq),
    ops.less: _chain(ops.less, operator.lt),
    ops.greater: _chain(ops.greater, operator.gt),
    ops.less_equal: _chain(ops.less_equal, operator.le),
    ops.greater_equal: _chain(ops.greater_equal, operator.ge),
    ops.quotient: _binary(ops.quotient, reals.quotient),
    ops.floor_quotient: _binary(ops.floor_quotient, operator.floordiv),
    ops.remainder: _binary(ops.remainder, reals.remainder),
    ops.modulo: _binary(ops.modulo, operator.mod),
    ops.power: _binary(ops.power, reals.power),
    atan2: _binary(atan2, reals.transcendental("atan2")),
    ops.absolute: _unary(ops.absolute, abs),
    ops.square: _unary(ops.square, lambda x: reals.multiply(x, x)),
    ops.sqrt: _unary(ops.sqrt, reals.sqrt),
    ops.floor: _unary(ops.floor, reals.rounding(math.floor)),
    ops.ceiling: _unary(ops.ceiling, reals.rounding(math.ceil)),
    ops.round_: _unary(ops.round_, reals.rounding(round)),
    ops.is_nan: _unary(ops.is_nan, lambda x: x != x),
    ops.is_infinite: _unary(ops.is_infinite, lambda x: abs(x) == math.inf),
}
_PROCEDURES |= {
    each: _unary(each, reals.transcendental(each.name))
    for each in (
        *(ops.exp, ops.log, ops.sin, ops.cos, ops.tan, ops.asin, ops.acos, ops.atan),
        *(ops.sinh, ops.cosh, ops.tanh, ops.asinh, ops.acosh, ops.atanh),
    )
}
GENERIC_OPS = frozenset(_PROCEDURES)
for _op, _function in _PROCEDURES.items():
    library.define(_op.name)(_function)
library.define("mod", "floor-remainder")(ON_NUMBERS[ops.modulo])
library.define("truncate-remainder")(ON_NUMBERS[ops.remainder])
library.define("truncate-quotient")(ON_NUMBERS[ops.quotient])
library.define("pow")(ON_NUMBERS[ops.power])
library.define("ceil")(ON_NUMBERS[ops.ceiling])


@library.define("log")
def _log(x: Any, base: Any = None) -> Any:
    """The natural logarithm, or the logarithm to `base`."""
    log = ON_NUMBERS[ops.log]
    return log(x) if base is None else divide(log(x), log(base))


@library.define("atan")
def _atan(y: Any, x: Any = None) -> Any:
    """The inverse tangent of `y`, or the angle of the point `x`, `y`."""
    return ON_NUMBERS[ops.atan](y) if x is None else ON_NUMBERS[atan2](y, x)


@library.define("truncate", "trunc")
def _truncate(x: Any) -> Any:
    """`x` rounded towards zero."""
    return multiply(sign(x), ON_NUMBERS[ops.floor](ON_NUMBERS[ops.absolute](x)))
