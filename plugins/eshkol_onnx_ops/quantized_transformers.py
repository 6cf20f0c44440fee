"""ONNX Runtime's fused layers of a transformer, with quantised weights."""

from __future__ import annotations

from typing import Any

from eshkol_lang.ops.quantization import dequantize
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.fused_attention import self_attention
from eshkol_onnx_ops.quantized_layers import scaled_product
from eshkol_onnx_ops.refusals import refuse
from eshkol_onnx_ops.table import reader_for, reads

Optional = Abstract | None


@reads("com.microsoft.QAttention", fixed=(3, 4), weights=(2,))
def _read_attention(
    x: Abstract,
    weight: Abstract,
    bias: Abstract,
    x_scale: Abstract,
    weight_scale: Abstract,
    mask: Optional = None,
    x_zero: Optional = None,
    weight_zero: Optional = None,
    past: Optional = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Abstract]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return self_attention(
        scaled_product(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias),
        mask,
        past,
        None,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


@reads("com.microsoft.QEmbedLayerNormalization", fixed=range(8, 13))
def _read_embeddings(
    ids: Abstract, segment_ids: Optional, *rest: Any, epsilon: float = 1e-12
) -> list[Abstract]:
    rules.require(len(rest) == 16, "has too many or too few inputs")
    codes, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    tables = [x and dequantize(x, *by) for x, *by in zip(codes, scales, zeros, strict=True)]
    in_floats = reader_for("com.microsoft.EmbedLayerNormalization", 1)
    assert in_floats is not None
    return in_floats.function(ids, segment_ids, *tables, mask, epsilon=epsilon)[:2]
