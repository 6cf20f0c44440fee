"""Every built-in name, by the module that gives it."""

from __future__ import annotations

import sys
from functools import cached_property

from eshkol_lang.errors import EshkolError, Source, did_you_mean
from eshkol_lang.evaluator.scope import Binding, Module
from eshkol_lang.library import standard
from eshkol_port.manual.entries import Entry, entry_for

EVERY_FILE = "base"


class Catalogue:
    def __init__(self, module: Module) -> None:
        self.module = module

    @cached_property
    def modules(self) -> dict[str, dict[str, Binding]]:
        """A module lists only what it adds to the names that every file has."""
        interpreter = self.module.interpreter
        blank = interpreter.new_module(Source("<built in>", "", library=True))
        base = {name: binding for name in blank.visible() if (binding := blank.find(name))}
        found = {EVERY_FILE: base}
        for name in sorted(interpreter.builtin_names()):
            try:
                exports = interpreter.exports_of(name, blank.source).items()
            except EshkolError as error:  # One plugin's fault leaves help for the rest.
                print(f"note: {error.message}", file=sys.stderr)
                continue
            added = {n: each for n, each in exports if _meaning(each) is not _meaning(base.get(n))}
            found |= {name: added} if added else {}
        return found

    @cached_property
    def _sources(self) -> list[Source]:
        return [each.source() for each in (standard.BASE, *standard.MODULES.values())]

    def entry(self, name: str, binding: Binding) -> Entry:
        return entry_for(name, binding, self.module, self._sources)

    def help(self, name: str) -> str:
        """Return what `name` means in the catalogue's own module, or where to get it."""
        if binding := self.module.find(name):
            return str(self.entry(name, binding))
        for home, bindings in self.modules.items():
            if name in bindings:
                return f"{self.entry(name, bindings[name])}\n  To use it: (require {home})"
        hint = did_you_mean(name, self.module.visible())
        return f"{name} is not defined" + (f"; {hint}" if hint else ".")


def _meaning(binding: Binding | None) -> object:
    return getattr(binding, "value", None) or binding
