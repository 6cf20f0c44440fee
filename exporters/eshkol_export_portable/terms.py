"""Terms: Eshkol code as plain Python values.

| Python | Eshkol |
| --- | --- |
| `"relu"`, `Text("a")`, `1.5`, `True` | a name, a string, a number, a boolean |
| `("relu", x)` | a call |
| `[2, batch]` | a list |
| an `Abstract` or a `Size` | the code that will compute it |

The dialect has no tensor of rank 0. A vector of one element stands for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang.data import Symbol
from eshkol_lang.syntax.forms import Atom, Form, Group, Name
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, concrete
from eshkol_lang.tensors.sizes import Dim

Term = Any

ONE, ZERO = ("ones", 1), ("zeros", 1)

_EXACT_INTEGERS = 2**53


@dataclass(frozen=True)
class Text:
    value: str


class Lacking(Exception):
    """Names what the dialect cannot express exactly."""


def leaves(term: Term) -> Iterator[Term]:
    if isinstance(term, tuple | list):
        for part in term:
            yield from leaves(part)
    else:
        yield term


def map_leaves(change: Callable[[Term], Term], term: Term) -> Term:
    if isinstance(term, tuple | list):
        return type(term)(map_leaves(change, part) for part in term)
    return change(term)


def to_form(term: Term) -> Form:
    """Return the code of a term in which no tensor or free size is left."""
    if isinstance(term, list):
        is_constant = all(type(leaf) is int for leaf in leaves(term))
        return to_form(("quote", _as_data(term)) if is_constant else ("list", *term))
    if isinstance(term, tuple):
        return Group(tuple(map(to_form, term)))
    if isinstance(term, str):
        return Name(Symbol(term))
    return Atom(term.value if isinstance(term, Text) else term)


def _as_data(term: Term) -> Term:
    return tuple(map(_as_data, term)) if isinstance(term, list) else term


def stored_shape(shape: Sequence[Dim]) -> list[Dim]:
    return list(shape) or [1]


def reshaped(term: Term, shape: Sequence[Dim], wanted: Sequence[Dim]) -> Term:
    """Return `term`, which has `shape`, in the shape `wanted`."""
    is_same = stored_shape(shape) == stored_shape(wanted)
    return term if is_same else ("reshape", term, stored_shape(wanted))


def permuted(term: Term, order: Sequence[int]) -> Term:
    if list(order) == sorted(order):
        return term
    return ("transpose", term) if len(order) == 2 else ("permute", term, list(order))


def with_last(axes: Sequence[int], rank: int) -> list[int]:
    """Return the order that puts `axes` last."""
    return [axis for axis in range(rank) if axis not in axes] + sorted(axes)


def as_number(x: Abstract) -> float | None:
    """Return the value of a literal of rank 0."""
    content = concrete(x)
    return None if content is None or x.ndim else in_float64(content).item()


def in_float64(array: np.ndarray) -> np.ndarray:
    wide = array.astype(np.float64)
    if dtypes.is_integer(array.dtype) and (abs(wide) >= _EXACT_INTEGERS).any():
        raise Lacking("an integer that float64 cannot hold")
    return wide
