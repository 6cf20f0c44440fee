"""Values in both directions. Data is copied, and any other object of Python is held as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from eshkol_lang.data import (
    Bytevector,
    Char,
    Keyword,
    List,
    MutableString,
    Record,
    Scalar,
    Symbol,
    Tensor,
    Values,
    Vector,
    make_list,
)
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.fields import Foreign
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import code_of
from eshkol_lang.library.scheme.tables import HashTable
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_python import boundary
from eshkol_python.attributes import attribute

_SHARED = type(None), bool, int, float, complex, str
DTYPES = frozenset(dtypes.BY_NAME.values())


class PythonObject(Foreign):
    """Printing one runs none of its code. `name` is what the source last called it."""

    def __init__(self, thing: Any) -> None:
        self.thing, self.name = thing, type(thing).__name__

    def __str__(self) -> str:
        return f"#<python {type(self.thing).__name__}>"

    def follow(self, fields: Sequence[str], owner: str) -> Any:
        """Only the last is converted, so `sys.path.append` is the list's own method."""
        thing = self.thing
        with boundary.in_python(".".join([owner, *fields])):
            for field in fields:
                thing, owner = attribute(thing, field, owner), f"{owner}.{field}"
            return from_python(thing, owner)


class PythonCallable(PythonObject, Procedure):
    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        with boundary.in_python(self.name):
            positional, named = self._parted(arguments)
            result = from_python(self.thing(*positional, **named))
        return machine.give(result, k)

    def _parted(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        positional, named, rest = [], {}, list(reversed(arguments))
        while rest:
            if not isinstance(argument := rest.pop(), Keyword):
                positional.append(to_python(argument))
            elif (name := argument.name.replace("-", "_")) in named or not rest:
                message = f"{self.name} needs exactly one value for :{argument.name}"
                raise EshkolError("arity", message)
            else:
                named[name] = to_python(rest.pop())
        return positional, named


class Function:
    """An Eshkol procedure as Python calls it. Under a transformation it gives arrays of JAX."""

    def __init__(self, procedure: Procedure, name: str = "") -> None:
        self._procedure, self.__name__ = procedure, name or procedure.name

    def __repr__(self) -> str:
        return f"<Eshkol procedure {self.__name__}>"

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if not boundary.is_transformed(given := (positional, named)):
            with jax.enable_x64(True):
                return to_python(self._call(self._arguments(positional, named)))
        arguments = self._arguments(positional, named)
        result, failure = boundary.call_transformed(self._procedure, arguments, given)
        return to_python(result, partial(_poisoned, failure))

    def _call(self, arguments: Sequence[Any]) -> Any:
        return machine.call(self._procedure, *arguments)

    def _arguments(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        code = code_of(self._procedure)
        own = (*code.optional, *code.keywords) if code else ()
        keywords = (Keyword(name if name in own else name.replace("_", "-")) for name in named)
        options = zip(keywords, map(from_python, named.values()), strict=True)
        return [*map(from_python, positional), *(part for pair in options for part in pair)]


def _poisoned(failure: Any, array: Any) -> Any:
    return array if failure is None else failures.poisoned(array, failure.code == 0)


def to_python(value: Any, array_of: Callable[[Any], Any] = boundary.elements) -> Any:
    convert = partial(to_python, array_of=array_of)
    match value:
        case _ if isinstance(value, (*_SHARED, np.dtype)):
            return value
        case PythonObject():
            return value.thing
        case Tensor():
            return array_of(value.array)
        case Scalar():
            number = array_of(value.array)
            return number.item() if isinstance(number, np.ndarray) else number
        case Fraction():
            return float(value)
        case Symbol() | Keyword() | Char():
            return value.name
        case MutableString():
            return value.text
        case Bytevector():
            return bytes(value.items)
        case _ if isinstance(value, List):
            return [*map(convert, value)]
        case Vector() | Values():
            return tuple(map(convert, value.items))
        case Record():
            return {name: convert(each) for name, each in value.fields.items()}
        case HashTable():
            return _as_dict([*map(convert, value.contents())])
        case Procedure():
            return Function(value)
    raise EshkolError("wrong-type", f"{mention(value)} has no counterpart in Python")


def _as_dict(parts: Sequence[Any]) -> dict[Any, Any]:
    keys = (tuple(key) if isinstance(key, list) else key for key in parts[::2])
    if 2 * len(found := dict(zip(keys, parts[1::2], strict=True))) != len(parts):
        raise EshkolError("wrong-type", "two keys of this hash table are the same key in Python")
    return found


def from_python(thing: Any, name: str = "") -> Any:
    """Only plain data is converted. A subclass, such as a named tuple, has more to it."""
    kind = type(thing)
    if kind in (*_SHARED, Fraction) or (isinstance(thing, np.dtype) and thing in DTYPES):
        return thing
    if kind in (list, tuple):
        return make_list([*map(from_python, thing)])
    if kind is dict and all(type(key) is str for key in thing):
        return Record({key: from_python(each) for key, each in thing.items()})
    if kind is bytes:
        return Bytevector(thing)
    if kind is Function:
        return thing._procedure
    if isinstance(thing, np.generic) and (thing.dtype in DTYPES or isinstance(thing, str)):
        return thing.item()
    if kind is np.ndarray and thing.dtype in DTYPES:
        return Tensor(thing.copy())
    if isinstance(thing, jax.Array) and thing.dtype in DTYPES:
        return Tensor(thing)
    return held(thing, name)


_holders: WeakValueDictionary[int, PythonObject] = WeakValueDictionary()


def held(thing: Any, name: str = "") -> PythonObject:
    """An object has one holder, so that `eq?` is Python's `is`."""
    kind = PythonCallable if callable(thing) else PythonObject
    holder = _holders.setdefault(id(thing), kind(thing))
    holder.name = name or holder.name
    return holder
