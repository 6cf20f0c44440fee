"""Dotted access: `p.encoder.layer.0` reads fields of records and positions of lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang.data import List, Record, Unknown, Vector
from eshkol_lang.errors import EshkolError, counted, did_you_mean, listing
from eshkol_lang.syntax.writer import mention


class Foreign:
    """A value from another language, which has its own idea of a field."""

    def follow(self, fields: Sequence[str], owner: str) -> Any:
        """Return what `fields` lead to from this value, which the source calls `owner`."""
        raise NotImplementedError


def read_fields(value: Any, path: Any) -> Any:
    """Follow `path`, whose first name is only what the source called `value`."""
    for depth in range(1, len(path)):
        if isinstance(value, Foreign):
            return value.follow(path[depth:], ".".join(path[:depth]))
        value = _read(value, path[depth], path[:depth])
    return value


def _read(value: Any, name: str, before: Sequence[str]) -> Any:
    if isinstance(value, Record) and name in value.fields:
        return value.fields[name]
    if isinstance(value, Unknown):
        return value
    owner = ".".join(before)
    if isinstance(value, Record):
        near = did_you_mean(name, value.fields)
        raise EshkolError(
            "no-such-field",
            f"{value.name or owner} has no field {name}",
            hint=near or f"its fields: {listing(value.fields)}",
        )
    if isinstance(value, List | Vector) and name.isascii() and name.isdigit():
        items = value.items if isinstance(value, Vector) else list(value)
        if int(name) < len(items):
            return items[int(name)]
        message = f"{owner} has {counted(len(items), 'element')}, so there is no {owner}.{name}"
        raise EshkolError("no-such-field", message)
    raise EshkolError("no-such-field", f"{owner} is {mention(value)}, which has no field {name}")
