"""One thing that a plugin provides, and the guards around a stranger's code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from eshkol_lang.errors import EshkolError
from eshkol_port._lazy import resolve

CORE = "core"
DISABLE_VARIABLE = "ESHKOL_PORT_DISABLE"

FAULTS = Exception, SystemExit
"""What a plugin's code may raise without taking the rest down."""


def described(fault: BaseException) -> str:
    if isinstance(fault, EshkolError):
        return fault.message
    return f"{type(fault).__name__}: {fault}"


def clash(subject: str, plugins: Iterable[str], remedy: str = "") -> EshkolError:
    """Return the error for a `subject` that several `plugins` claim."""
    *others, last = names = list(dict.fromkeys(plugins))
    if not others:
        return EshkolError("plugin", f"the plugin {last} provides {subject} twice")
    both = "all" if others[1:] else "both"
    choices = " or ".join(name for name in names if name != CORE)
    return EshkolError(
        "plugin",
        f"the plugins {', '.join(others)} and {last} {both} provide {subject}",
        hint=f"{remedy and f'{remedy}, or '}name {choices} in {DISABLE_VARIABLE}",
    )


class Probe:
    """A plugin's `recognises` or `accepts`. It sees everyone's input, so a fault counts as no."""

    def __init__(self, test: Callable[[Any], bool], subject: str) -> None:
        self._test, self._subject, self._has_failed = test, subject, False

    def __call__(self, thing: Any) -> bool:
        try:
            return self.strictly(thing)
        except EshkolError as error:
            if not self._has_failed:
                print(f"note: {error.message}", file=sys.stderr)
            self._has_failed = True
            return False

    def strictly(self, thing: Any) -> bool:
        try:
            return bool(self._test(thing))
        except FAULTS as fault:
            raise EshkolError("plugin", f"{self._subject} fails: {described(fault)}") from fault


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    target: str
    plugin: str
    suffixes: tuple[str, ...] = ()
    prelude: tuple[str, ...] = ()
    recognises: Probe | None = None
    accepts: Probe | None = None

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}, of the plugin {self.plugin},"

    def load(self) -> Any:
        try:
            return resolve(self.target)
        except FAULTS as fault:
            hint = fault.hint if isinstance(fault, EshkolError) else None
            raise EshkolError(
                "plugin",
                f"{self} cannot load: {described(fault)}",
                hint=hint or "install what it needs, or install the plugin again",
            ) from fault
