"""An interpreter: the modules that one program or model has loaded, and what it may do."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from eshkol_lang import places
from eshkol_lang.errors import EshkolError, Source, Span, did_you_mean, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.modules import exports, run_forms
from eshkol_lang.evaluator.scope import Binding, Cell, Module
from eshkol_lang.library import standard
from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.library.weights import Declaration
from eshkol_lang.syntax.reader import decode, read
from eshkol_lang.tensors.op import execute, handling

PERMISSIONS = frozenset({"files", "python", "c"})

SourceFinder = Callable[[str, Source], Source | None]
"""Finds the source of the module with a given name, for the source that requires it."""


class Host(Protocol):
    """What the surrounding program adds to the language."""

    def eshkol_modules(self) -> Iterable[str]: ...

    def eshkol_module(self, name: str) -> BuiltinModule: ...

    def eshkol_prelude(self) -> Mapping[str, str]:
        """Return the module of each name that every file has without requiring it."""


def read_file(path: Path) -> Source:
    try:
        return decode(str(path), path.read_bytes())
    except OSError as error:
        raise EshkolError("file", f"cannot read {path}: {error.strerror}") from None


def find_on_disk(name: str, requirer: Source) -> Source | None:
    """Look beside the requiring file, in the working folder, and then along `ESHKOL_PATH`."""
    extra = filter(None, os.environ.get("ESHKOL_PATH", "").split(os.pathsep))
    folders = Path(requirer.name).parent, Path(), *map(Path, extra)
    paths = (folder / f"{name}.esk" for folder in folders)
    return next((read_file(Path(os.path.normpath(p))) for p in paths if p.is_file()), None)


class Interpreter:
    """With the defaults, code has no authority and can require only what is built in."""

    def __init__(
        self,
        host: Host | None = None,
        *,
        allow: Collection[str] = (),
        find_source: SourceFinder = lambda name, requirer: None,
    ) -> None:
        self.host = host
        self.allow = frozenset(allow)
        self.find_source = find_source
        self.modules: dict[str, Module | None] = {}
        self.weights: list[Declaration] = []

    def new_module(self, source: Source) -> Module:
        module = Module(self, source)
        module.imported = dict(self._builtin_exports(standard.BASE))
        return module

    def run(self, source: Source, module: Module) -> Any:
        """Run `source` in `module`, and return the value of its last form."""
        forms = read(source)
        try:
            return machine.run(lambda k: run_forms(forms, module, k))
        finally:
            site.span = None

    def load(self, source: Source) -> Module:
        module = self.new_module(source)
        self.run(source, module)
        return module

    def evaluate(self, text: str) -> Any:
        source = Source("<text>", text)
        return self.run(source, self.new_module(source))

    def require(self, name: str, requirer: Module, prefix: str = "") -> None:
        """Import what the module `name` provides, loading it if this is the first time."""
        provided = self.exports_of(name, requirer.source)
        requirer.required.update([] if prefix else [name])
        requirer.adopt({prefix + each: binding for each, binding in provided.items()})

    def preloaded_names(self) -> Mapping[str, str]:
        return {**self.host.eshkol_prelude(), **standard.PRELUDE} if self.host else standard.PRELUDE

    def preloaded(self, name: str) -> Binding | None:
        """Return a default binding whose module is loaded on first use."""
        home = standard.PRELUDE.get(name) or (self.host and self.host.eshkol_prelude().get(name))
        if not home or standard.BASE.exports is None:
            return None
        return self._builtin_exports(self._builtin(home)).get(name)

    def exports_of(self, name: str, requirer: Source) -> dict[str, Binding]:
        if (loaded := self.modules.get(name)) is not None:
            return exports(loaded)
        own = not name.startswith("eshkol/") and not requirer.library
        if own and (source := self.find_source(name, requirer)):
            return exports(self._load_once(source))
        if name in self._builtin_names():
            return self._builtin_exports(self._builtin(name))
        raise EshkolError(
            "no-such-module",
            f"there is no module {name}",
            hint=did_you_mean(name, self._builtin_names())
            or f"put {name}.esk beside this file, or install the plugin that has it",
        )

    def _load_once(self, source: Source) -> Module:
        key = f"file {source.name}"
        if key not in self.modules:
            self.modules[key] = None
            try:
                self.modules[key] = self.load(source)
            except EshkolError:
                del self.modules[key]
                raise
        if (module := self.modules[key]) is None:
            raise EshkolError("import-cycle", f"{source.name} ends up requiring itself")
        return module

    def _builtin_names(self) -> list[str]:
        return [*standard.MODULES, *(self.host.eshkol_modules() if self.host else ())]

    def _builtin(self, name: str) -> BuiltinModule:
        if name in standard.MODULES or self.host is None:
            return standard.MODULES[name]
        return self.host.eshkol_module(name)

    def _builtin_exports(self, builtin: BuiltinModule) -> dict[str, Binding]:
        """Load a built-in module once for the process. It has no authority of its own."""
        if builtin.exports is not None:
            return builtin.exports
        if builtin.module is not None:  # It is loading, and a module that it uses needs it.
            return exports(builtin.module)
        source, loader, caller = builtin.source(), Interpreter(self.host), site.span
        module = Module(loader, source) if builtin is standard.BASE else loader.new_module(source)
        builtin.install(module)
        _fix(module)
        builtin.module = module
        included: dict[str, Binding] = {}
        try:
            with places.untraced(), handling(execute):
                for name in builtin.includes:
                    included |= loader.exports_of(name, source)
                module.adopt(included)
                loader.run(source, module)
        finally:
            builtin.module, site.span = None, caller
        _fix(module)
        builtin.exports = included | exports(module)
        return builtin.exports

    def undefined(self, cell: Cell, span: Span | None) -> EshkolError:
        """Return the error for reading a variable that has no value."""
        name, module = cell.name, cell.module
        if module.own.get(name) is cell:
            return EshkolError("undefined", f"{name} is used before its definition", span=span)
        homes = (
            m for m in self._builtin_names() if name in self._builtin_exports(self._builtin(m))
        )
        if home := next(homes, None):
            hint: str | None = f"add (require {home})"
        else:
            hint = did_you_mean(name, module.neighbours.get(name, module).visible())
        return EshkolError("undefined", f"{name} is not defined", span=span, hint=hint)


def _fix(module: Module) -> None:
    for binding in module.own.values():
        if isinstance(binding, Cell):
            binding.fixed = True
