"""Files of text with named fields: CSV and JSON Lines."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError, counted, did_you_mean, listing
from eshkol_lang.limits import check_unpacked
from eshkol_lang.syntax.reader import decode
from eshkol_port.data.table import refusal
from eshkol_port.files.identify import head_of, impostor

UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
}

_CHUNK = 2**24
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50
_NUMBER = re.compile(r"[-+\d.,e]*\d|")
_UNNAMED = re.compile(r"(unnamed:_\d+)?")  # How pandas writes its index.


def key_of(name: str) -> str:
    """Return what names that differ only in case and spacing have in common."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclass(frozen=True)
class Records:
    """`fields` holds a value for each record under each `key_of` a name: text, or one of JSON."""

    fields: dict[str, list[Any]]
    source: str
    lines: Sequence[int]
    delimiter: str = ""

    def __post_init__(self) -> None:
        if not self.lines:
            raise refusal(f"{self.source} holds no examples")

    def place(self, row: int) -> str:
        return f"line {self.lines[row]} of {self.source}"

    def column(self, name: str) -> list[Any]:
        if key_of(name) not in self.fields:
            hint = did_you_mean(key_of(name), self.fields) or f"its columns: {listing(self.fields)}"
            raise refusal(f"{self.source} has no column {name}", hint)
        values = self.fields[key_of(name)]
        for row, value in enumerate(values):
            if value is None or (isinstance(value, str) and not value.strip()):
                hint = "fill it in, or remove that example"
                raise refusal(f"{self.place(row)} has no value for {name}", hint)
        return values


def read_text(path: Path) -> str:
    head, unpack = head_of(path), UNPACKERS.get(path.suffix.lower())
    if not unpack and (known := impostor(path, head)):
        raise refusal(known.message, f"save it as {path.suffix}, in UTF-8")
    try:
        content = _unpacked(path, unpack) if unpack else path.read_bytes()
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise refusal(f"cannot unpack {path}: {error}") from None
    return decode(str(path), content).text


def _unpacked(path: Path, unpack: Callable[[Path], Any]) -> bytes:
    content, stored = io.BytesIO(), path.stat().st_size
    with unpack(path) as file:
        while content.write(file.read(_CHUNK)):
            check_unpacked(path, stored, content.tell())
    return content.getvalue()


def read_json_lines(path: Path) -> Records:
    text, rows = read_text(path), {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            rows[number] = _object(line, f"line {number} of {path}")
    names = dict.fromkeys(name for row in rows.values() for name in row)
    fields = {name: [row.get(name) for row in rows.values()] for name in names}
    return Records(fields, str(path), list(rows))


def _object(line: str, place: str) -> dict[str, Any]:
    hint = "JSON Lines has one whole object on each line, and no brackets or commas between them"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise refusal(f"{place} is not JSON: {getattr(error, 'msg', error)}", hint) from None
    if not isinstance(value, dict):
        raise refusal(f"{place} is not an object", hint)
    _require_distinct([*map(key_of, value)], place)
    return {key_of(name): item for name, item in value.items()}


def read_csv(path: Path, expected: Collection[str], *, is_sure: bool = True) -> Records:
    """The header is the widest row with an `expected` name. Unless one `is_sure`, any will do."""
    text = read_text(path)
    limit = csv.field_size_limit(len(text) + 1)
    try:
        delimiter, start = _header(text, path, set(map(key_of, expected)), is_sure)
        (_, header), *rows = _table(text, path, delimiter, start)
    finally:
        csv.field_size_limit(limit)
    names = _names(header)
    if all(_NUMBER.fullmatch(name) for name in names):
        raise refusal(f"{path} has no header", "add a line that names the columns")
    while not names[-1]:
        names.pop()
    _require_distinct([name for name in names if name], f"the header of {path}")
    for line, cells in rows:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise refusal(
                f"line {line} of {path} has {counted(len(cells), 'field')},"
                f" but the header has {len(names)}",
                f"put quotes around a text or a number that holds {delimiter!r}",
            )
    fields = {
        name: [cells[position] for _, cells in rows]
        for position, name in enumerate(names)
        if not _UNNAMED.fullmatch(name)
    }
    return Records(fields, str(path), [line for line, _ in rows], delimiter)


def _names(cells: list[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    return [key_of(cell if n else cell.removeprefix("# ")) for n, cell in enumerate(cells)]


def _table(text: str, path: Path, delimiter: str, start: int) -> list[tuple[int, list[str]]]:
    """Between tabs, a script leaves quotes as they are. They then fail to pair, or join rows."""
    if delimiter != "\t":
        return list(_rows(text, path, delimiter, start))
    with suppress(EshkolError):
        rows = list(_rows(text, path, delimiter, start))
        if not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    return list(_rows(text, path, delimiter, start, quoting=csv.QUOTE_NONE))


def _rows(
    text: str, path: Path, delimiter: str, start: int, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank from the line `start` on, with its first line."""
    lines, line = islice(io.StringIO(text), start - 1, None), start
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, **dialect)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        hint = 'close each quote, and double a " inside a field'
        raise refusal(f"line {line} of {path} is not CSV: {error}", hint) from None


def _header(text: str, path: Path, expected: set[str], is_sure: bool) -> tuple[str, int]:
    """Return the delimiter and the line of the header."""
    candidates: list[tuple[list[str], str, int]] = [([], "", 0)]
    for number, line in enumerate(islice(io.StringIO(text), _ROWS_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                names = [name for name in _names(cells) if name]
                candidates.append((names, delimiter, number))
    headers = [each for each in candidates if expected.intersection(each[0])]
    names, delimiter, number = max(headers or candidates, key=lambda each: len(each[0]))
    if not names:
        raise refusal(f"{path} holds no examples")
    if is_sure and not headers:
        raise refusal(
            f"{path} has no header with any of the names {listing(sorted(expected))};"
            f" line {number} has {listing(names)}",
            "name the columns with --target-column and --text-column, or add a header",
        )
    return delimiter, number


def _require_distinct(names: list[str], place: str) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise refusal(f"{place} has the name {twice} twice", "rename one")
