"""The registry: which plugin provides what. Nothing is imported until it is used."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import pluggy

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port.entries import CORE, DISABLE_VARIABLE, FAULTS, Entry, Probe, clash, described

GROUP = "eshkol_port"
OURS = "eshkol-port"

_CHOOSERS = {"importer": "--from", "reference": "--reference"}
_AMBIGUOUS = "ambiguous "  # With a name, it is the module that refuses that name.

hookimpl = pluggy.HookimplMarker(GROUP)


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def register(self, registry: Registry) -> None:
        """Tell `registry` what this plugin adds."""


class Registry:
    """A `target` is written `package.module:name`."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._plugin = CORE
        for name in ("mse", "cross-entropy", "binary", "next-token", "contrastive"):
            self.loss(name, f"eshkol/losses:{name}")
        self.module(
            "eshkol/quantize",
            "eshkol_port.procedures.quantizing:module",
            prelude=["fake-quantize", "int8", "quantize"],
        )
        self.module(
            "eshkol/training", "eshkol_port.procedures.training:module", prelude=["lora", "train"]
        )
        self.module(
            "eshkol/insight",
            "eshkol_port.procedures.insight:module",
            prelude=[
                *("visualize-model", "render-graph"),
                *("with-profiling", "profile-model", "print-profile"),
                *("debug-gradients", "gradient-statistics", "plot-gradient-distribution", "warn"),
                *("has-nan?", "has-vanishing?", "has-exploding?"),
                *("vanishing-params", "exploding-params"),
            ],
        )
        self.module(
            "eshkol/models",
            "eshkol_port.procedures.models:module",
            prelude=["get-params", "load-model", "save-model", "set-params"],
        )

    def importer(
        self,
        name: str,
        target: str,
        *,
        suffixes: Sequence[str] = (),
        recognises: Callable[[bytes], bool] | None = None,
        accepts: Callable[[Any], bool] | None = None,
    ) -> None:
        """Add an `Importer`. `recognises` sees a file's first bytes, and outranks the suffixes.

        It is also given the Python objects that it `accepts`.
        """
        self._add("importer", name, target, suffixes, recognises=recognises, accepts=accepts)

    def fetcher(self, scheme: str, target: str) -> None:
        """Add a `Fetcher`, for the addresses that start with `scheme://`."""
        self._add("fetcher", scheme, target)

    def exporter(self, name: str, target: str, *, suffixes: Sequence[str]) -> None:
        """Add an `Exporter`, for the outputs that have one of `suffixes`."""
        self._add("exporter", name, target, suffixes)

    def folder_exporter(self, name: str, target: str) -> None:
        """Add a class that is a `FolderExporter`. `export --portable` uses the one so named."""
        self._add("folder exporter", name, target)

    def reference(
        self,
        name: str,
        target: str,
        *,
        suffixes: Sequence[str] = (),
        recognises: Callable[[bytes], bool] | None = None,
        accepts: Callable[[Any], bool] | None = None,
    ) -> None:
        """Add a `Reference` for the files of the importer `name`, and for any that it claims.

        It is also given the Python objects that it `accepts`.
        """
        self._add("reference", name, target, suffixes, recognises=recognises, accepts=accepts)

    def operator(self, name: str, target: str) -> None:
        """Add the op that a format's operator means, such as ONNX's `com.example.Mystery`."""
        self._add("operator", name, target)

    def optimizer(self, name: str, target: str) -> None:
        self._add("optimizer", name, target)

    def manifold(self, name: str, target: str) -> None:
        """Add a `Manifold`, made by calling the target with its parameters."""
        self._add("manifold", name, target)

    def module(self, name: str, target: str, *, prelude: Sequence[str] = ()) -> None:
        """Add a `BuiltinModule`, which Eshkol source can require by `name`.

        Every file has the names in `prelude` without requiring it.
        """
        self._add("module", name, target, prelude=prelude)

    def loss(self, name: str, target: str) -> None:
        """Add a loss. Its target is an Eshkol procedure, written `eshkol/module:name`."""
        self._add("loss", name, target)

    def command(self, name: str, target: str) -> None:
        """Add a Typer command function. `--help` imports its module, so keep that light."""
        self._add("command", name, target)

    def _add(
        self,
        kind: str,
        name: str,
        target: str,
        suffixes: Sequence[str] = (),
        prelude: Sequence[str] = (),
        **tests: Any,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"\S+", name)):
            raise ValueError(f"the name of a {kind} must be one word, got {name!r}")
        if not (isinstance(target, str) and re.fullmatch(r"[^\s:]+:\S+", target)):
            raise ValueError(f"the target of {name} must be the text 'package.module:name'")
        if isinstance(prelude, str) or not all(isinstance(each, str) for each in prelude):
            raise ValueError(f"the prelude of {name} must be a list of names")
        if not all(re.fullmatch(r"\.[^.\s]+", each) for each in suffixes):
            raise ValueError(f"the suffixes of {name} must be a list like ['.onnx']")
        lower = tuple(each.lower() for each in suffixes)
        entry = Entry(kind, name, target, self._plugin, lower, tuple(prelude))
        probes: dict[str, Any] = {
            role: Probe(test, f"{entry} has a test `{role}` that")
            for role, test in tests.items()
            if test
        }
        self._entries.append(replace(entry, **probes))


