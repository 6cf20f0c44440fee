"""Calculus on formulas of real numbers, by SymPy.

A function with a kink is a `Piecewise`. SymPy's own would bring in real and imaginary parts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from typing import Any

import sympy

from eshkol_port.plugin import EshkolError, Symbol
from eshkol_symbolic.terms import Term, shown, size_of


def _either(test: Any, then: Any, otherwise: Any) -> Any:
    return sympy.Piecewise((then, test), (otherwise, True))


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
_TESTS = {"<": sympy.Lt, "<=": sympy.Le, ">": sympy.Gt, ">=": sympy.Ge, "=": sympy.Eq}
_LOGIC = {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: (lambda x, f=f: f(x)) for name, f in _SMOOTH.items()},
    **{name: (lambda a, b, f=f: f(a, b)) for name, f in _TESTS.items()},
    **_LOGIC,
    "+": sympy.Add,
    "*": sympy.Mul,
    "-": _folded(operator.sub, 0),
    "/": _folded(operator.truediv, 1),
    "expt": operator.pow,
    "square": lambda x: x**2,
    "sqrt": lambda x: sympy.sqrt(x),
    "sigmoid": lambda x: (1 + sympy.tanh(x / 2)) / 2,
    "if": _either,
    "abs": lambda x: _either(x >= 0, x, -x),
    "relu": lambda x: _either(x > 0, x, 0),
    "max": lambda *xs: reduce(lambda a, b: _either(a >= b, a, b), xs),
    "min": lambda *xs: reduce(lambda a, b: _either(a <= b, a, b), xs),
}
_NAMES = {kind: name for name, kind in (_SMOOTH | _TESTS | _LOGIC).items()} | {sympy.Abs: "abs"}
_CONSTANTS = {sympy.pi: ("acos", -1), sympy.E: ("exp", 1)}


class _Inexpressible(Exception):
    pass


def _read(term: Term) -> Any:
    match term:
        case Symbol():
            return sympy.Symbol(str(term), real=True)
        case bool():
            return sympy.sympify(term)
        case int() | Fraction():
            return sympy.Rational(term)
        case float() if math.isfinite(term):
            return sympy.Float(term)
        case [Symbol() as name, *operands] if name in _OPERATORS:
            parts = [*map(_read, operands)]
            with suppress(TypeError, ValueError):
                return _OPERATORS[name](*parts)
            raise EshkolError("wrong-type", f"{name} cannot take the operands in {shown(term)}")
        case [Symbol() as name, *_]:
            hint = f"a formula may use {' '.join(sorted(_OPERATORS))}"
            raise EshkolError("unsupported", f"there is no rule for {name}", hint=hint)
    raise EshkolError("wrong-type", f"{shown(term)} is no formula of real numbers")


def _call(name: str, *operands: Term) -> Term:
    return [Symbol(name), *operands]


def _written(x: Any) -> Term:
    if x.is_Symbol:
        return Symbol(x.name)
    if x.is_Rational:
        return int(x) if x.is_Integer else Fraction(x.p, x.q)
    if x.is_Float or x in (sympy.true, sympy.false):
        return float(x) if x.is_Float else bool(x)
    if x in _CONSTANTS:
        return _call(*_CONSTANTS[x])
    if x.func in _NAMES:
        return _call(_NAMES[x.func], *map(_written, x.args))
    if x.is_Add:
        return _sum(x)
    if x.is_Mul or x.is_Pow:
        return _product(x)
    if isinstance(x, sympy.Piecewise) and x.args[-1].cond is sympy.true:
        *tested, last = ((_written(each.cond), _written(each.expr)) for each in x.args)
        return reduce(lambda rest, each: _call("if", *each, rest), tested[::-1], last[1])
    if isinstance(x, sympy.Ne):
        return _call("not", _call("=", *map(_written, x.args)))
    if isinstance(x, sympy.ITE):
        return _call("if", *map(_written, x.args))
    if isinstance(x, sympy.sign):
        return _written(x.rewrite(sympy.Piecewise))
    raise _Inexpressible(x)


def _joined(name: str, terms: list[Term], unit: int) -> Term:
    return _call(name, *terms) if terms[1:] else terms[0] if terms else unit


def _sum(x: Any) -> Term:
    terms = x.as_ordered_terms()
    added = [_written(each) for each in terms if not each.could_extract_minus_sign()]
    taken = [_written(-each) for each in terms if each.could_extract_minus_sign()]
    if not added:
        return _call("-", _joined("+", taken, 0))
    return _call("-", _joined("+", added, 0), *taken) if taken else _call("+", *added)


def _product(x: Any) -> Term:
    factors = x.as_ordered_factors()
    if factors[0] == -1:
        return _call("-", _written(-x))
    powers = [each.args if each.is_Pow else (each, sympy.S.One) for each in factors]
    above = [_power(base, n) for base, n in powers if not n.is_negative]
    below = [_power(base, -n) for base, n in powers if n.is_negative]
    numerator = _joined("*", above, 1)
    return _call("/", numerator, _joined("*", below, 1)) if below else numerator


def _power(base: Any, exponent: Any) -> Term:
    if exponent == sympy.S.Half:
        return _call("sqrt", _written(base))
    return _written(base) if exponent == 1 else _call("expt", _written(base), _written(exponent))


def _under_lambda(term: Term, change: Callable[[Term], Term]) -> Term:
    match term:
        case ["lambda", list() as parameters, body]:
            return _call("lambda", parameters, _under_lambda(body, change))
    return change(term)


def derivative(formula: Term, variable: str) -> Term:
    def differentiated(term: Term) -> Term:
        x = _read(term)
        if not isinstance(x, sympy.Expr) or x.has(sympy.zoo, sympy.nan, sympy.I):
            raise EshkolError("out-of-range", f"{shown(term)} has no real value")
        try:
            return _written(x.diff(_read(Symbol(variable))))
        except _Inexpressible as error:
            message = f"the derivative of {shown(term)} holds {error}, which is no real formula"
            raise EshkolError("unsupported", message) from None

    return _under_lambda(formula, differentiated)


def simplified(formula: Term) -> Term:
    def shortest(term: Term) -> Term:
        x, found = _read(term), [term]
        for change in (lambda x: x, sympy.simplify):
            with suppress(_Inexpressible, TypeError):  # SymPy may compare what is not real.
                found.append(_written(change(x)))
        return min(reversed(found), key=size_of)

    return _under_lambda(formula, shortest)
