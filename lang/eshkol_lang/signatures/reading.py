"""Annotations to types."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from eshkol_lang.data import Keyword
from eshkol_lang.errors import EshkolError, Span, counted
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.signatures import types
from eshkol_lang.signatures.bindings import Computed
from eshkol_lang.signatures.patterns import Axes, Extent, TensorPattern, is_many
from eshkol_lang.signatures.types import ANY, Row, Type
from eshkol_lang.syntax.forms import (
    Alias,
    Atom,
    Form,
    Group,
    Identifier,
    Name,
    is_name,
    respell,
    starts_with,
    syntax_error,
)
from eshkol_lang.tensors import dtypes

_WILD = "?", "_"
_EFFECT_SYNONYMS = {"Pure": (), "Stateful": ("State",)}


@dataclass(frozen=True, eq=False)
class Definition:
    """What `define-type` gave a name. `body` may be followed by `:where` and a test."""

    parameters: Sequence[Name]
    body: Sequence[Form]
    scope: Scope


@dataclass(frozen=True, eq=False)
class _Use:
    """Each use of a definition has variables of its own, and sees the names around the former."""

    scope: Scope
    span: Span | None = None


def spelled(form: Form) -> str:
    if isinstance(form, Group):
        closer = {"(": ")", "[": "]", "{": "}"}.get(form.opener, ")")
        return form.opener + " ".join(map(spelled, form.items)) + closer
    if isinstance(form, Name):
        return form.text
    return f":{form.value.name}" if isinstance(form.value, Keyword) else str(form.value)


def is_where(form: Form) -> bool:
    return isinstance(form, Atom) and form.value is Keyword("where")


def is_row(form: Form) -> bool:
    return isinstance(form, Group) and form.opener == "{"


def _dtype(text: str) -> dtypes.DType | None:
    """`Float32` is another name of `f32`."""
    long = re.fullmatch(r"(B?F|I|U)(?:loat|nt|Int)(\d+)", text)
    return dtypes.BY_NAME.get(
        f"{long[1].lower()}{long[2]}" if long else text.replace("Bool", "bool")
    )


class Reader:
    """It reads the types of one signature, and gathers their `variables` and `expressions`.

    `strangers` are the names that are no type that it knows.
    Unless `is_strict`, a type that is malformed is the public compiler's, and says nothing.
    """

    def __init__(self, scope: Scope | None = None, *, is_strict: bool = True) -> None:
        self.scope, self.is_strict = scope, is_strict
        self.variables: dict[Identifier, tuple[Name, str]] = {}
        self.expressions: list[Computed] = []
        self.strangers: list[Name] = []
        self._open: list[Definition] = []

    def type(self, form: Form) -> Type:
        try:
            return self._type(form)
        except EshkolError:
            if self.is_strict:
                raise
            return ANY

    def _type(self, form: Form) -> Type:
        head, *given = form.items if isinstance(form, Group) and form.items else (form,)
        if not isinstance(head, Name):
            return ANY
        match head.text, given:
            case "Tensor", [_, *_]:
                return types.TensorOf(pattern) if (pattern := self.tensor(form)) else ANY
            case "->", [_, *_]:
                return self.function(given)
            case "Owned" | "owned", [] | [_]:
                return types.Owned(self._type(given[0]) if given else ANY)
            case "Optional", [inner]:
                return types.Maybe(self._type(inner))
            case "List", [item]:
                return types.ListOf(self._type(item))
            case "List", [item, Atom(value=int(length))]:
                return types.ListOf(self._type(item), length)
            case "Values", _:
                return types.Several([*map(self._type, given)])
            case "Record", _:
                return self._record(given)
        definition = self.scope and self.scope.type_named(head.text)
        if definition:
            return self._defined(head, given, definition)
        if (simple := _simple(head.text)) is ANY and head.text[0].isupper() and head.text != "Any":
            self.strangers.append(head)
        return simple

    def _record(self, forms: Sequence[Form]) -> Type:
        fields, optional = {}, set()
        for form in forms:
            match form:
                case Group(items=[Name(text=name), Name(text=":"), type_, *default]):
                    fields[name] = self._type(type_)
                    optional |= {name} if default else set()
        return types.RecordOf(fields, frozenset(optional))

    def _defined(self, name: Name, given: Sequence[Form], definition: Definition) -> Type:
        if given and len(given) != len(definition.parameters):
            wanted = counted(len(definition.parameters), "argument")
            raise syntax_error(name, f"the type {name.text} takes {wanted}, got {len(given)}")
        if definition in self._open:
            return ANY
        arguments = {p.identifier: x for p, x in zip(definition.parameters, given, strict=False)}
        use = _Use(definition.scope)
        self._open.append(definition)
        try:
            found = self.refined([_substituted(each, arguments, use) for each in definition.body])
        finally:
            self._open.pop()
        return replace(found, name=name.text) if isinstance(found, types.RecordOf) else found

    def refined(self, forms: Sequence[Form]) -> Type:
        """Read `type`, or `type :where test`."""
        inner = self.type(forms[0])
        return types.Refined(inner, self.conditions(forms[2])) if forms[2:] else inner

    def conditions(self, test: Form) -> list[Computed]:
        if starts_with(test, "and"):
            return [each for part in test.items[1:] for each in self.conditions(part)]
        return [self._computed(test)]

    def function(self, forms: Sequence[Form]) -> types.FunctionOf:
        rows = [self.row(form) for form in forms if is_row(form)]
        *parameters, result = [
            self.type(form) for form in forms if not (is_row(form) or is_name(form, "!"))
        ] or [ANY]
        return types.FunctionOf(parameters, result, rows[0] if rows else None)

    def row(self, form: Form) -> Row:
        """A name in lower case is a variable. A comma between two names reads as `unquote`."""
        effects, variables, choices = list[str](), [], []
        for item in (*form.items, *filter(None, [form.tail])) if is_row(form) else (form,):  # type: ignore[union-attr]
            match item.items[1] if starts_with(item, "unquote") else item:
                case Group(items=[Name(text="if"), test, then, otherwise]):
                    choices.append((self._computed(test), self.row(then), self.row(otherwise)))
                case Name(text=text) | Group(items=[Name(text=text), *_]) if text[:1].isupper():
                    effects += _EFFECT_SYNONYMS.get(text, [text])
                case Name(text=text):
                    variables.append(text)
                case _:
                    raise syntax_error(item, "this is no effect", "write {Random State}")
        return Row(tuple(effects), tuple(variables), tuple(choices))

    def tensor(self, form: Form) -> TensorPattern | None:
        if not starts_with(form, "Tensor"):
            return None
        if not (
            self.is_strict or (isinstance(last := form.items[-1], Group) and last.opener == "[")
        ):
            return None
        if len(form.items) != 3 or isinstance(form.items[1], Atom):
            hint = "write (Tensor f32 [batch 10])"
            raise syntax_error(form, "this tensor type is malformed", hint)
        _, element, dims = form.items
        dtype = _dtype(element.text) if isinstance(element, Name) else None
        if not dtype and re.fullmatch(r"(f|i|u|float|int)\d+|float|int", text := spelled(element)):
            known = ", ".join(dtypes.BY_NAME)
            raise syntax_error(element, f"there is no dtype {text}", f"the dtypes: {known}")
        if isinstance(dims, Group) and dims.opener == "[":
            shape = tuple(map(self._extent, dims.items))
            if sum(map(is_many, shape)) > 1:
                raise syntax_error(dims, "a shape can have only one ...")
        else:
            shape = (Axes(whole) if (whole := self._part(dims, "shape")) else ...,)
        variable = None if dtype else self._part(element, "dtype")
        return TensorPattern(
            dtype, shape, f"{spelled(element)} {spelled(dims)}", form.span, variable
        )

    def _extent(self, form: Form) -> Extent:
        if isinstance(form, Atom) and type(form.value) is int and form.value >= 0:
            return form.value
        if isinstance(form, Name) and form.text.endswith("..."):
            stem = replace(form, identifier=respell(form.identifier, form.text[:-3]))
            return Axes(named) if stem.text and (named := self._part(stem, "shape")) else ...
        return self._part(form, "size")

    def _part(self, form: Form, kind: str) -> Name | Computed | None:
        if isinstance(form, Name) and form.text in _WILD:
            return None
        if isinstance(form, Name) and "." not in form.text:
            if (known := self.variables.setdefault(form.identifier, (form, kind))[1]) != kind:
                raise syntax_error(form, f"{form.text} is a {known} elsewhere, but here a {kind}")
            return form
        if isinstance(form, Atom):
            message = "a size in a tensor type is a whole number, a name, an expression, ? or ..."
            raise syntax_error(form, message)
        return self._computed(form)

    def _computed(self, form: Form) -> Computed:
        self.expressions.append(Computed(form, spelled(form), len(self.expressions)))
        return self.expressions[-1]


def _simple(text: str) -> Type:
    if (dtype := _dtype(text)) is None or dtype == dtypes.STRING:
        return types.SIMPLE.get(text.lower(), ANY)
    if dtype == dtypes.BOOL:
        return types.BOOLEAN
    return types.INTEGER if dtypes.is_integer(dtype) else types.NUMBER


def _substituted(form: Form, arguments: Mapping[Identifier, Form], use: _Use) -> Form:
    if isinstance(form, Name):
        return arguments.get(form.identifier) or Name(Alias(form.identifier, use), form.span)
    if isinstance(form, Group):
        return replace(form, items=tuple(_substituted(each, arguments, use) for each in form.items))
    return form


def names_within(form: Form) -> Iterator[Name]:
    """Yield those that do not head a call."""
    if isinstance(form, Name):
        yield form
    elif isinstance(form, Group):
        for item in form.items[form.opener == "(" :]:
            yield from names_within(item)
