"""The effects that a call performs, as seen from the stack of handlers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from eshkol_lang.checking.findings import Findings
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Handler, Operation
from eshkol_lang.errors import EshkolError
from eshkol_lang.library.random import DRAW
from eshkol_lang.signatures.types import Row


@dataclass(eq=False)
class Watcher(Handler):
    """It handles nothing, and notes what passes it. With a `row`, only the `allowed` may."""

    row: Row | None = None
    allowed: Collection[str] = ()
    is_enforced: bool = True
    performed: set[str] = field(default_factory=set)


def note_operation(findings: Findings, operation: Operation) -> None:
    if operation.is_in_rows:
        note(findings, operation.effect, operation)


def note(findings: Findings, effect: str, operation: Operation | None = None) -> None:
    """Tell of `effect` to the watchers up to its handler."""
    for entry in stack.everything() if operation is DRAW else stack.visible():
        handler = entry.handler
        if operation in handler.clauses or (not operation and effect in handler.effects()):
            return
        if isinstance(handler, Watcher):
            handler.performed.add(effect)
            if handler.row and effect not in handler.allowed:
                what = effect if effect[:1].isupper() else f"the effects {effect} of its argument"
                message = f"{handler.name} performs {what}, but its row is {handler.row}"
                hint = f"add {effect} to the row, or handle it"
                findings.add(
                    "error" if handler.is_enforced else "warning",
                    EshkolError("undeclared-effect", message, hint=hint),
                )
