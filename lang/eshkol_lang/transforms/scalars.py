"""The two tapes for Scheme numbers: reverse differentiation, and Taylor series.

Both compute with the language's own arithmetic, so they are exact on exact numbers, and nest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

from eshkol_lang import ops, places
from eshkol_lang.effects import stack
from eshkol_lang.effects.tensor_ops import TENSOR_OP
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.library.arithmetic import ON_NUMBERS, add, atan2, divide, multiply, negate, sign
from eshkol_lang.library.arithmetic import subtract as minus
from eshkol_lang.library.elements import plain
from eshkol_lang.tensors.op import Op
from eshkol_lang.transforms.tape import PURPOSE, Tape, Taped

Result = TypeVar("Result")

_square, _sqrt, _power = (ON_NUMBERS[op] for op in (ops.square, ops.sqrt, ops.power))


def _over(denominator: Any) -> Any:
    return divide(1.0, denominator)


def _share(a: Any, b: Any) -> Any:
    """The slope of `max(a, b)` in `a`. A tie gives each half, as it does in a tensor."""
    a, b = plain(a), plain(b)
    return 1 if a > b else 0.5 if a == b else 0


def _power_slope(x: Any, y: Any) -> Any:
    is_constant = not isinstance(y, Taped) and plain(y) == 0
    return 0 if is_constant else multiply(y, _power(x, minus(y, 1)))


def _exponent_slope(x: Any, y: Any) -> Any:
    return 0 if plain(x) == 0 else multiply(_power(x, y), ON_NUMBERS[ops.log](x))


_PARTIALS: dict[Op, Sequence[Callable[..., Any]]] = {
    ops.add: (lambda a, b: 1, lambda a, b: 1),
    ops.subtract: (lambda a, b: 1, lambda a, b: -1),
    ops.multiply: (lambda a, b: b, lambda a, b: a),
    ops.divide: (lambda a, b: divide(1, b), lambda a, b: negate(divide(divide(a, b), b))),
    ops.maximum: (_share, lambda a, b: _share(b, a)),
    ops.minimum: (lambda a, b: _share(b, a), _share),
    ops.modulo: (lambda a, b: 1, lambda a, b: negate(ON_NUMBERS[ops.floor_quotient](a, b))),
    ops.remainder: (lambda a, b: 1, lambda a, b: negate(ON_NUMBERS[ops.quotient](a, b))),
    ops.power: (_power_slope, _exponent_slope),
    atan2: (
        lambda y, x: multiply(x, _over(add(_square(x), _square(y)))),
        lambda y, x: multiply(negate(y), _over(add(_square(x), _square(y)))),
    ),
    ops.negate: (lambda x: -1,),
    ops.absolute: (sign,),
    ops.square: (lambda x: multiply(2, x),),
    ops.sqrt: (lambda x: divide(0.5, _sqrt(x)),),
    ops.exp: (ON_NUMBERS[ops.exp],),
    ops.log: (_over,),
    ops.sin: (ON_NUMBERS[ops.cos],),
    ops.cos: (lambda x: negate(ON_NUMBERS[ops.sin](x)),),
    ops.tan: (lambda x: add(1, _square(ON_NUMBERS[ops.tan](x))),),
    ops.asin: (lambda x: _over(_sqrt(minus(1, _square(x)))),),
    ops.acos: (lambda x: negate(_over(_sqrt(minus(1, _square(x))))),),
    ops.atan: (lambda x: _over(add(1, _square(x))),),
    ops.sinh: (ON_NUMBERS[ops.cosh],),
    ops.cosh: (ON_NUMBERS[ops.sinh],),
    ops.tanh: (lambda x: minus(1, _square(ON_NUMBERS[ops.tanh](x))),),
    ops.asinh: (lambda x: _over(_sqrt(add(_square(x), 1))),),
    ops.acosh: (lambda x: _over(_sqrt(minus(_square(x), 1))),),
    ops.atanh: (lambda x: _over(minus(1, _square(x))),),
}
_STEPWISE = {
    *(ops.equal, ops.less, ops.greater, ops.less_equal, ops.greater_equal, ops.is_nan),
    *(ops.is_infinite, ops.sign, ops.floor, ops.ceiling, ops.round_),
    *(ops.quotient, ops.floor_quotient),
}


def _real(number: Any) -> Any:
    if type(number) is complex:
        raise EshkolError("not-differentiable", "a complex number cannot be differentiated")
    return number


def attempt(differentiate: Callable[[], Result]) -> Result | None:
    """Return what `differentiate` gives, or None, with nothing changed, if a tape will not do."""
    if places.is_staging() or places.is_checking() or stack.nearest(TENSOR_OP):
        return None
    try:
        with places.tracing(PURPOSE):
            return differentiate()
    except (places.TraceStopped, machine.Escape):
        return None


class ReverseTape(Tape):
    """A number's mark is its position in `steps`, which holds its partial derivatives."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[list[tuple[int, Any]]] = []

    def variable(self, value: Any, partials: list[tuple[int, Any]] | None = None) -> Taped:
        self.steps.append(partials or [])
        return Taped(value, self, len(self.steps) - 1)

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        values = [self.value_of(operand) for operand in operands]
        result = _real(ON_NUMBERS[op](*values))
        if op in _STEPWISE:
            return result
        pairs = zip(operands, _PARTIALS[op], strict=True)
        return self.variable(
            result, [(x.mark, slope(*values)) for x, slope in pairs if self.holds(x)]
        )

    def slopes(self, result: Any, count: int) -> list[Any]:
        """Return the derivatives of `result` with respect to the first `count` variables."""
        found = {result.mark: 1} if self.holds(result) else {}
        for position in range(max(found, default=0), count - 1, -1):
            if (slope := found.pop(position, None)) is not None:
                for source, partial in self.steps[position]:
                    share = multiply(slope, partial)
                    found[source] = add(found[source], share) if source in found else share
        return [found.get(position, 0) for position in range(count)]


