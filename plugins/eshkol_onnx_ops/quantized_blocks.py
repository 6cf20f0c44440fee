"""ONNX Runtime's layers whose weights are quantised in blocks, mostly to 4 bits.

The readers unpack the bytes with ops. The importer then does that once, to the stored weights.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.bits import unpack
from eshkol_lang.ops.quantization import block_gather, block_linear, dequantize
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes

Optional = Abstract | None

# The 16 values of bitsandbytes' two formats, FP4 and NF4.
_FLOAT4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / np.float32(12)
_NORMAL4 = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)
_BITSANDBYTES = {0: np.concatenate([_FLOAT4, -_FLOAT4]), 1: _NORMAL4}


def _blocks(length: Dim, block: int) -> Dim:
    rules.require(block > 0, "needs a positive block_size")
    return (length + block - 1) // block


def _fields(data: Abstract, count: Dim, bits: int) -> Abstract:
    """Return the first `count` fields of each row of bytes."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"bits = {bits}")
    rules.require(data.dtype == dtypes.U8, "needs its packed inputs as uint8")
    length = data.shape[-1] * (8 // bits)
    return ops.slice_(
        data if bits == 8 else unpack(data, length, radix=2**bits), [0, count], axis=-1
    )


def _as_codes(fields: Abstract, bits: int, *, is_centred: bool = False) -> Abstract:
    """Codes whose zero is the middle of their range become signed ones, which need none."""
    if is_centred:
        fields = ops.subtract(ops.cast(fields, dtypes.I32), 2 ** (bits - 1))
    return ops.cast(fields, dtypes.BY_NAME[f"{'i' if is_centred else 'u'}{bits}"])


@reads("com.microsoft.MatMulNBits", fixed=(2, 3), weights=(5,))
def _read_n_bits(
    x: Abstract,
    data: Abstract,
    scale: Abstract,
    zero: Optional = None,
    groups: Optional = None,
    bias: Optional = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It allows less precision, and never asks for it.
    weight_prepacked: int = 0,
) -> Abstract:
    if weight_prepacked:
        raise Unsupported(f"weight_prepacked = {weight_prepacked}")
    if 0 in data.shape:
        nothing = ops.full([*x.shape[:-1], N], np.zeros((), x.dtype))
        return nothing if bias is None else ops.add(nothing, bias)
    blocks = _blocks(K, block_size)
    fields = _fields(ops.reshape(data, [N, blocks * block_size * bits // 8]), K, bits)
    weight = ops.transpose(_as_codes(fields, bits, is_centred=zero is None))
    scale = ops.transpose(ops.reshape(scale, [N, blocks]))
    if zero is not None and dtypes.is_float(zero.dtype):
        zero = ops.transpose(ops.reshape(zero, [N, blocks]))
    elif zero is not None:
        rows = ops.reshape(zero, [N, _blocks(blocks * bits, 8)])
        zero = ops.transpose(_as_codes(_fields(rows, blocks, bits), bits))
    if groups is None:
        return block_linear(x, weight, scale, zero, bias, block=block_size)
    groups = ops.slice_(groups, [0, K])
    zero = zero and ops.gather(ops.cast(zero, scale.dtype), groups)
    return block_linear(x, weight, ops.gather(scale, groups), zero, bias, block=1)


@writes(block_linear)
def _write_block_linear(
    out: Emitter, x: Abstract, weight: Abstract, bias: Optional, block: int, **by: Any
) -> Any:
    values = dequantize(weight, by["scale"], by["zero"], axis=0 if block else 1, block=block)
    product = ops.matmul(x, values)
    return product if bias is None else ops.add(product, bias)


@reads("com.microsoft.GatherBlockQuantized", fixed=(0, 2, 3))
def _read_block_gather(
    data: Abstract,
    indices: Abstract,
    scale: Abstract,
    zero: Optional = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Abstract:
    axis, along = rules.axis(gather_axis, data.ndim), rules.axis(quantize_axis, data.ndim)
    rules.require(scale.ndim == data.ndim, "needs scales of its data's rank")
    if data.dtype == dtypes.U8:
        if along != data.ndim - 1 and bits != 8:
            raise Unsupported("packed bytes with a quantize_axis that is not the last")
        fields = _fields(data, data.shape[-1] * 8 // max(bits, 1), bits)
        data = _as_codes(fields, bits, is_centred=zero is None)
        zero = zero and _as_codes(_fields(zero, scale.shape[-1], bits), bits)
    length = data.shape[along]
    if not isinstance(length, int):
        raise Unsupported("data whose shape is not fixed")
    block = block_size or length
    scale = ops.expand(scale, rules.replaced(data.shape, along, _blocks(length, block)))
    if axis == 0 and along == data.ndim - 1 > 0:
        return block_gather(indices, data, scale, zero, block=block)
    return ops.gather(dequantize(data, scale, zero, axis=along, block=block), indices, axis=axis)


@writes(block_gather)
def _write_block_gather(
    out: Emitter, indices: Abstract, weight: Abstract, scale: Abstract, zero: Optional, block: int
) -> Any:
    def rows(table: Abstract) -> Abstract:  # Gather takes no narrow type.
        return ops.gather(ops.cast(table, dtypes.carrier(table.dtype)), indices)

    return dequantize(rows(weight), rows(scale), zero and rows(zero), axis=-1, block=block)


@reads("com.microsoft.MatMulBnb4", fixed=(2,))
def _read_bitsandbytes(
    x: Abstract,
    data: Abstract,
    scale: Abstract,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # It only keeps the runtime from caching.
) -> Abstract:
    if quant_type not in _BITSANDBYTES:
        raise Unsupported(f"quant_type = {quant_type}")
    rules.require(block_size > 0, "needs a positive block_size")
    high_first = ops.flip(_fields(ops.reshape(data, [-1, 1]), 2, 4), 1)
    pairs = ops.gather(_BITSANDBYTES[quant_type], high_first)
    levels = ops.slice_(ops.reshape(pairs, [-1]), [0, N * K])
    weight = ops.reshape(dequantize(levels, scale, axis=0, block=block_size), [N, K])
    return ops.matmul(x, ops.transpose(weight) if transB else weight)
