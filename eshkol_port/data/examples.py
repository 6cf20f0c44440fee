"""A model's examples: read, checked, split, and made into batches of its own inputs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from eshkol_lang.errors import counted, listing
from eshkol_port.data.columns import Layout
from eshkol_port.data.dataset import Dataset, Shelf
from eshkol_port.data.limits import id_limits, length_limits
from eshkol_port.data.records import key_of
from eshkol_port.data.sources import Data, shards_of
from eshkol_port.data.survey import Survey
from eshkol_port.data.table import (
    IGNORED,
    PARTNER,
    TARGET,
    Columns,
    Table,
    is_ragged,
    is_text,
    refusal,
)
from eshkol_port.data.tokens import Roles, Tokenizer
from eshkol_port.model.inputs import Input, converted
from eshkol_port.model.model import Model

LABELS = "eshkol.labels"
"""The key, in a model's metadata, of its classes' names as a list in JSON."""

_LONGEST = 512
_LENGTHS = 5
"""Batches are padded to so many lengths at most, since each is compiled."""


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]
    target: np.ndarray


@dataclass(frozen=True)
class Reading:
    """How files are read. Tokens that have no target are their own."""

    tokenizer: Any = None
    texts: Sequence[str] = ()
    targets: Sequence[str] = ()
    longest: int | None = None
    needs_target: bool = True
    has_partners: bool = False


class Examples:
    """`held_out` is there if `validation` is: a share of `data`, or data of its own.

    `columns` holds one example, to show what kinds there are.
    """

    def __init__(
        self, model: Model, data: Data, reading: Reading, validation: Any = None, seed: int = 0
    ) -> None:
        self._inputs = inputs = model._program.inputs
        self.roles = roles = Roles(inputs)
        limits = id_limits(model._graph) if model._graph else {}
        self._longest = roles.fixed_length or _longest(
            model, limits.get(str(roles.positions)), reading.longest
        )
        if reading.tokenizer and not roles.ids:
            raise refusal(
                f"a tokenizer needs an input of token ids, but there is {listing(inputs)}"
            )
        tokenizer = reading.tokenizer and Tokenizer(reading.tokenizer, self._longest)
        self._pad = tokenizer.pad if tokenizer else 0
        self._layout = Layout(
            inputs, roles, tokenizer, reading.texts, reading.targets,
            needs_target=reading.needs_target, are_partners=reading.has_partners,
        )  # fmt: skip
        self._survey = Survey(inputs, limits, self._longest)
        self.training, self.held_out = self._dataset(data), None
        self.classes = _in_order(self._survey.classes, model._provenance.metadata.get(LABELS))
        self._sets = [self.training]
        if isinstance(validation, Real):
            self.training, self.held_out = self.training.split(float(validation), seed)
        elif validation is not None:
            self._sets.append(held_out := self._dataset(validation))
            self.held_out = held_out
        first = self.training.table(0)
        self._settings, self.columns = first.settings, first.take(np.arange(1))
        self.digest = self._survey.digest.hexdigest()

    def _dataset(self, data: Data) -> Dataset:
        shelf = Shelf(shards_of(data, self._layout))
        counts = [self._survey(shelf[number]) for number in range(len(shelf.shards))]
        return Dataset.whole(partial(shelf.finished, self._numbered), counts)

    def _numbered(self, table: Table) -> Table:
        """Return the table with numbers for the names of classes."""
        if TARGET not in table.columns or not is_text(target := table.columns[TARGET]):
            return table
        names, positions = np.unique(target, return_inverse=True)
        known = {key_of(name): number for number, name in enumerate(self.classes)}
        numbers = np.array([known.get(key_of(name), -1) for name in names])[positions]
        if found := table.first(TARGET, lambda _: numbers < 0):
            message = f"the label {found[0]} in {found[1]} is not among the training data's"
            raise refusal(message, f"its classes: {listing(self.classes)}")
        return replace(table, columns={**table.columns, TARGET: numbers})

    def tables(self) -> Iterator[Table]:
        """Yield all the examples, those held out too."""
        return (table for each in self._sets for table in each.tables())

    @property
    def is_padded(self) -> bool:
        return any(map(is_ragged, self.columns.values()))

    def alike(self, drawn: Sequence[Columns]) -> list[Batch]:
        """Return batches of one shape, for which one compilation serves."""
        rows = (row for each in drawn for x in each.values() if is_ragged(x) for row in x)
        length = max(map(len, rows), default=0)
        return [self.batch(each, length) for each in drawn]

    def batch(self, columns: Columns, shortest: int = 0) -> Batch:
        columns = dict(columns)
        ids = str(self.roles.ids)
        if PARTNER in columns:
            columns[TARGET] = np.tile(np.arange(len(columns[ids])), 2)
            columns[ids] = np.concatenate([columns[ids], columns.pop(PARTNER)])
        lengths = None
        if any(map(is_ragged, columns.values())):
            lengths = np.array([*map(len, columns[ids])])
            shortest = max(shortest, -(-self._survey.most_tokens // 2 ** (_LENGTHS - 1)))
            columns = self.roles.padded(columns, shortest, self._longest, self._pad)
        if (target := columns.pop(TARGET, None)) is None:
            target = self._next_tokens(columns, lengths) if self.roles.ids else np.zeros(0)
        arrays = {
            x.name: _as_declared(columns[x.name], x) for x in self._inputs if x.name in columns
        }
        arrays |= {x.name: target for x in self._inputs if x.name == TARGET}
        return Batch(converted(self._inputs, {**self._settings, **arrays}), target)

    def _next_tokens(self, columns: Columns, lengths: np.ndarray | None) -> np.ndarray:
        ids = columns[str(self.roles.ids)].astype(np.int64)
        is_token = np.full(ids.shape, True)
        if lengths is not None:
            is_token &= np.arange(ids.shape[1]) < lengths[:, None]
        if self.roles.mask:
            is_token &= columns[self.roles.mask] != 0
        # Nothing predicts the first token, after padding on the left or without it.
        ids[:, :1] = IGNORED
        ids[:, 1:][~(is_token[:, 1:] & is_token[:, :-1])] = IGNORED
        return ids

    def notes(self) -> Iterator[str]:
        yield from filter(None, [self._layout.note()])
        if self.classes:
            yield f"the classes are {listing(f'{n} {x}' for n, x in enumerate(self.classes))}"
        if cut := sum(self._layout.cut.values()):
            yield f"{counted(cut, 'text')} had more than {self._longest} tokens, and lost the rest"


def _longest(model: Model, positions: int | None, asked: int | None) -> int:
    tables = length_limits(model._graph) if model._graph else []
    limits = [*model._provenance.largest_sizes.values(), *tables, *filter(None, [positions])]
    if asked and asked > min(limits, default=asked):
        raise refusal(f"the model takes at most {min(limits)} tokens", "lower --max-length")
    return asked or min([_LONGEST, *limits])


def _in_order(classes: Mapping[str, str], recorded: str | None) -> list[str]:
    """A model that has learnt these classes keeps their numbers."""
    with suppress(ValueError, TypeError):
        if classes and classes.keys() <= set(map(key_of, earlier := json.loads(recorded or "[]"))):
            return list(earlier)
    return [classes[key] for key in sorted(classes)]


def _as_declared(column: np.ndarray, given: Input) -> np.ndarray:
    """The survey has seen that nothing is lost."""
    dtype = given.pattern.dtype if given.pattern else None
    return column if dtype is None else column.astype(dtype, copy=False)
