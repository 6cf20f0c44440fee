"""Convolutions, and the attributes of a window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops import vision
from eshkol_lang.ops.convolution import kernel_window
from eshkol_lang.ops.windows import Window, per_axis
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import differ
from eshkol_onnx_ops.table import (
    Emitter,
    Unsupported,
    compact,
    reads,
    writes,
)

Ints = Sequence[int] | None

_SAME = {"SAME_UPPER": "same-upper", "SAME_LOWER": "same-lower"}


def our_name(names: dict[str, str], attribute: str, value: str) -> str:
    if value not in names:
        raise Unsupported(f"{attribute} = {value}")
    return names[value]


def their_name(names: dict[str, str], value: str | None) -> str:
    return next(theirs for theirs, ours in names.items() if ours == value)


def window_settings(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    padding: Any = 0
    if auto_pad not in ("NOTSET", "VALID", ""):
        padding = our_name(_SAME, "auto_pad", auto_pad)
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


def window_attributes(window: Window, x: Abstract) -> dict[str, Any]:
    found: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    if set(window.dilation) != {1}:
        found["dilations"] = window.dilation
    spatial = [size for size in x.shape[2:] if isinstance(size, int)]
    if window.same and len(spatial) < x.ndim - 2:
        return found | {"auto_pad": their_name(_SAME, window.same)}
    befores, afters = zip(*window.padding(spatial), strict=True)
    return found | {"pads": befores + afters}


def check_kernel(weight: Abstract, kernel_shape: Ints) -> None:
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
    check_kernel(weight, kernel_shape)
    return ops.conv(
        x, weight, bias, groups=group, **window_settings(auto_pad, pads, strides, dilations)
    )


@writes(ops.conv)
def _write_conv(
    out: Emitter, x: Abstract, weight: Abstract, bias: Abstract | None, groups: int, **geometry: Any
) -> Any:
    attributes = window_attributes(kernel_window(x, weight, **geometry), x)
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
    check_kernel(weight, kernel_shape)
    geometry = window_settings(auto_pad, pads, strides, dilations)
    window, rank = kernel_window(x, weight, **geometry), x.ndim - 2
    extra = list(per_axis(output_padding or 0, rank, "output padding", least=0))
    rules.require(
        not output_shape or len(output_shape) in (rank, x.ndim),
        "needs an output_shape with a size for each spatial axis",
    )
    if output_shape or window.same:
        crops: list[Any] = []
        for axis, (size, stride) in enumerate(zip(x.shape[2:], window.stride, strict=True)):
            wanted = output_shape[axis - rank] if output_shape else size * stride
            total = (size - 1) * stride + window.reach(axis) + extra[axis] - wanted
            before = sizes.maximum(total + int(window.same != "same-upper"), 0) // 2
            crops.append((before, total - before))
        if not all(isinstance(after, int) for _, after in crops):
            geometry["padding"] = 0
            y = ops.conv_transpose(x, weight, groups=group, **geometry)
            widths = [(-a, more - b) for (a, b), more in zip(crops, extra, strict=True)]
            y = ops.pad(y, [(0, 0), (0, 0), *widths])
            return y if bias is None else ops.add(y, ops.reshape(bias, [-1, *[1] * rank]))
        geometry["padding"] = [(before, max(after, 0)) for before, after in crops]
        extra = [more - min(after, 0) for more, (_, after) in zip(extra, crops, strict=True)]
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
    attributes = window_attributes(kernel_window(x, weight, **geometry), x)
    extra = per_axis(output_padding, x.ndim - 2, "output padding", least=0)
    return out.node(
        "ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **attributes
    )


@reads("DeformConv", weights=(1, 3))
def _read_deform_conv(
    x: Abstract,
    weight: Abstract,
    offsets: Abstract,
    bias: Abstract | None = None,
    mask: Abstract | None = None,
    *,
    group: int,
    offset_group: int,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    kernel_shape: Ints = None,
) -> Abstract:
    check_kernel(weight, kernel_shape)
    settings = window_settings("NOTSET", pads, strides, dilations)
    settings |= {"groups": group, "offset_groups": offset_group}
    return vision.deform_conv(x, weight, bias, offsets=offsets, mask=mask, **settings)


@writes(vision.deform_conv)
def _write_deform_conv(
    out: Emitter,
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None,
    offsets: Abstract,
    mask: Abstract | None,
    groups: int,
    offset_groups: int,
    **geometry: Any,
) -> Any:
    attributes = window_attributes(kernel_window(x, weight, **geometry), x)
    attributes |= {"group": groups, "offset_group": offset_groups}
    return out.node("DeformConv", x, weight, offsets, bias, mask, **attributes)


# Each with the number of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Abstract], int]] = {
    "Relu": (ops.relu, 0),
    "Tanh": (ops.tanh, 0),
    "Sigmoid": (ops.sigmoid, 0),
    "HardSwish": (ops.hard_swish, 0),
    "LeakyRelu": (lambda y, alpha: ops.leaky_relu(y, alpha=alpha), 1),
    "HardSigmoid": (lambda y, alpha, beta: ops.hard_sigmoid(y, alpha=alpha, beta=beta), 2),
    "Clip": (ops.clip, 2),
}


@reads("com.microsoft.FusedConv", weights=(1, 2))
def _read_fused_conv(
    x: Abstract,
    weight: Abstract,
    bias: Abstract | None = None,
    residual: Abstract | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    kernel_shape: Ints = None,
) -> Abstract:
    check_kernel(weight, kernel_shape)
    geometry = window_settings(auto_pad, pads, strides, dilations)
    y = ops.conv(x, weight, bias, groups=group, **geometry)
    y = y if residual is None else ops.add(y, residual)
    if activation is None:
        return y
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"activation = {activation}")
    activate, count = _ACTIVATIONS[activation]
    rules.require(len(activation_params) >= count, f"needs {count} activation_params")
    return activate(y, *(dtypes.shortest(np.float32(each)) for each in activation_params[:count]))
