"""What counts as true."""

from __future__ import annotations

from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import concrete, type_of


def is_true(value: Any) -> bool:
    """Return whether `value` chooses an `if`'s first branch.

    Everything does but `#f` and a boolean tensor that holds it.
    """
    if not isinstance(value, Tensor) or value.array.dtype != bool:
        return value is not False
    if any(size != 1 for size in value.array.shape):
        raise EshkolError(
            "shape-mismatch",
            f"a test needs one boolean, got a tensor {type_of(value.array)}",
            hint="choose element by element with where, or ask (tensor? x)",
        )
    elements = concrete(value.array)
    if elements is None:
        raise places.stop("a branch depends on a tensor's values or a free size in")
    return bool(elements.item())
