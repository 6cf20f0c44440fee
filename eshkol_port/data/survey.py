"""One pass over all the examples, before any is trained on: are they sound, and alike?"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eshkol_lang.errors import listing
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.data.records import key_of
from eshkol_port.data.table import PARTNER, TARGET, Table, elements_of, is_ragged, is_text, refusal
from eshkol_port.data.tokens import Roles
from eshkol_port.files.arrays import bytes_of
from eshkol_port.model.inputs import Input


class Survey:
    """`digest` tells these examples from any others. `classes` are a target's names, by key.

    `most_tokens` is the length of the longest sequence.
    """

    def __init__(self, inputs: Sequence[Input], limits: Mapping[str, int], longest: int) -> None:
        self.digest, self.classes = hashlib.sha256(), dict[str, str]()
        self.most_tokens = 0
        self._roles, self._longest = Roles(inputs), longest
        self._limits = {**limits, PARTNER: limits.get(str(self._roles.ids))}
        self._dtypes = {x.name: x.pattern.dtype for x in inputs if x.pattern and x.pattern.dtype}
        self._first: tuple[str, dict[str, str]] | None = None

    def __call__(self, table: Table) -> int:
        """Return the count of the table's examples."""
        self._require_alike(table)
        for name, column in table.columns.items():
            if name == TARGET and is_text(column):
                self.classes = {key_of(x): str(x) for x in np.unique(column)[::-1]} | self.classes
            elif not is_text(column):
                self._require_sound(table, name)
            if is_ragged(column):
                self._require_sequences(table, name)
                self.digest.update(bytes_of(lengths := np.array([*map(len, column)])))
                self.most_tokens = max(self.most_tokens, int(lengths.max(initial=0)))
            elements = elements_of(column)
            self.digest.update(
                str(column.tolist()).encode() if is_text(column) else bytes_of(elements)
            )
        return len(table)

    def _require_alike(self, table: Table) -> None:
        kinds = {name: _kind(column) for name, column in table.columns.items()}
        kinds |= {name: str(value) for name, value in table.settings.items()}
        source, first = self._first = self._first or (table.source, kinds)
        for name in sorted(first.keys() | kinds.keys()):
            before, now = (each.get(name, "absent") for each in (first, kinds))
            if before != now:
                message = f"{name} is {before} in {source or 'the data'}, but {now} in"
                raise refusal(
                    f"{message} {table.source or 'the validation data'}", "make them alike"
                )

    def _require_sound(self, table: Table, name: str) -> None:
        def refuse(is_wrong: Any, problem: str, hint: str = "correct that example") -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                if found := table.first(name, is_wrong):
                    raise refusal(f"{found[1]} holds {found[0]}{problem}", hint)

        may_mask = name != TARGET and table.lines is None
        hint = "remove that example, or fill in its value"
        refuse(lambda x: ~np.isfinite(x) & ~(may_mask & (x < 0)), "", hint)
        if (dtype := self._dtypes.get(name)) is not None:
            refuse(lambda x: _is_lost(x, dtype), f", which is no {dtypes.name_of(dtype)}")
        if limit := self._limits.get(name):
            refuse(
                lambda x: (x < 0) | (x >= limit),
                f", but the model has only the ids 0 to {limit - 1}",
                "correct that example, and check that the tokenizer is the model's own",
            )

    def _require_sequences(self, table: Table, name: str) -> None:
        has_ids = is_ragged(table.columns.get(str(self._roles.ids), np.zeros(0)))
        if not has_ids or name not in (self._roles.ids, PARTNER, TARGET, *self._roles.implied):
            shown = listing(sorted({len(row) for row in table.columns[name]}))
            message = f"the rows of {name} in {table.source} have the lengths {shown}"
            raise refusal(message, "only token ids are padded: give the rows one length")
        tokens = table.columns[name if name == PARTNER else str(self._roles.ids)]
        for row, (own, ids) in enumerate(zip(table.columns[name], tokens, strict=True)):
            if len(own) != len(ids) or not 0 < len(own) <= self._longest:
                wanted = len(ids) if len(own) != len(ids) else f"1 to {self._longest}"
                message = f"{table.place(row, name)} has {len(own)} elements"
                raise refusal(f"{message}, and not {wanted}", "correct it, or change --max-length")


def _kind(column: np.ndarray) -> str:
    if is_ragged(column):
        return "a sequence"
    return f"{'text' if is_text(column) else 'numbers'} {show_shape(['n', *column.shape[1:]])}"


def _is_lost(x: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    if x.dtype == dtype:
        return np.zeros(0, bool)
    stored = x.astype(dtype)
    return np.isfinite(x) & ~np.isfinite(stored) if dtypes.is_float(dtype) else stored != x
