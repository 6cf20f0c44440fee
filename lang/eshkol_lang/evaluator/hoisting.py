"""Calls that come before their procedure's definition, as the public compiler allows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby

from eshkol_lang.data import Symbol
from eshkol_lang.syntax.forms import Form, Group, Name, names_in, starts_with

# These change what later forms mean, so nothing moves past them.
_BARRIERS = (
    *("begin", "cond-expand", "define-library", "define-macro", "define-syntax", "define-type"),
    *("import", "include", "load", "module", "provide", "require"),
)


def defined_name(form: Form) -> Symbol | None:
    """Return the name that `form` defines, if it looks like a definition."""
    if not starts_with(form, "define") or len(form.items) < 2:
        return None
    target = form.items[1]
    name = target.items[0] if isinstance(target, Group) and target.items else target
    return Symbol(name.text) if isinstance(name, Name) else None


def hoisted(forms: Sequence[Form], bound: Collection[str] = ()) -> Sequence[Form]:
    """Return `forms` with each procedure defined before the first form that could call it.

    Only a name's first definition moves, and not if it is `bound` to a value until then.
    """
    if not any(map(_defines_procedure, forms[1:])):
        return forms
    ordered, defined = [], set(bound)
    for is_barrier, group in groupby(forms, _is_barrier):
        stretch = list(group)
        ordered += stretch if is_barrier else _reordered(stretch, defined)
    return ordered


def _reordered(forms: list[Form], defined: set[str]) -> list[Form]:
    movable = {}
    for position, form in enumerate(forms):
        if (name := defined_name(form)) and name.name not in defined:
            defined.add(name.name)
            # A tensor type reads the sizes that were defined before it.
            if _defines_procedure(form) and "Tensor" not in names_in(form):
                movable[name.name] = position
    order = []
    for position, form in enumerate(forms):
        waiting = [] if _defines_procedure(form) or starts_with(form, ":") else [form]
        while waiting and movable:
            needed = [movable.pop(each) for each in names_in(waiting.pop()) if each in movable]
            waiting += (forms[at] for at in needed)
            order += needed
        order.append(position)
    return [forms[position] for position in dict.fromkeys(order)]


def _is_barrier(form: Form) -> bool:
    return any(starts_with(form, keyword) for keyword in _BARRIERS)


def _defines_procedure(form: Form) -> bool:
    if not starts_with(form, "define") or len(form.items) < 3:
        return False
    return isinstance(form.items[1], Group) or starts_with(form.items[-1], "lambda")
