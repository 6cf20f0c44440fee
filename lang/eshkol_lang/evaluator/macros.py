"""The forms that define macros."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from eshkol_lang.errors import site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.compiler import evaluate
from eshkol_lang.evaluator.expander import definer, expand_body, malformed, parts
from eshkol_lang.evaluator.lambdas import binder, expand_function
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.scope import Macro, Scope, Special
from eshkol_lang.evaluator.syntax_rules import SyntaxRules
from eshkol_lang.syntax.forms import Form, Group, Name, starts_with, syntax_error, to_datum, to_form
from eshkol_lang.syntax.layout import flat
from eshkol_lang.syntax.writer import display


def _rules(form: Form, scope: Scope) -> Macro:
    if not starts_with(form, "syntax-rules"):
        raise malformed(form, "(syntax-rules (literal …) [pattern template] …)")
    return Macro(SyntaxRules(form, scope))


def _define_syntax(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-syntax name (syntax-rules (literal …) [pattern template] …))` defines a macro."""
    usage = "(define-syntax name (syntax-rules …))"
    name, rules = parts(form, usage, 2)
    if not isinstance(name, Name):
        raise malformed(form, usage)
    scope.bind(name.identifier, _rules(rules, scope))
    return lambda: nodes.Constant(None)


def _with_macros(form: Group, outer: Scope, *, recursive: bool) -> Node:
    usage = "(let-syntax ([name (syntax-rules …)] …) body …)"
    bindings, *body = parts(form, usage, 2, math.inf)
    if not isinstance(bindings, Group):
        raise malformed(form, usage)
    scope = Scope(outer)
    for each in map(binder, bindings.items):
        macro = _rules(each.value or each.name, scope if recursive else outer)
        scope.bind(each.name.identifier, macro)
    return expand_body(body, scope, form)


def _let_syntax(form: Group, scope: Scope) -> Node:
    """`(let-syntax ([name (syntax-rules …)] …) body …)` defines macros for its body alone."""
    return _with_macros(form, scope, recursive=False)


def _letrec_syntax(form: Group, scope: Scope) -> Node:
    """`(letrec-syntax ([name (syntax-rules …)] …) body …)`: macros that can use each other."""
    return _with_macros(form, scope, recursive=True)


def _syntax_error(form: Group, scope: Scope) -> Node:
    """`(syntax-error "message" form …)` in a macro's template refuses that use of the macro."""
    message, *subjects = parts(form, '(syntax-error "message" form …)', 1, math.inf)
    raise syntax_error(form, " ".join([display(to_datum(message)), *map(flat, subjects)]))


def _define_macro(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(define-macro (name parameter …) body …)` defines an unhygienic macro, from data to data.

    Its body sees the module's definitions and no local one.
    """
    usage = "(define-macro (name parameter …) body …)"
    header, *body = parts(form, usage, 2, math.inf)
    if not (isinstance(header, Group) and header.items and isinstance(header.items[0], Name)):
        raise malformed(form, usage)
    name, signature = header.items[0], Group(header.items[1:], header.span, tail=header.tail)
    function = expand_function(name.text, signature, body, scope.module, form)
    procedure = machine.run(lambda k: evaluate(function, k))

    def transform(use: Group, _: Scope) -> Form:
        origins: dict[int, tuple[Any, Form]] = {}
        site.span = use.span
        result = machine.call(procedure, *(to_datum(item, origins) for item in use.items[1:]))
        return to_form(result, use.span, origins)

    scope.bind(name.identifier, Macro(transform))
    return lambda: nodes.Constant(None)


FORMS = {
    "define-macro": definer(_define_macro),
    "define-syntax": definer(_define_syntax),
    "let-syntax": Special(_let_syntax),
    "letrec-syntax": Special(_letrec_syntax),
    "syntax-error": Special(_syntax_error),
}
