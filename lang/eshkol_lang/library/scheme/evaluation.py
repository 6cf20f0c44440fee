"""`eval` and `load`. Each acts in the module that names it, with that module's authority."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from eshkol_lang import limits, places
from eshkol_lang.errors import site
from eshkol_lang.evaluator import libraries
from eshkol_lang.evaluator.machine import Frame, Step, give
from eshkol_lang.evaluator.modules import run_forms
from eshkol_lang.evaluator.procedures import Control, Library, Primitive
from eshkol_lang.evaluator.scope import Contextual, Module
from eshkol_lang.library.scheme import checks
from eshkol_lang.syntax.forms import starts_with, to_form


@dataclass(frozen=True, eq=False)
class Environment:
    module: Module

    def __str__(self) -> str:
        return "#<environment>"


def _eval(module: Module) -> Control:
    here = Environment(module)

    def eval_(k: Frame, datum: Any, environment: Any = here) -> Step:
        """The value of `datum` as a top-level form of this module, or of `environment`."""
        target = checks.expect("eval", "an environment", Environment, environment).module
        if places.is_staging():  # A cached program could not tell that what it read has changed.
            raise places.stop("eval reads variables that are hidden from")
        limits.spend_steps((form := to_form(datum, site.span)).size)
        return run_forms([form], target, k)

    return Control("eval", eval_)


def _interaction_environment(module: Module) -> Primitive:
    def current() -> Environment:
        """This module's top level, for `eval`."""
        return Environment(module)

    return Primitive("interaction-environment", current)


def _environment(module: Module) -> Primitive:
    def fresh(*imports: Any) -> Environment:
        """A new top level for `eval`, with what every file has and with `imports`."""
        inner = module.interpreter.new_module(module.source)
        for each in imports:
            libraries.import_into(inner, to_form(each, site.span))
        return Environment(inner)

    return Primitive("environment", fresh)


def _report_environment(module: Module) -> Primitive:
    def fresh(version: int = 7) -> Environment:
        """A new top level for `eval`, with what every file has."""
        return Environment(module.interpreter.new_module(module.source))

    return Primitive("scheme-report-environment", fresh)


def _load(module: Module) -> Control:
    def load(k: Frame, path: str) -> Step:
        """Run a file's forms at this module's top level. It is found as `require` would find it."""
        if not places.is_checking():
            places.before_effect("load")
        interpreter, loader = module.interpreter, site.span.source if site.span else module.source
        if (name := path.removesuffix(".esk")) in interpreter.builtin_names() and (
            loader.library or not interpreter.find_source(name, loader)
        ):
            interpreter.require(name, module)
            return give(None, k)
        forms = interpreter.include(path, loader)
        return run_forms([form for form in forms if not starts_with(form, "provide")], module, k)

    return Control("load", load)


library = Library(
    {
        "environment": Contextual(_environment),
        "eval": Contextual(_eval),
        "interaction-environment": Contextual(_interaction_environment),
        "load": Contextual(_load),
        "null-environment": Contextual(_report_environment),
        "scheme-report-environment": Contextual(_report_environment),
    }
)
