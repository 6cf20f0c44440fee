"""The operators of object detectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops import vision
from eshkol_lang.ops.windows import PerAxis, per_axis
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim, Shape
from eshkol_onnx_ops.spatial import our_name, their_name
from eshkol_onnx_ops.table import Emitter, compact, is_given, reads, sizes_of, writes

_POOLINGS = {"avg": "mean", "max": "max"}
_ALIGNMENTS = {"half_pixel": "aligned", "output_half_pixel": "unaligned"}
_SAMPLINGS = {"bilinear": "linear", "nearest": "nearest"}
_I32 = dtypes.BY_NAME["i32"]
_NO_LIMIT = 2**31 - 1


@reads("RoiAlign", fixed=(1,))
def _read_roi_align(
    x: Abstract,
    boxes: Abstract,
    images: Abstract,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Abstract:
    rules.require(sampling_ratio >= 0, "needs a sampling_ratio of 0 or more")
    how = our_name(_ALIGNMENTS, "coordinate_transformation_mode", coordinate_transformation_mode)
    return vision.roi_align(
        x,
        boxes,
        images,
        compact([output_height, output_width]),
        scale=spatial_scale,
        samples=sampling_ratio or None,
        mode=our_name(_POOLINGS, "mode", mode),
        aligned=how == "aligned",
    )


@writes(vision.roi_align)
def _write_roi_align(
    out: Emitter, x: Abstract, boxes: Abstract, images: Abstract, size: PerAxis, **settings: Any
) -> Any:
    height, width = per_axis(size, 2, "size")
    return out.node(
        "RoiAlign",
        x,
        boxes,
        ops.cast(images, dtypes.I64),
        mode=their_name(_POOLINGS, settings["mode"]),
        output_height=height,
        output_width=width,
        sampling_ratio=settings["samples"] or 0,
        spatial_scale=settings["scale"],
        coordinate_transformation_mode="half_pixel" if settings["aligned"] else "output_half_pixel",
    )


@reads("MaxRoiPool", fixed=(1,))
def _read_roi_pool(
    x: Abstract, rois: Abstract, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Abstract:
    rules.require(rois.ndim == 2 and not sizes.differ(rois.shape[1], 5), "needs rois [count 5]")
    rules.require(len(pooled_shape) == 2, "needs a pooled_shape of two sizes")
    boxes, images = ops.slice_(rois, [1, 5], axis=1), ops.gather(rois, 0, axis=1)
    return vision.roi_pool(
        x, boxes, ops.cast(images, dtypes.I64), compact(pooled_shape), scale=spatial_scale
    )


@writes(vision.roi_pool)
def _write_roi_pool(
    out: Emitter, x: Abstract, boxes: Abstract, images: Abstract, size: PerAxis, scale: float
) -> Any:
    rois = ops.concat([ops.unsqueeze(ops.cast(images, x.dtype), 1), boxes], 1)
    shape = per_axis(size, 2, "size")
    return out.node("MaxRoiPool", x, rois, pooled_shape=shape, spatial_scale=scale)


@reads("com.microsoft.CropAndResize", fixed=(1,))
def _read_crop_and_resize(
    x: Abstract,
    boxes: Abstract,
    images: Abstract,
    size: Abstract,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Abstract:
    mode = our_name(_SAMPLINGS, "mode", mode.lower())
    return vision.crop_and_resize(
        x, boxes, images, sizes_of(size), mode=mode, fill=extrapolation_value
    )


@writes(vision.crop_and_resize)
def _write_crop_and_resize(
    out: Emitter,
    x: Abstract,
    boxes: Abstract,
    images: Abstract,
    size: Shape,
    mode: str,
    fill: float,
) -> Any:
    return out.node(
        "com.microsoft.CropAndResize",
        x,
        boxes,
        ops.cast(images, _I32),
        ops.cast(out.typed(out.sizes(size), dtypes.I64, [2]), _I32),
        mode=their_name(_SAMPLINGS, mode),
        extrapolation_value=fill,
    )


def _single(value: Abstract | None) -> Abstract | None:
    return ops.reshape(value, []) if is_given(value) else None


@reads("NonMaxSuppression", fixed=(2, 3, 4))
def _read_suppression(
    boxes: Abstract,
    scores: Abstract,
    limit: Abstract | None = None,
    overlap: Abstract | None = None,
    above: Abstract | None = None,
    *,
    center_point_box: int,
) -> Abstract:
    rules.require(center_point_box in (0, 1), "needs a center_point_box of 0 or 1")
    (most,) = sizes_of(_single(limit) or [0])
    return vision.non_max_suppression(
        boxes,
        scores,
        _single(overlap) or np.zeros((), boxes.dtype),
        limit=None if isinstance(most, int) and most >= _NO_LIMIT else most,
        above=_single(above),
        centered=bool(center_point_box),
    )


@writes(vision.non_max_suppression)
def _write_suppression(
    out: Emitter,
    boxes: Abstract,
    scores: Abstract,
    overlap: Abstract,
    limit: Dim | None,
    above: Abstract | None,
    centered: bool,
) -> Any:
    return out.node(
        "NonMaxSuppression",
        *(ops.cast(each, dtypes.accumulator(each.dtype)) for each in (boxes, scores)),
        out.sizes([_NO_LIMIT if limit is None else limit]),
        *(each and ops.reshape(ops.cast(each, dtypes.F32), [1]) for each in (overlap, above)),
        center_point_box=int(centered),
    )
