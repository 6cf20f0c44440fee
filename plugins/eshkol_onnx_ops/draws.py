"""Random numbers. ONNX leaves the generator to each runtime, so a `seed` decides nothing here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.sampling import any_dropout_mask, any_normal, any_uniform
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Shape
from eshkol_onnx_ops.table import Emitter, reads, writes
from eshkol_onnx_ops.types import to_code, to_dtype


def _dtype(code: int | None, like: Abstract) -> dtypes.DType:
    return like.dtype if code is None else to_dtype(code)


def _drawn(draw: Op, shape: Any, dtype: dtypes.DType, factor: float, offset: float) -> Abstract:
    scaled = ops.multiply(draw(shape, dtype=dtype), factor)
    return ops.add(scaled, offset) if offset else scaled


@reads("RandomNormal")
def _read_normal(
    *, shape: Sequence[int], dtype: int, mean: float, scale: float, seed: float = 0
) -> Abstract:
    return _drawn(any_normal, shape, to_dtype(dtype), scale, mean)


@reads("RandomNormalLike")
def _read_normal_like(
    x: Abstract, *, mean: float, scale: float, dtype: int | None = None, seed: float = 0
) -> Abstract:
    return _drawn(any_normal, x.shape, _dtype(dtype, x), scale, mean)


@reads("RandomUniform")
def _read_uniform(
    *, shape: Sequence[int], dtype: int, low: float, high: float, seed: float = 0
) -> Abstract:
    return _drawn(any_uniform, shape, to_dtype(dtype), high - low, low)


@reads("RandomUniformLike")
def _read_uniform_like(
    x: Abstract, *, low: float, high: float, dtype: int | None = None, seed: float = 0
) -> Abstract:
    return _drawn(any_uniform, x.shape, _dtype(dtype, x), high - low, low)


def _chances(x: Abstract, shape: Shape) -> Abstract:
    return any_uniform(shape, dtype=dtypes.accumulator(dtypes.carrier(x.dtype)))


@reads("Bernoulli")
def _read_bernoulli(x: Abstract, *, dtype: int | None = None, seed: float = 0) -> Abstract:
    draws = _chances(x, x.shape)
    return ops.cast(ops.less(draws, ops.cast(x, draws.dtype)), _dtype(dtype, x))


@reads("Multinomial")
def _read_multinomial(x: Abstract, *, dtype: int, sample_size: int, seed: float = 0) -> Abstract:
    rules.require(x.ndim == 2, "needs scores of shape [batch classes]")
    draws = _chances(x, (x.shape[0], sample_size, x.shape[1]))
    gumbel = ops.negate(ops.log(ops.negate(ops.log(draws))))
    scores = ops.add(ops.unsqueeze(ops.cast(x, draws.dtype), 1), gumbel)
    return ops.cast(ops.argmax(scores), to_dtype(dtype))


@reads("Dropout", fixed=(1,))
def _read_dropout(
    x: Abstract, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, opset: int
) -> list[Abstract]:
    if training_mode is None or concrete(training_mode) == np.False_:
        return [x, ops.cast(ops.full(x.shape, True), dtypes.BOOL if opset >= 10 else x.dtype)]
    wide = dtypes.accumulator(dtypes.carrier(x.dtype))
    rate = ops.where(training_mode, ops.cast(ratio or literal(0.5), wide), 0)
    mask = any_dropout_mask(x.shape, ops.reshape(rate, []))
    return [ops.cast(ops.multiply(ops.cast(x, wide), mask), x.dtype), ops.greater(mask, 0)]


@writes(any_dropout_mask)
def _write_dropout_mask(out: Emitter, shape: Shape, rate: Abstract) -> Any:
    ones = ops.full(shape, literal(1, rate.dtype))
    mask, kept = out.node("Dropout", ones, rate, literal(True), outputs=2)
    # ONNX Runtime removes a Dropout whose second output is not read, even one that is training.
    return out.node("Where", kept, mask, literal(0, rate.dtype))


def _writer(op_type: str) -> Any:
    def write(out: Emitter, shape: Shape, dtype: dtypes.DType) -> Any:
        wide = dtypes.accumulator(dtypes.carrier(dtype))  # Runtimes draw nothing narrower.
        like = out.node("ConstantOfShape", out.sizes(shape))
        drawn = out.node(op_type, like, dtype=to_code(wide))
        return ops.cast(out.typed(drawn, wide, shape), dtype)

    return write


writes(any_normal)(_writer("RandomNormalLike"))
writes(any_uniform)(_writer("RandomUniformLike"))
