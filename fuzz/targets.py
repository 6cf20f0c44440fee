"""What is fuzzed. A target takes bytes, and may raise nothing but `EshkolError`."""

from __future__ import annotations

import atexit
import io
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from eshkol_import_onnx import skimming
from eshkol_import_qllm.importer import contents_of
from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax import formatter, reader
from eshkol_port.checkpoints.reading import shards_of
from eshkol_port.data import records
from eshkol_port.data.numerals import Numerals
from eshkol_port.files import arrays
from eshkol_port.files.npz import opened_npz, read_npz
from eshkol_qllm import qlmw as qlmw_format
from eshkol_tensor_files import codecs


@cache
def _folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="eshkol-fuzz-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _file(name: str, data: bytes) -> Path:
    (path := _folder() / name).write_bytes(data)
    return path


def _attempt(read: Callable[..., Any], *arguments: Any) -> None:
    try:
        read(*arguments)
    except EshkolError as error:
        str(error)  # Showing it must not fail either.


def source(data: bytes) -> None:
    _attempt(lambda: list(reader.read_from(reader.decode("fuzz.esk", data), 0, as_data=True)))
    try:
        formatter.format_file("fuzz.esk", data)
    except EshkolError as error:
        if error.code == "format":
            raise AssertionError("formatting changed the meaning") from error


def onnx(data: bytes) -> None:
    # Otherwise only inputs of megabytes would have a weight that is skimmed.
    with mock.patch.object(skimming, "_LARGE", 16):
        skimming.skim_file(_file("model.onnx", data))


def eskm(data: bytes) -> None:
    """The checksum is made right, since mutation would never get past it."""
    _attempt(codecs.decode_eskt, data)
    codecs.decode_eskm(data + struct.pack("<I", zlib.crc32(data)))


def qlmw(data: bytes) -> None:
    qlmw_format.read(_file("machine.qlmw", data))


def manifest(data: bytes) -> None:
    _file("dump.bin", bytes(range(96)))
    path = _file("manifest", data)
    _attempt(shards_of, path)
    contents_of(path).load()


def safetensors(data: bytes) -> None:
    """The second file has its header's length made right. A zero byte ends the header."""
    _attempt(arrays.read_safetensors, _file("raw.safetensors", data))
    header, _, body = data[8:].partition(b"\0")
    path = _file("mended.safetensors", struct.pack("<Q", len(header)) + header + b"\0" + body)
    _attempt(arrays.read_safetensors, path)
    contents_of(path).load()


def npz(data: bytes) -> None:
    """Bytes that start as one array are put in an archive, which has a checksum."""
    if data.startswith(b"\x93NUMPY"):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("x.npy", data)
        data = packed.getvalue()
    _attempt(read_npz, path := _file("arrays.npz", data))
    with opened_npz(path) as stored:
        for each in stored.values():
            if each.shape:
                each[1:3]


def table(data: bytes) -> None:
    """The first byte chooses among the kinds of file."""
    names = ["rows.csv", "rows.jsonl", *(f"rows.csv{suffix}" for suffix in records.UNPACKERS)]
    path = _file(names[sum(data[:1]) % len(names)], data[1:])
    is_json = path.suffix == ".jsonl"
    found = records.read_json_lines(path) if is_json else records.read_csv(path, ["target"])
    numerals = Numerals(found)
    for name in found.fields:
        with suppress(EshkolError):
            numerals.column(name)


TARGETS = {x.__name__: x for x in (source, onnx, eskm, qlmw, manifest, safetensors, npz, table)}


def run(target: str, data: bytes) -> None:
    _attempt(TARGETS[target], data)
