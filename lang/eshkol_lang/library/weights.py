"""The `weight` form, with which a model's source adds weights and says which ones train."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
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
_USAGE = "(weight path [size …] :init value :role trained|statistic|constant :manifold m)"
_OPTIONS = {"init", "role", "manifold", "lora", "alpha"}


@dataclass(frozen=True)
class Declaration:
    """`path` may hold `*`, to give one role to many stored weights.

    `lora` is the rank of an adapter, and the factor of what it adds.
    """

    path: str
    shape: tuple[int, ...] | None
    role: str | None
    init: Procedure | None
    manifold: Procedure | None
    span: Span | None
    lora: tuple[int, float] | None = None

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


def _lora(form: Group, options: Mapping[str | None, Form]) -> tuple[int, float] | None:
    if not options.keys() & {"lora", "alpha"}:
        return None
    rank = getattr(options.get("lora"), "value", None)
    alpha = getattr(options["alpha"], "value", None) if "alpha" in options else rank
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float):
        raise malformed(form, "(weight path :lora 8 :alpha 16)")
    return rank, alpha / rank  # type: ignore[operator]


def _declare(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(weight path [size …] :init value :role role :manifold m)` adds or describes a weight.

    `(weight path :lora rank :alpha a)` trains a low-rank change to it, scaled by `a` over the rank.
    """
    first, *rest = parts(form, _USAGE, 2, math.inf)
    shape = rest.pop(0) if len(rest) % 2 else Atom(None)
    options = {_word(key): value for key, value in zip(rest[::2], rest[1::2], strict=True)}
    if not isinstance(scope, Module):
        raise syntax_error(form, "a weight is declared at the top level of its module")
    if (path := _word(first)) is None or options.keys() - _OPTIONS:
        raise malformed(form, _USAGE)
    role = _word(options["role"]) if "role" in options else None
    if "role" in options and role not in ROLES:
        raise syntax_error(options["role"], f"a weight's role is one of {', '.join(ROLES)}")

    lora = _lora(form, options)

    def record(sizes: Any, init: Any, manifold: Any) -> None:
        listed = tuple(sizes) if isinstance(sizes, List) else None
        if sizes is not None and (
            listed is None or any(type(n) is not int or n < 0 for n in listed)
        ):
            message = f"a weight's shape is a list of whole numbers, got {mention(sizes)}"
            raise EshkolError("wrong-type", message)
        declaration = Declaration(path, listed, role, init, manifold, form.span, lora)
        scope.interpreter.weights.append(declaration)

    def deferred(option: str) -> Node:
        """Only a new weight needs its initial value, and only training needs a manifold."""
        if option not in options:
            return nodes.Constant(None)
        return expand_function(f":{option}", Group(()), [options[option]], scope, form)

    return lambda: invoke(
        Primitive("weight", record),
        [expand(shape, scope), deferred("init"), deferred("manifold")],
        form.span,
    )


FORMS = {"weight": definer(_declare)}
