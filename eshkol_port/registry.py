"""The registry: which plugin provides what. Nothing is imported until it is used."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port._lazy import resolve

GROUP = "eshkol_port"
CORE = "core"
DISABLE_VARIABLE = "ESHKOL_PORT_DISABLE"

hookimpl = pluggy.HookimplMarker(GROUP)


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def register(self, registry: Registry) -> None:
        """Tell `registry` what this plugin adds."""


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    target: str
    plugin: str
    suffixes: tuple[str, ...] = ()
    recognises: Callable[[bytes], bool] | None = None
    prelude: tuple[str, ...] = ()
    accepts: Callable[[Any], bool] | None = None

    def load(self) -> Any:
        try:
            return resolve(self.target)
        except (ImportError, AttributeError) as error:
            raise EshkolError(
                "plugin",
                f"the {self.kind} {self.name}, of the plugin {self.plugin}, cannot load: {error}",
                hint="install what it needs, or install the plugin again",
            ) from None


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
        self._add("importer", name, target, tuple(suffixes), recognises, (), accepts)

    def fetcher(self, scheme: str, target: str) -> None:
        """Add a `Fetcher`, for the addresses that start with `scheme://`."""
        self._add("fetcher", scheme, target)

    def exporter(self, name: str, target: str, *, suffixes: Sequence[str]) -> None:
        """Add an `Exporter`, for the outputs that have one of `suffixes`."""
        self._add("exporter", name, target, tuple(suffixes))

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
        self._add("reference", name, target, tuple(suffixes), recognises, (), accepts)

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
        self._add("module", name, target, (), None, tuple(prelude))

    def loss(self, name: str, target: str) -> None:
        """Add a loss. Its target is an Eshkol procedure, written `eshkol/module:name`."""
        self._add("loss", name, target)

    def command(self, name: str, target: str) -> None:
        """Add a Typer command function. `--help` imports its module, so keep that light."""
        self._add("command", name, target)

    def _add(self, kind: str, name: str, target: str, *details: Any) -> None:
        self._entries.append(Entry(kind, name, target, self._plugin, *details))


class Plugins:
    """What the registered plugins provide. This is also the language's `Host`."""

    def __init__(self, plugins: Iterable[tuple[str, Callable[[], object]]]) -> None:
        registry, manager = Registry(), pluggy.PluginManager(GROUP)
        manager.add_hookspecs(_Hooks)
        self.broken: dict[str, str] = {}
        for name, load in plugins:
            registry._plugin, count = name, len(registry._entries)
            try:
                others = manager.get_plugins()
                manager.register(load(), name)
                manager.subset_hook_caller("register", others)(registry=registry)
            except Exception as error:  # A stranger's fault must not take the rest down.
                self.broken[name] = f"{type(error).__name__}: {error}"
                del registry._entries[count:]
        self.entries = registry._entries
        self._prelude = {name: entry.name for entry in self.entries for name in entry.prelude}

    def all(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def find(self, kind: str, name: str) -> Entry:
        found = [entry for entry in self.all(kind) if entry.name == name]
        if len(found) > 1:
            claimants = " and ".join(entry.plugin for entry in found)
            message = f"the plugins {claimants} both provide the {kind} {name}"
            raise EshkolError("plugin", message, hint=f"name one of them in {DISABLE_VARIABLE}")
        if not found:
            known = [entry.name for entry in self.all(kind)]
            hint = did_you_mean(name, known) or f"installed: {listing(known)}"
            raise EshkolError("plugin", f"there is no {kind} named {name}", hint=hint)
        return found[0]

    def eshkol_modules(self) -> list[str]:
        return [entry.name for entry in self.all("module")]

    def eshkol_module(self, name: str) -> Any:
        return self.find("module", name).load()

    def eshkol_prelude(self) -> dict[str, str]:
        return self._prelude


def installed() -> Plugins:
    """Return the installed plugins, less those named in `ESHKOL_PORT_DISABLE`."""
    return _discover(frozenset(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split()))


@functools.cache
def _discover(disabled: Collection[str]) -> Plugins:
    points = sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name)
    return Plugins((point.name, point.load) for point in points if point.name not in disabled)
