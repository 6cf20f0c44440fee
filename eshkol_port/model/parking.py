"""Weights that wait in a temporary file, and take up memory only while they are read."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.tuning.platforms import platform
from eshkol_port.files.aligned import ALIGNMENT
from eshkol_port.files.arrays import bytes_of
from eshkol_port.model.model import Model

_WORTH_PARKING = 2**24


@contextmanager
def parked(model: Model, paths: Sequence[str], folder: Path | None) -> Iterator[None]:
    """Give the model the same weights, mapped from a file. They leave memory after the block.

    The file has no name, so nothing can change it. If it cannot be written, the weights stay.
    """
    pages = None
    size = sum(model._weights[path].nbytes for path in paths)
    if size >= _WORTH_PARKING and platform() == "cpu" and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):
            pages, arrays = _mapped({path: model._weights[path] for path in paths}, folder)
            model._weights, model._copies = model._weights | arrays, {}
            vars(model).pop("_graph", None)  # It holds the weights too.
    yield
    if pages:
        pages.madvise(mmap.MADV_DONTNEED)


def _mapped(weights: Mapping[str, Any], folder: Path | None) -> tuple[mmap.mmap, dict[str, Any]]:
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets = {}
        for path, array in weights.items():
            offsets[path] = file.tell()
            file.write(bytes_of(array))
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    views = {p: np.ndarray(x.shape, x.dtype, pages, offsets[p]) for p, x in weights.items()}
    return pages, jax.device_put(views)
