"""QLMW: the weights of a transformer that was built, not trained, to run a stack machine."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.limits import check_unpacked

MAGIC = b"WMLQ"
METADATA_KEY = "qlmw"
BACKWARD_LAYERS = 1, 4, 2, 5, 5
KEY_WIDTH = 2
"""The coordinates of a query and a key that are compared."""

_VERSION = 3
_HEADER = struct.Struct("<4s6I")
_CHUNK = 2**24


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    hidden: int
    heads: int
    head_width: int

    def arrays(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Return the dtype and the shape of each array, in the file's order."""
        d, f = self.width, self.hidden
        shapes = dict.fromkeys(["wq", "wk", "wv", "wo"], (d, d)) | {
            "bq": (d,),
            "ff_up": (d, f),
            "ff_up_b": (f,),
            "ff_down": (f, d),
            "ff_down_b": (d,),
            "ff_gate": (d, f),
            "ff_gate_b": (f,),
        }
        floats = {name: (np.dtype("<f4"), (self.layers, *s)) for name, s in shapes.items()}
        return floats | {"ff_type": (np.dtype("<i4"), (self.layers,))}

    @property
    def has_backward(self) -> bool:
        return self.layers > max(BACKWARD_LAYERS)


def read(path: Path) -> tuple[Sizes, dict[str, np.ndarray]]:
    """Return the sizes and the arrays of a file, which may be compressed with gzip."""
    with path.open("rb") as file:
        is_compressed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _read(gzip.GzipFile(fileobj=file) if is_compressed else file, path)  # type: ignore[arg-type]
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise _refusal(path, f"is truncated or damaged: {error}") from None


def _refusal(path: Path, objection: str, hint: str = "save or copy it again") -> EshkolError:
    return EshkolError("file", f"{path} {objection}", hint=hint)


def _read(file: IO[bytes], path: Path) -> tuple[Sizes, dict[str, np.ndarray]]:
    header = file.read(_HEADER.size)
    if not MAGIC.startswith(header[:4]):
        raise _refusal(path, "is not a QLMW file: it starts with other bytes")
    if len(header) < _HEADER.size:
        raise _refusal(path, "is truncated: it ends within its QLMW header")
    _, version, *numbers = _HEADER.unpack(header)
    if version != _VERSION:
        hint = f"only version {_VERSION} has a published layout"
        raise _refusal(path, f"is QLMW version {version}", hint)
    sizes = Sizes(*numbers)
    if min(sizes.layers, sizes.hidden, sizes.head_width) < 1 or sizes.width < max(
        KEY_WIDTH, sizes.head_width
    ):
        raise _refusal(path, f"has sizes that no machine can have: {sizes}")
    wanted = _HEADER.size + 4 * sum(math.prod(shape) for _, shape in sizes.arrays().values())
    found = _HEADER.size
    while found <= wanted and (chunk := file.read(_CHUNK)):  # Nothing is kept until it all fits.
        found += len(chunk)
        check_unpacked(path, path.stat().st_size, found)
    if found != wanted:
        state = f"is truncated: it has {found:,}" if found < wanted else "is too long: it has more"
        raise _refusal(path, f"{state} bytes, and its header calls for {wanted:,}")
    file.seek(_HEADER.size)
    return sizes, {
        name: np.frombuffer(file.read(4 * math.prod(shape)), dtype).reshape(shape)
        for name, (dtype, shape) in sizes.arrays().items()
    }


def encode(sizes: Sizes, arrays: Mapping[str, Any]) -> bytes:
    parts = (
        np.asarray(arrays[name], dtype).tobytes() for name, (dtype, _) in sizes.arrays().items()
    )
    return _HEADER.pack(MAGIC, _VERSION, *astuple(sizes)) + b"".join(parts)
