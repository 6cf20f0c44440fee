"""Files. Every procedure here needs the permission "files"."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from eshkol_lang.data import Pair
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, Library
from eshkol_lang.library.scheme.checks import restricted
from eshkol_lang.library.scheme.parameters import parameterize
from eshkol_lang.library.scheme.port_kinds import (
    BYTES,
    CURRENT_INPUT,
    CURRENT_OUTPUT,
    FilePort,
    InputPort,
    Port,
    attempt,
)
from eshkol_lang.library.scheme.ports import call_with_port, closing

library = Library()


@restricted(library, "read-file")
def _read_file(path: str) -> str:
    """All the text in a file."""
    return attempt(f"reading {path}", lambda: Path(path).read_text("utf-8-sig"))


@restricted(library, "open-input-file")
def _open_input(path: str) -> Port:
    """A port that reads the text that a file has now."""
    return InputPort(_read_file(path))


@restricted(library, "open-binary-input-file")
def _open_binary_input(path: str) -> Port:
    """A port that reads the bytes that a file has now."""
    return InputPort(attempt(f"reading {path}", Path(path).read_bytes).decode(BYTES), binary=True)


def _for_writing(path: str, *, binary: bool = False, append: bool = False) -> FilePort:
    mode, encoding = "a" if append else "w", BYTES if binary else "utf-8"
    open_ = partial(Path(path).open, mode, encoding=encoding, newline="")
    return FilePort(attempt(f"writing {path}", open_), binary=binary)


@restricted(library, "open-output-file")
def _open_output(path: str) -> Port:
    """A port that writes text to a file, in place of what it held."""
    return _for_writing(path)


@restricted(library, "open-binary-output-file")
def _open_binary_output(path: str) -> Port:
    """A port that writes bytes to a file, in place of what it held."""
    return _for_writing(path, binary=True)


def _write_all(name: str, port: FilePort, text: str) -> bool:
    try:
        port.put(name, lambda: text)
    finally:
        port.close()
    return True


@restricted(library, "write-file")
def _write_file(path: str, text: str) -> bool:
    """`#t`, once `text` is all that the file holds."""
    return _write_all("write-file", _for_writing(path), text)


@restricted(library, "append-file")
def _append_file(path: str, text: str) -> bool:
    """`#t`, once `text` is added to the end of the file."""
    return _write_all("append-file", _for_writing(path, append=True), text)


@restricted(library, "call-with-input-file", kind=Control)
def _call_with_input(k: Frame, path: str, procedure: Procedure) -> Step:
    """The result of `procedure` on a port that reads the file."""
    return call_with_port(k, _open_input(path), procedure)


@restricted(library, "call-with-output-file", kind=Control)
def _call_with_output(k: Frame, path: str, procedure: Procedure) -> Step:
    """The result of `procedure` on a port that writes the file."""
    return call_with_port(k, _open_output(path), procedure)


@restricted(library, "with-input-from-file", kind=Control)
def _with_input(k: Frame, path: str, thunk: Procedure) -> Step:
    """The result of `thunk`, during which the current input port reads the file."""
    return parameterize(closing(k, port := _open_input(path)), thunk, Pair(CURRENT_INPUT, port))


@restricted(library, "with-output-to-file", kind=Control)
def _with_output(k: Frame, path: str, thunk: Procedure) -> Step:
    """The result of `thunk`, during which the current output port writes the file."""
    return parameterize(closing(k, port := _open_output(path)), thunk, Pair(CURRENT_OUTPUT, port))


@restricted(library, "file-exists?")
def _exists(path: str) -> bool:
    """Whether there is a file or a folder at `path`."""
    return attempt(f"looking for {path}", Path(path).exists)


@restricted(library, "file-size")
def _size(path: str) -> int:
    """The number of bytes in a file."""
    return attempt(f"measuring {path}", Path(path).stat).st_size


@restricted(library, "delete-file", "file-delete")
def _delete(path: str) -> None:
    """Remove a file."""
    attempt(f"deleting {path}", Path(path).unlink)
