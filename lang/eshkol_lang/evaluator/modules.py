"""Running a module's forms, and the forms `module`, `require` and `provide`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang import limits
from eshkol_lang.data import NIL, Keyword, make_list
from eshkol_lang.errors import site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.compiler import evaluate
from eshkol_lang.evaluator.expander import (
    BEGIN,
    Definer,
    declare,
    definer,
    expand_head,
    malformed,
    parts,
)
from eshkol_lang.evaluator.hoisting import defined_name, hoisted
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.scope import UNSET, Binding, Cell, Module, Scope
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, starts_with, syntax_error


def run_forms(
    forms: Sequence[Form], module: Module, k: Frame, *, definitions_only: bool = False
) -> Step:
    """Expand and run each form in turn, so that a macro can use what the forms before it define."""
    _declare_ahead(forms, module)
    if len(forms) > 1 and not module.source.library:
        cells = (each for each in module.own.values() if isinstance(each, Cell))
        forms = hoisted(forms, [cell.name for cell in cells if cell.value is not UNSET])

    def proceed(value: Any, waiting: Any, k: Frame) -> Step:
        if waiting is NIL:
            return machine.give(value, k)
        form, budget = waiting.car
        limits.forms.set(budget)
        site.span = form.span if not module.source.library else site.span
        form, meaning = expand_head(form, module)
        if meaning is BEGIN and isinstance(form, Group):
            _declare_ahead(form.items[1:], module)
            return proceed(None, make_list([(x, budget) for x in form.items[1:]], waiting.cdr), k)
        if definitions_only and not (isinstance(meaning, Definer) or starts_with(form, "load")):
            return machine.give(None, machine.push(k, resume, waiting.cdr))
        if checker := module.interpreter.inspector:
            checked = checker.top_level(form, module, lambda: declare(form, meaning, module)())
            return machine.give(checked, machine.push(k, resume, waiting.cdr))
        return evaluate(declare(form, meaning, module)(), machine.push(k, resume, waiting.cdr))

    def resume(value: Any, frame: Frame) -> Step:
        return proceed(value, frame[DATA], frame[PARENT])

    return proceed(None, make_list([(form, limits.for_macros()) for form in forms]), k)


def _declare_ahead(forms: Sequence[Form], module: Module) -> None:
    """Bind what `forms` define, so that an earlier one does not take the name for a built-in."""
    for form in forms:
        if starts_with(form, "begin"):
            _declare_ahead(form.items[1:], module)
        elif name := defined_name(form):
            module.declare(name.name)
        elif starts_with(form, "define-record-type") or starts_with(form, "define-values"):
            head = form.items[0]
            declare(
                form, module.lookup(head.identifier) if isinstance(head, Name) else None, module
            )


def defines_main(forms: Sequence[Form]) -> bool:
    """Return whether one of `forms` is `(define (main) …)`."""
    headers = (form.items[1] for form in forms if defined_name(form) and isinstance(form, Group))
    return any(starts_with(header, "main") and len(header.items) == 1 for header in headers)


def exports(module: Module) -> dict[str, Binding]:
    """Return what `module` provides: without a `provide`, everything that it defines."""
    if module.provided is None:
        return {name: each for name, each in module.own.items() if not name.startswith("%")}
    found = {}
    for name, form in module.provided.items():
        inner_name = form.text if isinstance(form, Name) else name
        if (binding := module.find(inner_name)) is None:
            raise syntax_error(form, f"{inner_name} is provided but never defined")
        found[name] = binding
    return found


def at_top_level(act: Callable[[Group, Module], None]) -> Binding:
    """Return the form that does `act` while it is expanded, and has the docstring of `act`."""

    def declare(form: Group, scope: Scope) -> Callable[[], Node]:
        if not isinstance(scope, Module):
            raise syntax_error(form, "this form belongs at the top level of a file or a module")
        act(form, scope)
        return lambda: nodes.Constant(None)

    declare.__doc__ = act.__doc__
    return definer(declare)


def module_name(form: Form) -> str:
    """Return `a/b` for `a/b`, `a.b` and "a/b.esk" alike."""
    if isinstance(form, Atom) and isinstance(form.value, str):
        return form.value.removesuffix(".esk")
    if isinstance(form, Name):
        return re.sub(r"(?<=[^./])\.", "/", form.text)  # The dots of `../a` stay.
    raise syntax_error(form, "expected the name of a module")


def _require(form: Group, module: Module) -> None:
    """`(require module …)` adds what modules provide; with `:as m`, under names that start `m/`."""
    items, prefix = parts(form, "(require module …) or (require module :as name)", 1, math.inf), ""
    match items:
        case [_, Atom(value=Keyword(name="as")), Name() as alias]:
            items, prefix = items[:1], f"{alias.text}/"
    for item in items:
        site.span = item.span if not module.source.library else site.span
        module.interpreter.require(module_name(item), module, prefix)


def _provide(form: Group, module: Module) -> None:
    """`(provide name …)` exports these names. Without it, a module exports all that it defines."""
    module.provided = module.provided or {}
    for item in form.items[1:]:
        if not isinstance(item, Name):
            raise malformed(form, "(provide name …)")
        module.provided[item.text] = item


def _module(form: Group, outer: Module) -> None:
    """`(module name form …)` runs a module inside a file, which gets its exports as its own."""
    name, *body = parts(form, "(module name form …)", 1, math.inf)
    inner = Module(outer.interpreter, outer.source)
    inner.imported = outer.imported | outer.own
    inner.required = set(outer.required)
    machine.run(lambda k: run_forms(body, inner, k))
    outer.interpreter.modules[module_name(name)] = inner
    outer.own |= exports(inner)


FORMS = {
    "module": at_top_level(_module),
    "provide": at_top_level(_provide),
    "require": at_top_level(_require),
}
