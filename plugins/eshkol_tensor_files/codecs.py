"""ESKM and ESKT as bytes. Both are little-endian, and hold float64 elements row by row."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from eshkol_lang.errors import EshkolError

ESKM, ESKT = b"ESKM", b"TKSE"
ESKT_RANKS = range(1, 9)

_VERSION = 1
_FLOAT64 = 0
_ELEMENT = np.dtype("<f8")
_MAX_RANK = 64
# Sizes that multiply to more are absurd even beside a size of 0.
_MAX_ELEMENTS = 2**40

Entry = tuple[str, np.ndarray]


class _Reader:
    """Nothing is allocated before the bytes for it are known to be there."""

    def __init__(self, format_name: str, magic: bytes, data: memoryview) -> None:
        self.format_name, self.rest = format_name, data
        self.require(self.take(len(magic)) == magic, "it starts with other bytes")
        version = self.integer("I")
        self.require(version == _VERSION, f"it has the version {version}")

    def require(self, condition: bool, objection: str) -> None:
        if not condition:
            raise EshkolError("file", f"this is no valid {self.format_name} file: {objection}")

    def take(self, count: int) -> memoryview:
        self.require(count <= len(self.rest), "it is truncated")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def integer(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def shape(self) -> list[int]:
        rank = self.integer("I")
        self.require(rank <= _MAX_RANK, f"a tensor has the rank {rank}")
        return [self.integer("Q") for _ in range(rank)]

    def elements(self, shape: Sequence[int]) -> np.ndarray:
        self.require(math.prod(filter(None, shape)) <= _MAX_ELEMENTS, "a tensor is too large")
        data = self.take(math.prod(shape) * _ELEMENT.itemsize)
        return np.frombuffer(data, _ELEMENT).astype(np.float64).reshape(shape)


def _shape_bytes(array: np.ndarray) -> bytes:
    return struct.pack(f"<I{array.ndim}Q", array.ndim, *array.shape)


def encode_eskm(entries: Sequence[Entry]) -> bytes:
    """Return the file for named tensors. Order is kept, and names may repeat or be empty."""
    parts = [ESKM, struct.pack("<III", _VERSION, len(entries), 0)]
    for name, array in entries:
        spelled = name.encode(errors="surrogateescape")
        parts += struct.pack("<I", len(spelled)), spelled, _shape_bytes(array)
        parts += bytes([_FLOAT64]), array.astype(_ELEMENT).tobytes()
    body = b"".join(parts)
    return body + struct.pack("<I", zlib.crc32(body))


def decode_eskm(data: bytes, errors: str = "replace") -> list[Entry]:
    """`errors` says what becomes of a name that is not UTF-8."""
    body = memoryview(data)[:-4]
    reader = _Reader("ESKM", ESKM, body)
    is_whole = struct.pack("<I", zlib.crc32(body)) == data[-4:]
    reader.require(is_whole, "its checksum is wrong, so it is damaged or truncated")
    count, _flags = reader.integer("I"), reader.integer("I")
    entries = []
    for _ in range(count):
        name = bytes(reader.take(reader.integer("I"))).decode(errors=errors)
        shape = reader.shape()
        reader.require(reader.integer("B") == _FLOAT64, "a tensor is not float64")
        entries.append((name, reader.elements(shape)))
    reader.require(not reader.rest, "bytes are left after its last tensor")
    return entries


def encode_eskt(array: np.ndarray) -> bytes:
    """Return the file for one tensor, whose rank must be among `ESKT_RANKS`."""
    if array.ndim not in ESKT_RANKS:
        raise EshkolError("file", f"an ESKT file cannot hold a tensor of rank {array.ndim}")
    header = ESKT + struct.pack("<I", _VERSION) + _shape_bytes(array)
    return header + array.astype(_ELEMENT).tobytes()


def decode_eskt(data: bytes) -> np.ndarray:
    """Return the tensor. The format allows bytes after it."""
    reader = _Reader("ESKT", ESKT, memoryview(data))
    shape = reader.shape()
    reader.require(len(shape) in ESKT_RANKS, f"its tensor has the rank {len(shape)}")
    return reader.elements(shape)
