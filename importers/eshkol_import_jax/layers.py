"""Products, convolutions and pools, as the ops that a person would write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

from eshkol_import_jax.primitives import PRIMITIVES, refuse, translates
from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.sizes import Dim
from eshkol_lang.transforms.lowering.primitives import LOWERINGS, as_size, inverse

Pairs = Sequence[Sequence[Dim]]


@translates("dot_general")
def _dot(a: Abstract, b: Abstract, dimension_numbers: Any, result: TensorType, **_: Any) -> Any:
    (a_summed, b_summed), (a_batch, b_batch) = (map(list, each) for each in dimension_numbers)
    a, b = ops.cast(a, result.dtype), ops.cast(b, result.dtype)
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    if a_summed and not (a_batch or sizes.has_size(b.shape)):  # A layer: `b` is as a matrix.
        inner, outer = (sizes.product(b.shape[n] for n in axes) for axes in (b_summed, b_free))
        rows = ops.reshape(
            ops.permute(a, a_free + a_summed), [*(a.shape[n] for n in a_free), inner]
        )
        matrix = ops.reshape(ops.permute(b, b_summed + b_free), [inner, outer])
        return ops.reshape(ops.matmul(rows, matrix), result.shape)
    letters = iter(ascii_lowercase)
    left, right = {n: next(letters) for n in range(a.ndim)}, dict[int, str]()
    right |= zip(b_batch + b_summed, (left[n] for n in a_batch + a_summed), strict=True)
    right |= {n: next(letters) for n in b_free}
    (a, a_term), (b, b_term) = (
        _without_spare_one(a, left, a_free),
        _without_spare_one(b, right, b_free),
    )
    kept = [*(left[n] for n in a_batch + a_free), *(right[n] for n in b_free)]
    term = "".join(letter for letter in kept if letter in a_term + b_term)
    is_matmul = len(a_summed) == 1 and len(a_term) == len(b_term) == len(term) == len(a_batch) + 2
    if is_matmul and a_term[:-1] == term[:-1] and b_term == term[:-2] + a_term[-1] + term[-1]:
        return ops.reshape(ops.matmul(a, b), result.shape)
    return ops.reshape(ops.einsum(f"{a_term},{b_term}->{term}", [a, b]), result.shape)


def _without_spare_one(
    x: Abstract, letters: dict[int, str], free: list[int]
) -> tuple[Abstract, str]:
    """JAX's attention has an axis for groups of heads, even if each group is of one."""
    spare = [axis for axis in free if x.shape[axis] == 1][-1:] if free[1:] else []
    term = "".join(letters[axis] for axis in range(x.ndim) if axis not in spare)
    return ops.squeeze(x, spare) if spare else x, term


def _short(values: Sequence[Any]) -> Any:
    return int(values[0]) if len(set(values)) == 1 else [*map(int, values)]


def _padding(pairs: Pairs) -> Any:
    """Return the setting for `pairs`, or None if there is none."""
    widths = [as_size(width) for pair in pairs for width in pair]
    if not all(isinstance(width, int) and width >= 0 for width in widths):
        return None
    return widths[0] if len(set(widths)) == 1 else [[*map(as_size, pair)] for pair in pairs]


@translates("conv_general_dilated")
def _conv(x: Abstract, kernel: Abstract, result: TensorType, **given: Any) -> Abstract:
    refuse(given["batch_group_count"] != 1, "with groups in the batch")
    x_order, kernel_order, result_order = given["dimension_numbers"]
    x, kernel = ops.cast(x, result.dtype), ops.cast(kernel, result.dtype)
    padding = _padding(given["padding"])
    is_spread = set(given["lhs_dilation"]) != {1}
    if is_spread and (
        y := _transposed(ops.permute(x, x_order), ops.permute(kernel, kernel_order), given)
    ):
        return ops.permute(y, inverse(result_order))
    if padding is None or is_spread:
        return LOWERINGS["conv_general_dilated"](x, kernel, **given)
    y = ops.conv(
        ops.permute(x, x_order),
        ops.permute(kernel, kernel_order),
        stride=_short(given["window_strides"]),
        padding=padding,
        dilation=_short(given["rhs_dilation"]),
        groups=given["feature_group_count"],
    )
    return ops.permute(y, inverse(result_order))


def _transposed(x: Abstract, kernel: Abstract, given: Mapping[str, Any]) -> Abstract | None:
    """A convolution of a spread-out image is the adjoint of one with the mirrored kernel."""
    if {*given["window_strides"], *given["rhs_dilation"], given["feature_group_count"]} != {1}:
        return None
    cuts = [
        [n - 1 - width for width in pair]
        for n, pair in zip(kernel.shape[2:], given["padding"], strict=True)
    ]
    if (padding := _padding(cuts)) is None:
        return None
    mirrored = ops.flip(ops.transpose(kernel, 0, 1), list(range(2, kernel.ndim)))
    return ops.conv_transpose(x, mirrored, stride=_short(given["lhs_dilation"]), padding=padding)


def _pool(name: str, x: Abstract, **given: Any) -> Abstract:
    """The ops pool all axes but the first two. A sum is a mean times the window's cells."""
    refuse(not dtypes.is_float(x.dtype), "on integers")
    window, strides, pairs = given["window_dimensions"], given["window_strides"], given["padding"]
    still = [n for n in range(x.ndim) if (window[n], strides[n], *pairs[n]) == (1, 1, 0, 0)]
    moving = [n for n in range(x.ndim) if n not in still[:1] + still[-1:]]
    padding = _padding([pairs[n] for n in moving]) if moving and still[1:] else None
    is_dilated = {*given["base_dilation"], *given["window_dilation"]} != {1}
    if padding is None or is_dilated or any(max(pairs[n]) >= window[n] for n in moving):
        return LOWERINGS[name](x, **given)
    order = [still[0], still[-1], *moving]
    size, stride = (_short([each[n] for n in moving]) for each in (window, strides))
    settings = {"stride": None if stride == size else stride, "padding": padding}
    if name == "reduce_window_max":
        y = ops.max_pool(ops.permute(x, order), size, **settings)
        return ops.permute(y, inverse(order))
    y = ops.avg_pool(ops.permute(x, order), size, **settings, count_padding=padding != 0)
    return ops.multiply(ops.permute(y, inverse(order)), sizes.product(map(int, window)))


PRIMITIVES |= {name: partial(_pool, name) for name in ("reduce_window_max", "reduce_window_sum")}
