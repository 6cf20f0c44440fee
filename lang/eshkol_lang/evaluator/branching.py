"""What counts as true, and the traced values that decisions must take care with."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops, places
from eshkol_lang.data import Scalar, Tensor, TracedOptional, Unknown
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.containers import is_present
from eshkol_lang.tensors.abstract import concrete, type_of


class Truth(Scalar):
    """A Scheme boolean whose value is being traced."""

    __slots__ = ()


class Ratio(Scalar):
    """An exact fraction whose value is being traced, as the float that is nearest to it."""

    __slots__ = ()


def verdict(value: Any) -> Any:
    """Return whether `value` chooses an `if`'s first branch, as an array if that is not known yet.

    Everything does but `#f` and a boolean tensor that holds it.
    """
    if type(value) is Unknown:
        return value
    if type(value) is TracedOptional:
        if value.array.dtype == bool:
            raise places.stop("a test is a boolean that may be absent in", "ask (present? x)")
        return is_present(value)
    if type(value) not in (Tensor, Truth) or value.array.dtype != bool:
        return value is not False
    if any(size != 1 for size in value.array.shape):
        raise EshkolError(
            "shape-mismatch",
            f"a test needs one boolean, got a tensor {type_of(value.array)}",
            hint="choose element by element with where, or ask (tensor? x)",
        )
    elements = concrete(value.array)
    return ops.reshape(value.array, []) if elements is None else bool(elements.item())


def is_true(value: Any) -> bool:
    holds = verdict(value)
    if type(holds) is not bool:
        raise places.stop("a decision depends on a tensor's values or a free size in")
    return holds
