"""A command's options from a TOML file."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

import typer

from eshkol_lang.errors import EshkolError, did_you_mean

_PATHS = "data", "output"
_MAYBE_PATHS = "validation", "tokenizer", "loss"


def take_defaults(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults of the options of those names."""
    if path is None:
        return
    from eshkol_lang.interpreter import read_file

    try:
        document = tomllib.loads(read_file(path).text)
    except tomllib.TOMLDecodeError as error:
        raise EshkolError("file", f"{path} is not TOML: {error}") from None
    options = {
        flag.removeprefix("--"): each
        for each in context.command.params
        for flag in each.opts
        if flag.startswith("--") and each.name != "config"
    }
    defaults = {}
    for key, value in document.items():
        name = key.lower().replace("_", "-").replace("learning-rate", "lr")
        if name not in options:
            hint = did_you_mean(name, options) or "its keys are the options, without a table"
            raise EshkolError("usage", f"{path} has {key}, which is no option", hint=hint)
        defaults[options[name].name] = _as_typed(path, name, value, options[name].multiple)
    context.default_map = defaults


def _as_typed(file: Path, name: str, value: Any, takes_several: bool) -> Any:
    """Return text, which is parsed as a flag's is. A path starts from the file's folder."""
    if takes_several:
        return [*map(str, value if isinstance(value, list) else [value])]
    if isinstance(value, list | dict):
        raise EshkolError("usage", f"{name} in {file} takes one value")
    beside = file.parent / str(value)
    return str(beside if name in _PATHS or (name in _MAYBE_PATHS and beside.exists()) else value)
