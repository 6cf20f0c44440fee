"""An interpreter: the modules that one program or model has loaded, and what it may do."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

from eshkol_lang import limits, places
from eshkol_lang.effects import stack
from eshkol_lang.errors import EshkolError, Source, Span, did_you_mean, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.modules import defines_main, exports, run_forms
from eshkol_lang.evaluator.procedures import OpProcedure
from eshkol_lang.evaluator.scope import Binding, Cell, Module, Widened
from eshkol_lang.library import random, standard
from eshkol_lang.library.scheme.port_kinds import (
    CURRENT_ERROR,
    CURRENT_INPUT,
    CURRENT_OUTPUT,
    standard_input,
)
from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.library.weights import Declaration
from eshkol_lang.syntax.forms import Form
from eshkol_lang.syntax.reader import decode, read
from eshkol_lang.tensors.op import execute, handling

PERMISSIONS = frozenset({"files", "python", "c"})

SourceFinder = Callable[[str, Source], Source | None]
"""Finds the source of the module with a given name, for the source that requires it."""

_OTHER_SUFFIXES = (".scm", ".sld")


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
    file = name if name.endswith(_OTHER_SUFFIXES) else f"{name}.esk"
    paths = (os.path.normpath(folder / file) for folder in folders)
    found = next(filter(os.path.isfile, paths), None)  # Unlike Path.is_file, it never raises.
    return read_file(Path(found)) if found else None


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
        self.record_types: dict[str, str] = {}  # For `match`: the type that each name stands for.
        self.types: dict[str, Any] = {}
        self.inspector: Any = None  # `check`, if that is what runs the source.
        self._includers: dict[str, str] = {}

    def new_module(self, source: Source) -> Module:
        module = Module(self, source)
        module.imported = dict(self._builtin_exports(standard.BASE))
        return module

    def run(self, source: Source, module: Module) -> Any:
        """Run `source` in `module`, and return the value of its last form."""
        return _run(read(source), module)

    def run_form(self, form: Form, module: Module) -> Any:
        return _run([form], module)

    def run_program(self, source: Source) -> int:
        """Run a whole program with a random generator of its own, and return its exit status.

        If it defines `(main)`, only its definitions run, and then that is called.
        """
        try:
            with random.generating(), standard_input() if "files" in self.allow else nullcontext():
                self.run_as_program(source, self.new_module(source))
        except SystemExit as stop:
            return int(stop.code or 0)
        return 0

    def run_as_program(self, source: Source, module: Module) -> None:
        forms = read(source)
        _run(forms, module, definitions_only=(has_main := defines_main(forms)))
        if has_main:
            _run(read(Source("<entry>", "(main)", library=True)), module)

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
        provided = provided if prefix else provided | self._widened(provided)
        requirer.adopt({prefix + each: binding for each, binding in provided.items()})

    def _widened(self, provided: Mapping[str, Binding]) -> dict[str, Binding]:
        found: dict[str, Binding] = {}
        for name in provided.keys() & (self.host.eshkol_prelude() if self.host else ()):
            value = getattr(provided[name], "value", None)
            if isinstance(value, OpProcedure):
                wider = self.preloaded(name)
                found |= (
                    {name: wider} if isinstance(wider, Widened) and wider.op is value.op else {}
                )
        return found

    def include(self, path: str, includer: Source) -> list[Form]:
        """Return the forms of the file that `includer` names, found as a module would be."""
        source = None if includer.library else self.find_source(path.removesuffix(".esk"), includer)
        if source is None:
            hint = "it must end in .esk, and lie beside this file"
            raise EshkolError("file", f"there is no source file {path}", hint=hint)
        link: str | None = includer.name
        while link is not None:
            if link == source.name:
                raise EshkolError("import-cycle", f"{source.name} ends up including itself")
            link = self._includers.get(link)
        self._includers[source.name] = includer.name
        return read(source)

    def has_module(self, name: str, requirer: Source) -> bool:
        is_known = name in self.modules or name in self.builtin_names()
        return is_known or (not requirer.library and self.find_source(name, requirer) is not None)

    def standard_names(self) -> list[str]:
        """Return the names that every file has from the language itself, and not from the host."""
        return [*self._builtin_exports(standard.BASE), *standard.PRELUDE]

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
            whole = self._load_once(source)
            return exports(self.modules.get(name) or whole)  # It may hold a library of that name.
        if name in self.builtin_names():
            return self._builtin_exports(self._builtin(name))
        raise EshkolError(
            "no-such-module",
            f"there is no module {name}",
            hint=did_you_mean(name, self.builtin_names())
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

    def builtin_names(self) -> list[str]:
        return [*standard.MODULES, *(self.host.eshkol_modules() if self.host else ())]

    def builtin_at(self, path: Path) -> BuiltinModule | None:
        """Return the built-in module whose file this is."""
        names = (name for name in self.builtin_names() if name not in standard.MODULES)
        hosted = (self._builtin(name) for name in names if path.with_name("__init__.py").exists())
        every = itertools.chain([standard.BASE], standard.MODULES.values(), hosted)
        return next(
            (
                each
                for each in every
                if isinstance(each.file, Path) and each.file.resolve() == path.resolve()
            ),
            None,
        )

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
        loader, caller = Interpreter(self.host), site.span
        try:
            with places.untraced(), handling(execute), stack.using(None), stack.listening(None):
                module, included = loader.furnished(builtin, builtin.source())
                builtin.module = module
                loader.run(module.source, module)
        finally:
            builtin.module, site.span = None, caller
        _fix(module)
        builtin.exports = included | exports(module)
        return builtin.exports

    def furnished(
        self, builtin: BuiltinModule, source: Source
    ) -> tuple[Module, dict[str, Binding]]:
        """Return a built-in module as it is before its file runs, and what it includes."""
        module = Module(self, source) if builtin is standard.BASE else self.new_module(source)
        module.imported |= _helpers(Module(self, source))
        builtin.install(module)
        _fix(module)
        included: dict[str, Binding] = {}
        for name in builtin.includes:
            included |= self.exports_of(name, source)
        module.adopt(included)
        return module, included

    def _provides(self, home: str, name: str) -> bool:
        """A plugin's module that cannot load must not hide the error that this is a hint for."""
        try:
            return name in self._builtin_exports(self._builtin(home))
        except EshkolError:
            return False

    def undefined(self, cell: Cell, span: Span | None) -> EshkolError:
        """Return the error for reading a variable that has no value."""
        name, module = cell.name, cell.module
        if module.own.get(name) is cell:
            return EshkolError("undefined", f"{name} is used before its definition", span=span)
        homes = (home for home in self.builtin_names() if self._provides(home, name))
        if home := next(homes, None):
            hint: str | None = f"add (require {home})"
        else:
            hint = did_you_mean(name, module.neighbours.get(name, module).visible())
        return EshkolError("undefined", f"{name} is not defined", span=span, hint=hint)


def _run(forms: Sequence[Form], module: Module, *, definitions_only: bool = False) -> Any:
    # The process shares these, and a run that is cut short cannot undo its `parameterize`.
    ports = {port: port.contents() for port in (CURRENT_INPUT, CURRENT_OUTPUT, CURRENT_ERROR)}
    budget = limits.forms.get()
    try:
        return machine.run(lambda k: run_forms(forms, module, k, definitions_only=definitions_only))
    finally:
        site.span = None
        limits.forms.set(budget)
        for port, contents in ports.items():
            port.restore(contents)


def _helpers(home: Module) -> dict[str, Binding]:
    """Return the procedures in Python that every built-in module sees, and no program does."""
    private = {name: each for name, each in standard.BASE.values.items() if name.startswith("%")}
    BuiltinModule(values=private).install(home)
    _fix(home)
    return home.own


def _fix(module: Module) -> None:
    for binding in module.own.values():
        if isinstance(binding, Cell):
            binding.fixed = True
