"""A function's annotations, and the code that checks them around its body."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import XLA_MODULE, expand, invoke
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Lambda, Primitive
from eshkol_lang.evaluator.scope import Cell, Local, Scope
from eshkol_lang.signatures.patterns import as_binding
from eshkol_lang.signatures.reading import Reader, is_row, is_where, names_within
from eshkol_lang.signatures.signature import Signature
from eshkol_lang.signatures.types import ANY
from eshkol_lang.syntax.forms import Form, Group, Name, is_name, starts_with
from eshkol_lang.transforms.owning import moved


@dataclass(frozen=True)
class Header:
    """What stands between a function's parameters and its body."""

    result: Form | None = None
    row: Form | None = None
    condition: Form | None = None


def split_header(forms: Sequence[Form]) -> tuple[Header, Sequence[Form]]:
    """Read `: {row} Type :where test`, of which each part may be left out or be `Type !{row}`."""
    header = Header()
    match forms:
        case [Name(text=":"), row, type_, _, *_] if is_row(row) and _looks_like_type(type_):
            header, forms = Header(type_, row), forms[3:]
        case [Name(text=":"), row, *_] if is_row(row):
            header, forms = Header(row=row), forms[2:]
        case [Name(text=":"), type_, *_] if not is_name(type_, "!"):
            header, forms = Header(type_), forms[2:]
        case [Name(text=":"), Name(text="!"), *rest]:
            return split_header([forms[0], *rest])
    if forms[2:] and is_name(forms[0], "!") and is_row(forms[1]):
        header, forms = replace(header, row=forms[1]), forms[2:]
    if forms[2:] and is_where(forms[0]):
        header, forms = replace(header, condition=forms[1]), forms[2:]
    return header, forms


def _looks_like_type(form: Form) -> bool:
    head = form.items[0] if isinstance(form, Group) and form.items else form
    return isinstance(head, Name) and (head is form or head.text[:1].isupper() or head.text == "->")


def spread(type_: Form | None, count: int) -> tuple[Sequence[Form], Header] | None:
    """Return the parts of a type like `(-> A B {row} Result)`, if it has `count` parameters."""
    if type_ is None or not starts_with(type_, "->"):
        return None
    rows = [each for each in type_.items if is_row(each)]
    parts = [each for each in type_.items[1:] if not (is_row(each) or is_name(each, "!"))]
    return (parts[:-1], Header(parts[-1], *rows[:1])) if len(parts) == count + 1 else None


def internal(name: str, function: Callable[..., object]) -> Primitive:
    primitive = Primitive(name, function)
    primitive.takes_unknown = True
    return primitive


_VARIABLE = internal("variable", lambda call, identifier: call.found.value_of(identifier))


def annotated(
    code: Lambda,
    typed: Mapping[Name, Sequence[Form]],
    header: Header,
    scope: Scope,
    body: Callable[[], Node],
) -> Node:
    """Give `code` its signature, and return its `body` within the checks.

    With `eshkol/xla` the body sees the signature's variables. Without, it has only its tensors
    looked at, unless it is being checked.
    """
    is_enforced = XLA_MODULE in scope.module.required
    reader = Reader(scope, is_strict=is_enforced)
    parameters = {name.text: reader.refined(forms) for name, forms in typed.items()}
    signature = code.signature = Signature(code, parameters, is_enforced)
    if header.result:
        signature.result, signature.result_span = reader.type(header.result), header.result.span
    signature.row = reader.row(header.row) if header.row else None
    signature.conditions = reader.conditions(header.condition) if header.condition else ()
    is_inspected = (inspector := scope.module.interpreter.inspector) is not None
    for name in reader.strangers if is_inspected and is_enforced else ():
        inspector.findings.skip(f"what has the type {name.text}, which is not defined", name.span)
    has_tensors = signature.tensors() or any(signature.result.tensors(""))
    says_anything = typed or signature.conditions or signature.result is not ANY
    if not (is_inspected or has_tensors or (is_enforced and says_anything)):
        return body()
    call, outer = Local("call"), _outer_variables(reader, scope)
    signature.outer = [(name.identifier, kind) for name, kind in outer]
    operands = [expand(name, scope) for name in (*typed, *dict(outer))]
    operands += _expressions(reader, scope)
    bindings = [(call, invoke(internal(code.name, lambda *xs: signature.enter(*xs)), operands))]
    for name in typed:
        if signature.owns(name.text):
            taken = invoke(internal("move", lambda x: moved(x, code.name)), [expand(name, scope)])
            bindings.append((scope.local(name.identifier), taken))
    certain = _always_bound(signature) if is_enforced else set()
    for name, kind in reader.variables.values():
        is_free = (
            name.identifier not in scope.names
            if kind == "size"
            else not scope.lookup(name.identifier)
        )
        if name.identifier in certain and is_free:
            value = invoke(_VARIABLE, [nodes.Read(call), nodes.Constant(name.identifier)])
            bindings.append((scope.local(name.identifier), value))
    is_watched = is_inspected or signature.result is not ANY
    return nodes.Let(bindings, nodes.Within(nodes.Read(call), body()) if is_watched else body())


def _always_bound(signature: Signature) -> set[object]:
    patterns = (each for type_ in signature.parameters.values() for _, each in type_.tensors(""))
    return {name.identifier for pattern in patterns for name in pattern.names()}


def _outer_variables(reader: Reader, scope: Scope) -> list[tuple[Name, str]]:
    """A name that the program has already bound is a requirement, if it holds the right kind."""

    def is_bound(name: Name) -> bool:
        meaning = scope.lookup(name.identifier)
        is_set = isinstance(meaning, Cell) and as_binding(meaning.value) is not None
        return is_set or isinstance(meaning, Local)

    return [(name, kind) for name, kind in reader.variables.values() if is_bound(name)]


def _expressions(reader: Reader, scope: Scope) -> list[Node]:
    found: list[Node] = []
    for expression in reader.expressions:
        named = (name.identifier for name in names_within(expression.form))
        expression.variables = [each for each in dict.fromkeys(named) if each in reader.variables]
        inner = Scope(scope)
        parameters = [*map(inner.local, expression.variables)]
        code = Lambda("type", [each.name for each in parameters], span=expression.form.span)
        found.append(nodes.Function(code, parameters, expand(expression.form, inner)))
    return found
