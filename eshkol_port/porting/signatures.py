"""The types of a function's parameters: as much of each shape as holds for all its calls."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.extents import Extent, Value
from eshkol_lang.syntax.forms import Atom, Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.containers import ListType, OptionalType, Unranked, full_type
from eshkol_lang.tensors.sizes import Dim, Size
from eshkol_port.porting.spelling import brackets, form, name
from eshkol_port.porting.steps import Block, nodes_in

Column = tuple[Dim, ...]
"""What one size is in each call."""

_IMAGE = {1: "channels", 2: "height", 3: "width"}


class Signature:
    """`names` are those of the sizes. Sizes with one name are equal in each call."""

    def __init__(self, names: Mapping[Column, str]) -> None:
        self.names = dict(names)
        self._first: tuple[Sequence[Value], dict[int, str]] = (), {}

    @staticmethod
    def of(blocks: Sequence[Block], named: Mapping[Size, str], taken: Collection[str]) -> Signature:
        """Name the sizes that have names outside, and those in which first inputs differ."""
        signature = Signature({})
        calls = list(zip(*(block.inputs for block in blocks), strict=True))
        for column in (column for values in calls for column in _columns(values)):
            wanted = named.get(column[0])  # type: ignore[arg-type]
            if wanted and wanted not in signature.names.values():
                signature.names.setdefault(column, wanted)
        columns = _columns(calls[0]) if calls and type(calls[0][0]) is Abstract else []
        is_image = len(columns) == 4 and any(node.op is ops.conv for node in nodes_in(blocks[:1]))
        usual = _IMAGE if is_image else {len(columns) - 1: "width"} if columns else {}
        own = {
            a: text for a, text in usual.items() if len(set(columns[a])) > 1 and text not in taken
        }
        signature._first = calls[0] if calls else (), own
        return signature

    @property
    def bound(self) -> list[str]:
        return [*self.names.values(), *self._first[1].values()]

    def size_name(self, values: Sequence[Value], axis: int = 0) -> str | None:
        own = self._first[1] if values == self._first[0] else {}
        return self.names.get(_columns(values)[axis]) or own.get(axis)

    def places(self, values: Sequence[Value]) -> dict[Extent, str]:
        """Return the axes of one parameter that the signature has names for."""
        axes = range(values[0].ndim if type(values[0]) is Abstract else 0)
        names = {axis: text for axis in axes if (text := self.size_name(values, axis))}
        return {Extent(value, axis): text for axis, text in names.items() for value in values}

    def type_of(self, values: Sequence[Any]) -> Form:
        """Return the type that covers one parameter's value in each call."""
        if type(values[0]) is not Abstract:
            return self._type([full_type(value) for value in values])
        columns = enumerate(_columns(values))
        shape = (_size(column, self.size_name(values, axis)) for axis, column in columns)
        return form("Tensor", name(dtypes.name_of(values[0].dtype)), brackets(*shape))

    def _type(self, types: Sequence[Any]) -> Form:
        first = types[0]
        if isinstance(first, OptionalType):
            return form("Optional", self._type([each.inner for each in types]))
        if isinstance(first, ListType):
            return form("List", self._type([each.item for each in types]))
        columns = zip(*(getattr(each, "shape", ()) for each in types), strict=True)
        sizes = (_size(column, self.names.get(column)) for column in columns)
        shape = [name("...")] if isinstance(first, Unranked) else sizes
        return form("Tensor", name(dtypes.name_of(first.dtype)), brackets(*shape))


def typed(text: str, type_: Form) -> Form:
    return brackets(name(text), name(":"), type_)


def _size(column: Column, text: str | None) -> Form:
    is_fixed = len(set(column)) == 1 and isinstance(column[0], int)
    return Atom(column[0]) if is_fixed else name(text or "?")


def _columns(values: Sequence[Value]) -> list[Column]:
    shapes = (value.shape if isinstance(value, Abstract) else (value,) for value in values)
    return list(zip(*shapes, strict=True))
