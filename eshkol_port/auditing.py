"""What is wrong with the installed plugins, found before anything is used."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import typer

from eshkol_lang.errors import EshkolError, Source, listing
from eshkol_port.entries import CORE, FAULTS, Entry, clash, described
from eshkol_port.registry import Plugins

_Trial = Callable[[], object]


@dataclass(frozen=True)
class Problem:
    plugin: str
    error: EshkolError


def problems(
    plugins: Plugins, own_commands: Collection[str], *, loading: Collection[str]
) -> list[Problem]:
    """Return each plugin's faults and clashes. The targets of those in `loading` are tried too."""
    found = [
        Problem(name, EshkolError("plugin", f"the plugin {name} cannot load: {reason}"))
        for name, reason in plugins.broken.items()
    ]
    for entry in plugins.entries:
        trials = [*_claims(plugins, entry, own_commands)]
        trials += [partial(_try, plugins, entry)] if entry.plugin in loading else []
        for trial in trials:
            try:
                trial()
            except EshkolError as error:
                found.append(Problem(entry.plugin, error))
    return list({(each.plugin, each.error.message): each for each in found}.values())


def _claims(plugins: Plugins, entry: Entry, own_commands: Collection[str]) -> Iterator[_Trial]:
    """Yield the look-ups that using `entry` would make."""
    yield partial(plugins.find, entry.kind, entry.name)
    yield from (partial(plugins.for_suffix, entry.kind, each) for each in entry.suffixes)
    yield from (partial(plugins.require_one_meaning, each) for each in entry.prelude)
    if entry.kind == "command":
        yield partial(command_named, entry.name, plugins, own_commands)
    if entry.recognises:
        yield from (partial(entry.recognises.strictly, head) for head in (b"", bytes(range(256))))
    if entry.accepts:
        yield partial(entry.accepts.strictly, object())


def command_named(name: str, plugins: Plugins, own: Collection[str]) -> Callable[..., Any]:
    """Return a plugin's command, if the name is only its own and Typer can read its signature."""
    if name in own:
        rivals = (entry.plugin for entry in plugins.all("command") if entry.name == name)
        raise clash(f"the command {name}", [CORE, *rivals])
    entry, trial = plugins.find("command", name), typer.Typer(add_completion=False)
    command = entry.load()
    try:
        trial.command(name)(command)
        typer.main.get_command(trial)
    except FAULTS as fault:
        message = f"{entry} has a signature that Typer refuses: {described(fault)}"
        raise EshkolError("plugin", message) from fault
    return command


def _try(plugins: Plugins, entry: Entry) -> None:
    if entry.kind == "module":
        _try_module(plugins, entry)
    elif entry.kind == "loss":
        module, _, name = entry.target.partition(":")
        if name not in _exports(plugins, entry, module):
            raise EshkolError("plugin", f"{entry} cannot load: {module} provides no {name}")
    elif not callable(entry.load()):
        raise EshkolError("plugin", f"{entry} is {entry.target}, which cannot be called")


def _try_module(plugins: Plugins, entry: Entry) -> None:
    from eshkol_lang.interpreter import Interpreter

    language = Interpreter()
    if entry.name in language.builtin_names():
        raise clash(f"the module {entry.name}", [CORE, entry.plugin])
    if taken := sorted(set(entry.prelude) & set(language.standard_names())):
        message = f"{entry} has {listing(taken)} in its prelude, which the language's own hides"
        raise EshkolError("plugin", message)
    if absent := sorted(set(entry.prelude) - set(_exports(plugins, entry, entry.name))):
        message = f"{entry} has {listing(absent)} in its prelude, but does not provide it"
        raise EshkolError("plugin", message)


def _exports(plugins: Plugins, entry: Entry, module: str) -> Collection[str]:
    from eshkol_lang.interpreter import Interpreter

    try:
        return Interpreter(plugins).exports_of(module, Source("<plugins>", "", library=True))
    except FAULTS as fault:
        if isinstance(fault, EshkolError) and fault.code == "plugin":
            raise
        raise EshkolError("plugin", f"{entry} cannot load: {described(fault)}") from fault
