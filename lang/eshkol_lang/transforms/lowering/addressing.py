"""XLA's general gather and scatter, as ones of whole rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Shape
from eshkol_lang.transforms.lowering.primitives import (
    LOWERINGS,
    along,
    counting,
    inverse,
    lowers,
)


class _Addressing:
    """A gather or scatter as one of rows, in the operand with its addressed axes flattened.

    `order` lists the axes of the gathered tensor as the rows have them.
    """

    def __init__(
        self, shape: Shape, indices: Abstract, window: Shape, numbers: Sequence[Sequence[int]]
    ) -> None:
        window_axes, collapsed, indexed, operand_batch, index_batch = numbers
        kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *operand_batch)]
        whole = [axis for axis in kept if axis not in indexed and window[axis] == shape[axis]]
        windowed = [axis for axis in kept if axis not in whole]
        addressed = [axis for axis in range(len(shape)) if axis not in whole]
        leading = indices.ndim - 1
        rank = leading + len(windowed)
        row: Any = 0
        for axis in addressed:
            terms = [ops.multiply(row, shape[axis])]
            if axis in indexed:
                start = ops.gather(ops.cast(indices, dtypes.I64), indexed.index(axis), axis=-1)
                terms.append(along(start, range(leading), rank))
            if axis in operand_batch:
                terms.append(counting(shape[axis], index_batch[operand_batch.index(axis)], rank))
            if axis in windowed:
                terms.append(counting(window[axis], leading + windowed.index(axis), rank))
            row = reduce(ops.add, terms)
        self.rows = ops.expand(row, [*indices.shape[:-1], *(window[axis] for axis in windowed)])
        self.operand_order = [*addressed, *whole]
        self.row_shape = [shape[axis] for axis in whole]
        self.row_count = sizes.product(shape[axis] for axis in addressed)
        batch_axes = [a for a in range(leading + len(kept)) if a not in window_axes]
        self.order = [*batch_axes, *(window_axes[kept.index(axis)] for axis in (*windowed, *whole))]

    def as_rows(self, operand: Abstract) -> Abstract:
        return ops.reshape(
            ops.permute(operand, self.operand_order), [self.row_count, *self.row_shape]
        )


@lowers("gather")
def _gather(
    x: Abstract, indices: Abstract, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> Any:
    at = _Addressing(x.shape, indices, slice_sizes, dimension_numbers)
    return ops.permute(ops.gather(at.as_rows(x), at.rows), inverse(at.order))


def _scatter(
    add: bool, x: Abstract, indices: Abstract, updates: Abstract, dimension_numbers: Any, **_: Any
) -> Abstract:
    window_axes, inserted, _indexed, operand_batch, _index_batch = dimension_numbers
    lengths = (updates.shape[axis] for axis in window_axes)
    window = tuple(1 if a in (*inserted, *operand_batch) else next(lengths) for a in range(x.ndim))
    at = _Addressing(x.shape, indices, window, dimension_numbers)
    rows = ops.reshape(at.rows, [sizes.product(at.rows.shape)])
    changes = ops.reshape(ops.permute(updates, at.order), [*rows.shape, *at.row_shape])
    if add:
        changed = ops.scatter_add(at.as_rows(x), rows, changes)
    else:
        changed = ops.scatter_nd(at.as_rows(x), ops.unsqueeze(rows, 1), changes)
    arranged = ops.reshape(changed, [x.shape[axis] for axis in at.operand_order])
    return ops.permute(arranged, inverse(at.operand_order))


LOWERINGS["scatter"] = partial(_scatter, False)
LOWERINGS["scatter-add"] = partial(_scatter, True)
