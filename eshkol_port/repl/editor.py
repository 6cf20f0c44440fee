"""The prompt on a terminal: history, completion, and forms of several lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import HighlightMatchingBracketProcessor

from eshkol_lang.evaluator.scope import Module
from eshkol_port.cli.terminal import tell
from eshkol_port.repl.session import Session, is_complete

_PROMPT = "esk> "
_LAST_NAME = re.compile(r"""[^\s()\[\]{}"';`,]*\Z""")
_NOT_CODE = re.compile(r'"(?:[^"\\]|\\.)*"|;.*|#\\.')


class Names(Completer):
    def __init__(self, module: Module) -> None:
        self._module = module

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        start = _LAST_NAME.findall(document.text_before_cursor)[0]
        for name in sorted(set(self._module.visible())) if start else ():
            if name.startswith(start):
                yield Completion(name, -len(start))


def _keys() -> KeyBindings:
    """Enter runs whole forms, and otherwise starts a line. Alt-Enter always starts one."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        buffer.insert_text("\n" + _indentation(buffer.document.text_before_cursor))

    @keys.add("enter")
    def enter(event: KeyPressEvent) -> None:
        if is_complete(event.current_buffer.text):
            event.current_buffer.validate_and_handle()
        else:
            new_line(event)

    return keys


def _indentation(text: str) -> str:
    code = _NOT_CODE.sub("", text)
    is_in_string = '"' in code
    return "" if is_in_string else "  " * (sum(map(code.count, "([")) - sum(map(code.count, ")]")))


def _history() -> History:
    """Without a place to write, the history lasts for one session."""
    try:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        (home / "eshkol-port").mkdir(parents=True, exist_ok=True)
        (file := home / "eshkol-port" / "history").touch(mode=0o600)
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return FileHistory(file)


def converse(session: Session, **terminal: Any) -> None:
    prompt: PromptSession[str] = PromptSession(
        _PROMPT,
        multiline=True,
        prompt_continuation=" " * len(_PROMPT),
        history=_history(),
        completer=Names(session.module),
        complete_while_typing=False,
        key_bindings=_keys(),
        input_processors=[HighlightMatchingBracketProcessor()],
        **terminal,
    )
    while True:
        try:
            session.enter(prompt.prompt())
        except KeyboardInterrupt:
            tell("interrupted")
        except EOFError:
            return
