"""`plugins`, and the commands that plugins add."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port import auditing, registry
from eshkol_port.cli.options import Json
from eshkol_port.cli.terminal import quietly, show, show_json, show_table, tell
from eshkol_port.entries import CORE, DISABLE_VARIABLE

_NAME = "plugins"
_ANY_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def add_commands(app: typer.Typer, own: Mapping[str, Callable[..., None]]) -> None:
    """Add our `own` commands and the plugins'. One that cannot work says why when it is used."""
    installed, taken = registry.installed(), [*own, _NAME]
    # `plugins` stays ours whoever claims it, because it is what shows the clash.
    offered = [entry.name for entry in installed.all("command") if entry.name != _NAME]
    for name in dict.fromkeys([*own, *offered]):
        try:
            with quietly():
                app.command(name)(
                    auditing.command_named(name, installed, taken) if name in offered else own[name]
                )
        except EshkolError as error:
            app.command(name, context_settings=_ANY_ARGUMENTS)(_refusing(error))
    group = typer.Typer(context_settings={"obj": taken}, subcommand_metavar="[new NAME]")
    group.callback(invoke_without_command=True)(plugins)
    group.command("new")(new)
    app.add_typer(group, name=_NAME)


def _refusing(error: EshkolError) -> Callable[[], None]:
    def refuse() -> None:
        """Cannot be used. Run it to see why."""
        raise error

    return refuse


def plugins(context: typer.Context, as_json: Json = False) -> None:
    """List who provides what, and any plugin that is broken or clashes with another.

    Example: eshkol-port plugins --json
    """
    if context.invoked_subcommand:
        if as_json:
            message = f"plugins {context.invoked_subcommand} has no result in JSON"
            raise EshkolError("usage", message, hint="leave out --json")
        return
    _warn_of_unknown_names(installed := registry.installed())
    others = [name for name in installed.names if not installed.is_built_in(name)]
    with quietly():
        problems = auditing.problems(installed, context.obj, loading=others)
    if as_json:
        show_json({"plugins": [_as_json(installed, name, problems) for name in installed.names]})
        return
    rows = (
        (e.plugin, " ".join(installed.origins.get(e.plugin, ())), e.kind, e.name, *e.suffixes)
        for e in installed.entries
    )
    header = "PLUGIN", "FROM", "KIND", "NAME", "FILES"
    show_table([header, *((*row[:4], " ".join(row[4:])) for row in rows)])
    for text in dict.fromkeys(each.error.described("warning") for each in problems):
        tell(text)


def _warn_of_unknown_names(installed: registry.Plugins) -> None:
    """It is no error, because one setting may serve environments with different plugins."""
    known = [name for name in installed.origins if name != CORE]
    for name in sorted(registry.disabled().difference(known)):
        message = f"{DISABLE_VARIABLE} names {name}, which is no plugin that can be left out"
        hint = did_you_mean(name, known) or f"installed: {listing(known, len(known))}"
        tell(EshkolError("plugin", message, hint=hint).described("warning"))


def _as_json(
    installed: registry.Plugins, name: str, problems: Collection[auditing.Problem]
) -> dict[str, Any]:
    distribution, version = installed.origins.get(name, (None, None))
    shown = "kind", "name", "target", "suffixes", "prelude"
    own = [entry for entry in installed.entries if entry.plugin == name]
    return {
        "name": name,
        "distribution": distribution,
        "version": version,
        "provides": [{field: getattr(entry, field) for field in shown} for entry in own],
        "problems": [each.error.message for each in problems if each.plugin == name],
    }


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as my-plugin.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: NAME.")
    ] = None,
) -> None:
    """Write a plugin that works: a package with an op, an optimizer, and their tests.

    Example: eshkol-port plugins new my-plugin
    """
    from eshkol_port.scaffold import write_plugin

    write_plugin(name, folder := output or Path(name))
    show(f"Wrote {folder}. To install and test it:")
    show(f"  pip install -e '{folder.absolute()}[test]'\n  pytest '{folder}'")
