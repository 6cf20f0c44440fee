"""Which fields of a file of records are which of a model's inputs, and which the target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from eshkol_lang.errors import counted, listing
from eshkol_port.data.numerals import Numerals, is_numeral
from eshkol_port.data.records import Records, key_of
from eshkol_port.data.table import PARTNER, TARGET, Table, is_ragged, ragged, refusal
from eshkol_port.data.tokens import Roles, Tokenizer
from eshkol_port.model.inputs import Input

_TARGETS = TARGET, "label", "labels", "class"
_TEXTS = "text", "sentence"
_MISSING = "na", "n/a", "#n/a", "nan", "null", "?"


@dataclass
class Layout:
    """`texts` and `targets` are the columns that the user has named.

    Two texts are one sequence, unless they `are_partners`. `features` are the columns that the
    first file had for a model's only input, so that later ones may have them in another order.
    Unless it `needs_target`, only one that is a sequence is kept.
    """

    inputs: Sequence[Input]
    roles: Roles
    tokenizer: Tokenizer | None = None
    texts: Sequence[str] = ()
    targets: Sequence[str] = ()
    needs_target: bool = True
    are_partners: bool = False
    features: Sequence[str] = ()
    chosen_targets: Sequence[str] = ()
    cut: dict[str, int] = field(default_factory=dict)

    def expected_names(self) -> list[str]:
        usual = [*(_TEXTS if self.tokenizer else ()), *(each.name for each in self.inputs)]
        return [*self.targets, *self.texts] or [*_TARGETS, *usual]

    def table(self, records: Records) -> Table:
        numerals, names = Numerals(records), {key_of(each.name) for each in self.inputs}
        targets = self.targets or [x for x in _TARGETS if x in records.fields.keys() - names][:1]
        others = [name for name in records.fields if name not in map(key_of, targets)]
        if self.tokenizer and key_of(str(self.roles.ids)) not in records.fields:
            columns = self._tokens(records, self.tokenizer, others)
        else:
            columns = self._numbers(records, numerals, others)
        self.chosen_targets = targets
        if targets and (self.needs_target or _holds_lists(records, targets[0])):
            columns[TARGET] = _target(records, numerals, targets)
        return Table(
            self._as_sequences(columns, len(targets) == 1),
            source=records.source,
            lines=records.lines,
        )

    def _tokens(
        self, records: Records, tokenizer: Tokenizer, others: list[str]
    ) -> dict[str, np.ndarray]:
        names = self.texts or [name for name in _TEXTS if name in others][:1] or others
        if not (self.texts or len(names) == 1):
            message = f"{records.source} has no column named text, but {listing(records.fields)}"
            raise refusal(message, "name one with --text-column")
        texts = [_texts(records, name) for name in names]
        is_joined = len(texts) == 2 and not self.are_partners
        ids, types, self.cut[records.source] = tokenizer.encoded(
            list(zip(*texts, strict=True)) if is_joined else texts[0]
        )
        columns = {str(self.roles.ids): ids}
        if is_joined and self.roles.types:
            columns[self.roles.types] = types
        if len(texts) == 2 and self.are_partners:
            columns[PARTNER] = tokenizer.encoded(texts[1])[0]
        return columns

    def _numbers(
        self, records: Records, numerals: Numerals, others: list[str]
    ) -> dict[str, np.ndarray]:
        needed = [each for each in self.inputs if each.name not in self.roles.implied]
        if all(key_of(each.name) in others for each in needed):
            given = [each for each in self.inputs if key_of(each.name) in others]
            return {x.name: _fitted(numerals.column(x.name), x) for x in given}
        if self.roles.ids and not all(is_numeral(records.fields[name][0]) for name in others):
            message = f"{records.source} holds text, but the model takes token ids"
            raise refusal(message, "name the model's tokenizer with --tokenizer")
        if len(needed) > 1:
            missing = [each.name for each in needed if key_of(each.name) not in others]
            hint = f"its columns: {listing(records.fields)}"
            raise refusal(f"{records.source} has no column for the input {listing(missing)}", hint)
        self.features = self.features or others
        return {needed[0].name: self._features(records, numerals, needed[0])}

    def _features(self, records: Records, numerals: Numerals, only: Input) -> np.ndarray:
        count, shape = len(self.features), _row_shape(only)
        if count == 1:
            return _fitted(numerals.column(self.features[0]), only)
        if not count or (shape is not None and count != math.prod(shape)):
            raise refusal(
                f"{records.source} has {counted(count, 'column')} besides the target"
                f" ({listing(self.features)}), which do not fill the input {only}",
                "remove the columns that are not inputs, or name the target with --target-column",
            )
        return _fitted(_side_by_side(records, numerals, self.features), only)

    def _as_sequences(
        self, columns: dict[str, np.ndarray], has_one_target: bool
    ) -> dict[str, np.ndarray]:
        """Rows of ids that happen to have one length are padded as any others would be."""
        ids = columns.get(str(self.roles.ids))
        if ids is None or (self.needs_target and not self.roles.mask):
            return columns
        sequences = {self.roles.ids, *self.roles.implied}
        if has_one_target and TARGET in columns and columns[TARGET].dtype.kind == "i":
            sequences |= {TARGET} if columns[TARGET].shape == ids.shape else set()
        return {n: ragged(x) if n in sequences and x.ndim == 2 else x for n, x in columns.items()}

    def note(self) -> str | None:
        if not self.features[1:]:
            return None
        target = f", and the target is {listing(self.chosen_targets)}" * bool(self.chosen_targets)
        return f"the input is the columns {listing(self.features)}, in that order{target}"


def _holds_lists(records: Records, name: str) -> bool:
    first = records.fields[key_of(name)][0] if key_of(name) in records.fields else None
    return isinstance(first, list) or str(first).lstrip().startswith("[")


def _texts(records: Records, name: str) -> list[str]:
    values = records.column(name)
    for row, value in enumerate(values):
        if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
            raise refusal(f"{name} on {records.place(row)} is not text", "correct that example")
    return [value.strip() for value in values]


def _row_shape(given: Input) -> tuple[int, ...] | None:
    shape = given.pattern and given.pattern.shape
    is_fixed = shape and all(isinstance(size, int) for size in shape[1:]) and shape[0] is not ...
    return tuple(shape[1:]) if is_fixed else None  # type: ignore[arg-type, index]


def _fitted(column: np.ndarray, given: Input) -> np.ndarray:
    """Give a number or a flat list the shape that the input has for one example."""
    shape = _row_shape(given)
    if shape is None or is_ragged(column) or column.ndim > 2 or column[0].size != math.prod(shape):
        return column
    return column.reshape(-1, *shape)


def _side_by_side(records: Records, numerals: Numerals, names: Sequence[str]) -> np.ndarray:
    columns = {name: numerals.column(name) for name in names}
    if lists := [name for name, x in columns.items() if x.ndim > 1 or is_ragged(x)]:
        raise refusal(f"{listing(lists)} in {records.source} must hold one number for each example")
    return np.stack(list(columns.values()), 1)


def _target(records: Records, numerals: Numerals, names: Sequence[str]) -> np.ndarray:
    """A column that is mostly words holds the names of classes."""
    if len(names) > 1:
        return _side_by_side(records, numerals, names)
    values = records.column(names[0])
    if 2 * sum(map(is_numeral, values)) < len(values):
        for row, value in enumerate(values):
            if key_of(str(value)) in _MISSING:
                message = f"{names[0]} is {value} on {records.place(row)}, which marks no class"
                raise refusal(message, "fill it in, or remove that example")
        return np.array([str(value).strip() for value in values], str)
    return numerals.column(names[0])
