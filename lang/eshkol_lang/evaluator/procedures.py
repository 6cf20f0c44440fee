"""The kinds of procedure, and how a call's arguments reach their parameters."""

from __future__ import annotations

import inspect
import math
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from types import UnionType
from typing import Any, TypeVar

from eshkol_lang import places
from eshkol_lang.data import (
    Keyword,
    MutableString,
    Pair,
    Record,
    Scalar,
    Tensor,
    TracedList,
    TracedOptional,
    make_list,
)
from eshkol_lang.errors import EshkolError, Span, counted, did_you_mean, listing, site
from eshkol_lang.evaluator import invocations, machine
from eshkol_lang.evaluator.branching import Truth
from eshkol_lang.evaluator.machine import DEPTH, MAX_DEPTH, Frame, Procedure, Step
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.abstract import ARRAYS, Abstract, concrete, is_constant
from eshkol_lang.tensors.containers import Container, ListType, Unranked
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.parameters import NUMBERS
from eshkol_lang.tensors.sizes import Size

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING = object()
"""Stands for an optional argument that was not given."""


def wrong_count(name: str, least: int, most: float, given: int) -> EshkolError:
    if most == math.inf:
        wanted = "at least " + counted(least, "argument")
    else:
        wanted = (f"{least} to " if least < most else "") + counted(int(most), "argument")
    return EshkolError("arity", f"{name} takes {wanted}, got {given}")


def split_options(
    name: str, arguments: Sequence[Any], known: Collection[str], start: int = 0
) -> tuple[list[Any], dict[str, Any]]:
    """Separate the positional arguments from the `:option value` pairs found from `start` on."""
    positional, options = list(arguments[:start]), {}
    rest = list(reversed(arguments[start:]))
    while rest:
        argument = rest.pop()
        if not isinstance(argument, Keyword) or not (rest or argument.name in known):
            positional.append(argument)
        elif argument.name not in known:
            spelled = [f":{option}" for option in known]
            hint = did_you_mean(f":{argument.name}", spelled) or f"its options: {listing(spelled)}"
            raise EshkolError("arity", f"{name} has no option :{argument.name}", hint=hint)
        elif argument.name in options or not rest:
            raise EshkolError("arity", f"{name} needs exactly one value for :{argument.name}")
        else:
            options[argument.name] = rest.pop()
    return positional, options


@dataclass(eq=False)
class Lambda:
    """What the closures of one `lambda` share.

    A frame holds the required arguments, then the optional and keyword ones, then the rest.
    `count_turns` tells from a frame how often a loop can turn, if that is known.
    """

    name: str
    required: Sequence[str]
    optional: Sequence[str] = ()
    keywords: Sequence[str] = ()
    keyword_names: Sequence[str] = ()
    has_rest: bool = False
    signature: Any = None
    span: Span | None = None
    body: Any = None
    captures: Sequence[Callable[[Any], Any]] = ()
    count_turns: Callable[[list[Any]], int | None] | None = None

    def __post_init__(self) -> None:
        is_plain = not (self.optional or self.keywords or self.has_rest)
        self.plain_count = len(self.required) if is_plain else -1

    def bind(self, arguments: Sequence[Any]) -> list[Any]:
        least, named = len(self.required), (*self.optional, *self.keywords)
        most = least + len(self.optional)
        positional, options = (
            split_options(self.name, arguments, named, least) if named else (list(arguments), {})
        )
        if len(positional) < least or (len(positional) > most and not self.has_rest):
            raise wrong_count(
                self.name, least, math.inf if self.has_rest else most, len(positional)
            )
        for name, value in zip(self.optional, positional[least:], strict=False):
            if options.setdefault(name, value) is not value:
                raise EshkolError("arity", f"{self.name} got its {name} twice")
        rest = [make_list(positional[most:])] if self.has_rest else []
        return [*positional[:least], *(options.get(name, MISSING) for name in named), *rest]


