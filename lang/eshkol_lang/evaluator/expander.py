"""The expander: forms to the core language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from eshkol_lang import limits
from eshkol_lang.data import NIL, Keyword, Tensor, make_list
from eshkol_lang.errors import EshkolError, Span
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.fields import read_fields
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import (
    Binding,
    Cell,
    Contextual,
    Local,
    Macro,
    Module,
    Restricted,
    Scope,
    Special,
)
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, respell, syntax_error, to_datum
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import operand

XLA_MODULE = "eshkol/xla"

_COST_OF_A_USE = 10
_LIST = Primitive("list", lambda *items: make_list(items))
_FIELDS = Primitive("field access", read_fields)


@dataclass(frozen=True, eq=False)
class Definer(Special):
    """A form that binds names in the body or module where it stands.

    `declare` binds them, and returns what expands the rest once every name of that body is known.
    """

    declare: Callable[[Group, Scope], Callable[[], Node]]


def definer(declare: Callable[[Group, Scope], Callable[[], Node]]) -> Definer:
    def misplaced(form: Group, scope: Scope) -> Node:
        raise syntax_error(form, "a definition cannot stand where a value is needed")

    return Definer(misplaced, declare)


def expand(form: Form, scope: Scope) -> Node:
    form, meaning = expand_head(form, scope)
    if isinstance(form, Atom):
        return nodes.Constant(form.value)
    if isinstance(form, Name):
        return _reference(form, scope)
    if isinstance(meaning, Special):
        return meaning.expand(form, scope)
    if form.opener == "#(":
        return _vector_literal(form, scope)
    if form.tail or form.opener == "{":
        raise syntax_error(form, "this is not an expression")
    parts = [expand(item, scope) for item in form.items]
    if form.opener == "[":
        return invoke(_LIST, parts, form.span)
    return nodes.Apply(parts[0], parts[1:], form.span) if parts else nodes.Constant(NIL)


def expand_head(form: Form, scope: Scope) -> tuple[Form, Binding | None]:
    """Expand `form` until it is no macro's use. Return it, and what its first name means."""
    while True:
        if not isinstance(form, Group) or form.opener != "(" or not form.items:
            return form, None
        head = form.items[0]
        meaning = scope.lookup(head.identifier) if isinstance(head, Name) else None
        if isinstance(head, Atom) and isinstance(head.value, Special):
            return form, head.value
        if not isinstance(meaning, Macro):
            return form, meaning
        use, form = form, meaning.transform(form, scope)
        limits.spend_forms(_COST_OF_A_USE + max(0, form.size - use.size), use.span)


def invoke(procedure: Any, operands: Sequence[Node], span: Span | None = None) -> Node:
    return nodes.Apply(nodes.Constant(procedure), operands, span)


def _vector_literal(form: Group, scope: Scope) -> Node:
    """Rows of numbers are a tensor, a new one each time. Anything else is a vector."""
    if _numeric_shape(form) is None:
        return nodes.Constant(to_datum(form))
    numbers = operand(to_datum(form))
    dtype = dtypes.F32 if XLA_MODULE in scope.module.required else dtypes.F64
    return invoke(Primitive("#(…)", lambda: Tensor(as_array(numbers, dtypes.in_effect(dtype)))), [])


def _numeric_shape(form: Form) -> tuple[int, ...] | None:
    if isinstance(form, Atom):
        fits = type(form.value) is float or (type(form.value) is int and abs(form.value) <= 2**53)
        return () if fits else None
    if not isinstance(form, Group) or form.opener not in ("#(", "(") or form.tail or not form.items:
        return None
    row, *others = {_numeric_shape(item) for item in form.items}
    return None if others or row is None else (len(form.items), *row)


def _reference(name: Name, scope: Scope) -> Node:
    binding = scope.lookup(name.identifier)
    if isinstance(binding, Restricted):
        check_permission(name, binding.needs, scope.module)
        if not isinstance(binding.value, Contextual):
            return nodes.Constant(binding.value)
        binding = binding.value
    if isinstance(binding, Contextual):
        return nodes.Constant(binding.make(scope.module))
    if isinstance(binding, Cell) and binding.fixed:
        return nodes.Constant(binding.value)
    if isinstance(binding, Local | Cell):
        return nodes.Read(binding, name.span)
    if isinstance(binding, Special) and binding.value is not None:
        return nodes.Constant(binding.value)
    if binding is not None:
        raise syntax_error(name, f"{name.text} is syntax, and has no value")
    owner, *fields = name.text.split(".")
    if fields and owner and all(fields):
        record = _reference(Name(respell(name.identifier, owner), name.span), scope)
        return invoke(_FIELDS, [record, nodes.Constant((owner, *fields))], name.span)
    home = scope.home(name.identifier)
    home.note_neighbours(name.text, scope)
    return nodes.Read(home.placeholder(name.text), name.span)


def check_permission(name: Name, needs: str, module: Module) -> None:
    if needs not in module.interpreter.allow:
        raise EshkolError(
            "not-allowed",
            f"a model's source may not use {name.text}: it has no access to {needs}",
            span=name.span,
            hint=f"if you trust this model, pass --allow {needs}",
        )


def _begin(form: Group, scope: Scope) -> Node:
    """`(begin form …)` runs the forms in order, and gives the last one's value."""
    return expand_body(form.items[1:], scope, form) if form.items[1:] else nodes.Constant(None)


BEGIN = Special(_begin)


def sequence(steps: Sequence[Node]) -> Node:
    return nodes.Begin(steps) if steps[1:] else steps[0] if steps else nodes.Constant(None)


def expand_body(forms: Sequence[Form], outer: Scope, whole: Form) -> Node:
    """Expand a body, in which definitions and expressions may come in any order."""
    scope, waiting = Scope(outer), list(reversed(forms))
    if not forms:
        raise syntax_error(whole, "this form needs a body")
    if isinstance(forms[0], Atom) and forms[0].value is Keyword("max-steps"):
        raise syntax_error(forms[0], ":max-steps belongs to a named let, do or while")
    steps: list[Callable[[], Node]] = []
    while waiting:
        form, meaning = expand_head(waiting.pop(), scope)
        if meaning is BEGIN and isinstance(form, Group):
            waiting += reversed(form.items[1:])
        else:
            steps.append(declare(form, meaning, scope))
    variables = [binding for binding in scope.names.values() if isinstance(binding, Local)]
    body = sequence([step() for step in steps])
    return nodes.Block(variables, body) if variables else body


def declare(form: Form, meaning: Binding | None, scope: Scope) -> Callable[[], Node]:
    """Bind what a form of a body or module defines, and return what expands it."""
    if isinstance(meaning, Definer) and isinstance(form, Group):
        return meaning.declare(form, scope)
    return lambda: expand(form, scope)


def define_variable(name: Name, scope: Scope) -> Local | Cell:
    if isinstance(scope, Module):
        return scope.declare(name.text)
    variable = scope.names.get(name.identifier)
    if isinstance(variable, Local):
        variable.assigned = True
    else:
        variable = scope.local(name.identifier)
    variable.may_be_unset = True
    return variable


def parts(form: Group, usage: str, least: int, most: float | None = None) -> Sequence[Form]:
    """Return what follows a form's keyword, if there is a right number of it."""
    if form.tail or not least <= len(form.items) - 1 <= (least if most is None else most):
        raise malformed(form, usage)
    return form.items[1:]


def malformed(form: Form, usage: str) -> EshkolError:
    return syntax_error(form, "this form is malformed", f"write {usage}")
