"""PyTorch's tensors as NumPy arrays. Whoever has one has imported PyTorch, so this never does."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes

from eshkol_lang.errors import EshkolError


def from_pytorch(name: str, value: Any) -> Any:
    """Return `value` with an array for each tensor, with which it may share its memory."""
    if (torch := sys.modules.get("torch")) is None:
        return value
    if isinstance(value, list | tuple):
        return [from_pytorch(name, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    try:
        tensor = value.detach().to_dense()
        if narrow := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
            return tensor.float().numpy(force=True).astype(narrow)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        problem = str(error).partition("\n")[0]
        message = f"{name} is a PyTorch tensor whose elements cannot be read: {problem}"
        raise EshkolError("input", message) from None
