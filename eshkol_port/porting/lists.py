"""The inputs and outputs that a model has for each layer, such as a cache, as lists of records."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from eshkol_lang.graph.extents import Value
from eshkol_port.porting.names import common_start, word


@dataclass(frozen=True)
class Table:
    """`columns` has, for each field of the records, its value in each layer."""

    title: str
    columns: dict[str, Sequence[Value]]

    def cells(self) -> dict[str, Value]:
        """Return each value by its path within the list."""
        rows = zip(*self.columns.values(), strict=True)
        return {
            f"{layer}.{field}": value
            for layer, row in enumerate(rows)
            for field, value in zip(self.columns, row, strict=True)
        }


def title_and_fields(names: Sequence[str], roles: Sequence[str]) -> tuple[str | None, list[str]]:
    """Part names like `past.0.key`, which are one layer's. `roles` stand in where those say nothing."""
    words = [tuple(re.findall(r"[^\W\d_]+|\d+", name)) for name in names]
    stem = common_start(words)
    stem = stem[: next((i for i, part in enumerate(stem) if part.isdigit()), len(stem))]
    fields = ["_".join(part for part in each[len(stem) :] if not part.isdigit()) for each in words]
    if len(stem) and len(stem[0]) < 3 or not all(fields) or len(set(fields)) < len(fields):
        fields = [
            role if roles.count(role) == 1 else f"{role}_{i + 1}" for i, role in enumerate(roles)
        ]
    title = word("_".join(stem))
    return title if len(title) > 3 else None, fields
