"""Evaluating what is entered, in one module that lasts."""

from __future__ import annotations

import itertools
import sys
from contextlib import redirect_stdout
from typing import Any, TextIO

from eshkol_lang.data import Tensor, Values
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.evaluator.expander import invoke, malformed, parts
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Scope, Special
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.syntax.forms import Atom, Group, Name, starts_with
from eshkol_lang.syntax.reader import IncompleteInput, read
from eshkol_lang.syntax.writer import display, mention, write
from eshkol_port import registry
from eshkol_port.cli.terminal import show, tell
from eshkol_port.manual.catalogue import Catalogue

_MAX_ELEMENTS_SHOWN = 1000
_INTRODUCTION = "(help name) says what a name means, Tab completes one, and Ctrl-D leaves."


def is_complete(text: str) -> bool:
    """Return whether `text` is whole forms, or is wrong in a way that more text cannot mend."""
    try:
        read(Source("", text))
    except EshkolError as error:
        return not isinstance(error, IncompleteInput)
    return True


class Session:
    def __init__(self) -> None:
        self._interpreter = Interpreter(
            registry.installed(), allow=PERMISSIONS, find_source=find_on_disk
        )
        self.module = self._interpreter.load(Source("<repl>", "(require eshkol/xla)"))
        self.module.imported["help"] = Special(self._help)
        self._catalogue = Catalogue(self.module)
        self._numbers = itertools.count(1)

    def enter(self, text: str) -> bool:
        """Print the value of each form in `text`, or the first error. Return whether none came."""
        try:
            for form in read(Source(f"<repl {next(self._numbers)}>", text)):
                with _Line(sys.stdout) as line, redirect_stdout(line):
                    value = self._interpreter.run_form(form, self.module)
                for each in value.items if isinstance(value, Values) else [value]:
                    if each is not None:
                        show(_shown(each))
        except EshkolError as error:
            tell(str(error))
            return False
        return True

    def _help(self, form: Group, scope: Scope) -> Node:
        """`(help name)` says what a name means, and which module has it."""
        name = None
        for asked in parts(form, "(help name)", 0, 1):
            asked = asked.items[-1] if starts_with(asked, "quote") else asked
            if not isinstance(asked, Name | Atom):
                raise malformed(form, "(help name)")
            name = asked.text if isinstance(asked, Name) else display(asked.value)

        def explain() -> None:
            show(self._catalogue.help(name) if name else _INTRODUCTION)

        return invoke(Primitive("help", explain), [], form.span)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor) and value.array.size > _MAX_ELEMENTS_SHOWN:
        return f"#<{mention(value)}>"
    return write(value)


class _Line:
    """Output that ends its last line when it is done, so that no prompt is drawn over it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_open = stream, False

    def write(self, text: str) -> int:
        self._is_open = not text.endswith("\n") if text else self._is_open
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> None:
        self.write("\n" if self._is_open else "")