class Closure(Procedure):
    """`unrolls` is set once it has turned out to be a loop that cannot be rolled up."""

    __slots__ = ("born", "code", "env", "unrolls")

    def __init__(self, code: Lambda, env: Any) -> None:
        self.code = code
        self.env = env
        self.born = places.Clock.now
        self.unrolls = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.code.name

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        code = self.code
        if k[DEPTH] > MAX_DEPTH:
            raise machine.too_deep()
        if len(arguments) != code.plain_count:
            arguments = code.bind(arguments)
        if site.invocation and self.env is None:
            k = invocations.opened(code, arguments, k)
        return code.body, [self.env, *arguments], k


class Transformed(Procedure):
    """A procedure made from another. A call is `act(k, procedure, arguments, *settings)`."""

    def __init__(
        self,
        act: Callable[..., Step],
        procedure: Procedure,
        *settings: Any,
        same_parameters: bool = True,
    ) -> None:
        self.act, self.procedure, self.settings = act, procedure, settings
        self.same_parameters = same_parameters
        self.name = procedure.name
        self.born = places.Clock.now

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        return self.act(k, self.procedure, arguments, *self.settings)


def code_of(procedure: Procedure) -> Lambda | None:
    """Return the `lambda` whose parameters `procedure` has, if it has any's."""
    while isinstance(procedure, Transformed) and procedure.same_parameters:
        procedure = procedure.procedure
    return procedure.code if isinstance(procedure, Closure) else None


