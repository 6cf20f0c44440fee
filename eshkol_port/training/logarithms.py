"""The exact scores behind probabilities, which themselves may have rounded to 0 or 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, Op, execute, observing

# Each element of the result is an element of `x`, so these commute with the logarithm.
_MOVE_ELEMENTS = {
    *(ops.reshape, ops.squeeze, ops.unsqueeze, ops.permute, ops.transpose, ops.expand, ops.tile),
    *(ops.slice_, ops.gather, ops.take_along, ops.gather_nd),
}


def scores_behind(last: Op, compute: Callable[[], Any]) -> Any | None:
    """If what `compute` returns comes from `last`, return softmax's logs or sigmoid's logits."""
    follower = _Follower(last)
    with observing(follower):
        result = compute()
    return follower.logarithm(result)


class _Follower:
    """Remembers the calls that lead on from the op `last`."""

    def __init__(self, last: Op) -> None:
        self._last = last
        # An entry holds its result, so that no other array can get the same id.
        self._made: dict[int, tuple[Any, Call]] = {}

    def __call__(self, call: Call, result: Any) -> None:
        moves = call.op in _MOVE_ELEMENTS or (call.op is ops.cast and dtypes.is_float(result.dtype))
        if call.op is self._last or (moves and id(call["x"]) in self._made):
            self._made.setdefault(id(result), (result, call))

    def logarithm(self, array: Any) -> Any | None:
        if id(array) not in self._made:
            return None
        _, call = self._made[id(array)]
        x = call["x"]
        if call.op is self._last:
            wide = ops.cast(x, dtypes.accumulator(x.dtype))
            return ops.log_softmax(wide, call["axis"]) if call.op is ops.softmax else wide
        logs = self.logarithm(x)
        return logs if call.op is ops.cast else execute(Call(call.op, call.arguments | {"x": logs}))
