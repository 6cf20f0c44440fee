"""Resizing an image, reading it at a grid, and decoding it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops import vision
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_lang.tensors.sizes import Shape, differ
from eshkol_onnx_ops.spatial import Ints, our_name, their_name
from eshkol_onnx_ops.table import Emitter, is_given, reads, sizes_of, writes

_COORDINATES = {
    "half_pixel": "half-pixel",
    "pytorch_half_pixel": "pytorch-half-pixel",
    "half_pixel_symmetric": "symmetric-half-pixel",
    "tf_half_pixel_for_nn": "tf-half-pixel",
    "align_corners": "align-corners",
    "asymmetric": "asymmetric",
}
_ROUNDINGS = {
    "round_prefer_floor": "half-down",
    "round_prefer_ceil": "half-up",
    "floor": "floor",
    "ceil": "ceiling",
}
_FITS = {"stretch": "stretch", "not_larger": "contain", "not_smaller": "cover"}
_CROP = "tf_crop_and_resize"


def _scaling(scales: Abstract | Sequence[float]) -> dict[str, Any]:
    known = concrete(scales) if isinstance(scales, Abstract) else scales
    if known is None:
        return {"factors": scales}
    return {"scale": [dtypes.shortest(scale) for scale in np.array(known, "float32").ravel()]}


@reads("Upsample", fixed=(1,))
def _read_upsample(x: Abstract, scales: Any, *, mode: str) -> Abstract:
    rounding: dict[str, Any] = {"rounding": "floor"} if mode == "nearest" else {}
    settings = _scaling(scales) | rounding
    rules.require(min(settings.get("scale", ()), default=1) >= 1, "needs scales of 1 or more")
    return ops.resize(x, mode=mode, coordinates="asymmetric", **settings)


@reads("Resize", fixed=(1, 2))
def _read_old_resize(x: Abstract, scales: Abstract, *, mode: str) -> Abstract:
    if mode != "nearest":
        return ops.resize(x, mode=mode, coordinates="asymmetric", **_scaling(scales))
    for rounding, pick in (("floor", ops.maximum), ("ceiling", ops.minimum)):  # By the direction.
        if set((part := _scaling(pick(scales, 1))).get("scale", ())) != {1}:
            x = ops.resize(x, coordinates="asymmetric", rounding=rounding, **part)
    return x


@reads("Resize", since=11)
def _read_resize(
    x: Abstract,
    roi: Abstract | None = None,
    scales: Abstract | None = None,
    sizes: Abstract | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    extrapolation_value: float,
    exclude_outside: int,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Ints = None,
) -> Abstract:
    settings: dict[str, Any] = {"mode": mode, "axes": axes or None}
    if coordinate_transformation_mode == _CROP:
        rules.require(is_given(roi), f"needs a roi for {_CROP}")
        settings |= {"region": roi, "fill": extrapolation_value}
    else:
        settings["coordinates"] = our_name(
            _COORDINATES, "coordinate_transformation_mode", coordinate_transformation_mode
        )
    if mode == "nearest":
        settings["rounding"] = our_name(_ROUNDINGS, "nearest_mode", nearest_mode)
    else:
        settings |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
    if mode == "cubic":
        settings["cubic_coefficient"] = cubic_coeff_a
    if sizes is not None and is_given(sizes):
        rules.require(not is_given(scales) or concrete(scales) is None, "has both scales and sizes")
        fit = our_name(_FITS, "keep_aspect_ratio_policy", keep_aspect_ratio_policy)
        return ops.resize(x, sizes_of(sizes), fit=fit, **settings)
    return ops.resize(x, **_scaling(scales or ()), **settings)


@writes(ops.resize)
def _write_resize(
    out: Emitter,
    x: Abstract,
    shape: Shape | None,
    scale: Sequence[float] | None,
    factors: Abstract | None,
    region: Abstract | None,
    **settings: Any,
) -> Any:
    coordinates = their_name(_COORDINATES, settings["coordinates"]) if region is None else _CROP
    if coordinates == "half_pixel_symmetric":
        out.needs_opset(19, "a resize with symmetric-half-pixel coordinates")
    unusual = {
        "axes": settings["axes"] and rules.axes(settings["axes"], x.ndim),
        "antialias": int(settings["antialias"] and settings["mode"] != "nearest"),
        "exclude_outside": int(settings["exclude_outside"] and settings["mode"] != "nearest"),
        "extrapolation_value": settings["fill"],
    }
    if settings["fit"] != "stretch":
        unusual["keep_aspect_ratio_policy"] = their_name(_FITS, settings["fit"])
    return out.node(
        "Resize",
        x,
        region and ops.cast(region, dtypes.F32),
        literal(scale, dtypes.F32) if scale else factors and ops.cast(factors, dtypes.F32),
        out.sizes(shape) if shape else None,
        mode=settings["mode"],
        coordinate_transformation_mode=coordinates,
        nearest_mode=their_name(_ROUNDINGS, settings["rounding"]),
        cubic_coeff_a=settings["cubic_coefficient"],
        **{name: value for name, value in unusual.items() if value},
    )


_OLD_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}


@reads("GridSample", "com.microsoft.GridSample")
def _read_grid_sample(
    x: Abstract,
    grid: Abstract,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Abstract:
    mode = _OLD_MODES.get(mode, mode)
    return vision.grid_sample(
        x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners)
    )


@writes(vision.grid_sample)
def _write_grid_sample(
    out: Emitter, x: Abstract, grid: Abstract, mode: str, padding: str, align_corners: bool
) -> Any:
    if x.ndim != 4:
        out.needs_opset(20, f"a grid-sample on {x.ndim - 2} axes")
    mode = mode if out.opset >= 20 else their_name(_OLD_MODES, mode)
    return out.node(
        "GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners)
    )


@reads("AffineGrid")
def _read_affine_grid(theta: Abstract, size: Abstract, *, align_corners: int) -> Abstract:
    shape = sizes_of(size)
    rules.require(len(shape) in (4, 5), "needs a size of 4 or 5 numbers")
    grid = vision.affine_grid(theta, shape[2:], align_corners=bool(align_corners))
    rules.require(not differ(shape[0], grid.shape[0]), "needs a matrix for each image of its size")
    return grid


@writes(vision.affine_grid)
def _write_affine_grid(out: Emitter, theta: Abstract, shape: Shape, align_corners: bool) -> Any:
    if len(shape) not in (2, 3):
        raise EshkolError("unsupported", "ONNX has an AffineGrid only on 2 or 3 axes")
    size = out.sizes([theta.shape[0], 1, *shape])
    return out.node("AffineGrid", theta, size, align_corners=int(align_corners))


reads("CenterCropPad")(
    lambda x, shape, *, axes=None: vision.center_crop_pad(x, sizes_of(shape), axes=axes)
)


@writes(vision.center_crop_pad)
def _write_center_crop_pad(out: Emitter, x: Abstract, shape: Shape, axes: Ints) -> Any:
    return out.node("CenterCropPad", x, out.sizes(shape), axes=rules.axes(axes, x.ndim))


_CHANNELS = {"RGB": "rgb", "BGR": "bgr", "Grayscale": "gray"}


@reads("ImageDecoder")
def _read_decoder(data: Abstract, *, pixel_format: str) -> Abstract:
    return vision.decode_image(data, channels=our_name(_CHANNELS, "pixel_format", pixel_format))


@writes(vision.decode_image)
def _write_decoder(out: Emitter, data: Abstract, channels: str) -> Any:
    return out.node("ImageDecoder", data, pixel_format=their_name(_CHANNELS, channels))
