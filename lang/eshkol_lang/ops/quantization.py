"""Quantised numbers, and arithmetic on them: the module `eshkol/quantization`."""

from eshkol_lang.ops.codes import dequantize, dynamic_quantize, quantize
from eshkol_lang.ops.gguf import dequantize_packed
from eshkol_lang.ops.narrowing import round_to
from eshkol_lang.ops.qdq_layers import qdq_conv, qdq_gather, qdq_linear
from eshkol_lang.ops.quantized_layers import (
    block_gather,
    block_linear,
    dynamic_linear,
    integer_conv,
    integer_matmul,
    quantized_conv,
    quantized_matmul,
)

__all__ = [
    "ROUNDING",
    "block_gather",
    "block_linear",
    "dequantize",
    "dequantize_packed",
    "dynamic_linear",
    "dynamic_quantize",
    "integer_conv",
    "integer_matmul",
    "qdq_conv",
    "qdq_gather",
    "qdq_linear",
    "quantize",
    "quantized_conv",
    "quantized_matmul",
    "round_to",
]

ROUNDING = {quantize, dynamic_quantize, dynamic_linear, quantized_matmul, quantized_conv}
ROUNDING |= {qdq_linear, qdq_conv}
"""The ops that round values to codes. No gradient passes them, and a last digit can move a code."""
