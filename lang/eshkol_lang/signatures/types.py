"""The types that an annotation can give, and whether a value has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.data import (
    Char,
    List,
    MutableString,
    Record,
    Scalar,
    Symbol,
    Tensor,
    TracedList,
    TracedOptional,
    Unknown,
    Values,
)
from eshkol_lang.errors import counted, did_you_mean, listing
from eshkol_lang.evaluator.branching import Truth, verdict
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import code_of, is_number
from eshkol_lang.graph.recorder import current_recorder, is_recording
from eshkol_lang.signatures.bindings import Bindings, Computed, Violation
from eshkol_lang.signatures.patterns import TensorPattern, as_binding
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.sizes import Size


@dataclass(frozen=True)
class Row:
    """The effects that a function may perform. `variables` stand for those of its arguments.

    Each of `choices` is a test, and the rows for when it holds and for when it does not.
    """

    effects: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    choices: tuple[tuple[Computed, Row, Row], ...] = ()

    def __str__(self) -> str:
        choices = (f"(if {test.text} {a} {b})" for test, a, b in self.choices)
        return "{" + " ".join([*self.effects, *choices, *self.variables]) + "}"

    def allowed(self, found: Bindings) -> set[str]:
        effects = set(self.effects)
        for test, then, otherwise in self.choices:
            holds = verdict(found.compute(test))
            for row, excluded_by in ((then, False), (otherwise, True)):
                effects |= set() if holds is excluded_by else row.allowed(found)
        return effects


@dataclass(frozen=True)
class Subject:
    """What is being checked, in words, and whether it is a function's result."""

    text: str
    is_result: bool = False

    def part(self, key: object) -> Subject:
        return Subject(f"{self.text}.{key}", self.is_result)

    def misfit(self, wanted: str, value: Any) -> Violation:
        return Violation("wrong-type", f"{self.text} must be {wanted}, got {mention(value)}")


class Type:
    """By itself it admits anything, as does a name that nothing defines."""

    def match(self, value: Any, subject: Subject, found: Bindings) -> None:
        """Raise unless `value` has this type, and bind the variables that it settles."""
        if not isinstance(value, Unknown | TracedList | TracedOptional):
            self._match(value, subject, found)

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        pass

    def tensors(self, path: str) -> Iterator[tuple[str, TensorPattern]]:
        """Yield the tensors that every value of this type holds, by their dotted names."""
        return iter(())


ANY = Type()


@dataclass(frozen=True)
class Simple(Type):
    noun: str
    admits: Callable[[Any], bool]

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        if not self.admits(value):
            raise subject.misfit(self.noun, value)


def _holds(test: Callable[[dtypes.DType], bool], value: Any) -> bool:
    """A tensor of rank 0 passes for a number or a boolean."""
    return type(value) in (Tensor, Scalar) and not value.array.ndim and test(value.array.dtype)


def _is_integer(value: Any) -> bool:
    """Under a gradient a whole number that varies is a float."""
    is_traced = isinstance(value, Scalar) and is_number(value)
    return type(value) in (int, Size) or is_traced or _holds(dtypes.is_integer, value)


def _is_number(value: Any) -> bool:
    return is_number(value) or _holds(
        lambda dtype: dtype not in (dtypes.BOOL, dtypes.STRING), value
    )


NATURAL = Simple("a whole number from 0", lambda x: x >= 0 if type(x) is int else _is_integer(x))
INTEGER = Simple("a whole number", _is_integer)
NUMBER = Simple("a number", _is_number)
BOOLEAN = Simple(
    "a boolean", lambda x: isinstance(x, bool | Truth) or _holds(dtypes.BOOL.__eq__, x)
)
SIMPLE = {
    **dict.fromkeys(["nat", "natural"], NATURAL),
    **dict.fromkeys(["int", "integer"], INTEGER),
    **dict.fromkeys(["real", "float", "double", "number"], NUMBER),
    **dict.fromkeys(["bool", "boolean"], BOOLEAN),
    "string": Simple("a string", lambda x: isinstance(x, str | MutableString)),
    "symbol": Simple("a symbol", lambda x: isinstance(x, Symbol)),
    "char": Simple("a character", lambda x: isinstance(x, Char)),
    "list": Simple("a list", lambda x: isinstance(x, List)),
    "tensor": Simple("a tensor", lambda x: isinstance(x, Tensor)),
    "procedure": Simple("a procedure", lambda x: isinstance(x, Procedure)),
    "dtype": Simple("a dtype", lambda x: isinstance(x, dtypes.DType)),
    "shape": Simple("a list of sizes", lambda x: isinstance(as_binding(x), tuple)),
}
"""By their names in lower case."""


