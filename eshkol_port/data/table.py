"""Examples in memory, which know where they came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError

TARGET = "target"
IGNORED = -100
"""In a target for each token, it marks one that does not count."""

PARTNER = "%partner"
"""The column with the tokens of a second text, which belongs with the first."""

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Table:
    """Each column has a row for each example. `settings` are inputs of rank 0, which all share.

    `lines` holds the line of `source` on which each example starts, if that is a file of text.
    """

    columns: Columns
    settings: Columns = field(default_factory=dict)
    source: str = ""
    lines: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: column[rows] for name, column in self.columns.items()}

    def place(self, row: int, name: str) -> str:
        if self.lines is not None:
            return f"{name} on line {self.lines[row]} of {self.source}"
        return f"row {row} of {name}" + (f" in {self.source}" if self.source else "")

    def first(self, name: str, is_wanted: Any) -> tuple[Any, str] | None:
        """Return the first element of a column that `is_wanted` marks, and its place."""
        column = self.columns[name]
        elements = elements_of(column)
        if not len(found := np.argwhere(is_wanted(elements))):
            return None
        row = found[0, 0]
        if is_ragged(column):
            row = np.searchsorted(np.cumsum([*map(len, column)]), row, side="right")
        return elements[tuple(found[0])], self.place(int(row), name)


def ragged(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Return a column of vectors that may differ in length."""
    return np.fromiter(rows, object)


def is_ragged(column: np.ndarray) -> bool:
    return column.dtype == object


def elements_of(column: np.ndarray) -> np.ndarray:
    """Return a ragged column's rows end to end, and any other as it is."""
    return np.concatenate(list(column)) if is_ragged(column) else column


def is_text(column: np.ndarray) -> bool:
    return column.dtype.kind in "UT"


def refusal(message: str, hint: str | None = None) -> EshkolError:
    return EshkolError("data", message, hint=hint)
