"""The kinds of port. One in memory is a place, and using one that leads outside is an effect.

A binary port holds each byte as the character with that code, so both sorts share one class.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.parameters import Parameter
from eshkol_lang.places import Clock, Place

Result = TypeVar("Result")

BYTES = "latin-1"
"""The encoding in which each character is one byte."""


def attempt(action: str, perform: Callable[[], Result]) -> Result:
    """Do something outside the program, and report its failure as an error of the program's."""
    places.before_effect(action)
    try:
        return perform()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise EshkolError("file", f"{action} failed: {reason}") from None


class Port(Place):
    def __init__(self, *, binary: bool = False) -> None:
        self.binary = binary
        self.is_open = True
        self.born = Clock.now

    def __str__(self) -> str:
        return "#<port>"

    def close(self) -> None:
        places.before_write(self, "close-port")
        self.is_open = False


class InputPort(Port):
    def __init__(self, text: str, *, binary: bool = False) -> None:
        super().__init__(binary=binary)
        self.text, self.position = text, 0

    def before_reading(self, name: str) -> None:
        places.before_write(self, name)

    def refill(self) -> bool:
        """Add to `text`, if there is more to come."""
        return False

    def peek(self, count: int) -> str:
        while len(self.text) - self.position < count and self.refill():
            pass
        return self.text[self.position : self.position + count]

    def take(self, count: int) -> str:
        taken = self.peek(count)
        self.position += len(taken)
        return taken

    def contents(self) -> Sequence[Any]:
        return self.text, self.position, self.is_open, self.binary

    def restore(self, contents: Sequence[Any]) -> None:
        self.text, self.position, self.is_open, self.binary = contents


class OutputPort(Port):
    def __init__(self, *, binary: bool = False) -> None:
        super().__init__(binary=binary)
        self.pieces: list[str] = []

    def put(self, name: str, text: Callable[[], str]) -> None:
        """Write `text()`, which is not worked out if a trace stops here."""
        places.before_write(self, name)
        self.pieces.append(text())

    def flush(self) -> None:
        """Pass on what is held back."""

    def contents(self) -> Sequence[Any]:
        return "".join(self.pieces), self.is_open, self.binary

    def restore(self, contents: Sequence[Any]) -> None:
        text, self.is_open, self.binary = contents
        self.pieces = [text]


class FilePort(OutputPort):
    """It holds nothing back, so a program that never closes it loses nothing."""

    def __init__(self, file: TextIO, *, binary: bool) -> None:
        super().__init__(binary=binary)
        self.file = file

    def put(self, name: str, text: Callable[[], str]) -> None:
        attempt(name, lambda: print(text(), end="", file=self.file, flush=True))

    def close(self) -> None:
        attempt("close-port", self.file.close)
        self.is_open = False


class _Console(OutputPort):
    """Standard output or error, looked up at each use because Python code may redirect it."""

    def __init__(self, stream: str) -> None:
        super().__init__()
        self.stream = stream

    def put(self, name: str, text: Callable[[], str]) -> None:
        attempt(name, lambda: getattr(sys, self.stream).write(text()))

    def flush(self) -> None:
        attempt("flush-output-port", getattr(sys, self.stream).flush)

    def close(self) -> None:
        """Stay open: every program in the process shares it."""


class _Silence(InputPort):
    """The input of code that may not read the process's."""

    def close(self) -> None:
        """Stay open: every program in the process shares it."""


class _Keyboard(InputPort):
    def before_reading(self, name: str) -> None:
        places.before_effect(name)

    def refill(self) -> bool:
        line = attempt("reading the standard input", sys.stdin.readline)
        self.text, self.position = self.text[self.position :] + line, 0
        return bool(line)


class _CurrentPort(Parameter, threading.local):
    """A parameter that all interpreters share, and that each thread has its own value of."""

    def __init__(self, name: str, port: Port, doc: str) -> None:
        is_input = isinstance(port, InputPort)
        wanted, kind = ("an input port", InputPort) if is_input else ("an output port", OutputPort)
        converter = Primitive(name, lambda value: checks.expect(name, wanted, kind, value))
        super().__init__(port, converter, name)
        self.doc = doc


CURRENT_INPUT = _CurrentPort("current-input-port", _Silence(""), "The port read by default.")
CURRENT_OUTPUT = _CurrentPort(
    "current-output-port", _Console("stdout"), "The port written by default."
)
CURRENT_ERROR = _CurrentPort("current-error-port", _Console("stderr"), "The port for errors.")


@contextmanager
def standard_input() -> Iterator[None]:
    """Let programs read the standard input. Otherwise they find it empty."""
    before, CURRENT_INPUT.value = CURRENT_INPUT.value, _Keyboard("")
    try:
        yield
    finally:
        CURRENT_INPUT.value = before
