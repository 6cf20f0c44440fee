"""Patterns: values with slots where traced arrays go.

The branches of a traced `if`, or the turns of a loop, must give JAX the same arrays. `unify` finds
the pattern that covers them all, and keeps as plain values whatever they agree on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Record, Scalar, Tensor
from eshkol_lang.evaluator.branching import Ratio, Truth
from eshkol_lang.evaluator.procedures import Closure, Transformed
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType, type_of
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.transforms import trees

ABSENT = object()
"""Stands where one path gives a value and another has none to give."""


@dataclass(frozen=True)
class Slot:
    """`kind` is `Tensor`, `Scalar`, `Ratio` or `Truth`."""

    kind: Callable[[Any], Any]
    type: TensorType

    def __str__(self) -> str:
        if self.kind is Tensor:
            return f"a tensor {self.type}"
        return "a boolean" if self.kind is Truth else "a number"


@dataclass(frozen=True, eq=False)
class Nest:
    """A list, vector or record that is made anew. The children of `model` are patterns."""

    model: Any

    def __str__(self) -> str:
        return mention(self.model)


def _children(pattern: Any) -> Sequence[Any]:
    node = trees.branch(pattern.model) if isinstance(pattern, Nest) else None
    return node[1] if node else ()


def _unchanged(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def pattern_of(value: Any, start: int) -> Any:
    """Return the pattern of what a trace made. What is older than its `start` stays itself."""
    if isinstance(value, places.Place | Closure | Transformed) and value.born < start:
        return value
    if isinstance(value, Tensor | Scalar):
        return _slot_for(value)
    if (node := trees.branch(value)) is not None:
        children = [pattern_of(child, start) for child in node[1]]
        is_plain = _unchanged(children, node[1]) and not isinstance(value, places.Place)
        return value if is_plain else Nest(trees.rebuilt(value, children))
    if isinstance(value, places.Place | Closure | Transformed):
        raise places.stop("a new procedure, string or table comes out of a traced part of")
    return value


def _slot_for(value: Any) -> Slot | None:
    """Return the slot that can hold `value` without changing it."""
    if isinstance(value, Slot):
        return value
    if isinstance(value, Tensor):
        return Slot(Tensor, type_of(value.array))
    if isinstance(value, bool | Truth):
        return Slot(Truth, TensorType(dtypes.BOOL, ()))
    if isinstance(value, Ratio | Fraction):
        return Slot(Ratio, TensorType(dtypes.in_effect(dtypes.F64), ()))
    whole = dtypes.in_effect(dtypes.I64)
    if isinstance(value, Scalar):
        is_whole = dtypes.is_integer(value.array.dtype)
    elif type(value) is int and abs(value) < jnp.iinfo(whole).max / 2:
        is_whole = True
    elif type(value) is float:
        is_whole = False
    else:
        return None
    return Slot(Scalar, TensorType(whole if is_whole else dtypes.in_effect(dtypes.F64), ()))


def unify(first: Any, second: Any) -> Any:
    """Return the narrowest pattern that covers two, which is `first` itself if that does."""
    if second is ABSENT or is_same(first, second):
        return first
    if first is ABSENT:
        return second
    model, other = (each.model if isinstance(each, Nest) else each for each in (first, second))
    node, others = trees.branch(model), trees.children_like(model, other)
    if node is not None and others is not None and _type_name(model) == _type_name(other):
        children = list(map(unify, node[1], others))
        is_covered = _unchanged(children, node[1]) and not isinstance(first, places.Place)
        joined: Any = first if is_covered else Nest(trees.rebuilt(model, children))
    elif slot := _wider(first, second) or _wider(second, first):
        joined = first if slot == first else slot
    else:
        raise places.stop(
            f"one path gives {mention(first)} and another gives {mention(second)} in",
            "where a tensor decides the path, every path must give the same shapes and dtypes",
        )
    _copied(first)
    _copied(second)
    return joined


def _type_name(value: Any) -> str | None:
    return value.name if isinstance(value, Record) and value.is_typed else None


def is_same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) is float:
        return first.hex() == second.hex()
    return first is second or (
        isinstance(first, int | Fraction | complex | str) and first == second
    )


def _wider(first: Any, second: Any) -> Slot | None:
    """Return the slot of `first`, if it can hold `second` too."""
    wide, narrow = _slot_for(first), _slot_for(second)
    if wide is None or narrow is None or wide.type.shape != narrow.type.shape:
        return None
    if wide == narrow or (wide.kind is Tensor and wide.type == narrow.type):
        return wide
    if narrow.kind is not Scalar or not dtypes.is_float(wide.type.dtype):
        return None
    if type(second) in (int, float):
        with np.errstate(over="ignore"):
            return wide if float(wide.type.dtype.type(second)) == second else None
    return None if wide.kind is Tensor else wide


def _copied(value: Any) -> Any:
    if isinstance(value, places.Place):
        places.pin(value)
    return value


def slots(pattern: Any) -> list[Slot]:
    if isinstance(pattern, Slot):
        return [pattern]
    return [slot for child in _children(pattern) for slot in slots(child)]


def take(pattern: Any, value: Any) -> list[Any]:
    """Return the arrays for the slots of `pattern`, which covers `value`."""
    if value is ABSENT:
        return [jnp.zeros(slot.type.shape, slot.type.dtype) for slot in slots(pattern)]
    if isinstance(pattern, Slot):
        return [jnp.asarray(as_array(operand(value), pattern.type.dtype), pattern.type.dtype)]
    if not isinstance(pattern, Nest):
        return []
    pairs = zip(_children(pattern), trees.children_like(pattern.model, value) or (), strict=True)
    return [array for inner, child in pairs for array in take(inner, child)]


def fill(pattern: Any, arrays: Iterator[Any]) -> Any:
    """Return the value that has `arrays` in the slots of `pattern`."""
    if isinstance(pattern, Slot):
        return _copied(pattern.kind(next(arrays)))
    if isinstance(pattern, Nest):
        children = [fill(child, arrays) for child in _children(pattern)]
        return _copied(trees.rebuilt(pattern.model, children))
    return pattern
