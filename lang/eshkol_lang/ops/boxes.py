"""Boxes on images: features from inside them, and a choice among those that overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.ops import as_written
from eshkol_lang.ops.interpolation import clamped, terms
from eshkol_lang.ops.windows import PerAxis, per_axis
from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Dim

# More places than this in one bin means a box that is far larger than any image.
_MOST_SAMPLES = 2**24


def _cropped(x: Abstract, boxes: Abstract, images: Abstract, size: Any, **_: Any) -> TensorType:
    rules.require(x.ndim == 4, "needs a tensor [batch channels height width]")
    rules.require(0 not in x.shape[2:], "cannot sample an empty image")
    rules.require(boxes.ndim == 2 and not sizes.differ(boxes.shape[1], 4), "needs boxes [count 4]")
    rules.require(images.ndim == 1, "needs a vector that names each box's image")
    count = rules.unify(boxes.shape[0], images.shape[0], "numbers of boxes and of their images")
    is_free = not isinstance(size, int) and len(size) == 2 and sizes.Size in map(type, size)
    return TensorType(
        x.dtype, (count, x.shape[1], *(size if is_free else per_axis(size, 2, "size")))
    )


def _checked(images: Array, x: Array) -> Array:
    message = f"image {{}} is out of range for a batch of {len(x)}"
    failures.require((images >= 0) & (images < len(x)), images, "out-of-range", message)
    return images.astype(int)


def _widened(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))


@op("roi-align", rule=_cropped, module="eshkol/vision")
def roi_align(
    x: Array,
    boxes: Array,
    images: Index,
    size: PerAxis,
    /,
    *,
    scale: float = 1.0,
    samples: int | None = None,
    mode: Literal["mean", "max"] = "mean",
    aligned: bool = True,
) -> Array:
    """Each box `[x1 y1 x2 y2]`, times `scale`, of the image that `images` names, in bins of `size`.

    A bin is the mean of `samples` by `samples` interpolated places, or with `'max` the greatest of
    their weighted corners. Without `samples` there is about one to a cell, and the code is
    interpreted. Unless they are `aligned`, boxes lie half a cell further on and span at least one.
    """
    rules.require(samples is None or samples > 0, "needs 1 or more :samples")
    shape, images = per_axis(size, 2, "size"), _checked(images, x)[:, None, None]
    corners = _widened(boxes) * scale - (0.5 if aligned else 0)
    starts, spans = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    bins = as_written.divide(spans if aligned else jnp.maximum(spans, 1), np.array(shape))
    counts = np.full(bins.shape, samples) if samples else np.ceil(known_elements(bins)).clip(0)
    most = counts.max(0, initial=1)
    rules.require(most.prod() <= _MOST_SAMPLES, "got a box that is too large or not finite")
    cells, counts = jnp.moveaxis(_widened(x), 1, -1), counts.astype(bins.dtype)

    def line(axis: int, sample: Array) -> tuple[Array, Array]:
        start, width, count = starts[:, axis, None], bins[:, axis, None], counts[:, axis, None]
        at = start + jnp.arange(shape[axis], dtype=bins.dtype) * width
        at = at + as_written.divide((sample + 0.5) * width, np.maximum(count, 1))
        return clamped(at, x.shape[2 + axis]), (at >= -1) & (at <= x.shape[2 + axis])

    def take(total: Array, sample: Array) -> tuple[Array, None]:
        (rows, has_row), (columns, has_column) = line(0, sample[0]), line(1, sample[1])
        weighted = terms(cells, images, [rows[:, :, None], columns[:, None]], "linear", clamped)
        is_inside = (has_row[:, :, None] & has_column[:, None])[..., None]
        value = jnp.where(is_inside, reduce(combine, weighted), 0)
        is_counted = (sample < counts).all(1)[:, None, None, None]
        return jnp.where(is_counted, combine(total, value), total), None

    combine: Any = jnp.add if mode == "mean" else jnp.maximum
    nothing = jnp.full((len(boxes), *shape, x.shape[1]), 0 if mode == "mean" else -jnp.inf)
    order = jnp.indices(most.astype(int).tolist(), bins.dtype).reshape(2, -1).T
    total, _ = lax.scan(take, nothing.astype(cells.dtype), order)
    taken = counts.prod(1)[:, None, None, None]
    y = total / np.maximum(taken, 1) if mode == "mean" else jnp.where(taken > 0, total, 0)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@op("roi-pool", rule=_cropped, module="eshkol/vision")
def roi_pool(
    x: Array, boxes: Array, images: Index, size: PerAxis, /, *, scale: float = 1.0
) -> Array:
    """The greatest cell in each bin of each box, laid out as for `roi-align`. An empty bin is 0.

    A box is rounded to whole cells, and includes its last ones. No gradient passes to it.
    """
    # Always float32, as in runtimes: its rounding decides where a bin ends.
    corners = lax.round(lax.stop_gradient(boxes).astype("float32") * scale)

    def members(axis: int, count: int) -> Array:
        start, end = corners[:, 1 - axis, None, None], corners[:, 3 - axis, None, None]
        width = as_written.divide(jnp.maximum(end - start + 1, 1), count)
        edges = jnp.arange(count + 1, dtype=width.dtype)[:, None] * width
        at = jnp.arange(x.shape[2 + axis]) - start
        return (at >= jnp.floor(edges[:, :-1])) & (at < jnp.ceil(edges[:, 1:]))

    def pool(box: tuple[Array, ...]) -> Array:
        image, rows, columns = box
        strips = jnp.where(rows[:, :, None], x[image][:, None], -jnp.inf).max(2)
        greatest = jnp.where(columns, strips[:, :, None], -jnp.inf).max(3)
        return jnp.where(rows.any(1)[:, None] & columns.any(1), greatest, 0)

    height, width = per_axis(size, 2, "size")
    return lax.map(pool, (_checked(images, x), members(0, height), members(1, width)))


@op("crop-and-resize", rule=_cropped, module="eshkol/vision")
def crop_and_resize(
    x: Array,
    boxes: Array,
    images: Index,
    size: Sequence[Length],
    /,
    *,
    mode: Literal["nearest", "linear"] = "linear",
    fill: float = 0.0,
) -> Array:
    """Each box `[y1 x1 y2 x2]` of the image that `images` names, resampled to `size`.

    0 and 1 are the centres of the image's outer cells, and places beyond them hold `fill`.
    """

    def line(axis: int) -> tuple[Array, Array]:
        start, end = _widened(boxes[:, axis, None]), _widened(boxes[:, 2 + axis, None])
        last, count = x.shape[2 + axis] - 1, size[axis]
        at = 0.5 * (start + end) * last
        if count > 1:
            step = as_written.divide((end - start) * last, count - 1)
            at = start * last + jnp.arange(count - 1, dtype=step.dtype) * step
            at = jnp.concatenate([at, end * last], 1)
        return lax.round(at) if mode == "nearest" else at, (at >= 0) & (at <= last)

    (rows, has_row), (columns, has_column) = line(0), line(1)
    cells, places = jnp.moveaxis(_widened(x), 1, -1), [rows[:, :, None], columns[:, None]]
    y = sum(terms(cells, _checked(images, x)[:, None, None], places, mode, clamped))
    y = jnp.where((has_row[:, :, None] & has_column[:, None])[..., None], y, fill)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


def _selected(
    boxes: Abstract, scores: Abstract, limit: Dim | None, centered: bool, **thresholds: Any
) -> TensorType:
    is_boxes = boxes.ndim == 3 and not sizes.differ(boxes.shape[2], 4)
    rules.require(is_boxes, "needs boxes [batch count 4]")
    rules.require(scores.ndim == 3, "needs scores [batch classes count]")
    rules.unify(boxes.shape[0], scores.shape[0], "batch sizes")
    rules.unify(boxes.shape[1], scores.shape[2], "numbers of boxes and of scores")
    are_single = all(each is None or each.ndim == 0 for each in thresholds.values())
    rules.require(are_single, "needs single numbers as its thresholds")
    return TensorType(dtypes.in_effect(dtypes.I64), (sizes.variable(), 3))


def _survivors(low: np.ndarray, high: np.ndarray, order: np.ndarray, most: Any) -> Iterator[int]:
    areas = (high - low).prod(1)
    while len(order):
        best, order = order[0], order[1:]
        yield best
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = sides.clip(0).prod(1)
        with np.errstate(all="ignore"):  # A box of no area overlaps nothing.
            order = order[~(shared / (areas[best] + areas[order] - shared) > most)]


@op("non-max-suppression", rule=_selected, module="eshkol/vision")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    overlap: Array,
    /,
    *,
    limit: Length | None = None,
    above: Array | None = None,
    centered: bool = False,
) -> Array:
    """Rows `[image class box]`: for each class, the best boxes first, up to `limit` of them.

    `boxes` is `[batch count 4]`, two opposite corners or if `centered` a centre and two sizes.
    `scores` is `[batch classes count]`, and only those `above` a bound count. A box is dropped if
    its intersection over union with one that is kept exceeds `overlap`. The code is interpreted.
    """
    places, values, most = (known_elements(_widened(each)) for each in (boxes, scores, overlap))
    rules.require(0 <= most <= 1, f"needs an overlap from 0 to 1, got {most:g}")
    first, second = places[..., :2], places[..., 2:]
    if centered:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    counts = np.full(values.shape, True) if above is None else values > known_elements(above)
    turns = range(values.shape[2] if limit is None else min(limit, values.shape[2]))
    rows = []
    for image, kind in np.ndindex(values.shape[:2]):
        order = np.argsort(-values[image, kind], kind="stable")
        kept = _survivors(low[image], high[image], order[counts[image, kind, order]], most)
        rows += [(image, kind, box) for _, box in zip(turns, kept, strict=False)]
    return jnp.asarray(np.array(rows, int).reshape(-1, 3))
