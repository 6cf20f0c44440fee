"""Operators that were experiments in early opsets. ONNX Runtime still runs them."""

from __future__ import annotations

from collections.abc import Sequence

from eshkol_lang import ops
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.indexing import read_slice
from eshkol_onnx_ops.table import reads

reads("Affine")(lambda x, *, alpha=1.0, beta=0.0: ops.add(ops.multiply(alpha, x), beta))
reads("DynamicSlice")(read_slice)
reads("Scale")(lambda x, *, scale=1.0: ops.multiply(x, scale))
reads("ScaledTanh")(lambda x, *, alpha, beta: ops.multiply(alpha, ops.tanh(ops.multiply(beta, x))))
reads("ParametricSoftplus")(
    lambda x, *, alpha, beta: ops.multiply(alpha, ops.softplus(ops.multiply(beta, x)))
)


@reads("ImageScaler")
def _read_image_scaler(x: Abstract, *, bias: Sequence[float], scale: float = 1.0) -> Abstract:
    rules.require(x.ndim == 4, "needs a tensor [batch channels height width]")
    return ops.add(ops.multiply(x, scale), ops.reshape(literal(bias, x.dtype), [-1, 1, 1]))


@reads("Crop")
def _read_crop(x: Abstract, *, border: Sequence[int], scale: Sequence[int] = ()) -> Abstract:
    rules.require(x.ndim == 4 and len(border) == 4, "needs an image, and four sides of a border")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.slice_(ops.slice_(x, [top, top + height], axis=2), [left, left + width], axis=3)
