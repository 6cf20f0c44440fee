"""Formulas as data: a number, a symbol, or a list of an operator and its operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from eshkol_port.plugin import EshkolError, Symbol

Term = Any


def shown(term: Term) -> str:
    return f"({' '.join(map(shown, term))})" if isinstance(term, list) else str(term)


def size_of(term: Term) -> int:
    return 1 + sum(map(size_of, term[1:])) if isinstance(term, list) else 1


def rewrites(term: Term, rules: Sequence[Any]) -> list[Term]:
    """Return all that one use of a rule makes of `term`, each once."""
    for rule in rules:
        if not (isinstance(rule, list) and len(rule) == 2):
            message = f"a rule is a list of a pattern and its replacement, got {shown(rule)}"
            raise EshkolError("wrong-type", message)
        if unbound := _variables(rule[1]) - _variables(rule[0]):
            raise EshkolError("usage", f"the pattern of {shown(rule)} has no {min(unbound)}")
    return [*{shown(each): each for each in _rewritten(term, rules)}.values()]


def _is_variable(term: Term) -> bool:
    return isinstance(term, Symbol) and term.startswith("?")


def _variables(term: Term) -> set[str]:
    if isinstance(term, list):
        return set().union(*map(_variables, term))
    return {term} if _is_variable(term) else set()


def _rewritten(term: Term, rules: Sequence[Any]) -> Iterator[Term]:
    for pattern, replacement in rules:
        if _matches(pattern, term, bound := dict[str, Term]()):
            yield _filled(replacement, bound)
    for position in range(1, len(term)) if isinstance(term, list) else ():
        for part in _rewritten(term[position], rules):
            yield [*term[:position], part, *term[position + 1 :]]


def _matches(pattern: Term, term: Term, bound: dict[str, Term]) -> bool:
    if _is_variable(pattern):
        return bound.setdefault(pattern, term) == term
    if not (isinstance(pattern, list) and isinstance(term, list)):
        return pattern == term
    pairs = zip(pattern, term, strict=False)
    return len(pattern) == len(term) and all(_matches(*pair, bound) for pair in pairs)


def _filled(template: Term, bound: dict[str, Term]) -> Term:
    if isinstance(template, list):
        return [_filled(part, bound) for part in template]
    return bound[template] if _is_variable(template) else template