class SeriesTape(Tape):
    """A number's mark is its Taylor coefficients. Nested tapes would take exponential time."""

    def number(self, coefficients: Sequence[Any]) -> Any:
        return Taped(coefficients[0], self, coefficients) if coefficients[1:] else coefficients[0]

    def coefficients(self, number: Any, count: int) -> Sequence[Any]:
        return number.mark[:count] if self.holds(number) else [number, *[0] * (count - 1)]

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        if op in _STEPWISE:
            return ON_NUMBERS[op](*map(self.value_of, operands))
        count = min(len(operand.mark) for operand in operands if self.holds(operand))
        series = [self.coefficients(operand, count) for operand in operands]
        if op in (ops.multiply, ops.square):
            return self.number(_product(series[0], series[-1]))
        if op is ops.divide:
            return self.number(_ratio(*series))
        value = _real(ON_NUMBERS[op](*(each[0] for each in series)))
        if op is ops.power and all(map(self.holds, operands)):  # Two partials would branch.
            through_log = ON_NUMBERS[ops.exp](
                multiply(operands[1], ON_NUMBERS[ops.log](operands[0]))
            )
            return self.number([value, *through_log.mark[1:]])
        # The chain rule gives the result's derivative from series that are one term shorter.
        shorter = [self.number(each[:-1]) for each in series]
        shorter = [s if self.holds(x) else x for s, x in zip(shorter, operands, strict=True)]
        terms = [
            _product(self.coefficients(slope(*shorter), count - 1), _differentiated(each))
            for operand, each, slope in zip(operands, series, _PARTIALS[op], strict=True)
            if self.holds(operand)
        ]
        integrated = (
            divide(add(*column), n) for n, column in enumerate(zip(*terms, strict=True), 1)
        )
        return self.number([value, *integrated])


def _differentiated(series: Sequence[Any]) -> list[Any]:
    return [multiply(n, coefficient) for n, coefficient in enumerate(series) if n]


def _convolved(a: Sequence[Any], b: Sequence[Any], n: int) -> Any:
    """Return the coefficient `n` of a product, from as many terms as `a` has."""
    return reduce(add, (multiply(x, b[n - i]) for i, x in enumerate(a[: n + 1])), 0)


def _product(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [_convolved(a, b, n) for n in range(len(a))]


def _ratio(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for n, coefficient in enumerate(a):
        found.append(divide(minus(coefficient, _convolved(found, b, n)), b[0]))
    return found
