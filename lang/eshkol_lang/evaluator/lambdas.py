"""Parameter lists: `(a [b default] [x : Type] :option c . rest)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from eshkol_lang.data import Keyword, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.annotations import TensorPattern, patterns_within, wrapped_pattern
from eshkol_lang.evaluator.expander import XLA_MODULE, expand, expand_body, invoke
from eshkol_lang.evaluator.hoisting import hoisted
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import MISSING, Lambda, Primitive
from eshkol_lang.evaluator.scope import Cell, Local, Scope
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, is_name, respell, syntax_error
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.sizes import Size

_IS_MISSING = Primitive("missing?", lambda value: value is MISSING)
_SIZE = Primitive("size", lambda sizes, name: sizes[name][0])


@dataclass(frozen=True)
class Binder:
    """`name`, `[name value]`, `[name : Type]` or `[name : Type value]`."""

    name: Name
    type: Form | None = None
    value: Form | None = None
    keyword: str | None = None


def binder(form: Form) -> Binder:
    items = form.items if isinstance(form, Group) and not form.tail else (form,)
    match items:
        case [Name() as name] if name is form:
            return Binder(name)
        case [Name() as name, colon, type_, *value] if is_name(colon, ":") and len(value) < 2:
            return Binder(name, type_, value[0] if value else None)
        case [Name() as name, value]:
            return Binder(name, None, value)
        case [Group(items=[Name() as name, colon, type_]), value] if is_name(colon, ":"):
            return Binder(name, type_, value)
    raise syntax_error(form, "expected a name, [name value] or [name : Type]")


def check_distinct(names: Sequence[Name]) -> None:
    seen = set()
    for name in names:
        if name.identifier in seen:
            raise syntax_error(name, f"{name.text} is bound twice here")
        seen.add(name.identifier)


def _binders(forms: Sequence[Form]) -> list[Binder]:
    binders, remaining = [], iter(forms)
    for form in remaining:
        if isinstance(form, Atom) and isinstance(form.value, Keyword):
            binders.append(replace(binder(next(remaining, form)), keyword=form.value.name))
            continue
        if is_name(form, ":") and binders and (type_ := next(remaining, None)):  # (x : real)
            binders[-1] = replace(binders[-1], type=type_)
            continue
        binders.append(binder(form))
        if binders[-1].value is None and any(b.value and not b.keyword for b in binders):
            raise syntax_error(form, "a required parameter cannot follow an optional one")
    return sorted(binders, key=lambda b: b.keyword is not None)


def _without_result_type(body: Sequence[Form]) -> Sequence[Form]:
    if not body or not is_name(body[0], ":"):
        return body
    has_effects = len(body) > 1 and isinstance(body[1], Group) and body[1].opener == "{"
    return body[3 if has_effects else 2 :]


def expand_function(
    name: str, signature: Form, body: Sequence[Form], outer: Scope, whole: Form
) -> nodes.Function:
    fixed, rest = (
        (signature.items, signature.tail) if isinstance(signature, Group) else ((), signature)
    )
    if rest is not None and not isinstance(rest, Name):
        raise syntax_error(rest, "expected a name or a list of parameters")
    binders = _binders(fixed)
    names = [b.name for b in binders] + ([rest] if rest else [])
    check_distinct(names)
    is_checked = XLA_MODULE in outer.module.required
    typed = [
        (replace(b.name, identifier=respell(b.name.identifier, path)), pattern)
        for b in binders
        if b.type
        for path, pattern in patterns_within(b.name.text, b.type, is_checked=is_checked).items()
    ]
    code = Lambda(
        name,
        required=[b.name.text for b in binders if not b.value and not b.keyword],
        optional=[b.name.text for b in binders if b.value and not b.keyword],
        keywords=[b.keyword for b in binders if b.keyword],
        has_rest=rest is not None,
        types={name.text: pattern for name, pattern in typed},
        wrapped_types={b.name.text: wrapped_pattern(b.type) for b in binders if b.type},
        span=whole.span,
    )
    scope = Scope(outer)
    parameters = [scope.local(each.identifier) for each in names]
    bindings = [
        _default(name, b, given, scope)
        for b, given in zip(binders, parameters, strict=False)
        if b.value or b.keyword
    ]
    if typed and is_checked:
        bindings += _size_bindings(name, typed, scope)
    expanded = expand_body(hoisted(_without_result_type(body)), scope, whole)
    return nodes.Function(code, parameters, nodes.Let(bindings, expanded) if bindings else expanded)


def _default(function: str, parameter: Binder, given: Local, scope: Scope) -> tuple[Local, Node]:
    def refuse() -> None:
        raise EshkolError("arity", f"{function} needs a value for :{parameter.keyword}")

    del scope.names[parameter.name.identifier]
    value = expand(parameter.value, scope) if parameter.value else invoke(Primitive("", refuse), [])
    choice = nodes.If(invoke(_IS_MISSING, [nodes.Read(given)]), value, nodes.Read(given))
    return scope.local(parameter.name.identifier), choice


def _size_bindings(
    function: str, typed: Sequence[tuple[Name, TensorPattern]], scope: Scope
) -> list[tuple[Local, Node]]:
    """Check the tensor arguments, and bind the sizes that their types name.

    A name that the program has already bound to an integer is a requirement on that size.
    """
    named = {size.text: size for _, pattern in typed for size in pattern.names()}
    meanings = {text: scope.lookup(size.identifier) for text, size in named.items()}
    earlier = {
        text: nodes.Read(meaning, named[text].span)
        for text, meaning in meanings.items()
        if isinstance(meaning, Local) or (isinstance(meaning, Cell) and _holds_size(meaning.value))
    }

    def check(*values: Any) -> dict[str, Any]:
        outside = zip(earlier, values[len(typed) :], strict=True)
        bound = {text: (v, "the enclosing code") for text, v in outside if _holds_size(v)}
        for (name, pattern), value in zip(typed, values, strict=False):
            subject = f"{function}'s {name.text}"
            if not isinstance(value, Tensor):
                raise EshkolError("wrong-type", f"{subject} must be a tensor, got {mention(value)}")
            pattern.check(subject, value.array, bound)
        return bound

    found = Local("sizes")
    arguments = [*(expand(name, scope) for name, _ in typed), *earlier.values()]
    return [(found, invoke(Primitive(function, check), arguments))] + [
        (scope.local(size.identifier), invoke(_SIZE, [nodes.Read(found), nodes.Constant(text)]))
        for text, size in named.items()
        if size.identifier not in scope.names
    ]


def _holds_size(value: Any) -> bool:
    return type(value) in (int, Size)
