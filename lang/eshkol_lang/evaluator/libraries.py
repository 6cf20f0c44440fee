"""R7RS's libraries on top of modules, and the forms that choose or fetch source text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from eshkol_lang.data import Symbol
from eshkol_lang.errors import Source, did_you_mean, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.expander import BEGIN, malformed, parts
from eshkol_lang.evaluator.modules import at_top_level, exports, module_name, run_forms
from eshkol_lang.evaluator.scope import Macro, Module, Scope
from eshkol_lang.evaluator.syntax_rules import Expansion
from eshkol_lang.syntax.forms import Alias, Atom, Form, Group, Name, starts_with, syntax_error

FEATURES = ("r7rs", "eshkol", "exact-closed", "ratios", "ieee-float", "full-unicode")

_STANDARD = {
    f"scheme/{name}"
    for name in (
        *("base", "case-lambda", "char", "complex", "cxr", "eval", "file", "inexact", "lazy"),
        *("load", "process-context", "r5rs", "read", "repl", "time", "write"),
    )
}
_MODIFIERS = ("only", "except", "prefix", "rename")

Imports = dict[str, Any]
"""The binding of each name. One that every file has is left as its name, and not loaded yet."""


def _library_name(form: Form) -> str:
    """Return `a/b` for `(a b)`, and for whatever `require` takes for it."""
    if not isinstance(form, Group):
        return module_name(form)
    words = [item.text if isinstance(item, Name) else _number(item) for item in form.items]
    if not words or form.tail:
        raise syntax_error(form, "expected the name of a library, such as (my utilities)")
    return "/".join(words)


def _number(form: Form) -> str:
    if isinstance(form, Atom) and type(form.value) is int and 0 <= form.value < 2**64:
        return str(form.value)
    raise syntax_error(form, "a library's name is made of names and whole numbers")


def _modified(form: Form) -> tuple[str, Form, Sequence[Form]] | None:
    match form:
        case Group(items=[Name(text=how), Group() as inner, *rest]) if how in _MODIFIERS:
            return how, inner, rest
    return None


def _imports(form: Form, module: Module) -> Imports:
    if (modified := _modified(form)) is None:
        if (library := _library_name(form)) in _STANDARD:
            return {name: name for name in module.interpreter.standard_names()}
        return dict(module.interpreter.exports_of(library, module.source))
    how, inner, rest = modified
    found = _imports(inner, module)
    if how == "prefix":
        if len(rest) != 1 or not isinstance(prefix := rest[0], Name):
            raise malformed(form, "(prefix library name)")
        return {prefix.text + name: binding for name, binding in found.items()}
    changes = [_renaming(each) if how == "rename" else _kept(each) for each in rest]
    chosen = {_known(old, found): new.text for old, new in changes}
    others = {name: binding for name, binding in found.items() if name not in chosen}
    picked = {new: found[old] for old, new in chosen.items()}
    return picked if how == "only" else others if how == "except" else others | picked


def _kept(form: Form) -> tuple[Name, Name]:
    if not isinstance(form, Name):
        raise syntax_error(form, "expected a name that the library exports")
    return form, form


def _renaming(form: Form) -> tuple[Name, Name]:
    match form:
        case Group(items=[Name() as old, Name() as new], tail=None):
            return old, new
    raise malformed(form, "(old-name new-name)")


def _known(name: Name, found: Imports) -> str:
    if name.text not in found:
        hint = did_you_mean(name.text, found)
        raise syntax_error(name, f"this library does not export {name.text}", hint)
    return name.text


def import_into(module: Module, form: Form) -> None:
    """Give `module` the names of an import set."""
    interpreter = module.interpreter
    if _modified(form) is None and (library := _library_name(form)) not in _STANDARD:
        interpreter.require(library, module)
        return
    defaults = interpreter.new_module(module.source)
    found = {
        name: defaults.find(binding) if isinstance(binding, str) else binding
        for name, binding in _imports(form, module).items()
        if binding != name
    }
    module.adopt({name: binding for name, binding in found.items() if binding})


def _import(form: Group, module: Module) -> None:
    """`(import (library name) …)` adds a library's exports; `only`, `except`, `prefix` and
    `rename` choose among them. Every file already has the `(scheme …)` libraries.
    """
    for item in parts(form, "(import (library name) …)", 1, math.inf):
        site.span = item.span if not module.source.library else site.span
        import_into(module, item)


def _define_library(form: Group, outer: Module) -> None:
    """`(define-library (name …) (export name …) (import library …) (begin form …))`.

    It runs the forms as a module that `import` can then name.
    """
    name, *declarations = parts(form, "(define-library (name …) declaration …)", 1, math.inf)
    library, inner = _library_name(name), outer.interpreter.new_module(outer.source)
    inner.provided, body = {}, []
    for declaration in _declarations(declarations, inner):
        if starts_with(declaration, "export"):
            inner.provided |= map(_export, declaration.items[1:])
        elif starts_with(declaration, "include"):
            body += _included(declaration, inner)
        elif starts_with(declaration, "begin") or starts_with(declaration, "import"):
            body.append(declaration)
        else:
            raise syntax_error(
                declaration, "expected export, import, begin, include or cond-expand"
            )
    machine.run(lambda k: run_forms(body, inner, k))
    exports(inner)  # A missing export is reported here, and not where the library is imported.
    outer.interpreter.modules[library] = inner


def _declarations(forms: Sequence[Form], module: Module) -> Iterator[Form]:
    for form in forms:
        if starts_with(form, "cond-expand"):
            yield from _declarations(_chosen(form, module), module)
        elif starts_with(form, "include-library-declarations"):
            yield from _declarations(_included(form, module), module)
        else:
            yield form


def _export(form: Form) -> tuple[str, Form]:
    """Return the name outside, and the name inside."""
    if isinstance(form, Name):
        return form.text, form
    if not starts_with(form, "rename"):
        raise malformed(form, "a name, or (rename inner-name outer-name)")
    inside, outside = _renaming(Group(form.items[1:], form.span))
    return outside.text, inside


def _has(requirement: Form, module: Module) -> bool:
    match requirement:
        case Name(text=feature):
            return feature == "else" or feature in FEATURES
        case Group(items=[Name(text="and"), *rest]):
            return all(_has(each, module) for each in rest)
        case Group(items=[Name(text="or"), *rest]):
            return any(_has(each, module) for each in rest)
        case Group(items=[Name(text="not"), other]):
            return not _has(other, module)
        case Group(items=[Name(text="library"), name]):
            library = _library_name(name)
            return library in _STANDARD or module.interpreter.has_module(library, module.source)
    raise malformed(requirement, "a feature, (library name), or and, or or not of these")


def _chosen(form: Group, module: Module) -> Sequence[Form]:
    for clause in form.items[1:]:
        if not isinstance(clause, Group) or not clause.items:
            raise malformed(form, "(cond-expand [requirement form …] …)")
        if _has(clause.items[0], module):
            return clause.items[1:]
    return ()


def _included(form: Group, module: Module) -> list[Form]:
    usage, forms = '(include "file.esk" …)', []
    written_in: Source = form.span.source if form.span else module.source
    for path in parts(form, usage, 1, math.inf):
        if not (isinstance(path, Atom) and isinstance(path.value, str)):
            raise malformed(form, usage)
        site.span = path.span
        forms += module.interpreter.include(path.value, written_in)
    return forms


def _in_place_of(form: Group, forms: Sequence[Form], scope: Scope) -> Form:
    """Return `forms` in a `begin` that no name of the program's can capture."""
    private = Scope(scope)
    private.bind(Symbol("begin"), BEGIN)
    begin = Name(Alias(Symbol("begin"), Expansion(private, form.span)), form.span)
    return Group((begin, *forms), form.span)


def _cond_expand(form: Group, scope: Scope) -> Form:
    """`(cond-expand [requirement form …] …)` is the forms of the first requirement that is met."""
    return _in_place_of(form, _chosen(form, scope.module), scope)


def _include(form: Group, scope: Scope) -> Form:
    """`(include "file.esk" …)` is the forms in these files, found as `require` would find them."""
    return _in_place_of(form, _included(form, scope.module), scope)


FORMS = {
    "cond-expand": Macro(_cond_expand),
    "define-library": at_top_level(_define_library),
    "import": at_top_level(_import),
    "include": Macro(_include),
}