@dataclass(frozen=True)
class TensorOf(Type):
    pattern: TensorPattern

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        if not isinstance(value, Tensor):
            raise subject.misfit("a tensor", value)
        if not isinstance(array := value.array, Container):
            self.pattern.check(subject.text, array, found, is_result=subject.is_result)

    def tensors(self, path: str) -> Iterator[tuple[str, TensorPattern]]:
        yield path, self.pattern


@dataclass(frozen=True)
class RecordOf(Type):
    """A record may have more fields, and may lack those that are `optional`."""

    fields: Mapping[str, Type]
    optional: frozenset[str] = frozenset()
    name: str | None = None

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        if not isinstance(value, Record):
            raise subject.misfit(f"a {self.name or 'record'}", value)
        for name, type_ in self.fields.items():
            if name not in value.fields and name not in self.optional:
                hint = did_you_mean(name, value.fields) or f"its fields: {listing(value.fields)}"
                raise Violation("no-such-field", f"{subject.text} has no field {name}", hint=hint)
            # A gradient has `#f` in the place of a setting.
            if name in value.fields and not (value.is_typed and value.fields[name] is False):
                type_.match(value.fields[name], subject.part(name), found)

    def tensors(self, path: str) -> Iterator[tuple[str, TensorPattern]]:
        for name, type_ in self.fields.items():
            yield from () if name in self.optional else type_.tensors(f"{path}.{name}")


@dataclass(frozen=True)
class ListOf(Type):
    item: Type
    length: int | None = None

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        if not isinstance(value, List) or self.length not in (None, len(list(value))):
            wanted = "a list" if self.length is None else f"a list of {self.length}"
            raise subject.misfit(wanted, value)
        for position, item in enumerate(value):
            self.item.match(item, subject.part(position), found)

    def tensors(self, path: str) -> Iterator[tuple[str, TensorPattern]]:
        for position in range(self.length or 0):
            yield from self.item.tensors(f"{path}.{position}")


@dataclass(frozen=True)
class Several(Type):
    items: Sequence[Type]

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        given = value.items if isinstance(value, Values) else (value,)
        if len(given) != len(self.items):
            raise subject.misfit(counted(len(self.items), "value"), value)
        for position, (type_, item) in enumerate(zip(self.items, given, strict=True)):
            type_.match(item, subject.part(position), found)


@dataclass(frozen=True)
class Maybe(Type):
    inner: Type

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        if value is not False:
            self.inner.match(value, subject, found)


@dataclass(frozen=True)
class Wrapping(Type):
    inner: Type

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        self.inner.match(value, subject, found)

    def tensors(self, path: str) -> Iterator[tuple[str, TensorPattern]]:
        return self.inner.tensors(path)


class Owned(Wrapping):
    """The tensors in such an argument move to the function."""


@dataclass(frozen=True)
class Refined(Wrapping):
    conditions: Sequence[Computed]

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        self.inner.match(value, subject, found)
        found.deferred += [partial(require, each, subject.text, found) for each in self.conditions]


def require(condition: Computed, subject: str, found: Bindings) -> None:
    holds, message = verdict(found.compute(condition)), f"{subject} needs {condition.text}"
    if holds is False:
        given = (f"{each.name} is {mention(found.value_of(each))}" for each in condition.variables)
        because = f", but {listing(given)}" if condition.variables else ", which does not hold"
        raise Violation("shape-mismatch", message + because)
    if isinstance(holds, jax.Array):
        failures.require(holds, jnp.zeros((), int), "shape-mismatch", message)
    elif holds is not True and (inspector := places.inspector.get()):
        inspector.suppose(holds, message)
    elif holds is not True and not isinstance(holds, Unknown) and is_recording():
        current_recorder().check(holds, message)


@dataclass(frozen=True, eq=False)
class FunctionOf(Type):
    """Without a `row` it may perform anything. Only `check` looks beyond its count of arguments."""

    parameters: Sequence[Type]
    result: Type
    row: Row | None = None

    def _match(self, value: Any, subject: Subject, found: Bindings) -> None:
        count, code = len(self.parameters), code_of(value)
        most = len(code.required) + len(code.optional) if code and not code.has_rest else count
        if not isinstance(value, Procedure) or (code and not len(code.required) <= count <= most):
            raise subject.misfit(f"a procedure of {counted(count, 'argument')}", value)
        found.procedures.append((self, value, subject.text))
