"""Sequences and optionals.

While its length is fixed, a sequence is a tuple of tensors, and leaves no trace in the source.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from eshkol_lang import ops
from eshkol_lang.graph import control
from eshkol_lang.ops import containers as lists
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_lang.tensors.containers import ListType, OptionalType, full_type, join
from eshkol_onnx_ops.table import Emitter, reads, sizes_of, writes
from eshkol_onnx_ops.types import to_code, to_dtype
from eshkol_onnx_ops.value_types import from_onnx, to_onnx

# A split into more parts than this stays a list, so that the source stays short.
_MOST_PARTS = 64


def _fixed_position(items: Any, at: Abstract, spare: int = 0) -> int | None:
    """Return the position, counted from the front, if it and the list's length are fixed."""
    if not isinstance(items, tuple) or (known := concrete(at)) is None or known.size != 1:
        return None
    position = known.item()
    rules.require(-len(items) <= position < len(items) + spare, f"has no position {position}")
    return position + len(items) * (position < 0)


@reads("SequenceAt")
def element(items: Any, at: Abstract) -> Abstract:
    position = _fixed_position(items, at)
    return lists.list_at(items, at) if position is None else items[position]


@reads("SequenceInsert")
def _read_insert(items: Any, x: Abstract, at: Abstract | None = None) -> Any:
    if isinstance(items, tuple) and at is None:
        return (*items, x)
    if at is None or (position := _fixed_position(items, at, spare=1)) is None:
        return lists.list_insert(items, x, at)
    return (*items[:position], x, *items[position:])


@reads("SequenceErase")
def _read_erase(items: Any, at: Abstract | None = None) -> Any:
    at = at or literal(-1)
    if (position := _fixed_position(items, at)) is None:
        return lists.list_erase(items, at)
    return (*items[:position], *items[position + 1 :])


@reads("SequenceLength")
def _read_length(items: Any) -> Abstract:
    return literal(len(items), dtypes.I64) if isinstance(items, tuple) else lists.list_count(items)


@reads("ConcatFromSequence")
def _read_join(items: Any, *, axis: int, new_axis: int) -> Abstract:
    if isinstance(items, tuple):
        return (ops.stack if new_axis else ops.concat)(items, axis)
    return (lists.list_stack if new_axis else lists.list_concat)(items, axis)


@reads("SplitToSequence")
def _read_split(x: Abstract, split: Abstract | None = None, *, axis: int, keepdims: int) -> Any:
    size, drops = x.shape[rules.axis(axis, x.ndim)], split is None and not keepdims
    split = split or literal(1)
    if split.ndim == 1 and isinstance(split.shape[0], int):
        return tuple(ops.split(x, sizes_of(split), axis))
    usual = None if split.ndim else concrete(split)
    if usual is None or not isinstance(size, int) or not 0 < size <= usual * _MOST_PARTS:
        return lists.unstack(x, axis) if drops else lists.chunks(x, split, axis=axis)
    whole, rest = divmod(size, usual.item())
    parts = ops.split(x, [usual.item()] * whole + [rest] if rest else whole, axis)
    return tuple(ops.squeeze(part, axis) if drops else part for part in parts)


reads("SequenceConstruct")(lambda *xs: xs)


@reads("SequenceEmpty")
def _read_empty(*, dtype: int = 1) -> tuple[()]:
    to_dtype(dtype)
    return ()


@reads("Optional")
def _read_optional(value: Any = None, *, type: ir.TypeAndShape | None = None) -> Abstract:
    if value is not None:
        return lists.optional(value)
    if type is None:
        raise rules.Mismatch("needs an input or a type")
    return control.nothing(join(OptionalType(None), from_onnx(type.type, type.shape)))


def _is_optional(value: Any) -> bool:
    return isinstance(full_type(value), OptionalType)


@reads("OptionalHasElement")
def _read_has_element(value: Any = None) -> Abstract:
    is_open = value is not None and _is_optional(value)
    return lists.is_present(value) if is_open else control.truth(value is not None)


reads("OptionalGetElement")(lambda value: lists.present(value) if _is_optional(value) else value)


def _sequence(out: Emitter, items: Any, dtype: dtypes.DType = dtypes.F32) -> Any:
    if not isinstance(items, tuple):
        return items
    if items:
        return out.node("SequenceConstruct", *items)
    return out.node("SequenceEmpty", dtype=to_code(dtype))


def _position(at: Abstract | None) -> Abstract | None:
    return at and ops.cast(ops.reshape(at, []), dtypes.I64)


writes(control.LIST)(_sequence)
writes(lists.list_count)(lambda out, items: out.node("SequenceLength", _sequence(out, items)))
writes(lists.list_at)(
    lambda out, items, at: out.node("SequenceAt", _sequence(out, items), _position(at))
)
writes(lists.list_erase)(
    lambda out, items, at: out.node("SequenceErase", _sequence(out, items), _position(at))
)
writes(lists.list_concat)(
    lambda out, items, axis: out.node("ConcatFromSequence", _sequence(out, items), axis=axis)
)
writes(lists.unstack)(lambda out, x, axis: out.node("SplitToSequence", x, axis=axis, keepdims=0))
writes(lists.chunks)(
    lambda out, x, lengths, axis: out.node(
        "SplitToSequence", x, ops.cast(lengths, dtypes.I64), axis=axis
    )
)


@writes(lists.list_stack)
def _write_stack(out: Emitter, items: Any, axis: int) -> Any:
    return out.node("ConcatFromSequence", _sequence(out, items), axis=axis, new_axis=1)


@writes(lists.list_insert)
def _write_insert(out: Emitter, items: Any, x: Abstract, at: Abstract | None) -> Any:
    return out.node("SequenceInsert", _sequence(out, items, x.dtype), x, _position(at))


@writes(control.NOTHING)
def _write_nothing(out: Emitter, type_: ListType | OptionalType) -> Any:
    if isinstance(type_, ListType):
        return _sequence(out, (), dtypes.F32 if type_.dtype is None else type_.dtype)
    return out.node("Optional", type=ir.AttrTypeProto("type", to_onnx(type_.inner)))


@writes(lists.optional)
def _write_optional(out: Emitter, value: Any) -> Any:
    if value is None:
        return _write_nothing(out, OptionalType(None))
    return value if _is_optional(value) else out.node("Optional", _sequence(out, value))


@writes(lists.is_present)
def _write_is_present(out: Emitter, value: Any) -> Any:
    is_open = value is not None and _is_optional(value)
    return out.node("OptionalHasElement", value) if is_open else control.truth(value is not None)


@writes(lists.present)
def _write_present(out: Emitter, value: Any) -> Any:
    return out.node("OptionalGetElement", value) if _is_optional(value) else _sequence(out, value)
