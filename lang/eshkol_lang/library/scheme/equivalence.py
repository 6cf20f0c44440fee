"""`eq?`, `eqv?` and `equal?`."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from eshkol_lang.data import Pair, Record, Scalar, Tensor, Vector
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.elements import elements_of
from eshkol_lang.tensors.sizes import Size

library = Library()


@library.define("eq?", "eqv?")
def is_eqv(a: Any, b: Any) -> bool:
    if isinstance(a, Scalar | Size) or isinstance(b, Scalar | Size):
        a, b = (elements_of(x).item() if isinstance(x, Scalar | Size) else x for x in (a, b))
    if type(a) is float and type(b) is float:
        return (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
    return a is b or (type(a) is type(b) and isinstance(a, int | Fraction | np.dtype) and a == b)


@library.define("equal?")
def is_equal(a: Any, b: Any) -> bool:
    waiting, seen = [(a, b)], set()
    while waiting:
        a, b = waiting.pop()
        if (id(a), id(b)) in seen:
            continue
        if isinstance(a, Pair) and isinstance(b, Pair):
            seen.add((id(a), id(b)))
            waiting += [(a.cdr, b.cdr), (a.car, b.car)]
        elif isinstance(a, Vector) and isinstance(b, Vector) and len(a.items) == len(b.items):
            seen.add((id(a), id(b)))
            waiting += zip(a.items, b.items, strict=True)
        elif isinstance(a, Record) and isinstance(b, Record) and a.fields.keys() == b.fields.keys():
            waiting += [(value, b.fields[name]) for name, value in a.fields.items()]
        elif not _same_atom(a, b):
            return False
    return True


def _same_atom(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return np.array_equal(elements_of(a), elements_of(b))
    return a == b if isinstance(a, str) else is_eqv(a, b)
