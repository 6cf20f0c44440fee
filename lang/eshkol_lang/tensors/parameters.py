"""An op's Python signature as its schema: each annotation says how to read an argument."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import jax
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import (
    Keyword,
    List,
    MutableString,
    Scalar,
    Symbol,
    Tensor,
    TracedList,
    Vector,
)
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import ARRAYS, concrete
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.sizes import Size

Array = jax.Array
"""A tensor that shares one dtype with the op's other `Array` arguments."""
Index = Annotated[jax.Array, "index"]
"""A tensor of integers."""
Mask = Annotated[jax.Array, "mask"]
"""A tensor of booleans."""
Operand = Annotated[jax.Array, "operand"]
"""A tensor that keeps its own dtype."""
Tensors = Annotated[Sequence[jax.Array], "list"]
"""A list of tensors, whose length may be unknown while code is recorded."""
Held = Annotated[Any, "held"]
"""A tensor, a list of them, or for `#f`, None."""
Length = Annotated[int, "length"]
"""An integer that may depend on a free size."""

REQUIRED = inspect.Parameter.empty
NUMBERS = (int, float, Fraction, complex, Size, Scalar)
_STRING = str | MutableString
_TENSOR_KINDS: dict[Any, str] = {Array: "array", Index: "index", Mask: "mask", Operand: "operand"}
_TENSOR_KINDS |= {Tensors: "operand", Held: "operand"}


class Unfit(Exception):
    """An argument is not of its parameter's kind."""


@dataclass(frozen=True)
class Numbers:
    """Scheme numbers in the place of a tensor. They have no dtype until they meet one."""

    elements: np.ndarray

    @property
    def natural_dtype(self) -> dtypes.DType:
        kinds = set(map(_kind, self.elements.flat))
        if complex in kinds:
            return dtypes.C128
        return dtypes.BOOL if kinds == {bool} else dtypes.I64 if kinds <= _EXACT else dtypes.F64


_EXACT = {bool, int, Size}


def _kind(number: Any) -> type:
    if not isinstance(number, Scalar):
        return type(number)
    return {"b": bool, "i": int, "u": int, "c": complex}.get(number.array.dtype.kind, float)


@dataclass(frozen=True)
class Parameter:
    """`kind` is "array", "index", "mask" or "operand" for tensors, and None for settings."""

    name: str
    default: Any
    expects: str
    convert: Callable[[Any], Any]
    kind: str | None
    by_position: bool
    by_keyword: bool

    @property
    def keyword(self) -> str:
        return self.name.rstrip("_").replace("_", "-")


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    return [
        Parameter(
            name,
            parameter.default,
            *_reader(hints[name]),
            kind=_tensor_kind(hints[name]),
            by_position=parameter.kind is not parameter.KEYWORD_ONLY,
            by_keyword=parameter.kind is not parameter.POSITIONAL_ONLY,
        )
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def _tensor_kind(hint: Any) -> str | None:
    if hint in _TENSOR_KINDS:
        return _TENSOR_KINDS[hint]
    return next(filter(None, map(_tensor_kind, typing.get_args(hint))), None)


def _reader(hint: Any) -> tuple[str, Callable[[Any], Any]]:
    """Return what to call the values that `hint` admits, and the function that converts one."""
    if hint in _SETTINGS:
        return _SETTINGS[hint]
    if hint in _TENSOR_KINDS:
        return "a tensor", operand
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return " or ".join(f"'{option}" for option in options), lambda v: _choice(v, options)
    if origin is Sequence:
        expects, convert = _reader(options[0])
        return f"a list in which each is {expects}", lambda v: tuple(map(convert, _items(v)))
    if origin in (typing.Union, UnionType):
        readers = [_reader(option) for option in sorted(options, key=lambda o: o is not NoneType)]
        return " or ".join(e for e, _ in readers[::-1]), lambda v: _first_fit(v, readers)
    raise TypeError(f"an op cannot have a parameter of type {hint}")


def operand(value: Any) -> Any:
    """Return `value` as an array, or as `Numbers`."""
    value = value.array if isinstance(value, Tensor) else value
    if isinstance(value, Container | TracedList):
        raise Unfit
    if isinstance(value, (*ARRAYS, Numbers)):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    shape, elements = _rectangular(value)
    array = np.empty(len(elements), object)
    array[:] = elements
    return Numbers(array.reshape(shape))


def held(value: Any) -> Any:
    """Return an array or a container as it is, a list as a tuple of arrays, and `#f` as None."""
    value = value.array if isinstance(value, Tensor | TracedList) else value
    if value is False or value is None:
        return None
    if isinstance(value, ARRAYS):
        return value
    items = tuple(item.array if isinstance(item, Tensor) else item for item in _items(value))
    return tuple(_fit(item, ARRAYS) for item in items)


def _rectangular(value: Any) -> tuple[tuple[int, ...], list[Any]]:
    if isinstance(value, NUMBERS):
        return (), [value]
    if isinstance(value, Tensor) and value.array.ndim == 0:
        return (), [Scalar(value.array)]
    rows = [_rectangular(item) for item in _items(value)]
    if len({shape for shape, _ in rows}) > 1:
        raise EshkolError("shape-mismatch", "the rows of a tensor must all have one length")
    return (len(rows), *(rows[0][0] if rows else ())), [e for _, row in rows for e in row]


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, Vector):
        return value.items
    return list(_fit(value, List | tuple | list))


def _fit(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise Unfit
    return value


def _first_fit(value: Any, readers: Sequence[tuple[str, Callable[[Any], Any]]]) -> Any:
    for _, convert in readers:
        try:
            return convert(value)
        except Unfit:
            continue
    raise Unfit


def _text(value: Any) -> str:
    return value.name if isinstance(value, Symbol | Keyword) else str(_fit(value, _STRING))


def _choice(value: Any, options: Sequence[str]) -> str:
    if _text(value) not in options:
        raise Unfit
    return _text(value)


def _length(value: Any) -> int | Size:
    if isinstance(value, Scalar) and dtypes.is_integer(value.array.dtype):
        if (elements := concrete(value.array)) is None:
            raise places.needs_constant()
        return elements.item()
    return _fit(value, int | Size)


def _real(value: Any) -> float:
    if isinstance(value, Scalar):
        raise places.needs_constant()
    return float(_fit(value, int | float | Fraction))


def _nothing(value: Any) -> None:
    if value is not False and value is not None:
        raise Unfit


def read_dtype(value: Any) -> dtypes.DType:
    if not isinstance(value, np.dtype):
        value = dtypes.BY_NAME[_choice(value, list(dtypes.BY_NAME))]
    return dtypes.in_effect(value)


_SETTINGS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    NoneType: ("#f", _nothing),
    object: ("anything", lambda value: value),
    Tensors: ("a list of tensors", lambda value: _fit(held(value), tuple | Container)),
    Held: ("a tensor, a list of them or #f", held),
    bool: ("#t or #f", lambda value: _fit(value, bool)),
    int: ("a fixed integer", lambda value: _fit(value, int)),
    Length: ("an exact integer", _length),
    float: ("a fixed number", _real),
    str: ("a string", _text),
    dtypes.DType: ("a dtype such as f32", read_dtype),
}
