"""The `weight` form, with which a model's source adds weights and says which ones train."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eshkol_lang.data import Keyword, List, Tensor, make_list
from eshkol_lang.errors import EshkolError, Span
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import definer, expand, invoke, malformed, parts
from eshkol_lang.evaluator.lambdas import expand_function
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Module, Scope
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, starts_with, syntax_error
from eshkol_lang.syntax.writer import mention

ROLES = ("trained", "statistic", "constant")
_USAGE = "(weight path [size …] :init value :role trained|statistic|constant)"


@dataclass(frozen=True)
class Declaration:
    """`path` may hold `*`, to give one role to many stored weights."""

    path: str
    shape: tuple[int, ...] | None
    role: str | None
    init: Procedure | None
    span: Span | None

    def initial_value(self) -> Any:
        """Return the number or tensor that `:init` gives. A procedure is given the shape."""
        value = machine.call(self.init)
        if isinstance(value, Procedure):
            value = machine.call(value, make_list(self.shape or ()))
        return value.array if isinstance(value, Tensor) else value


def _word(form: Form) -> str | None:
    form = form.items[-1] if starts_with(form, "quote") else form
    if isinstance(form, Atom):
        return form.value.name if isinstance(form.value, Keyword) else str(form.value)
    return form.text if isinstance(form, Name) else None


def _declare(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(weight path [size …] :init value :role role)` adds a weight, or gives it a role."""
    first, *rest = parts(form, _USAGE, 2, math.inf)
    shape = rest.pop(0) if len(rest) % 2 else Atom(None)
    options = {_word(key): value for key, value in zip(rest[::2], rest[1::2], strict=True)}
    if not isinstance(scope, Module):
        raise syntax_error(form, "a weight is declared at the top level of its module")
    if (path := _word(first)) is None or options.keys() - {"init", "role"}:
        raise malformed(form, _USAGE)
    role = _word(options["role"]) if "role" in options else None
    if "role" in options and role not in ROLES:
        raise syntax_error(options["role"], f"a weight's role is one of {', '.join(ROLES)}")

    def record(sizes: Any, init: Any) -> None:
        listed = tuple(sizes) if isinstance(sizes, List) else None
        if sizes is not None and (
            listed is None or any(type(n) is not int or n < 0 for n in listed)
        ):
            message = f"a weight's shape is a list of whole numbers, got {mention(sizes)}"
            raise EshkolError("wrong-type", message)
        scope.interpreter.weights.append(Declaration(path, listed, role, init, form.span))

    def expanded() -> Node:
        # Deferred, because a weight that is already stored needs no initial value.
        init: Node = nodes.Constant(None)
        if "init" in options:
            init = expand_function(":init", Group(()), [options["init"]], scope, form)
        return invoke(Primitive("weight", record), [expand(shape, scope), init], form.span)

    return expanded


FORMS = {"weight": definer(_declare)}
