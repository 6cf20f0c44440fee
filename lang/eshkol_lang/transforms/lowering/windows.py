"""Convolutions and pools. A pool is taken one cell of its window at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.sizes import Shape
from eshkol_lang.transforms.lowering.primitives import (
    LOWERINGS,
    inverse,
    lowers,
    padded,
    sliced,
)


@lowers("conv_general_dilated")
def _conv(
    x: Abstract, kernel: Abstract, dimension_numbers: Any, padding: Any, **settings: Any
) -> Any:
    if settings["batch_group_count"] != 1:
        raise EshkolError("unsupported", "the gradient of a grouped kernel cannot be exported")
    x_order, kernel_order, result_order = dimension_numbers
    gaps = [dilation - 1 for dilation in settings["lhs_dilation"]]
    config = [
        (0, 0, 0),
        (0, 0, 0),
        *((*ends, gap) for ends, gap in zip(padding, gaps, strict=True)),
    ]
    y = ops.conv(
        padded(ops.permute(x, x_order), 0, config),
        ops.permute(kernel, kernel_order),
        stride=[*map(int, settings["window_strides"])],
        dilation=[*map(int, settings["rhs_dilation"])],
        groups=settings["feature_group_count"],
    )
    return ops.permute(y, inverse(result_order))


def _offsets(window: Sequence[int], dilation: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, n * d, d) for n, d in zip(window, dilation, strict=True)))


def _cells(x: Abstract, offset: Sequence[int], strides: Sequence[int], shape: Shape) -> Abstract:
    """Return the cell at `offset` of each of the windows, which are laid out in `shape`."""
    ends = [at + (n - 1) * step + 1 for at, n, step in zip(offset, shape, strides, strict=True)]
    return sliced(x, offset, ends, strides)


def _pool(combine: Any, border: float) -> Any:
    def lower(
        x: Abstract, result: TensorType, padding: Any, base_dilation: Any, **window: Any
    ) -> Any:
        config = [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)]
        wide = padded(x, border, config)
        offsets = _offsets(window["window_dimensions"], window["window_dilation"])
        strides = window["window_strides"]
        return reduce(combine, (_cells(wide, at, strides, result.shape) for at in offsets))

    return lower


LOWERINGS["reduce_window_sum"] = _pool(ops.add, 0)
LOWERINGS["reduce_window_max"] = _pool(ops.maximum, -math.inf)


@lowers("select_and_scatter_add")
def _unpool(slopes: Abstract, x: Abstract, padding: Any, window_strides: Any, **window: Any) -> Any:
    """The gradient of a maximum pool: each slope goes to the first greatest cell of its window."""
    wide = padded(x, -math.inf, [(*ends, 0) for ends in padding])
    offsets = list(_offsets(window["window_dimensions"], [1] * x.ndim))
    cells = [_cells(wide, offset, window_strides, slopes.shape) for offset in offsets]
    winners, parts = ops.argmax(ops.stack(cells), 0), []
    for position, offset in enumerate(offsets):
        axes = zip(offset, padding, window_strides, slopes.shape, x.shape, strict=True)
        config = [
            (at - low, size - (at - low) - (n - 1) * step - 1, step - 1)
            for at, (low, _), step, n, size in axes
        ]
        parts.append(padded(ops.where(ops.equal(winners, position), slopes, 0), 0, config))
    return reduce(ops.add, parts)
