"""`repl`: Eshkol at a prompt."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

import typer

from eshkol_port.cli.terminal import REFUSED, tell


def repl() -> None:
    """Evaluate Eshkol as you type it, with eshkol/xla loaded. Forms may also be piped in.

    Example: eshkol-port repl
    """
    import jax

    from eshkol_lang.library import random
    from eshkol_lang.library.scheme.port_kinds import standard_input
    from eshkol_port.repl.session import Session

    with jax.enable_x64(True), random.generating(), standard_input():
        session = Session()
        if sys.stdin.isatty():
            from eshkol_port.repl.editor import converse

            tell("Eshkol. Try (help), or (help name).")
            converse(session)
        elif not all([*map(session.enter, _entries(sys.stdin))]):
            raise typer.Exit(REFUSED)


def _entries(lines: Iterable[str]) -> Iterator[str]:
    from eshkol_port.repl.session import is_complete

    text = ""
    for line in lines:
        text += line.removeprefix("\ufeff").replace("\r\n", "\n")
        if is_complete(text) and not line.lstrip().startswith(";"):  # A comment joins its form.
            yield text
            text = ""
    yield text