class Primitive(Procedure):
    """A Python function as a procedure. It returns a value, and never sees the continuation.

    Its annotations are checked, and its keyword-only parameters are its options. `check` calls
    one that `takes_unknown` whatever its arguments are.
    """

    row: Sequence[str] = ()
    takes_unknown = False

    def __init__(
        self, name: str, function: Callable[..., Any], skip: int = 0, row: Sequence[str] = ()
    ) -> None:
        self.name, self.row = name, row
        self.doc, self.home = inspect.getdoc(function) or "", function.__module__
        self.parameters = list(inspect.signature(function).parameters.values())[skip:]
        positional = [p for p in self.parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        has_rest = any(p.kind is p.VAR_POSITIONAL for p in self.parameters)
        self.least = sum(p.default is p.empty for p in positional)
        self.most = math.inf if has_rest else len(positional)
        self.function = _checked(name, function, self.parameters, self.least, self.most, skip)

    def accepts(self, count: int) -> bool:
        return self.least <= count <= self.most or any(
            parameter.kind is parameter.KEYWORD_ONLY for parameter in self.parameters
        )

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if not self.accepts(len(arguments)):
            raise wrong_count(self.name, self.least, self.most, len(arguments))
        return machine.give(self.function(*arguments), k)


class Control(Procedure):
    """A Python function that takes the continuation first, and returns the machine's next step."""

    def __init__(self, name: str, function: Callable[..., Step]) -> None:
        self.name = name
        self.primitive = Primitive(name, function, skip=1)

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        primitive = self.primitive
        if not primitive.accepts(len(arguments)):
            raise wrong_count(self.name, primitive.least, primitive.most, len(arguments))
        return primitive.function(k, *arguments)


_NOUNS = {"int": "an integer", "str": "a string", "Nil": "a list", "Char": "a character"}


def _is_a(value: Any, kind: Any) -> bool:
    if isinstance(value, bool):
        return kind is bool or bool in typing.get_args(kind)
    return isinstance(value, kind)


def _plainer(value: Any) -> Any:
    """Return the `str` or `int` that `value` can stand for, or else `value`."""
    if isinstance(value, MutableString):
        return value.text
    if isinstance(value, Scalar | Size):
        elements = None if isinstance(value, Size) else concrete(value.array)
        if elements is None:
            raise places.needs_constant()
        value = elements.item()
    return int(value) if type(value) is float and value.is_integer() else value


def _checked(
    name: str,
    function: Callable[..., Any],
    parameters: Sequence[inspect.Parameter],
    least: int,
    most: float,
    skip: int,
) -> Callable[..., Any]:
    hints = typing.get_type_hints(function)
    kinds = {p.name: hints[p.name] for p in parameters if hints.get(p.name, Any) is not Any}
    options = {p.name.replace("_", "-"): p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    order = [kinds.get(p.name) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    if not kinds and not options:
        return function

    def check(value: Any, kind: Any) -> Any:
        if kind is None or _is_a(value, kind) or _is_a(value := _plainer(value), kind):
            return value
        kinds = typing.get_args(kind) if isinstance(kind, UnionType) else (kind,)
        nouns = (each.__name__ for each in kinds if each not in (type(None), Pair))
        wanted = " or ".join(_NOUNS.get(n, f"a {n.lower()}") for n in nouns) or "a pair"
        raise EshkolError("wrong-type", f"{name} needs {wanted}, got {mention(value)}")

    def checked(*arguments: Any) -> Any:
        given: dict[str, Any] = {}
        positional: Sequence[Any] = arguments
        if options:
            positional, given = split_options(name, arguments, options, skip + least)
            if not least <= len(positional) - skip <= most:
                raise wrong_count(name, least, most, len(positional) - skip)
        values = (check(v, order[min(i, len(order) - 1)]) for i, v in enumerate(positional[skip:]))
        named = {options[o]: check(v, kinds.get(options[o])) for o, v in given.items()}
        return function(*positional[:skip], *values, **named)

    return checked


class OpProcedure(Primitive):
    """An op as Eshkol calls it: on boxed tensors, and on records of weights."""

    def __init__(self, op: Op) -> None:
        self.op, self.name, self.doc = op, op.name, op.doc
        self.function = self._call
        self.positions = [p.name for p in op.parameters.values() if p.by_position]
        self.options = {p.keyword: p.name for p in op.parameters.values() if p.by_keyword}

    def accepts(self, count: int) -> bool:
        return True

    def _call(self, *arguments: Any) -> Any:
        positional, options = split_options(self.name, arguments, self.options)
        given = {self.options[option]: value for option, value in options.items()}
        positions = self.positions
        if self.op.fields and len(positional) > 1 and isinstance(positional[1], Record):
            given = self._merge(given, self._spread(positional.pop(1)))
            positions = [name for name in positions if name not in self.op.fields.values()]
        if len(positional) > len(positions):
            raise wrong_count(self.name, len(positions), len(positions), len(positional))
        result = self.op(**self._merge(given, dict(zip(positions, positional, strict=False))))
        return as_number(result) if all(map(is_number, positional)) else boxed(result)

    def _spread(self, record: Record) -> dict[str, Any]:
        if unused := record.fields.keys() - self.op.fields.keys():
            raise EshkolError(
                "wrong-type",
                f"{self.name} has no use for {listing(sorted(unused))} in {mention(record)}",
                hint=f"it reads {listing(self.op.fields)}; or pass the tensors one by one",
            )
        return {self.op.fields[name]: value for name, value in record.fields.items()}

    def _merge(self, given: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
        if twice := given.keys() & more.keys():
            raise EshkolError("arity", f"{self.name} got its {listing(sorted(twice))} twice")
        return given | more


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool | Truth)


def boxed(result: Any) -> Any:
    """Return an op's result as an Eshkol value."""
    if isinstance(result, list):
        return make_list([Tensor(array) for array in result])
    if isinstance(result, Container) and not isinstance(result.type, Unranked):
        return (TracedList if isinstance(result.type, ListType) else TracedOptional)(result)
    return Tensor(result) if isinstance(result, ARRAYS) else result


def as_number(array: Any) -> Any:
    """Return an array of rank 0 as a Scheme number, which stays traced if the array is."""
    if not isinstance(array, ARRAYS) or array.ndim:
        return boxed(array)
    if isinstance(array, Abstract) and array.content is not None:
        return array.content.item()
    if is_constant(array):
        return array.item()  # type: ignore[union-attr]
    return Truth(array) if array.dtype == bool else Scalar(array)


class Library(dict[str, Any]):
    """Values written in Python, by their Eshkol names."""

    def define(self, *names: str, row: Sequence[str] = ()) -> Callable[[Function], Function]:
        """`row` lists the effects that the function may perform."""
        return self._adder(partial(Primitive, row=row), names)

    def control(self, *names: str) -> Callable[[Function], Function]:
        return self._adder(Control, names)

    def _adder(self, kind: Callable[..., Any], names: Sequence[str]) -> Any:
        def add(function: Function) -> Function:
            self.update({name: kind(name, function) for name in names})
            return function

        return add
