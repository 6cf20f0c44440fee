"""Convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.convolution import kernel_window, pool_window
from eshkol_lang.ops.windows import Window, per_axis
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Shape, differ
from eshkol_onnx_ops.table import (
    Emitter,
    Unsupported,
    compact,
    fixed,
    is_given,
    reads,
    sizes_of,
    writes,
)

Ints = Sequence[int] | None

_SAME = {"SAME_UPPER": "same-upper", "SAME_LOWER": "same-lower"}
_COORDINATES = {
    "half_pixel": "half-pixel",
    "pytorch_half_pixel": "pytorch-half-pixel",
    "align_corners": "align-corners",
    "asymmetric": "asymmetric",
}
_ROUNDINGS = {
    "round_prefer_floor": "half-down",
    "round_prefer_ceil": "half-up",
    "floor": "floor",
    "ceil": "ceiling",
}


def _ours(names: dict[str, str], attribute: str, value: str) -> str:
    if value not in names:
        raise Unsupported(f"{attribute} = {value}")
    return names[value]


def _theirs(names: dict[str, str], value: str | None) -> str:
    return next(theirs for theirs, ours in names.items() if ours == value)


def _geometry(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    padding: Any = 0
    if auto_pad not in ("NOTSET", "VALID", ""):
        padding = _ours(_SAME, "auto_pad", auto_pad)
    elif pads and auto_pad != "VALID":
        befores, afters = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        padding = (
            compact(befores) if befores == afters else list(zip(befores, afters, strict=False))
        )
    return {
        "stride": compact(strides or [1]),
        "padding": padding,
        "dilation": compact(dilations or [1]),
    }


def _attributes(window: Window, x: Abstract) -> dict[str, Any]:
    found: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    if set(window.dilation) != {1}:
        found["dilations"] = window.dilation
    spatial = [size for size in x.shape[2:] if isinstance(size, int)]
    if window.same and len(spatial) < x.ndim - 2:
        return found | {"auto_pad": _theirs(_SAME, window.same)}
    befores, afters = zip(*window.padding(spatial), strict=True)
    return found | {"pads": befores + afters}


def _check_kernel(weight: Abstract, kernel_shape: Ints) -> None:
    kernel = weight.shape[2:]
    fits = not kernel_shape or (
        len(kernel_shape) == len(kernel) and not any(map(differ, kernel_shape, kernel))
    )
    rules.require(fits, "has a kernel_shape that is not its weight's")


@reads("Conv")
def _read_conv(
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None = None,
    *,
    auto_pad: str,
    group: int,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    kernel_shape: Ints = None,
) -> Abstract:
    _check_kernel(weight, kernel_shape)
    return ops.conv(x, weight, bias, groups=group, **_geometry(auto_pad, pads, strides, dilations))


@writes(ops.conv)
def _write_conv(
    out: Emitter, x: Abstract, weight: Abstract, bias: Abstract | None, groups: int, **geometry: Any
) -> Any:
    attributes = _attributes(kernel_window(x, weight, **geometry), x)
    return out.node("Conv", x, weight, bias, group=groups, **attributes)


@reads("ConvTranspose")
def _read_conv_transpose(
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None = None,
    *,
    auto_pad: str,
    group: int,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Abstract:
    _check_kernel(weight, kernel_shape)
    geometry = _geometry(auto_pad, pads, strides, dilations)
    window, rank = kernel_window(x, weight, **geometry), x.ndim - 2
    extra = list(per_axis(output_padding or 0, rank, "output padding", least=0))
    rules.require(
        not output_shape or len(output_shape) in (rank, x.ndim),
        "needs an output_shape with a size for each spatial axis",
    )
    if output_shape or window.same:
        geometry["padding"] = []
        for axis, (size, stride) in enumerate(zip(x.shape[2:], window.stride, strict=True)):
            wanted = output_shape[axis - rank] if output_shape else size * stride
            total = (size - 1) * stride + window.reach(axis) + extra[axis] - wanted
            if not isinstance(total, int):
                raise Unsupported("an output_shape for an input of free size")
            halves = max(total, 0) // 2, max(total, 0) - max(total, 0) // 2
            geometry["padding"].append(halves if window.same == "same-upper" else halves[::-1])
            extra[axis] -= min(total, 0)
    return ops.conv_transpose(
        x, weight, bias, groups=group, output_padding=compact(extra), **geometry
    )


@writes(ops.conv_transpose)
def _write_conv_transpose(
    out: Emitter,
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None,
    groups: int,
    output_padding: Any,
    **geometry: Any,
) -> Any:
    attributes = _attributes(kernel_window(x, weight, **geometry), x)
    extra = per_axis(output_padding, x.ndim - 2, "output padding", least=0)
    return out.node(
        "ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **attributes
    )


def _pool_row(op_type: str, op: Op) -> None:
    @reads(op_type)
    def read(
        x: Abstract,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str,
        pads: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        ceil_mode: int = 0,
        count_include_pad: int = 0,
    ) -> Abstract:
        settings = _geometry(auto_pad, pads, strides, dilations)
        if settings["stride"] == compact(kernel_shape):
            settings["stride"] = None
        if count_include_pad:
            settings["count_padding"] = True
        return op(x, compact(kernel_shape), ceil=bool(ceil_mode), **settings)

    @writes(op)
    def write(
        out: Emitter, x: Abstract, ceil: bool, count_padding: bool = False, **geometry: Any
    ) -> Any:
        window = pool_window(x, **geometry)
        attributes = _attributes(window, x) | ({"count_include_pad": 1} if count_padding else {})
        if op is ops.avg_pool and "dilations" in attributes:
            out.needs_opset(19, "a dilated avg-pool")
        ceil = ceil and not window.same
        pooled = out.node(op_type, x, ceil_mode=int(ceil), **attributes)
        if not ceil or out.opset >= 22:
            return pooled
        # Older shape inference counts a last window that starts in the padding. Runtimes do not.
        ends = [window.positions(axis, size, ceil) for axis, size in enumerate(x.shape[2:])]
        starts, axes = out.sizes([0] * len(ends)), out.sizes(range(2, x.ndim))
        return out.node("Slice", pooled, starts, out.sizes(ends), axes)


_pool_row("MaxPool", ops.max_pool)
_pool_row("AveragePool", ops.avg_pool)


def _scales(scales: Any) -> list[float]:
    return [dtypes.shortest(np.float32(scale)) for scale in fixed(scales, "scales")]


@reads("Upsample", "Resize")
def _read_old_resize(x: Abstract, scales: Any, *, mode: str) -> Abstract:
    factors = _scales(scales)
    if mode != "nearest":
        return ops.resize(x, scale=factors, mode=mode, coordinates="asymmetric")
    for rounding, pick in (("floor", max), ("ceiling", min)):  # It depends on the direction.
        if set(part := [pick(factor, 1.0) for factor in factors]) != {1}:
            x = ops.resize(x, scale=part, coordinates="asymmetric", rounding=rounding)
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
    extrapolation_value: float,  # It and `roi` belong to a mode that is refused.
    axes: Ints = None,
) -> Abstract:
    def on_every_axis(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        chosen = rules.axes(axes, x.ndim)
        rules.require(len(values) == len(chosen), "needs a value for each axis")
        given = dict(zip(chosen, values, strict=True))
        return [given.get(axis, other) for axis, other in enumerate(others)]

    settings: dict[str, Any] = {
        "mode": mode,
        "coordinates": _ours(
            _COORDINATES, "coordinate_transformation_mode", coordinate_transformation_mode
        ),
    }
    if mode == "nearest":
        settings["rounding"] = _ours(_ROUNDINGS, "nearest_mode", nearest_mode)
    if mode == "cubic":
        settings["cubic_coefficient"] = cubic_coeff_a
    if sizes is not None and is_given(sizes):
        return ops.resize(x, on_every_axis(sizes_of(sizes), x.shape), **settings)
    return ops.resize(x, scale=on_every_axis(_scales(scales or ()), [1.0] * x.ndim), **settings)


@writes(ops.resize)
def _write_resize(
    out: Emitter,
    x: Abstract,
    shape: Shape | None,
    scale: Sequence[float] | None,
    mode: str,
    coordinates: str,
    rounding: str,
    cubic_coefficient: float,
) -> Any:
    return out.node(
        "Resize",
        x,
        None,
        literal(scale, dtypes.F32) if scale else None,
        out.sizes(shape) if shape else None,
        mode=mode,
        coordinate_transformation_mode=_theirs(_COORDINATES, coordinates),
        nearest_mode=_theirs(_ROUNDINGS, rounding),
        cubic_coeff_a=cubic_coefficient,
    )
