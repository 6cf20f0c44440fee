"""Eshkol values as the results of a recorded branch, or the states of a recorded loop.

A cover is a value with a `Slot` wherever the values that it covers differ. Shapes are left to the
graph, in which they may differ too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from eshkol_lang import ops, places
from eshkol_lang.data import NIL, Pair, Scalar, Tensor, TracedList, TracedOptional
from eshkol_lang.evaluator.branching import Truth
from eshkol_lang.evaluator.procedures import boxed
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, as_abstract
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import held, operand
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.patterns import is_same


@dataclass(frozen=True)
class Slot:
    """A container's `dtype` is left to the graph."""

    kind: Literal["truth", "number", "tensor", "container"]
    dtype: dtypes.DType | None = None


_TRUTH, _CONTAINER = Slot("truth", dtypes.BOOL), Slot("container")
_INTEGER, _REAL = Slot("number", dtypes.I64), Slot("number", dtypes.F64)


def is_leaf(value: Any) -> bool:
    return isinstance(value, TracedList)


def cover(first: Any, second: Any) -> Any:
    """Return what covers a value or a cover, and a value. It is `first` itself if that does."""
    if is_same(first, second) or _is_one_size_or_array(first, second):
        return first
    others = None if is_leaf(first) or is_leaf(second) else trees.children_like(first, second)
    if others is not None and (node := trees.branch(first)):
        children = list(map(cover, node[1], others))
        if all(new is old for new, old in zip(children, node[1], strict=True)):
            return first
        joined = trees.rebuilt(first, children)
    elif (slot := _wider(first, second) or _wider(second, first)) is None:
        raise places.stop(
            f"one path gives {mention(first)} and another gives {mention(second)} in",
            "where a tensor decides the path, every path must give tensors of one dtype",
        )
    else:
        joined = first if slot == first else slot
    for copied in (first, second):
        if isinstance(copied, places.Place):
            places.pin(copied)
    return joined


def _is_one_size_or_array(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Size):
        return first == second
    return isinstance(first, Tensor | Scalar | TracedList) and first.array is second.array


def _slot_for(value: Any) -> Slot | None:
    if isinstance(value, Slot):
        return value
    if isinstance(value, TracedList | TracedOptional) or value is NIL:
        return _CONTAINER
    if isinstance(value, Pair):
        slots = [_slot_for(item) for item in value.unroll()[0]]
        return _CONTAINER if all(slot and slot.kind == "tensor" for slot in slots) else None
    if isinstance(value, Tensor):
        return Slot("tensor", value.array.dtype)
    if isinstance(value, bool | Truth):
        return _TRUTH
    if isinstance(value, Scalar):
        return _INTEGER if dtypes.is_integer(value.array.dtype) else _REAL
    return {int: _INTEGER, Size: _INTEGER, float: _REAL}.get(type(value))


def _wider(first: Any, second: Any) -> Slot | None:
    """Return the slot that `first` needs, if it can be made to hold `second` too."""
    wide, narrow = _slot_for(first), _slot_for(second)
    if wide is None or narrow is None:
        return None
    if wide == narrow or (wide, narrow) == (_REAL, _INTEGER):
        return wide
    if wide.kind == "tensor" and wide.dtype is not None and narrow.kind != "container":
        is_number = narrow.kind == "number" and dtypes.is_float(wide.dtype)
        if wide.dtype == narrow.dtype or (is_number and type(second) in (int, float)):
            return wide
    may_be_absent = second is False and wide.kind in ("tensor", "container")
    is_optional = wide == _CONTAINER and narrow.kind == "tensor"
    return _CONTAINER if may_be_absent or is_optional else None


def take(pattern: Any, value: Any) -> list[Any]:
    """Return the parts of `value` that stand in the slots of `pattern`, which covers it."""
    if pattern == _CONTAINER or (isinstance(pattern, Slot) and isinstance(value, Tensor)):
        return [held(value)]
    if isinstance(pattern, Slot):
        assert pattern.dtype is not None
        return [as_abstract(as_array(operand(value), pattern.dtype))]
    if pattern is value or is_leaf(pattern) or (node := trees.branch(pattern)) is None:
        return []
    pairs = zip(node[1], trees.children_like(pattern, value) or (), strict=True)
    return [part for inner, child in pairs for part in take(inner, child)]


def fill(pattern: Any, parts: Iterator[Abstract]) -> Any:
    """Return the value that has `parts` in the slots of `pattern`."""
    if pattern == _INTEGER:
        return ops.to_integer(next(parts))
    if isinstance(pattern, Slot):
        return {_TRUTH: Truth, _REAL: Scalar}.get(pattern, boxed)(next(parts))
    if is_leaf(pattern) or (node := trees.branch(pattern)) is None:
        return pattern
    children = [fill(child, parts) for child in node[1]]
    is_plain = all(new is old for new, old in zip(children, node[1], strict=True))
    return pattern if is_plain else trees.rebuilt(pattern, children)
