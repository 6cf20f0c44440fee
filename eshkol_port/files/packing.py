"""Elements of 2 or 4 bits as files hold them: several to a byte, the first in the lowest bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eshkol_lang.tensors import dtypes


def is_packed(dtype: dtypes.DType) -> bool:
    return dtypes.width(dtype) < 8


def byte_count(dtype: dtypes.DType, shape: Sequence[int]) -> int:
    return -(-math.prod(shape) * dtypes.width(dtype) // 8)


def to_bytes(array: np.ndarray) -> np.ndarray:
    """Return the bytes of an array of any fixed width, as a vector."""
    flat = np.ravel(array).view(np.uint8)
    if not is_packed(array.dtype):
        return flat
    bits = dtypes.width(array.dtype)
    rows = np.pad(flat & (2**bits - 1), (0, -flat.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(rows << np.arange(0, 8, bits, dtype=np.uint8), axis=1)


def from_bytes(data: np.ndarray, dtype: dtypes.DType, shape: Sequence[int]) -> np.ndarray:
    if is_packed(dtype):
        bits = dtypes.width(dtype)
        rows = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        data = rows.ravel()[: math.prod(shape)]
    # XLA takes for granted that a boolean's byte is 0 or 1.
    return (data != 0 if dtype == dtypes.BOOL else data.view(dtype)).reshape(shape)
