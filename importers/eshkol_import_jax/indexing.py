"""Reading and writing at positions that are computed.

Where JAX is asked to clip an index, so does the port. Elsewhere JAX answers an index that is out of
range with NaN or with some element, and the port with an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from eshkol_import_jax.primitives import PRIMITIVES, translates
from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.graph.recorder import current_recorder
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Dim, Shape
from eshkol_lang.transforms.lowering.primitives import LOWERINGS, as_size, inverse
from eshkol_port.rewriting.patterns import Made, Match, Named

_index = Named("index")
_WRAPPED = Made(ops.where, Made(ops.less, _index, Named("zero")), _index + Named("size"), _index)


def _maker(x: Abstract, *wanted: Op) -> Node | None:
    nodes = reversed(current_recorder().graph.nodes)
    return next((node for node in nodes if node.result is x and node.op in wanted), None)


def _only(x: Abstract) -> Dim | None:
    return x.content.item() if x.content is not None and x.content.size == 1 else None


def _as_written(indices: Abstract, size: Dim) -> Abstract | None:
    """Return the indices from before JAX counted the negative ones from the end, as our ops do."""
    while node := _maker(indices, ops.unsqueeze, ops.reshape):
        indices = node.call["x"]
    for match in _WRAPPED.matches(indices, current_recorder().graph.producers(), Match()):
        if (_only(match["zero"]), _only(match["size"])) == (0, size):
            return match["index"]
    return None


def _tensor(limits: Sequence[Dim]) -> Abstract:
    return literal(np.array(limits, object), dtypes.I64)


def _in_range(starts: Abstract, last: Sequence[Dim], mode: GatherScatterMode) -> Abstract:
    """`last` has the greatest start for each coordinate, which lie along the last axis."""
    starts = ops.cast(starts, dtypes.I64)
    clipped = ops.minimum(ops.maximum(starts, 0), _tensor(last))
    if mode != GatherScatterMode.CLIP:
        is_valid = ops.reduce_min(ops.equal(clipped, starts))
        if (known := concrete(is_valid)) is None or not known:
            current_recorder().check(is_valid, "an index is out of range")
    return clipped


@translates("gather")
def _gather(x: Abstract, indices: Abstract, **given: Any) -> Abstract:
    numbers, window = given["dimension_numbers"], tuple(map(as_size, given["slice_sizes"]))
    if (plain := _plain_gather(x, indices, window, numbers, given["mode"])) is not None:
        return plain
    last = [x.shape[axis] - window[axis] for axis in numbers.start_index_map]
    return LOWERINGS["gather"](x, _in_range(indices, last, given["mode"]), **given)


def _plain_gather(x: Abstract, indices: Abstract, window: Shape, numbers: Any, mode: Any) -> Any:
    """Return a slice, or rows of one axis, if that is all that it takes."""
    if numbers.operand_batching_dims:
        return None
    if indices.ndim == 1 and indices.content is not None:
        starts = dict(zip(numbers.start_index_map, indices.content.tolist(), strict=True))
        fits = all(_is_from_an_end(at, window[n], x.shape[n]) for n, at in starts.items())
        if fits and mode != GatherScatterMode.CLIP:
            return _sliced(x, starts, window, numbers.collapsed_slice_dims)
    if len(numbers.start_index_map) != 1:
        return None
    (axis,) = numbers.start_index_map
    whole = tuple(1 if n == axis else size for n, size in enumerate(x.shape))
    if numbers.collapsed_slice_dims != (axis,) or window != whole:
        return None
    rows = None if mode == GatherScatterMode.CLIP else _as_written(indices, x.shape[axis])
    rows = rows or _in_range(indices, [x.shape[axis] - 1], mode)
    taken = ops.gather(x, ops.reshape(rows, indices.shape[:-1]), axis=axis)
    offsets = list(numbers.offset_dims)
    picked = [n for n in range(taken.ndim) if n not in offsets]
    return ops.permute(taken, inverse([*offsets[:axis], *picked, *offsets[axis:]]))


def _is_from_an_end(start: Dim, length: Dim, size: Dim) -> bool:
    """Return whether a window starts a fixed way from an end, and is not known to overhang."""
    if isinstance(start, int):
        return start >= 0 and not sizes.is_natural(start + length - size - 1)
    return isinstance(size - start, int) and sizes.is_natural(size - start - length)


def _sliced(x: Abstract, starts: dict[int, Dim], window: Shape, dropped: Sequence[int]) -> Abstract:
    for axis in reversed(range(x.ndim)):
        start, size = starts.get(axis, 0), x.shape[axis]
        stop = start + window[axis]
        start = start if isinstance(start, int) else start - size
        if axis in dropped:
            x = ops.gather(x, start, axis=axis)
        elif (start, stop) != (0, size):
            x = ops.slice_(x, [start, _from_the_end(stop, size)], axis=axis)
    return x


def _from_the_end(stop: Dim, size: Dim) -> Dim | None:
    rest = stop - size
    return (rest or None) if sizes.has_size(stop) and isinstance(rest, int) and rest <= 0 else stop


def _scatter(name: str, x: Abstract, indices: Abstract, updates: Abstract, **given: Any) -> Any:
    numbers = given["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in single else next(lengths) for axis in range(x.ndim)]
    last = [x.shape[axis] - window[axis] for axis in numbers.scatter_dims_to_operand_dims]
    return LOWERINGS[name](x, _in_range(indices, last, given["mode"]), updates, **given)


PRIMITIVES |= {name: partial(_scatter, name) for name in ("scatter", "scatter-add")}


def _positions(start: Abstract, length: Dim, size: Dim) -> Abstract:
    """A window that would hang over an end is moved inside, as XLA does."""
    first = ops.minimum(ops.maximum(ops.cast(start, dtypes.I64), 0), size - length)
    return ops.add(ops.arange(0, length, dtype=dtypes.I64), first)


@translates("dynamic_slice")
def _dynamic_slice(x: Abstract, *starts: Abstract, slice_sizes: Shape, **_: Any) -> Abstract:
    for axis, (start, length) in enumerate(zip(starts, map(as_size, slice_sizes), strict=True)):
        if length != x.shape[axis]:
            x = ops.gather(x, _positions(start, length, x.shape[axis]), axis=axis)
    return x


@translates("dynamic_update_slice")
def _dynamic_update(x: Abstract, update: Abstract, *starts: Abstract, **_: Any) -> Abstract:
    axis = next((n for n in range(x.ndim) if x.shape[n] != update.shape[n]), None)
    if axis is None:
        return update
    at = _positions(starts[axis], update.shape[axis], x.shape[axis])
    rows = _dynamic_update(ops.gather(x, at, axis=axis), update, *starts)
    along = ops.reshape(at, [size if n == axis else 1 for n, size in enumerate(rows.shape)])
    return ops.put_along(x, ops.expand(along, rows.shape), rows, axis=axis)
