"""Pools, and the operators that put windows back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops import vision
from eshkol_lang.ops.convolution import pool_window
from eshkol_lang.ops.windows import Window
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Shape
from eshkol_onnx_ops.spatial import Ints, window_attributes, window_settings
from eshkol_onnx_ops.table import Emitter, Unsupported, compact, is_given, reads, sizes_of, writes


def _pool_settings(
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int,
) -> dict[str, Any]:
    settings = window_settings(auto_pad, pads, strides, dilations)
    if settings["stride"] == compact(kernel_shape):
        settings["stride"] = None
    return settings | {"size": compact(kernel_shape), "ceil": bool(ceil_mode)}


def _pool_node(
    out: Emitter, op_type: str, x: Abstract, settings: dict[str, Any], output: int = 0, **more: Any
) -> Any:
    window = pool_window(x, **settings)
    ceil = settings["ceil"] and not window.same
    attributes = window_attributes(window, x) | more | ({"ceil_mode": 1} if ceil else {})
    pooled = out.node(op_type, x, outputs=output + 1, **attributes)[output]
    if not ceil or out.opset >= 22:
        return pooled
    # Older shape inference counts a last window that starts in the padding. Runtimes do not.
    ends = [window.positions(axis, size, ceil) for axis, size in enumerate(x.shape[2:])]
    starts, axes = out.sizes([0] * len(ends)), out.sizes(range(2, x.ndim))
    return out.node("Slice", pooled, starts, out.sizes(ends), axes)


@reads("MaxPool")
def _read_max_pool(
    x: Abstract,
    *,
    outputs: int,
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Abstract]:
    settings = _pool_settings(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    floats = ops.cast(x, dtypes.F32) if x.dtype.itemsize == 1 else x  # They hold bytes exactly.
    greatest = ops.max_pool(floats, **settings)
    results = [greatest if floats is x else ops.cast(greatest, x.dtype)]
    if outputs > 1:
        results.append(vision.argmax_pool(floats, column_major=bool(storage_order), **settings))
    return results


@reads("com.microsoft.NhwcMaxPool")
def _read_channels_last_max_pool(
    x: Abstract,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Abstract:
    rules.require(x.ndim > 2, "needs a tensor [batch … channels] with a spatial axis")
    settings = _pool_settings(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    pooled = ops.max_pool(ops.permute(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]), **settings)
    return ops.cast(ops.permute(pooled, [0, *range(2, x.ndim), 1]), x.dtype)


writes(ops.max_pool)(lambda out, x, **settings: _pool_node(out, "MaxPool", x, settings))
writes(vision.argmax_pool)(
    lambda out, x, column_major, **settings: _pool_node(
        out, "MaxPool", x, settings, output=1, storage_order=int(column_major)
    )
)


@reads("AveragePool")
def _read_avg_pool(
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
    settings = _pool_settings(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = ops.avg_pool(x, count_padding=bool(count_include_pad), **settings)
    if count_include_pad and max(dilations or [1]) > 1:
        within = ops.avg_pool.bind(x, **settings | {"ceil": False}).result_type()
        if any(map(sizes.differ, y.shape, within.shape)):
            # Without dilations, PyTorch's pools settle it.
            hint = "ONNX's own tests count the cells beyond the padding, and ONNX Runtime does not"
            raise Unsupported("count_include_pad with a dilated window that overhangs", hint)
    return y


@writes(ops.avg_pool)
def _write_avg_pool(out: Emitter, x: Abstract, count_padding: bool, **settings: Any) -> Any:
    if set(pool_window(x, **settings).dilation) != {1}:
        out.needs_opset(19, "a dilated avg-pool")
    counting: dict[str, Any] = {"count_include_pad": 1} if count_padding else {}
    return _pool_node(out, "AveragePool", x, settings, **counting)


@reads("LpPool")
def _read_lp_pool(
    x: Abstract,
    *,
    p: int,
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Abstract:
    settings = _pool_settings(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return vision.lp_pool(x, p=p, **settings)


reads("GlobalLpPool")(lambda x, *, p: vision.lp_pool(x, p=p))


@writes(vision.lp_pool)
def _write_lp_pool(out: Emitter, x: Abstract, p: float, **settings: Any) -> Any:
    if settings["size"] is not None and p.is_integer():
        return _pool_node(out, "LpPool", x, settings, p=int(p))
    # ONNX has only whole powers, and ONNX Runtime has no GlobalLpPool after opset 21.
    powers = ops.power(ops.absolute(ops.cast(x, dtypes.accumulator(x.dtype))), p)
    if settings["size"] is None:
        total = ops.sum_(powers, list(range(2, x.ndim)), keepdim=True)
    else:
        total = vision.lp_pool(powers, p=1, **settings)
    return ops.cast(ops.power(total, 1 / p), x.dtype)


@reads("MaxUnpool")
def _read_max_unpool(
    x: Abstract,
    indices: Abstract,
    shape: Abstract | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Abstract:
    if shape is not None and is_given(shape):
        rules.require(len(sizes_of(shape)) == x.ndim, "needs an output_shape of its input's rank")
        return vision.max_unpool(x, indices, sizes_of(shape))
    settings = window_settings("NOTSET", pads, strides, None)
    window = Window.over(x.ndim - 2, kernel_shape, **settings)
    spatial = [
        (x.shape[2 + axis] - 1) * window.stride[axis] + window.reach(axis) - sum(ends)
        for axis, ends in enumerate(window.pads or ())
    ]
    return vision.max_unpool(x, indices, [*x.shape[:2], *spatial])


@writes(vision.max_unpool)
def _write_max_unpool(out: Emitter, x: Abstract, indices: Abstract, shape: Shape) -> Any:
    # MaxUnpool wants the pool's window, which the indices make needless.
    zeros = ops.full([sizes.product(shape)], x.dtype.type(0))
    places = ops.reshape(ops.cast(indices, dtypes.I64), [-1])
    filled = out.node("ScatterElements", zeros, places, ops.reshape(x, [-1]))
    return ops.reshape(out.typed(filled, x.dtype, zeros.shape), shape)


@reads("Col2Im")
def _read_fold(
    x: Abstract,
    shape: Abstract,
    size: Abstract,
    *,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Abstract:
    if not (dtypes.is_float(x.dtype) or dtypes.is_integer(x.dtype)):
        raise Unsupported(f"an input of type {dtypes.name_of(x.dtype)}")
    settings = window_settings("NOTSET", pads, strides, dilations)
    return vision.fold_patches(x, sizes_of(shape), sizes_of(size), **settings)


@writes(vision.fold_patches)
def _write_fold(out: Emitter, x: Abstract, shape: Any, size: Any, **geometry: Any) -> Any:
    window = Window.over(len(shape), 1, **geometry)
    if window.same:
        is_fixed = all(isinstance(each, int) for each in (*shape, *size))
        if not is_fixed:
            raise EshkolError(
                "unsupported", f"ONNX has no Col2Im with '{window.same} on free sizes"
            )
        window = Window.over(len(shape), size, **geometry)
    befores, afters = zip(*window.padding(shape), strict=True)
    attributes: dict[str, Any] = {"strides": window.stride, "dilations": window.dilation}
    return out.node(
        "Col2Im", x, *map(out.sizes, (shape, size)), pads=befores + afters, **attributes
    )