class Origin(NamedTuple):
    distribution: str
    version: str


class Plugins:
    """What the registered plugins provide. This is also the language's `Host`.

    Nothing that two of them claim is given to either: it is refused when it is used.
    """

    def __init__(
        self,
        plugins: Iterable[tuple[str, Callable[[], object]]],
        origins: Mapping[str, Origin] | None = None,
    ) -> None:
        registry, self.origins = Registry(), origins or {}
        self.names, self.broken = [CORE], dict[str, str]()
        for name, load in plugins:
            self.names.append(name)
            registry._plugin, count = name, len(registry._entries)
            try:
                _register(load, registry)
            except FAULTS as fault:
                self.broken[name] = described(fault)
                del registry._entries[count:]
        self.entries = registry._entries
        self._prelude: dict[str, str] = {}
        for entry in self.entries:
            for name in entry.prelude:
                if self._prelude.setdefault(name, entry.name) != entry.name:
                    self._prelude[name] = _AMBIGUOUS + name

    def is_built_in(self, plugin: str) -> bool:
        return plugin == CORE or (plugin in self.origins and self.origins[plugin][0] == OURS)

    def all(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def find(self, kind: str, name: str) -> Entry:
        found = [entry for entry in self.all(kind) if entry.name == name]
        if found[1:]:
            raise clash(f"the {kind} {name}", (entry.plugin for entry in found))
        if not found:
            known = [entry.name for entry in self.all(kind)]
            hint = did_you_mean(name, known) or f"installed: {listing(known)}"
            raise EshkolError("plugin", f"there is no {kind} named {name}", hint=self.hint(hint))
        return found[0]

    def hint(self, advice: str) -> str:
        """Return `advice` about something missing, which a broken plugin may have had."""
        if not self.broken:
            return advice
        return f"{advice} (eshkol-port plugins says why {listing(self.broken)} cannot load)"

    def for_suffix(self, kind: str, suffix: str) -> Entry | None:
        found = [entry for entry in self.all(kind) if suffix.lower() in entry.suffixes]
        return self.sole(found, f"files that end in {suffix.lower()}")

    def for_file(self, kind: str, path: Path, head: bytes) -> Entry | None:
        """Return what recognises the file's `head`. A suffix with no test claims all its files."""
        entries = self.all(kind)
        found = [entry for entry in entries if entry.recognises and entry.recognises(head)]
        unasked = (e for e in entries if not (e.recognises or self.is_built_in(e.plugin)))
        found += [entry for entry in unasked if found and path.suffix.lower() in entry.suffixes]
        return self.sole(found, path.name)

    def for_object(self, kind: str, thing: Any) -> Entry | None:
        found = [entry for entry in self.all(kind) if entry.accepts and entry.accepts(thing)]
        return self.sole(found, f"objects of the type {type(thing).__name__}")

    def sole(self, claimants: Sequence[Entry], claimed: str) -> Entry | None:
        """Return the one claimant. Built-in ones may overlap, having been tested together."""
        if not claimants:
            return None
        first, plugins = claimants[0], [entry.plugin for entry in claimants]
        if claimants[1:] and not all(map(self.is_built_in, plugins)):
            names = " or ".join(entry.name for entry in claimants)
            option = _CHOOSERS.get(first.kind)
            remedy = f"choose {names} with {option}" if option else ""
            raise clash(f"the {first.kind} for {claimed}", plugins, remedy)
        return self.find(first.kind, first.name)

    def exporter_for(self, path: Path) -> Entry:
        if entry := self.for_suffix("exporter", path.suffix):
            return entry
        suffixes = listing(suffix for entry in self.all("exporter") for suffix in entry.suffixes)
        hint = self.hint(f"end it in one of {suffixes}")
        raise EshkolError("output", f"no exporter writes {path.name}", hint=hint)

    def require_one_meaning(self, name: str) -> None:
        """Refuse a `name` that the preludes of several modules have."""
        if homes := [
            e for e in self.entries if name in e.prelude and self._prelude[name] != e.name
        ]:
            remedy = f"require {' or '.join(entry.name for entry in homes)}"
            raise clash(f"the name {name}", (entry.plugin for entry in homes), remedy)

    def eshkol_modules(self) -> list[str]:
        return [entry.name for entry in self.all("module")]

    def eshkol_module(self, name: str) -> Any:
        from eshkol_lang.evaluator.scope import Contextual
        from eshkol_lang.library.standard import BuiltinModule

        if name.startswith(_AMBIGUOUS):  # Source may still define the name, or require a meaning.
            name = name.removeprefix(_AMBIGUOUS)
            return BuiltinModule(
                values={name: Contextual(lambda _: self.require_one_meaning(name))}
            )
        entry = self.find("module", name)
        if not isinstance(module := entry.load(), BuiltinModule):
            raise EshkolError("plugin", f"{entry} is not a BuiltinModule")
        return module

    def eshkol_prelude(self) -> dict[str, str]:
        return self._prelude


def _register(load: Callable[[], object], registry: Registry) -> None:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    with redirect_stdout(sys.stderr):  # Or what it prints would mix with every command's results.
        manager.register(load())
        if not manager.hook.register.get_hookimpls():
            raise EshkolError("plugin", "it has no function `register` marked with @hookimpl")
        manager.hook.register(registry=registry)


def installed() -> Plugins:
    """Return the installed plugins, less those named in `ESHKOL_PORT_DISABLE`."""
    return _discover(disabled())


def disabled() -> frozenset[str]:
    return frozenset(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split())


@functools.cache
def _discover(left_out: Collection[str]) -> Plugins:
    """A plugin whose name is taken is called `name@distribution`."""
    points = metadata.entry_points(group=GROUP)
    # Each reading of a distribution's name parses its whole README.
    known = {d: Origin(d.name, d.version) for d in {point.dist for point in points} if d}
    origins, loaders = {CORE: Origin(OURS, metadata.version(OURS))}, {}
    located = [(point, known[point.dist]) for point in points if point.dist]
    for point, origin in sorted(located, key=lambda pair: (pair[1][0] != OURS, pair[0].name)):
        name = f"{point.name}@{origin.distribution}" if point.name in origins else point.name
        origins[name], loaders[name] = origin, point.load
    return Plugins(((name, loaders[name]) for name in loaders if name not in left_out), origins)
