"""`eq?`, `eqv?` and `equal?`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from eshkol_lang.data import Bytevector, MutableString, Pair, Record, Scalar, Tensor, Vector
from eshkol_lang.evaluator.branching import Truth
from eshkol_lang.evaluator.procedures import Library, is_number
from eshkol_lang.library import elements
from eshkol_lang.library.elements import plain
from eshkol_lang.tensors.sizes import Size

library = Library()

_TRACED = Scalar | Size
_BY_VALUE = int | Fraction | np.dtype


@library.define("eq?", "eqv?")
def is_eqv(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are one object, or equal numbers that are both exact or both not."""
    if a is b:
        return True
    if (isinstance(a, _TRACED) or isinstance(b, _TRACED)) and _may_be_eqv(a, b):
        a, b = plain(a), plain(b)
    if type(a) is not type(b):
        return False
    if type(a) is float:
        return (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
    if type(a) is complex:
        return is_eqv(a.real, b.real) and is_eqv(a.imag, b.imag)
    return isinstance(a, _BY_VALUE) and a == b


def _may_be_eqv(a: Any, b: Any) -> bool:
    """Return whether the answer depends on a traced value, which may not be known."""
    are_booleans = isinstance(a, bool | Truth) and isinstance(b, bool | Truth)
    return are_booleans or (is_number(a) and is_number(b))


@library.define("equal?")
def is_equal(a: Any, b: Any) -> bool:
    """Whether `a` and `b` have the same contents, at any depth and even if circular."""
    waiting, seen = [(a, b)], set()
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        if isinstance(a, Pair) and isinstance(b, Pair):
            seen.add((id(a), id(b)))
            waiting += [(a.cdr, b.cdr), (a.car, b.car)]
        elif isinstance(a, Vector) and isinstance(b, Vector) and len(a.items) == len(b.items):
            seen.add((id(a), id(b)))
            waiting += zip(a.items, b.items, strict=True)
        elif isinstance(a, Record) and isinstance(b, Record) and _kind_of(a) == _kind_of(b):
            waiting += [(value, b.fields[name]) for name, value in a.fields.items()]
        elif not _same_atom(a, b):
            return False
    return True


def is_alike(a: Any, b: Any) -> bool:
    """Return whether `member` and `assoc` take `a` for `b`: as `equal?`, but 2 is also 2.0."""
    return (is_number(a) and is_number(b) and plain(a) == plain(b)) or is_equal(a, b)


def _same_atom(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return _same_numbers(a, b)
    if isinstance(a, str | MutableString):
        return isinstance(b, str | MutableString) and str(a) == str(b)
    if isinstance(a, Bytevector):
        return isinstance(b, Bytevector) and a.items == b.items
    return is_eqv(a, b)


def _same_numbers(a: Any, b: Any) -> bool:
    """Compare a tensor with a tensor or a vector, whose numbers need not be as exact."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return np.array_equal(elements.elements_of(a), elements.elements_of(b))
    ours, theirs = rows(a), rows(b)
    if ours is None or theirs is None:
        return is_number(a) and is_number(b) and plain(a) == plain(b)
    return len(ours) == len(theirs) and all(map(_same_numbers, ours, theirs))


def rows(value: Any) -> Sequence[Any] | None:
    """Return what `vector-ref` gives at each index, or None if `value` has no indices."""
    if isinstance(value, Vector):
        return value.items
    if not isinstance(value, Tensor) or not (shape := elements.shape_of(value)):
        return None
    if len(shape) == 1:
        return elements.numbers_in(value)
    return [elements.ref("vector-ref", value, [at]) for at in range(plain(shape[0]))]


def _kind_of(record: Record) -> tuple[Any, ...]:
    return record.is_typed and record.name, record.fields.keys()
