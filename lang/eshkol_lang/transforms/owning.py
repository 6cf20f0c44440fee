"""Moves: a parameter that is `Owned` takes its tensors from the caller."""

from __future__ import annotations

from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Moved, Tensor
from eshkol_lang.errors import site
from eshkol_lang.transforms import trees


def moved(value: Any, owner: str) -> Any:
    """Return `value` with new tensors of the same elements. The old ones can no longer be used.

    A trace leaves them as they are, since it may not run when or as often as the move does.
    """
    ends_use = places.is_checking() or not places.any_trace()
    old = trees.leaves(value, _is_tensor)
    new = {tensor: Tensor(Moved.refuse(tensor.array)) for tensor in old}
    for tensor in new if ends_use else ():
        places.before_write(tensor, places.MOVE)
        tensor.array = Moved(owner, site.span)
    return trees.refill(value, _is_tensor, map(new.__getitem__, old))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)
