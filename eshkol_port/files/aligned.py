"""Bytes at an address where XLA can use them on the CPU, without a copy."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from eshkol_lang.errors import EshkolError

ALIGNMENT = 64


def read(path: Path, offset: int, count: int) -> np.ndarray:
    room = np.empty(count + ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % ALIGNMENT :][:count]
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) < count:
            raise EshkolError("file", f"{path} was cut short while it was read")
    return data
