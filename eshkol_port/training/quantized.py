"""What to tell someone who trains a quantised model."""

from __future__ import annotations

from eshkol_lang.ops import quantization
from eshkol_lang.ops.narrowing import MODULE
from eshkol_port.model.model import Model


def advice(model: Model) -> str | None:
    used = model._graph.ops() if model._graph and not _is_dequantized(model) else set()
    cure = "import the original again with --dequantize"
    cure = (
        f"to train all of it, {cure if model._provenance.original else 'use the model of floats'}"
    )
    if used & quantization.ROUNDING:
        return f"the model is quantised, and no gradient passes its rounding; {cure}"
    if any(op.module == MODULE for op in used):
        return f"the model is quantised, and no gradient reaches its rounded weights; {cure}"
    return None


def _is_dequantized(model: Model) -> bool:
    original = model._provenance.original
    return bool(original and "dequantize" in original.options)
