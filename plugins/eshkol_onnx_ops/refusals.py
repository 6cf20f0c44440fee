"""Refusing the inputs and attributes that an operator without a schema spells out."""

from __future__ import annotations

from typing import Any

from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Unsupported


def refuse(**uses: Any) -> None:
    """Refuse by name the first input that is given, or attribute that is not 0."""
    for name, use in uses.items():
        if use:
            is_input = isinstance(use, Abstract)
            raise Unsupported(f"the input {name}" if is_input else f"{name} = {use}")
