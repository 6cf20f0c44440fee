"""The inputs and outputs that a model has for each layer, such as a cache, as lists of records."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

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
    """Part one layer's names, such as `past.0.key`. `roles` stand in if those say nothing."""
    words = [tuple(re.findall(r"[^\W\d_]+|\d+", name)) for name in names]
    stem = tuple(takewhile(str.isalpha, common_start(words)))
    fields = ["_".join(filter(str.isalpha, each[len(stem) :])) for each in words]
    if not all(fields) or len(set(fields)) < len(fields):
        repeats = Counter(roles)
        fields = [f"{role}_{i}" if repeats[role] > 1 else role for i, role in enumerate(roles, 1)]
    title = word("_".join(stem))
    return title if len(title) > 3 else None, fields
