"""`--limit`, which every command takes, a plugin's too."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Any

import typer

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.limits import BY_NAME
from eshkol_port.limiting import limits

_FLAG = "--limit"


def add_option(group: Any) -> None:
    """Give the option to each command of Typer's `group` that has none of that name."""
    donor = typer.Typer(add_completion=False)
    donor.command()(_takes_limits)
    (option,) = typer.main.get_command(donor).params
    for command in group.commands.values():
        if not any(_FLAG in each.opts for each in command.params):
            command.params.append(option)


def _apply(context: typer.Context, settings: list[str] | None) -> None:
    context.with_resource(limits(**dict(map(_parsed, settings or ()))))


def _parsed(setting: str) -> tuple[str, int]:
    name, _, number = setting.partition("=")
    with suppress(ValueError):
        if (value := float(number.replace(",", ""))).is_integer():
            return name, int(value)
    message = f"{_FLAG} takes a name and a whole number, as in nodes=1e6, got {setting}"
    raise EshkolError("usage", message)


def _takes_limits(
    _settings: Annotated[
        list[str] | None,
        typer.Option(
            _FLAG,
            metavar="NAME=N",
            help=f"Raise a limit: {listing(BY_NAME)}.",
            callback=_apply,
            expose_value=False,
        ),
    ] = None,
) -> None:
    """Typer makes options only from a function's parameters."""
