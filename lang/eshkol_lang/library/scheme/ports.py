"""Input and output. Whatever touches a file needs the permission "files"."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, Library, Primitive
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.syntax.writer import display, write

library = Library()


@dataclass(frozen=True, eq=False)
class Port:
    stream: TextIO

    def __str__(self) -> str:
        return "#<port>"


class _EndOfFile:
    def __str__(self) -> str:
        return "#<eof>"


EOF = _EndOfFile()


def _on_files(name: str, kind: Callable[..., Any] = Primitive) -> Callable[[Any], Any]:
    return lambda function: library.setdefault(name, Restricted("files", kind(name, function)))


def _attempt(name: str, action: Callable[[], Any]) -> Any:
    places.before_effect(name)
    try:
        return action()
    except (OSError, ValueError) as error:
        raise EshkolError("file", f"{name} failed: {error}") from None


def _put(name: str, text: Callable[[], str], port: Port | None) -> None:
    _attempt(name, lambda: (port.stream if port else sys.stdout).write(text()))


@library.define("display")
def _display(value: Any, port: Port | None = None) -> None:
    _put("display", lambda: display(value), port)


@library.define("write")
def _write(value: Any, port: Port | None = None) -> None:
    _put("write", lambda: write(value), port)


@library.define("newline")
def _newline(port: Port | None = None) -> None:
    _put("newline", lambda: "\n", port)


@library.define("read-line")
def _read_line(port: Port) -> Any:
    line = _attempt("read-line", port.stream.readline)
    return line.removesuffix("\n") if line else EOF


@library.define("eof-object?")
def _is_eof(value: Any) -> bool:
    return value is EOF


@library.define("close-port", "close-input-port", "close-output-port")
def _close(port: Port) -> None:
    _attempt("close-port", port.stream.close)


def _open(path: str, mode: str) -> Port:
    encoding = "utf-8-sig" if mode == "r" else "utf-8"
    return Port(_attempt("opening a file", lambda: Path(path).open(mode, encoding=encoding)))


@_on_files("open-input-file")
def _open_input_file(path: str) -> Port:
    return _open(path, "r")


@_on_files("open-output-file")
def _open_output_file(path: str) -> Port:
    return _open(path, "w")


def _call_with_port(k: Frame, port: Port, procedure: Procedure) -> Step:
    def close(result: Any, frame: Frame) -> Step:
        _close(port)
        return machine.give(result, frame[PARENT])

    return procedure.enter([port], machine.push(k, close))


@_on_files("call-with-input-file", Control)
def _call_with_input_file(k: Frame, path: str, procedure: Procedure) -> Step:
    return _call_with_port(k, _open(path, "r"), procedure)


@_on_files("call-with-output-file", Control)
def _call_with_output_file(k: Frame, path: str, procedure: Procedure) -> Step:
    return _call_with_port(k, _open(path, "w"), procedure)


@_on_files("file-exists?")
def _file_exists(path: str) -> bool:
    return _attempt("file-exists?", Path(path).exists)


@_on_files("delete-file")
def _delete_file(path: str) -> None:
    _attempt("delete-file", Path(path).unlink)
