"""Running a module's forms, and the forms `module`, `require` and `provide`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eshkol_lang.data import NIL, Keyword, make_list
from eshkol_lang.errors import site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.compiler import evaluate
from eshkol_lang.evaluator.expander import BEGIN, declare, definer, expand_head, malformed, parts
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.scope import Binding, Module, Scope
from eshkol_lang.evaluator.special import defined_name
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, starts_with, syntax_error


def run_forms(forms: Sequence[Form], module: Module, k: Frame) -> Step:
    """Expand and run each form in turn, so that a macro can use what the forms before it define."""
    for name in _defined_names(forms):
        module.declare(name)

    def proceed(value: Any, waiting: Any, k: Frame) -> Step:
        if waiting is NIL:
            return machine.give(value, k)
        site.span = waiting.car.span if not module.source.library else site.span
        form, meaning = expand_head(waiting.car, module)
        if meaning is BEGIN and isinstance(form, Group):
            return proceed(None, make_list(form.items[1:], waiting.cdr), k)
        return evaluate(declare(form, meaning, module)(), machine.push(k, resume, waiting.cdr))

    def resume(value: Any, frame: Frame) -> Step:
        return proceed(value, frame[DATA], frame[PARENT])

    return proceed(None, make_list(forms), k)


def _defined_names(forms: Sequence[Form]) -> Iterator[str]:
    for form in forms:
        if starts_with(form, "begin"):
            yield from _defined_names(form.items[1:])
        elif name := defined_name(form):
            yield name.name


def exports(module: Module) -> dict[str, Binding]:
    """Return what `module` provides: without a `provide`, everything that it defines."""
    if module.provided is None:
        return {name: each for name, each in module.own.items() if not name.startswith("%")}
    found = {}
    for name, form in module.provided.items():
        if (binding := module.find(name)) is None:
            raise syntax_error(form, f"{name} is provided but never defined")
        found[name] = binding
    return found


def _at_top_level(act: Callable[[Group, Module], None]) -> Binding:
    def declare(form: Group, scope: Scope) -> Callable[[], Node]:
        if not isinstance(scope, Module):
            raise syntax_error(form, "this form belongs at the top level of a file or a module")
        act(form, scope)
        return lambda: nodes.Constant(None)

    return definer(declare)


def module_name(form: Form) -> str:
    """Return `a/b` for `a/b`, `a.b` and "a/b.esk" alike."""
    if isinstance(form, Atom) and isinstance(form.value, str):
        return form.value.removesuffix(".esk")
    if isinstance(form, Name):
        return form.text.replace(".", "/")
    raise syntax_error(form, "expected the name of a module")


def _require(form: Group, module: Module) -> None:
    items, prefix = parts(form, "(require module …) or (require module :as name)", 1, math.inf), ""
    match items:
        case [_, Atom(value=Keyword(name="as")), Name() as alias]:
            items, prefix = items[:1], f"{alias.text}/"
    for item in items:
        site.span = item.span if not module.source.library else site.span
        module.interpreter.require(module_name(item), module, prefix)


def _provide(form: Group, module: Module) -> None:
    module.provided = module.provided or {}
    for item in form.items[1:]:
        if not isinstance(item, Name):
            raise malformed(form, "(provide name …)")
        module.provided[item.text] = item


def _module(form: Group, outer: Module) -> None:
    """Run a module inside a file, which gets its exports as if it had defined them."""
    name, *body = parts(form, "(module name form …)", 1, math.inf)
    inner = Module(outer.interpreter, outer.source)
    inner.imported = outer.imported | outer.own
    inner.required = set(outer.required)
    machine.run(lambda k: run_forms(body, inner, k))
    outer.interpreter.modules[module_name(name)] = inner
    outer.own |= exports(inner)


FORMS = {
    "module": _at_top_level(_module),
    "provide": _at_top_level(_provide),
    "require": _at_top_level(_require),
}
