"""The module `eshkol/symbolic`."""

from __future__ import annotations

from importlib import import_module, resources
from types import ModuleType
from typing import Any

from eshkol_port.plugin import BuiltinModule, Callback, needing, procedure
from eshkol_symbolic import searching, terms, tokens


def _algebra() -> ModuleType:
    with needing("eshkol-port[symbolic]"):
        return import_module("eshkol_symbolic.algebra")


@procedure("%symbolic-diff", on_tensors=False)
def _derivative(formula: Any, variable: str) -> Any:
    return _algebra().derivative(formula, variable)


@procedure("%simplified", on_tensors=False)
def _simplified(formula: Any) -> Any:
    return _algebra().simplified(formula)


@procedure("%rewrites", on_tensors=False)
def _rewrites(formula: Any, rules: list) -> Any:
    return terms.rewrites(formula, rules)


@procedure("%tokens", on_tensors=False)
def _tokens(formulas: list, length: int) -> Any:
    return tokens.tokens_of(formulas, length)


@procedure("guided-search", on_tensors=False)
def _search(
    start: Any, successors: Callback, is_solved: Callback, *, policy: Any = False, limit: int = 1000
) -> Any:
    """A record of the `path` of states from `start` to a solved one, or #f, and the `steps` taken.

    A step lists the `successors` of one state, and there are at most `limit`. `policy` gives a list
    of states their costs, and the cheapest is taken next. Without one, the search is breadth first.
    """
    return searching.best_first(start, successors, is_solved, policy, limit)


module = BuiltinModule(
    procedures=[_derivative, _simplified, _rewrites, _tokens, _search],
    values={"%vocabulary": tokens.VOCABULARY},
    file=resources.files(__package__) / "symbolic.esk",
)
