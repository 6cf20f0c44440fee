"""Bytevectors, and text as UTF-8."""

from __future__ import annotations

from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Bytevector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.scheme import checks

library = Library()


def byte(name: str, value: int) -> int:
    if not 0 <= value <= 255:
        raise checks.out_of_range(name, "a byte from 0 to 255", value)
    return value


def contents(name: str, source: Bytevector, start: int, end: int | None) -> bytearray:
    return source.items[checks.part(name, len(source.items), start, end)]


def store(name: str, target: Bytevector, at: int, values: bytes | bytearray) -> None:
    stretch = checks.part(name, len(target.items), at, at + len(values))
    places.before_write(target, name)
    target.items[stretch] = values


@library.define("bytevector?")
def _is_bytevector(value: Any) -> bool:
    """Whether `value` is a bytevector."""
    return isinstance(value, Bytevector)


@library.define("bytevector")
def _bytevector(*values: int) -> Bytevector:
    """A new bytevector of integers from 0 to 255."""
    return Bytevector(byte("bytevector", value) for value in values)


@library.define("make-bytevector")
def _make_bytevector(count: int, fill: int = 0) -> Bytevector:
    """A new bytevector of `count` times `fill`."""
    return Bytevector(
        bytes([byte("make-bytevector", fill)]) * checks.size("make-bytevector", count)
    )


@library.define("bytevector-length")
def _length(source: Bytevector) -> int:
    """The number of bytes."""
    return len(source.items)


@library.define("bytevector-u8-ref")
def _ref(source: Bytevector, index: int) -> int:
    """The byte at `index`, counting from 0."""
    return source.items[checks.position("bytevector-u8-ref", index, len(source.items))]


@library.define("bytevector-u8-set!")
def _set(target: Bytevector, index: int, value: int) -> None:
    """Put the byte `value` at `index`, counting from 0."""
    name = "bytevector-u8-set!"
    store(name, target, checks.position(name, index, len(target.items)), bytes([byte(name, value)]))


@library.define("bytevector-copy")
def _copy(source: Bytevector, start: int = 0, end: int | None = None) -> Bytevector:
    """A new bytevector of the bytes from `start` to just before `end`."""
    return Bytevector(contents("bytevector-copy", source, start, end))


@library.define("bytevector-copy!")
def _copy_into(
    target: Bytevector, at: int, source: Bytevector, start: int = 0, end: int | None = None
) -> None:
    """Put the bytes of `source` from `start` to just before `end` in `target`, from `at` on."""
    store("bytevector-copy!", target, at, contents("bytevector-copy!", source, start, end))


@library.define("bytevector-append")
def _append(*sources: Bytevector) -> Bytevector:
    """A new bytevector of the bytes of all the bytevectors."""
    checks.size("bytevector-append", sum(len(source.items) for source in sources))
    return Bytevector(b"".join(source.items for source in sources))


@library.define("utf8->string")
def _decode(source: Bytevector, start: int = 0, end: int | None = None) -> str:
    """The text that the bytes from `start` to just before `end` encode."""
    try:
        return contents("utf8->string", source, start, end).decode()
    except UnicodeDecodeError as error:
        message = f"utf8->string got bytes that are not UTF-8, at index {start + error.start}"
        raise EshkolError("encoding", message) from None


@library.define("string->utf8")
def _encode(text: str, start: int = 0, end: int | None = None) -> Bytevector:
    """The UTF-8 bytes of the characters from `start` to just before `end`."""
    stretch = checks.part("string->utf8", len(text), start, end)
    return Bytevector(text[stretch].encode(errors="replace"))
