"""What the variables of a signature stand for in one call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Unknown, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.syntax.forms import Form, Identifier
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.sizes import Shape


class Violation(EshkolError):
    """A value that does not have the type that was written for it."""


@dataclass(eq=False)
class Computed:
    """An expression in a type. It becomes a procedure of `variables`, at `position` in a list."""

    form: Form
    text: str
    position: int
    variables: Sequence[Identifier] = ()


@dataclass
class Bindings:
    """`values` holds each variable's size, shape or dtype, and what gave it that.

    `batches` are the axes that each `...` stood for. What needs every variable is `deferred`, and
    `procedures` are the arguments that have a function's type.
    """

    values: dict[Hashable, tuple[Any, str]] = field(default_factory=dict)
    expressions: Sequence[Any] = ()
    batches: list[Shape] = field(default_factory=list)
    deferred: list[Callable[[], None]] = field(default_factory=list)
    procedures: list[tuple[Any, Any, str]] = field(default_factory=list)

    def copy(self) -> Bindings:
        return Bindings(dict(self.values), self.expressions, list(self.batches))

    def value_of(self, variable: Hashable) -> Any:
        """Return it as Eshkol sees it."""
        value = self.values[variable][0] if variable in self.values else Unknown()
        return make_list(value) if isinstance(value, tuple) else value

    def compute(self, expression: Computed) -> Any:
        """The result is unknown if a variable has no value, as when its tensor is absent."""
        if not self.expressions or any(each not in self.values for each in expression.variables):
            return Unknown()
        given = map(self.value_of, expression.variables)
        return machine.call(self.expressions[expression.position], *given)

    def finish(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()


def agree(expected: Any, found: Any) -> bool:
    """Return whether two sizes, shapes or dtypes can be equal."""
    if isinstance(expected, tuple) and isinstance(found, tuple):
        return len(expected) == len(found) and all(map(agree, expected, found))
    if not isinstance(expected, int | sizes.Size) or not isinstance(found, int | sizes.Size):
        return type(expected) is type(found) and expected == found
    if places.is_checking() and not sizes.differ(expected, found):
        rules.assume(found, expected)
    return not sizes.differ(expected, found)
