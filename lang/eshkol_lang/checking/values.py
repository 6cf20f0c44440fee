"""Abstract values: what covers two of them, and whether one is wholly known."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import List, Moved, Scalar, Tensor, TracedList, Unknown
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator.branching import Truth
from eshkol_lang.evaluator.scope import UNSET
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import containers, dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.patterns import is_same

_MOST_PARTS = 20_000


def unknown(reason: str) -> Unknown:
    return Unknown(EshkolError("unchecked", reason, span=site.span))


def any_truth() -> Truth:
    return Truth(Abstract(dtypes.BOOL, ()))


def any_real() -> Scalar:
    return Scalar(Abstract(dtypes.F64, ()))


def _is_whole(value: Any) -> bool:
    return type(value) in (int, Size) or (
        type(value) is Scalar and dtypes.is_integer(value.array.dtype)
    )


def join(first: Any, second: Any, *, in_turn: bool = False) -> Any:
    """Return what covers the values that two paths give, or that a loop has `in_turn`."""
    pair = first, second
    if in_turn and type(first) is Tensor and type(first.array) is Moved:
        return second
    if is_same(first, second) or (type(first) is Size and first == second) or second is UNSET:
        return first
    if first is UNSET or isinstance(second, Unknown):
        return second
    if isinstance(first, Unknown):
        return first
    if all(isinstance(each, bool | Truth) for each in pair):
        return any_truth()
    if all(map(_is_whole, pair)):
        is_natural = all(type(each) is not Scalar and sizes.is_natural(each) for each in pair)
        return sizes.variable(signed=not is_natural)
    if all(type(each) in (int, float, Fraction, Size, Scalar) for each in pair):
        return any_real()
    if (
        type(first) is type(second) is Tensor
        and (array := _either(first.array, second.array)) is not None
    ):
        return Tensor(array)
    if TracedList not in map(type, pair) and (others := _children_like(first, second)) is not None:
        children = (trees.branch(first) or ((), ()))[1]
        return trees.rebuilt(first, [*map(partial(join, in_turn=in_turn), children, others)])
    if all(isinstance(each, List) for each in pair):
        return unknown("a list here has no one length")
    return unknown(f"this is {mention(first)} on one path and {mention(second)} on another")


def _children_like(first: Any, second: Any) -> Sequence[Any] | None:
    try:
        return trees.children_like(first, second)
    except EshkolError:  # It is circular.
        return None


def _either(first: Any, second: Any) -> Any:
    if first is second or type(first) is Moved:
        return first
    if type(second) is Moved:
        return second
    try:
        joined = containers.join(*map(containers.full_type, (first, second)))
    except rules.Mismatch:
        return None
    return None if isinstance(joined, containers.Unranked) else containers.instance(joined)


def unknown_in(values: Sequence[Any], spoiled: Collection[int]) -> Unknown | None:
    """Return an unknown part of `values`. A place whose `id` is `spoiled` holds one."""
    waiting, seen = list(values), set[int]()
    while waiting and len(seen) < _MOST_PARTS:
        value = waiting.pop()
        if isinstance(value, Unknown):
            return value
        if id(value) in spoiled:
            return Unknown()
        if id(value) not in seen and not isinstance(value, Tensor | TracedList):
            seen.add(id(value))
            is_place = isinstance(value, places.Place)
            waiting += value.contents() if is_place else (trees.branch(value) or ((), ()))[1]
    return None
