"""The geometry of a window that slides over the spatial axes of `[batch channels …]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.sizes import Dim

PerAxis = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]] | Literal["same-upper", "same-lower"]

_TOO_LARGE = "has a window of"


def did_not_fit(error: EshkolError) -> bool:
    """Return whether `error` is that of a window that is larger than its input."""
    return _TOO_LARGE in error.message


def per_axis(setting: PerAxis, rank: int, what: str, least: int = 1) -> tuple[int, ...]:
    values = (setting,) * rank if isinstance(setting, int) else tuple(setting)
    rules.require(len(values) == rank, f"needs one {what}, or one for each of {rank} spatial axes")
    rules.require(all(value >= least for value in values), f"needs a {what} of {least} or more")
    rules.require(max(values) < 2**31, f"needs a {what} that fits in 32 bits")
    return values


@dataclass(frozen=True)
class Window:
    """One value of each setting for each spatial axis. `pads` is None if `same` decides them."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: tuple[tuple[int, int], ...] | None
    same: str | None

    @staticmethod
    def over(
        rank: int, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
    ) -> Window:
        rules.require(rank > 0, "needs a tensor [batch channels …] with a spatial axis")
        settings = [
            per_axis(setting, rank, what)
            for setting, what in ((kernel, "size"), (stride, "stride"), (dilation, "dilation"))
        ]
        if isinstance(padding, str):
            return Window(settings[0], settings[1], settings[2], None, padding)
        sides = [padding] * rank if isinstance(padding, int) else padding
        rules.require(len(sides) == rank, f"needs one padding, or one for each of {rank} axes")
        pairs = [per_axis(side, 2, "padding", least=0) for side in sides]
        return Window(settings[0], settings[1], settings[2], tuple((a, b) for a, b in pairs), None)

    def reach(self, axis: int) -> int:
        """Return how many cells lie between a window's first and last, inclusive."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, size: Dim, ceil: bool = False) -> Dim:
        """Return how many windows fit. With `ceil`, the last may hang over the end."""
        stride = self.stride[axis]
        if self.pads is None:
            return (size + stride - 1) // stride
        before, after = self.pads[axis]
        room = size + before + after - self.reach(axis)
        count = (room + (stride - 1 if ceil else 0)) // stride + 1
        if ceil:  # No window starts in the far padding.
            count = sizes.minimum(count, (size + before + stride - 1) // stride)
        too_small = isinstance(count, int) and count < 1
        rules.require(not too_small, f"{_TOO_LARGE} {self.reach(axis)} on an axis of {size}")
        return count

    def padding(self, spatial: Sequence[int]) -> list[tuple[int, int]]:
        """Return the cells to add before and after each axis."""
        if self.pads is not None:
            return list(self.pads)
        totals = [max(0, self.overhang(axis, size)) for axis, size in enumerate(spatial)]
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if self.same == "same-upper" else [(b, a) for a, b in halves]

    def overhang(self, axis: int, size: int, ceil: bool = False) -> int:
        """Return by how much the windows together are longer than the unpadded axis."""
        count = self.positions(axis, size, ceil)
        assert isinstance(count, int)
        return (count - 1) * self.stride[axis] + self.reach(axis) - size
