"""The types of what is more than a tensor: a list of them, an optional, a tensor of unknown rank.

At run time these are an ordinary list, a value or `#f`, and a tensor. They need types of their own
only while code is recorded. In a type here, a size of None is one that varies.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.rules import Mismatch


@dataclass(frozen=True)
class Unranked:
    dtype: dtypes.DType

    def __str__(self) -> str:
        return f"{dtypes.name_of(self.dtype)} [...]"


@dataclass(frozen=True)
class ListType:
    """An `item` of None says that the list is empty. Its `dtype` may then be unknown too."""

    dtype: dtypes.DType | None
    item: TensorType | Unranked | None = None

    def __str__(self) -> str:
        return f"list of {self.item or 'nothing'}"


@dataclass(frozen=True)
class OptionalType:
    """An `inner` of None says that the value is absent."""

    inner: TensorType | Unranked | ListType | None

    def __str__(self) -> str:
        return f"optional {self.inner or 'nothing'}"


Type = TensorType | Unranked | ListType | OptionalType


@dataclass(frozen=True, eq=False)
class Container(Abstract):
    """An abstract value of one of these types. Ops on tensors refuse it."""

    type: Unranked | ListType | OptionalType = field(kw_only=True)

    def __str__(self) -> str:
        return f"#<{self.type}>"


def full_type(value: Any) -> Type:
    """Return the type of an array, of a tuple of them, of None, or of a container."""
    if value is None:
        return OptionalType(None)
    if isinstance(value, tuple):
        return reduce(join, (ListType(x.dtype, _item(x)) for x in value), ListType(None))
    return value.type if isinstance(value, Container) else type_of(value)


def _item(value: Any) -> TensorType | Unranked:
    if not isinstance(found := full_type(value), TensorType | Unranked):
        raise Mismatch(f"needs a list of tensors, but one is a {found}")
    return found


def dtype_in(type_: Type | None) -> dtypes.DType:
    """Return the dtype of the elements. Where there never are any, any will do."""
    if isinstance(type_, OptionalType):
        return dtype_in(type_.inner)
    return dtypes.F32 if type_ is None or type_.dtype is None else type_.dtype


def with_free_sizes(type_: Any) -> Any:
    """Return the type of one value of `type_`: each size that varies becomes a new one."""
    if not isinstance(type_, TensorType):
        return type_
    return TensorType(type_.dtype, tuple(sizes.variable() if n is None else n for n in type_.shape))


def instance(type_: Type) -> Abstract:
    if isinstance(type_, TensorType):
        return Abstract(type_.dtype, with_free_sizes(type_).shape)
    return Container(dtype_in(type_), (), type=type_)


def join(first: Any, second: Any) -> Any:
    """Return the narrowest type that covers two. None is the type of no value at all."""
    if first is None or second is None:
        return first or second
    if isinstance(first, OptionalType) or isinstance(second, OptionalType):
        return OptionalType(join(_inner(first), _inner(second)))
    if isinstance(first, ListType) != isinstance(second, ListType):
        raise Mismatch(f"gives both a {first} and a {second}")
    dtype, *others = [x.dtype for x in (first, second) if x.dtype is not None] or [None]
    if others and others != [dtype]:
        raise Mismatch(f"gives both {first} and {second}", "cast one of them")
    if isinstance(first, ListType):
        return ListType(dtype, join(first.item, second.item))
    if Unranked in (type(first), type(second)) or len(first.shape) != len(second.shape):
        return Unranked(first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(first.dtype, tuple(a if a == b else None for a, b in pairs))  # type: ignore[misc]


def _inner(type_: Type) -> Any:
    return type_.inner if isinstance(type_, OptionalType) else type_


def seen_outside(type_: Any, since: int) -> Any:
    """Return `type_` without the sizes that were made after the mark `since`."""
    if isinstance(type_, OptionalType):
        return OptionalType(seen_outside(type_.inner, since))
    if isinstance(type_, ListType):
        return ListType(type_.dtype, seen_outside(type_.item, since))
    if not isinstance(type_, TensorType):
        return type_
    shape = (n if n is None or sizes.predates(n, since) else None for n in type_.shape)
    return TensorType(type_.dtype, tuple(shape))  # type: ignore[arg-type]
