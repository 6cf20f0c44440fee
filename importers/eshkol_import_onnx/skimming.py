"""An ONNX file without the bytes of its large weights, which are then read one at a time.

Parsing it whole would hold each weight three times: as the file, as a message and as an array.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from eshkol_import_onnx.faults import undecodable
from eshkol_import_onnx.loading import parse_file

_LARGE = 2**20
_MOST_FIELDS = 100  # A tensor with more has a field for each element.
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_PATH_TO_BYTES = {
    ModelProto: ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto: GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto: TensorProto.RAW_DATA_FIELD_NUMBER,
}


class _Field(NamedTuple):
    """Its tag is at `start`, and its content from `content` to `end`."""

    number: int
    start: int
    content: int
    end: int


class _Unusual(Exception):
    """The file may be sound, but it must be parsed whole."""


def skim_file(path: Path) -> onnx.ModelProto:
    """The large weights become external data, whose file is the model's own."""
    model = ModelProto()
    try:
        with path.open("rb") as file:
            _merge(model, file, 0, os.fstat(file.fileno()).st_size)
    except DecodeError as error:
        raise undecodable(path, error) from None
    except _Unusual:
        return parse_file(path)
    if not model.HasField("graph"):
        raise undecodable(path)
    return model


def _merge(message: Message, file: BinaryIO, start: int, end: int) -> None:
    for count, field in enumerate(_fields(file, start, end)):
        if isinstance(message, TensorProto) and (
            count == _MOST_FIELDS or field.number == TensorProto.EXTERNAL_DATA_FIELD_NUMBER
        ):
            raise _Unusual
        if field.number != _PATH_TO_BYTES[type(message)] or field.end - field.content < _LARGE:
            file.seek(field.start)
            message.MergeFromString(file.read(field.end - field.start))
        elif isinstance(message, TensorProto):
            _point_at(message, Path(file.name).name, field)
        else:
            inner = message.graph if isinstance(message, ModelProto) else message.initializer.add()
            _merge(inner, file, field.content, field.end)
            _require_one_source(inner)


def _point_at(tensor: TensorProto, name: str, field: _Field) -> None:
    place = {"location": name, "offset": field.content, "length": field.end - field.content}
    if not name.isprintable():  # Protobuf takes only valid Unicode.
        raise _Unusual
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _require_one_source(message: Message) -> None:
    if isinstance(message, TensorProto) and message.external_data:
        is_plain = len(message.external_data) == 3 and not message.HasField("raw_data")
        if not is_plain or message.data_location or message.data_type == TensorProto.STRING:
            raise _Unusual
        message.data_location = TensorProto.EXTERNAL


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        if kind in (_VARINT, _DELIMITED):
            size = _varint(file) * (kind == _DELIMITED)
        elif (size := _FIXED_SIZES.get(kind, -1)) < 0:
            raise DecodeError
        field = _Field(number, start, file.tell(), file.tell() + size)
        if field.end > end or not number:
            raise DecodeError
        yield field
        start = field.end


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError
