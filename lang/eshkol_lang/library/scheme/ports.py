"""Reading and writing. Without a port, a procedure uses the current one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from eshkol_lang.data import Bytevector, Char, Pair
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.scheme import bytevectors, checks
from eshkol_lang.library.scheme.checks import documented
from eshkol_lang.library.scheme.parameters import parameterize
from eshkol_lang.library.scheme.port_kinds import (
    BYTES,
    CURRENT_ERROR,
    CURRENT_INPUT,
    CURRENT_OUTPUT,
    InputPort,
    OutputPort,
    Port,
)
from eshkol_lang.library.scheme.text import stretch
from eshkol_lang.syntax.forms import to_datum
from eshkol_lang.syntax.reader import IncompleteInput, read_from
from eshkol_lang.syntax.writer import display, write

Kind = TypeVar("Kind", bound=Port)

library = Library({each.name: each for each in (CURRENT_INPUT, CURRENT_OUTPUT, CURRENT_ERROR)})


class _EndOfFile:
    def __str__(self) -> str:
        return "#<eof>"


EOF = _EndOfFile()


def _usable(name: str, port: Any, kind: type[Kind], binary: bool) -> Kind:
    if not (isinstance(port, kind) and port.binary == binary):
        sort, direction = "binary" if binary else "text", "input" if kind is InputPort else "output"
        raise checks.wrong_type(name, f"a {sort} {direction} port", port)
    if not port.is_open:
        raise EshkolError("file", f"{name} got a port that is closed")
    return port


def _input(name: str, port: Port | None, *, binary: bool = False) -> InputPort:
    source = _usable(name, port or CURRENT_INPUT.value, InputPort, binary)
    source.before_reading(name)
    return source


def put(name: str, text: Callable[[], str], port: Port | None, *, binary: bool = False) -> None:
    _usable(name, port or CURRENT_OUTPUT.value, OutputPort, binary).put(name, text)


def _predicate(name: str, noun: str, test: Callable[[Port], bool]) -> None:
    doc = f"Whether `value` is {noun}."
    library.define(name)(documented(lambda value: isinstance(value, Port) and test(value), doc))


_predicate("port?", "a port", lambda port: True)
_predicate("input-port?", "a port to read", lambda port: isinstance(port, InputPort))
_predicate("output-port?", "a port to write", lambda port: isinstance(port, OutputPort))
_predicate("textual-port?", "a port of characters", lambda port: not port.binary)
_predicate("binary-port?", "a port of bytes", lambda port: port.binary)


@library.define("input-port-open?")
def _can_read(port: Port) -> bool:
    """Whether `port` can still be read."""
    return isinstance(port, InputPort) and port.is_open


@library.define("output-port-open?")
def _can_write(port: Port) -> bool:
    """Whether `port` can still be written."""
    return isinstance(port, OutputPort) and port.is_open


@library.define("close-port", "close-input-port", "close-output-port")
def _close(port: Port) -> None:
    """Finish with `port`."""
    port.close()


def closing(k: Frame, port: Port) -> Frame:
    """Return a continuation that closes `port` and then goes on to `k`."""

    def close(result: Any, frame: Frame) -> Step:
        port.close()
        return machine.give(result, frame[PARENT])

    return machine.push(k, close)


@library.control("call-with-port")
def call_with_port(k: Frame, port: Port, procedure: Procedure) -> Step:
    """The result of `procedure` on `port`, which is closed when that returns."""
    return procedure.enter([port], closing(k, port))


@library.define("open-input-string")
def _open_input_string(text: str) -> Port:
    """A port that reads the characters of `text`."""
    return InputPort(text)


@library.define("open-input-bytevector")
def _open_input_bytevector(source: Bytevector) -> Port:
    """A port that reads the bytes of `source`."""
    return InputPort(source.items.decode(BYTES), binary=True)


@library.define("open-output-string")
def _open_output_string() -> Port:
    """A port that gathers characters for `get-output-string`."""
    return OutputPort()


@library.define("open-output-bytevector")
def _open_output_bytevector() -> Port:
    """A port that gathers bytes for `get-output-bytevector`."""
    return OutputPort(binary=True)


def _gathered(sort: str, port: Port) -> str:
    if type(port) is not OutputPort or port.binary != (sort == "bytevector"):
        raise checks.wrong_type(f"get-output-{sort}", f"a port from open-output-{sort}", port)
    return "".join(port.pieces)


@library.define("get-output-string")
def _get_output_string(port: Port) -> str:
    """The characters written to `port` so far."""
    return _gathered("string", port)


@library.define("get-output-bytevector")
def _get_output_bytevector(port: Port) -> Bytevector:
    """The bytes written to `port` so far."""
    return Bytevector(_gathered("bytevector", port).encode(BYTES))


def _gathering(k: Frame, port: Port) -> Frame:
    return machine.push(k, lambda _, frame: machine.give(_get_output_string(port), frame[PARENT]))


@library.control("call-with-output-string")
def _call_with_output_string(k: Frame, procedure: Procedure) -> Step:
    """The characters that `procedure` writes to the port that it is given."""
    return procedure.enter([port := OutputPort()], _gathering(k, port))


@library.control("with-output-to-string")
def _with_output_to_string(k: Frame, thunk: Procedure) -> Step:
    """The characters that `thunk` writes to the current output port."""
    return parameterize(_gathering(k, port := OutputPort()), thunk, Pair(CURRENT_OUTPUT, port))


@library.define("eof-object")
def _eof() -> Any:
    """What reading gives when nothing is left."""
    return EOF


@library.define("eof-object?")
def _is_eof(value: Any) -> bool:
    """Whether `value` says that nothing was left to read."""
    return value is EOF


@library.define("read")
def _read(port: Port | None = None) -> Any:
    """The next datum, or the end-of-file object."""
    source = _input("read", port)
    while True:
        try:
            form = next(
                read_from(Source("<port>", source.text), source.position, as_data=True), None
            )
        except EshkolError as error:
            if isinstance(error, IncompleteInput) and source.refill():
                continue
            place = f"line {error.span.line}, column {error.span.column}" if error.span else "once"
            raise EshkolError("read", f"read stopped at {place}: {error.message}") from None
        if form and form.span:
            source.position = form.span.end
            return to_datum(form)
        if not source.refill():
            source.position = len(source.text)
            return EOF


@library.define("read-char")
def _read_char(port: Port | None = None) -> Any:
    """The next character, or the end-of-file object."""
    return Char(text) if (text := _input("read-char", port).take(1)) else EOF


@library.define("peek-char")
def _peek_char(port: Port | None = None) -> Any:
    """What `read-char` will give next."""
    return Char(text) if (text := _input("peek-char", port).peek(1)) else EOF


@library.define("read-line")
def _read_line(port: Port | None = None) -> Any:
    """The next line without its ending, or the end-of-file object."""
    source = _input("read-line", port)
    if not source.peek(1):
        return EOF
    end = source.text.find("\n", source.position) + 1 or len(source.text)
    return source.take(end - source.position).removesuffix("\n").removesuffix("\r")


@library.define("read-string")
def _read_string(count: int, port: Port | None = None) -> Any:
    """The next `count` characters, or as many as are left, or the end-of-file object."""
    text = _input("read-string", port).take(checks.size("read-string", count))
    return text if text or not count else EOF


@library.define("char-ready?", "u8-ready?")
def _is_ready(port: Port | None = None) -> bool:
    """Whether reading `port` is sure not to wait."""
    source = _input("char-ready?", port, binary=bool(port and port.binary))
    return type(source) is InputPort or source.position < len(source.text)


@library.define("read-u8")
def _read_byte(port: Port | None = None) -> Any:
    """The next byte, or the end-of-file object."""
    return ord(text) if (text := _input("read-u8", port, binary=True).take(1)) else EOF


@library.define("peek-u8")
def _peek_byte(port: Port | None = None) -> Any:
    """What `read-u8` will give next."""
    return ord(text) if (text := _input("peek-u8", port, binary=True).peek(1)) else EOF


@library.define("read-bytevector")
def _read_bytes(count: int, port: Port | None = None) -> Any:
    """The next `count` bytes, or as many as are left, or the end-of-file object."""
    text = _input("read-bytevector", port, binary=True).take(checks.size("read-bytevector", count))
    return Bytevector(text.encode(BYTES)) if text or not count else EOF


@library.define("read-bytevector!")
def _read_into(
    target: Bytevector, port: Port | None = None, start: int = 0, end: int | None = None
) -> Any:
    """The number of bytes read into `target` from `start` on, or the end-of-file object."""
    name = "read-bytevector!"
    room = len(bytevectors.contents(name, target, start, end))
    text = _input(name, port, binary=True).take(room)
    bytevectors.store(name, target, start, text.encode(BYTES))
    return len(text) if text or not room else EOF


@library.define("display", "print")
def _display(value: Any, port: Port | None = None) -> None:
    """Print `value` for people: strings and characters stand bare."""
    put("display", lambda: display(value), port)


@library.define("println", "write-line")
def _display_line(value: Any, port: Port | None = None) -> None:
    """Print `value` as `display` does, and end the line."""
    put("println", lambda: display(value) + "\n", port)


@library.define("write", "write-simple")
def _write(value: Any, port: Port | None = None) -> None:
    """Print `value` so that `read` gives it back."""
    put("write", lambda: write(value), port)


@library.define("write-shared")
def _write_shared(value: Any, port: Port | None = None) -> None:
    """Print `value` as `write` does, with a label on each pair or vector that occurs twice."""
    put("write-shared", lambda: write(value, shared=True), port)


@library.define("newline")
def _newline(port: Port | None = None) -> None:
    """End the line."""
    put("newline", lambda: "\n", port)


@library.define("write-char")
def _write_char(character: Char, port: Port | None = None) -> None:
    """Print one character."""
    put("write-char", lambda: character.name, port)


@library.define("write-string")
def _write_string(
    text: str, port: Port | None = None, start: int = 0, end: int | None = None
) -> None:
    """Print the characters of `text` from `start` to just before `end`."""
    put("write-string", lambda: stretch("write-string", text, start, end), port)


@library.define("write-u8")
def _write_byte(byte: int, port: Port | None = None) -> None:
    """Write one byte."""
    put("write-u8", lambda: chr(bytevectors.byte("write-u8", byte)), port, binary=True)


@library.define("write-bytevector")
def _write_bytes(
    source: Bytevector, port: Port | None = None, start: int = 0, end: int | None = None
) -> None:
    """Write the bytes of `source` from `start` to just before `end`."""
    written = bytevectors.contents("write-bytevector", source, start, end)
    put("write-bytevector", lambda: written.decode(BYTES), port, binary=True)


@library.define("flush-output-port", "flush-output")
def _flush(port: Port | None = None) -> None:
    """Pass on the output that is held back."""
    target = port or CURRENT_OUTPUT.value
    _usable("flush-output-port", target, OutputPort, target.binary).flush()
