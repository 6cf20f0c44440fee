"""`diff`: the derivative of a formula, as a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from eshkol_lang.data import Symbol, make_list
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import malformed, parts
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.scope import Cell, Scope, Special
from eshkol_lang.syntax.forms import Form, Group, Name, starts_with, syntax_error, to_datum
from eshkol_lang.syntax.numerals import Real, simplest

# A number, a name as a `str`, or a tuple of an operator's name and its operands.
Term = Any


def _term(form: Form) -> Term:
    if isinstance(form, Name):
        return form.text
    if isinstance(form, Group):
        if form.opener == "(" and form.items and isinstance(form.items[0], Name) and not form.tail:
            return tuple(map(_term, form.items))
    elif type(number := to_datum(form)) in (int, float, Fraction):
        return number
    raise syntax_error(form, "diff needs a formula of numbers, names and calls")


def _datum(term: Term) -> Any:
    if isinstance(term, tuple):
        return make_list(map(_datum, term))
    if isinstance(term, Fraction):
        return simplest(term)
    return Symbol(term) if isinstance(term, str) else term


def _joined(operator: str, terms: list[Term], empty: int) -> Term:
    return (operator, *terms) if terms[1:] else terms[0] if terms else empty


def _sum(*terms: Term) -> Term:
    if all(isinstance(term, Real) for term in terms):
        return sum(terms)
    return _joined("+", [term for term in terms if term != 0], 0)


def _product(*terms: Term) -> Term:
    number = math.prod(term for term in terms if isinstance(term, Real))
    rest = [term for term in terms if not isinstance(term, Real)]
    return 0 if number == 0 else _joined("*", rest if number == 1 else [number, *rest], 1)


def _difference(a: Term, b: Term) -> Term:
    if isinstance(a, Real) and isinstance(b, Real):
        return a - b
    return a if b == 0 else ("-", b) if a == 0 else ("-", a, b)


def _quotient(a: Term, b: Term) -> Term:
    return a if a == 0 or b == 1 else ("/", a, b)


def _square(u: Term) -> Term:
    return "*", u, u


_SLOPES: dict[str, Callable[[Term], Term]] = {
    "sin": lambda u: ("cos", u),
    "cos": lambda u: ("-", ("sin", u)),
    "tan": lambda u: ("/", 1, _square(("cos", u))),
    "asin": lambda u: ("/", 1, ("sqrt", ("-", 1, _square(u)))),
    "acos": lambda u: ("/", -1, ("sqrt", ("-", 1, _square(u)))),
    "atan": lambda u: ("/", 1, ("+", 1, _square(u))),
    "sinh": lambda u: ("cosh", u),
    "cosh": lambda u: ("sinh", u),
    "tanh": lambda u: ("-", 1, _square(("tanh", u))),
    "exp": lambda u: ("exp", u),
    "log": lambda u: ("/", 1, u),
    "sqrt": lambda u: ("/", 1, ("*", 2, ("sqrt", u))),
    "square": lambda u: ("*", 2, u),
    "abs": lambda u: ("/", u, ("abs", u)),
}


def _mentions(term: Term, x: str) -> bool:
    return any(_mentions(part, x) for part in term[1:]) if isinstance(term, tuple) else term == x


def _derivative(term: Term, x: str, form: Form) -> Term:
    def d(part: Term) -> Term:
        return _derivative(part, x, form)

    match term:
        case ("lambda", parameters, body):
            return "lambda", parameters, d(body)
        case _ if not _mentions(term, x):
            return 0
        case str():
            return 1
        case ("+", *terms):
            return _sum(*map(d, terms))
        case ("-", u):
            return _difference(0, d(u))
        case ("-", u, *rest):
            return _difference(d(u), _sum(*map(d, rest)))
        case ("*", u, v) if u == v:
            return _product(2, u, d(u))
        case ("*", *factors):
            varied = ((*factors[:i], d(u), *factors[i + 1 :]) for i, u in enumerate(factors))
            return _sum(*(_product(*each) for each in varied))
        case ("/", v):
            return d(("/", 1, v))
        case ("/", u, *rest):
            if not _mentions(v := _joined("*", rest, 1), x):
                return _quotient(d(u), v)
            return _quotient(_difference(_product(d(u), v), _product(u, d(v))), _square(v))
        case ("expt" | "pow" as power, u, n):
            lower = _difference(n, 1)
            lowered = 1 if lower == 0 else u if lower == 1 else (power, u, lower)
            return _sum(_product(n, lowered, d(u)), _product(term, ("log", u), d(n)))
        case (name, u) if name in _SLOPES:
            return _product(_SLOPES[name](u), d(u))
    hint = "(derivative f x) differentiates any procedure at a point"
    raise syntax_error(form, f"diff has no rule for this use of {term[0]}", hint)


def _unquoted(form: Form) -> Form:
    return form.items[1] if starts_with(form, "quote") and len(form.items) == 2 else form


def _diff(form: Group, scope: Scope) -> Node:
    """`(diff formula x)` is the derivative of `formula` by `x`, as data. Neither is evaluated."""
    formula, x = map(_unquoted, parts(form, "(diff formula name)", 2))
    if not isinstance(x, Name):
        raise malformed(form, "(diff formula name)")
    if isinstance(formula, Name) and formula.text != x.text:
        meaning = scope.lookup(formula.identifier)
        if isinstance(meaning, Cell) and isinstance(meaning.value, Procedure):
            hint = f"use (derivative {formula.text})"
            raise syntax_error(formula, "diff needs a formula, not a procedure", hint)
    return nodes.Constant(_datum(_derivative(_term(formula), x.text, formula)))


FORMS = {"diff": Special(_diff)}
