"""Calculus on formulas of real numbers, by SymPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from typing import Any

import sympy

from eshkol_port.plugin import EshkolError, Symbol
from eshkol_symbolic.terms import Term, shown, size_of


class _Choice(sympy.Function):
    """An `if`, whose test SymPy sees only as a symbol.

    Its own `Piecewise` tries to solve tests, and its `Abs` brings in imaginary parts.
    """

    is_real = True

    @classmethod
    def eval(cls, test: Any, then: Any, otherwise: Any) -> Any:
        return then if then == otherwise else None

    def _eval_derivative(self, x: Any) -> Any:
        test, *sides = self.args
        return _Choice(test, *(side.diff(x) for side in sides))


class _Sigmoid(sympy.Function):
    """Spelled out, it and its derivatives would overflow or cancel."""

    is_real = True

    def fdiff(self, argindex: int = 1) -> Any:
        return self * _Sigmoid(-self.args[0])


def _folded(combine: Callable[[Any, Any], Any], unit: int) -> Callable[..., Any]:
    """With one operand, it is combined with the unit, as `-` and `/` do."""
    return lambda first, *rest: reduce(combine, rest, first) if rest else combine(unit, first)


_SMOOTH = {
    name: getattr(sympy, name)
    for name in (
        *("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "erf"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    )
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: (lambda x, f=f: f(x)) for name, f in _SMOOTH.items()},
    "+": sympy.Add,
    "*": sympy.Mul,
    "-": _folded(operator.sub, 0),
    "/": _folded(operator.truediv, 1),
    "expt": operator.pow,
    "square": lambda x: x**2,
    "sqrt": lambda x: sympy.sqrt(x),
    "sigmoid": lambda x: _Sigmoid(x),
}
_KINKS: dict[str, Callable[..., tuple[Term, Term, Term]]] = {
    "if": lambda test, then, otherwise: (test, then, otherwise),
    "abs": lambda x: (_call(">=", x, 0), x, _call("-", x)),
    "relu": lambda x: (_call(">", x, 0), x, 0),
    "max": lambda a, *rest: (_call(">=", a, b := _joined("max", rest, a)), a, b),
    "min": lambda a, *rest: (_call("<=", a, b := _joined("min", rest, a)), a, b),
}
_NAMES = {kind: name for name, kind in _SMOOTH.items()} | {
    sympy.Abs: "abs",
    _Choice: "if",
    _Sigmoid: "sigmoid",
}
_CONSTANTS = {sympy.pi: ("acos", -1), sympy.E: ("exp", 1)}


class _Inexpressible(Exception):
    pass


def _call(name: str, *operands: Term) -> Term:
    return [Symbol(name), *operands]


def _joined(name: str, terms: Sequence[Term], empty: Term) -> Term:
    return _call(name, *terms) if terms[1:] else terms[0] if terms else empty


class _Translation:
    """Between a formula and SymPy. What SymPy cannot see into is spelled as it was read."""

    def __init__(self) -> None:
        self._spelled: dict[Any, Term] = {}

    def read(self, term: Term) -> Any:
        match term:
            case Symbol():
                return sympy.Symbol(str(term), real=True)
            case int() | Fraction() if not isinstance(term, bool):
                return sympy.Rational(term)
            case float() if math.isfinite(term):
                return sympy.Float(term)
            case [Symbol() as name, *operands] if name in _OPERATORS or name in _KINKS:
                with suppress(TypeError):
                    if name in _KINKS:
                        return self._choice(term, *_KINKS[name](*operands))
                    return _OPERATORS[name](*map(self.read, operands))
                raise EshkolError("wrong-type", f"{name} cannot take the operands in {shown(term)}")
            case [Symbol() as name, *_]:
                hint = f"a formula may use {' '.join(sorted([*_OPERATORS, *_KINKS]))}"
                raise EshkolError("unsupported", f"there is no rule for {name}", hint=hint)
        raise EshkolError("wrong-type", f"{shown(term)} is no formula of real numbers")

    def _choice(self, term: Term, test: Term, *sides: Term) -> Any:
        self._spelled[opaque := sympy.Symbol(shown(test), positive=True)] = test
        if (
            isinstance(choice := _Choice(opaque, *map(self.read, sides)), _Choice)
            and term[0] != "if"
        ):
            self._spelled.setdefault(choice, term)
        return choice

    def written(self, x: Any) -> Term:
        if x in self._spelled:
            return self._spelled[x]
        if x.is_Symbol:
            return Symbol(x.name)
        if x.is_Rational:
            return int(x) if x.is_Integer else Fraction(x.p, x.q)
        if x.is_Float:
            return float(x)
        if x in _CONSTANTS:
            return _call(*_CONSTANTS[x])
        if x.func in _NAMES:
            return _call(_NAMES[x.func], *map(self.written, x.args))
        if isinstance(x, sympy.sign):
            return _call("if", _call(">=", self.written(x.args[0]), 0), 1, -1)
        if x.is_Add:
            return self._sum(x)
        if x.is_Mul or x.is_Pow:
            return self._product(x)
        raise _Inexpressible(x)

    def _sum(self, x: Any) -> Term:
        terms = x.as_ordered_terms()
        added = [self.written(each) for each in terms if not each.could_extract_minus_sign()]
        taken = [self.written(-each) for each in terms if each.could_extract_minus_sign()]
        if not added:
            return _call("-", _joined("+", taken, 0))
        return _call("-", _joined("+", added, 0), *taken) if taken else _call("+", *added)

    def _product(self, x: Any) -> Term:
        factors = x.as_ordered_factors()
        if factors[0] == -1:
            return _call("-", self.written(-x))
        powers = [each.args if each.is_Pow else (each, sympy.S.One) for each in factors]
        above = [self._power(base, n) for base, n in powers if not n.is_negative]
        below = [self._power(base, -n) for base, n in powers if n.is_negative]
        numerator = _joined("*", above, 1)
        return _call("/", numerator, _joined("*", below, 1)) if below else numerator

    def _power(self, base: Any, exponent: Any) -> Term:
        if exponent == 1:
            return self.written(base)
        if exponent == sympy.S.Half:
            return _call("sqrt", self.written(base))
        return _call("expt", self.written(base), self.written(exponent))


def _under_lambda(term: Term, change: Callable[[Term], Term]) -> Term:
    match term:
        case ["lambda", list() as parameters, body]:
            return _call("lambda", parameters, _under_lambda(body, change))
    return change(term)


def derivative(formula: Term, variable: str) -> Term:
    def differentiated(term: Term) -> Term:
        x = (translation := _Translation()).read(term)
        if x.has(sympy.zoo, sympy.nan, sympy.I):
            raise EshkolError("out-of-range", f"{shown(term)} has no real value")
        try:
            slope = x.diff(translation.read(Symbol(variable)))
            # SymPy divides a power by its base, which fails at 0.
            return translation.written(sympy.powsimp(slope, deep=True, combine="exp"))
        except _Inexpressible as error:
            message = f"the derivative of {shown(term)} holds {error}, which is no real formula"
            raise EshkolError("unsupported", message) from None

    return _under_lambda(formula, differentiated)


def simplified(formula: Term) -> Term:
    def shortest(term: Term) -> Term:
        x, found = (translation := _Translation()).read(term), [term]
        for change in (lambda x: x, sympy.simplify):
            with suppress(_Inexpressible, TypeError):  # SymPy may compare what is not real.
                found.append(translation.written(change(x)))
        return min(reversed(found), key=size_of)

    return _under_lambda(formula, shortest)
