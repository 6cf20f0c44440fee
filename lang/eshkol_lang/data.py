"""The values of Eshkol that Python has no type for.

Numbers, booleans and constant strings are Python's own, and `None` is the unspecified value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from eshkol_lang.errors import EshkolError, Span
from eshkol_lang.places import Clock, Place, stop


class _Interned:
    """A name of which there is one instance, so that `is` compares it."""

    __slots__ = ("name",)
    _instances: ClassVar[dict[tuple[type, str], Any]] = {}
    name: str

    def __new__(cls, name: str) -> Self:
        if (cls, name) not in cls._instances:
            instance = super().__new__(cls)
            instance.name = name
            cls._instances.setdefault((cls, name), instance)
        return cls._instances[cls, name]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Symbol(_Interned):
    __slots__ = ()


class Keyword(_Interned):
    """`:name`, also spelled `#:name`. It evaluates to itself."""

    __slots__ = ()


class Char(_Interned):
    __slots__ = ()


class Nil:
    """The empty list."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())


NIL = Nil()


class Pair(Place):
    __slots__ = ("born", "car", "cdr")

    def __init__(self, car: Any, cdr: Any) -> None:
        self.car = car
        self.cdr = cdr
        self.born = Clock.now

    def __iter__(self) -> Iterator[Any]:
        items, tail = self.unroll()
        if tail is not NIL:
            raise EshkolError("wrong-type", "expected a list, got pairs that do not end in ()")
        return iter(items)

    def unroll(self) -> tuple[list[Any], Any]:
        """Return the elements, and what ends the chain: a pair, if it is circular."""
        items, rest = [], self
        landmark, next_landmark = None, 64
        while isinstance(rest, Pair) and rest is not landmark:
            items.append(rest.car)
            if len(items) == next_landmark:
                landmark, next_landmark = rest, 2 * next_landmark
            rest = rest.cdr
        return items, rest

    def contents(self) -> Sequence[Any]:
        return self.car, self.cdr

    def restore(self, contents: Sequence[Any]) -> None:
        self.car, self.cdr = contents


class BracketPair(Pair):
    """The head of a list that was written `[…]`, so that code built from it is a list again."""

    __slots__ = ()


class TracedList(Pair):
    """A list of tensors whose length an input or a loop decides, in code that is being exported."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array
        self.born = Clock.now

    @property
    def car(self) -> Any:
        raise self.refusal()

    cdr = car

    def refusal(self) -> EshkolError:
        hint = "use list-count, list-at and list-insert, of eshkol/containers"
        return stop("a list whose length is not fixed is taken apart in", hint)


List = Pair | Nil


def make_list(items: Iterable[Any], tail: Any = NIL) -> Any:
    for item in reversed(items if isinstance(items, list | tuple) else list(items)):
        tail = Pair(item, tail)
    return tail


class Vector(Place):
    __slots__ = ("born", "items")

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = list(items)
        self.born = Clock.now

    def contents(self) -> Sequence[Any]:
        return tuple(self.items)

    def restore(self, contents: Sequence[Any]) -> None:
        self.items = list(contents)


class MutableString(Place):
    """A string that `string-set!` can change. A primitive that asks for a `str` gets its text."""

    __slots__ = ("born", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.born = Clock.now

    def __str__(self) -> str:
        return self.text

    def contents(self) -> Sequence[Any]:
        return (self.text,)

    def restore(self, contents: Sequence[Any]) -> None:
        (self.text,) = contents


class Bytevector(Place):
    __slots__ = ("born", "items")

    def __init__(self, items: Iterable[int]) -> None:
        self.items = bytearray(items)
        self.born = Clock.now

    def contents(self) -> Sequence[Any]:
        return (bytes(self.items),)

    def restore(self, contents: Sequence[Any]) -> None:
        self.items = bytearray(contents[0])


class Tensor(Place):
    """A mutable box around an immutable array, which is concrete, traced or abstract."""

    __slots__ = ("array", "born")

    def __init__(self, array: Any) -> None:
        self.array = array
        self.born = Clock.now

    def contents(self) -> Sequence[Any]:
        return (Tensor(self.array),)

    def restore(self, contents: Sequence[Any]) -> None:
        self.array = contents[0].array


class TracedOptional(Tensor):
    """A value that may turn out to be `#f`, in code that is being exported."""

    __slots__ = ()


class Moved:
    """What a tensor holds in place of its array once a function has taken it as `Owned`."""

    def __init__(self, owner: str, span: Span | None) -> None:
        self.owner, self.span = owner, span

    @staticmethod
    def refuse(array: Any) -> Any:
        """Return `array` unless it has moved."""
        if type(array) is Moved:
            where = f" at {array.span}" if array.span else ""
            raise EshkolError(
                "moved",
                f"this uses a tensor that moved to {array.owner}{where}",
                hint=f"use what {array.owner} returns, or give it a tensor-copy",
            )
        return array

    dtype = shape = ndim = size = property(lambda self: Moved.refuse(self))

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self.refuse(self)


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value of which `check` knows nothing. `cause` says why, unless an error has said so."""

    cause: EshkolError | None = None

    def __str__(self) -> str:
        return "#<unknown>"

    def __getitem__(self, position: int) -> Any:
        raise stop("an unknown value is taken apart in")


class Scalar:
    """A Scheme number whose value is being traced. `array` has rank 0, and integers if exact."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """Fields, read as `record.field`. `name` is its type's if it `is_typed`, or else its path."""

    fields: Mapping[str, Any]
    name: str | None = None
    is_typed: bool = False


@dataclass(frozen=True, slots=True)
class Values:
    """Several results, or none, on their way to a continuation."""

    items: tuple[Any, ...]


class Box(Place):
    """A local variable that `set!` assigns."""

    __slots__ = ("born", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.born = Clock.now

    def contents(self) -> Sequence[Any]:
        return (self.value,)

    def restore(self, contents: Sequence[Any]) -> None:
        (self.value,) = contents
