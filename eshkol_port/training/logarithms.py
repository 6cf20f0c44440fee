"""The exact logarithm of a softmax's result, which itself may have underflowed to 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, execute, observing

# Each element of the result is an element of `x`, so these commute with the logarithm.
_MOVE_ELEMENTS = {
    *(ops.reshape, ops.squeeze, ops.unsqueeze, ops.permute, ops.transpose, ops.expand, ops.tile),
    *(ops.slice_, ops.gather, ops.take_along, ops.gather_nd),
}


def logarithm_of(compute: Callable[[], Any]) -> Any | None:
    """Return the logarithm of what `compute` returns, if its elements come from a softmax."""
    follower = _Follower()
    with observing(follower):
        result = compute()
    return follower.logarithm(result)


class _Follower:
    """Remembers the calls that lead on from a softmax."""

    def __init__(self) -> None:
        # An entry holds its result, so that no other array can get the same id.
        self._made: dict[int, tuple[Any, Call]] = {}

    def __call__(self, call: Call, result: Any) -> None:
        moves = call.op in _MOVE_ELEMENTS or (call.op is ops.cast and dtypes.is_float(result.dtype))
        if call.op is ops.softmax or (moves and id(call["x"]) in self._made):
            self._made.setdefault(id(result), (result, call))

    def logarithm(self, array: Any) -> Any | None:
        if id(array) not in self._made:
            return None
        _, call = self._made[id(array)]
        x = call["x"]
        if call.op is ops.softmax:
            return ops.log_softmax(x.astype(dtypes.accumulator(x.dtype)), call["axis"])
        logs = self.logarithm(x)
        return logs if call.op is ops.cast else execute(Call(call.op, call.arguments | {"x": logs}))
