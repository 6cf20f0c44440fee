"""Sizes that are not numbers yet: polynomials over names, with integer coefficients.

Arithmetic that comes out constant returns a plain `int`, so a `Size` always depends on something.
`==` asks whether two sizes are the same expression; `compare` asks what holds for all values.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from eshkol_lang.errors import EshkolError

_MOST_TERMS = 4096
_HUGE = 1e300  # A float cannot hold every integer.
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Variable:
    """A size known only at run time. One that is `signed` may also be negative."""

    name: str
    signed: bool = False
    serial: int = field(default_factory=lambda: next(_serials))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Formula:
    """A size that is no polynomial: `floor-quotient`, `min`, `max` or `broadcast` of others."""

    operator: str
    operands: tuple[Dim, ...]

    def __str__(self) -> str:
        return f"{self.operator}({', '.join(map(str, self.operands))})"


Factor = Variable | Formula
Monomial = tuple[Factor, ...]


class Size:
    """A sum of terms, each an integer times a product of factors.

    `length` is about how many words it takes to write out.
    """

    __slots__ = ("length", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0])))
        self.length: int = sum(
            1 + count.bit_length() // 4 + sum(map(_length, monomial))
            for monomial, count in terms.items()
        )

    @property
    def factor(self) -> Factor | None:
        """The single factor that this size is, if it is nothing more."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Dim) -> Dim:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        if len(self.terms) * len(_terms(other)) > _MOST_TERMS:
            hint = "give some of the free sizes a fixed value"
            raise EshkolError("unsupported", "a product of sizes has too many terms", hint=hint)
        total: Counter[Monomial] = Counter()
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            total[tuple(sorted(left + right, key=_order))] += a * b
        return _polynomial(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = [
            "*".join(map(str, monomial if count == 1 and monomial else (count, *monomial)))
            for monomial, count in self.terms.items()
        ]
        return "+".join(parts).replace("-1*", "-").replace("+-", "-")


Dim = int | Size
Shape = tuple[Dim, ...]


def variable(name: str = "?", *, signed: bool = False) -> Size:
    """Return a new size, independent of every other."""
    return _of(Variable(name, signed))


def mark() -> int:
    """Return a number that tells the sizes made so far from all later ones."""
    return next(_serials)


def predates(size: Dim, mark: int) -> bool:
    return all(
        f.serial < mark if isinstance(f, Variable) else all(predates(x, mark) for x in f.operands)
        for monomial in _terms(size)
        for f in monomial
    )


def _of(factor: Factor) -> Size:
    return Size({(factor,): 1})


def _terms(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _length(factor: Factor) -> int:
    operands = factor.operands if isinstance(factor, Formula) else ()
    return 1 + sum(each.length if isinstance(each, Size) else 1 for each in operands)


def _order(factor: Factor) -> tuple:
    if isinstance(factor, Variable):
        return 0, factor.serial
    return 1, factor.operator, tuple(map(_sort_key, factor.operands))


def _rank(monomial: Monomial) -> tuple:
    return -len(monomial), tuple(map(_order, monomial))


def _sort_key(size: Dim) -> tuple:
    return tuple((_rank(monomial), count) for monomial, count in _terms(size).items())


def _polynomial(terms: Mapping[Monomial, int]) -> Dim:
    terms = {monomial: count for monomial, count in terms.items() if count}
    return Size(terms) if terms.keys() - {()} else terms.get((), 0)


def substituted(size: Dim, values: Mapping[Variable, Dim]) -> Dim:
    """Return `size` with `values` in the places of those variables."""

    def of(factor: Factor) -> Dim:
        if isinstance(factor, Variable):
            return substituted(values[factor], values) if factor in values else _of(factor)
        first, *rest = (substituted(operand, values) for operand in factor.operands)
        if factor.operator == "floor-quotient":
            return first // rest[0] if rest[0] != 0 else _of(factor)
        if factor.operator == "broadcast":
            return reduce(
                lambda a, b: a if (both := broadcast(a, b)) is None else both, rest, first
            )
        return (minimum if factor.operator == "min" else maximum)(first, *rest)

    return sum(product([count, *map(of, factors)]) for factors, count in _terms(size).items())


def factors_in(size: Dim) -> Iterator[Factor]:
    """Yield the variables and the formulas, and all that is in those."""
    for factor in itertools.chain.from_iterable(_terms(size)):
        yield factor
        for operand in factor.operands if isinstance(factor, Formula) else ():
            yield from factors_in(operand)


def has_size(setting: object) -> bool:
    """Return whether `setting` is a free size, or a tuple with one somewhere in it."""
    return any(map(has_size, setting)) if isinstance(setting, tuple) else isinstance(setting, Size)


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return `dividend / divisor` if long division leaves nothing over."""
    if divisor == 0:
        return None
    leading, leading_count = next(iter(_terms(divisor).items()))
    quotient: Dim = 0
    while dividend != 0:
        monomial, count = next(iter(_terms(dividend).items()))
        if count % leading_count or Counter(leading) - Counter(monomial):
            return None
        rest = tuple((Counter(monomial) - Counter(leading)).elements())
        step = _polynomial({rest: count // leading_count})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _floor_quotient(dividend: Dim, divisor: Dim) -> Dim:
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Size):
        return _of(Formula("floor-quotient", (dividend, divisor)))
    # Whole multiples of the divisor come out, so that equal sizes get one spelling.
    terms = _terms(dividend)
    whole = _polynomial({m: n // divisor for m, n in terms.items() if not m or n % divisor == 0})
    rest = dividend - whole * divisor
    return (
        whole if isinstance(rest, int) else whole + _of(Formula("floor-quotient", (rest, divisor)))
    )


def bounds(size: Dim) -> tuple[float, float]:
    """Return the least and the greatest value that `size` can have, or infinities."""
    low = high = 0.0
    for monomial, count in _terms(size).items():
        interval: Sequence[float] = (max(-_HUGE, min(count, _HUGE)),) * 2
        for factor in monomial:
            corners = [a * b if a and b else 0 for a in interval for b in _factor_bounds(factor)]
            interval = min(corners), max(corners)
        low, high = low + interval[0], high + interval[1]
    return low, high


def _factor_bounds(factor: Factor) -> tuple[float, float]:
    if isinstance(factor, Variable):
        return -math.inf if factor.signed else 0, math.inf
    lows, highs = zip(*map(bounds, factor.operands), strict=True)
    if factor.operator in ("min", "max"):
        pick = min if factor.operator == "min" else max
        return pick(lows), pick(highs)
    return 0 if factor.operator == "broadcast" or min(lows) >= 0 else -math.inf, math.inf


def compare(test: Callable[[float, int], bool], left: Dim, right: Dim) -> bool | None:
    """Return whether the comparison `test` holds of two sizes, or None if that depends."""
    low, high = bounds(left - right)
    verdicts = {test(low, 0), test(high, 0), *([test(0, 0)] if low <= 0 <= high else [])}
    return verdicts.pop() if len(verdicts) == 1 else None


def differ(left: Dim, right: Dim) -> bool:
    """Return whether two sizes are provably unequal."""
    if isinstance(left, int) and isinstance(right, int):
        return left != right
    low, high = bounds(left - right)
    return low > 0 or high < 0


def is_natural(size: Dim) -> bool:
    """Return whether `size` is provably not negative."""
    return size >= 0 if isinstance(size, int) else bounds(size)[0] >= 0


def _operands(operator: str, size: Dim) -> tuple[Dim, ...]:
    """Return what `size` is the minimum, maximum or broadcast of: itself, if nothing else."""
    factor = size.factor if isinstance(size, Size) else None
    is_one = isinstance(factor, Formula) and factor.operator == operator
    return factor.operands if isinstance(factor, Formula) and is_one else (size,)


def _combine(operator: str, sizes: Iterable[Dim], absorbs: Callable[[Dim, Dim], bool]) -> Dim:
    kept: list[Dim] = []
    for size in (operand for whole in sizes for operand in _operands(operator, whole)):
        if not any(absorbs(other, size) for other in kept):
            kept = [other for other in kept if not absorbs(size, other)] + [size]
    return _of(Formula(operator, tuple(sorted(kept, key=_sort_key)))) if kept[1:] else kept[0]


def minimum(*sizes: Dim) -> Dim:
    return _combine("min", sizes, lambda a, b: is_natural(b - a))


def maximum(*sizes: Dim) -> Dim:
    return _combine("max", sizes, lambda a, b: is_natural(a - b))


def broadcast(left: Dim, right: Dim) -> Dim | None:
    """Return the size that two broadcast to whenever they do, or None if they never do."""
    if isinstance(left, int) and isinstance(right, int):
        return left if right in (1, left) else right if left == 1 else None
    return _combine("broadcast", (left, right), _stretches)


def _stretches(size: Dim, other: Dim) -> bool:
    """Return whether broadcasting `other` against `size` can only give `size`."""
    return other in (1, size) or (isinstance(size, int) and size != 1) or is_capped(size, other)


def other_bounds(size: Dim, cap: Dim) -> Dim | None:
    """Return `n` if `size` is min(n, cap)."""
    others = [operand for operand in _operands("min", size) if operand != cap]
    return minimum(*others) if others and cap in _operands("min", size) else None


def is_capped(size: Dim, other: Dim) -> bool:
    """Return whether `other` is like min(size, 512), which broadcasts against it only if equal."""
    caps = [operand for operand in _operands("min", other) if operand != size]
    fixed = all(isinstance(cap, int) and cap > 1 for cap in caps)
    return other != size and size in _operands("min", other) and fixed


def show_shape(shape: Iterable[object]) -> str:
    return f"[{' '.join(map(str, shape))}]"
