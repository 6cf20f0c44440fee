"""Examples in shards, one of which is in memory at a time, and the order of drawing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise

import numpy as np

from eshkol_lang.errors import counted
from eshkol_port.data.sources import Shard
from eshkol_port.data.table import Columns, Table, refusal

# Each use of the seed has a stream of its own.
_SPLIT, _SHARDS, _ROWS = range(3)


class Shelf:
    """It keeps the shard that was read last."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._held: dict[int, Table] = {}
        self._is_finished = False

    def __getitem__(self, number: int) -> Table:
        if number not in self._held:
            self._held.clear()
            self._held[number], self._is_finished = self.shards[number](), False
        return self._held[number]

    def finished(self, finish: Callable[[Table], Table], number: int) -> Table:
        """Return a shard as `finish` leaves it, which is called once for each reading."""
        if number not in self._held or not self._is_finished:
            self._held[number], self._is_finished = finish(self[number]), True
        return self._held[number]


@dataclass(frozen=True)
class Dataset:
    """`rows` gives those of a shard that belong to it, and `counts` how many they are."""

    table: Callable[[int], Table]
    counts: Sequence[int]
    rows: Callable[[int], np.ndarray]

    @classmethod
    def whole(cls, table: Callable[[int], Table], counts: Sequence[int]) -> Dataset:
        return cls(table, counts, lambda shard: np.arange(counts[shard]))

    def __len__(self) -> int:
        return sum(self.counts)

    def tables(self) -> Iterator[Table]:
        return map(self.table, range(len(self.counts)))

    def split(self, share: float, seed: int) -> tuple[Dataset, Dataset]:
        """Return the examples to train on, and a `share` of each shard that is held out."""
        ends = (round(share * total) for total in accumulate(self.counts, initial=0))
        held = [end - start for start, end in pairwise(ends)]
        kept = [total - out for total, out in zip(self.counts, held, strict=True)]
        if not (sum(held) and sum(kept)):
            message = f"a share of {share} does not split {counted(len(self), 'example')} in two"
            raise refusal(message, "change --validation")

        def drawn(shard: int) -> np.ndarray:
            return np.random.default_rng([seed, _SPLIT, shard]).permutation(self.rows(shard))

        return (
            replace(self, counts=kept, rows=lambda n: np.sort(drawn(n)[held[n] :])),
            replace(self, counts=held, rows=lambda n: np.sort(drawn(n)[: held[n]])),
        )

    def once(self, size: int) -> Iterator[Columns]:
        """Yield every example, in order. The last batch may be smaller."""
        shards = (n for n, total in enumerate(self.counts) if total)
        return self._batches(((n, self.rows(n)) for n in shards), size)

    def forever(self, size: int, seed: int | None, skipped: int = 0) -> Iterator[Columns]:
        """Yield batches of one size. A pass's last examples join the next pass's first.

        The order depends only on `seed`, so a count of `skipped` batches is all the state there is.
        """
        return self._batches(self._passes(seed, skipped * size), size)

    def _passes(self, seed: int | None, skipped: int) -> Iterator[tuple[int, np.ndarray]]:
        def shuffled(items: np.ndarray, *stream: int) -> np.ndarray:
            if seed is None:
                return items
            return np.random.default_rng([seed, *stream]).permutation(items)

        first, skipped = divmod(skipped, len(self))
        for epoch in count(first):
            for shard in shuffled(np.arange(len(self.counts)), _SHARDS, epoch):
                if skipped < self.counts[shard]:
                    yield shard, shuffled(self.rows(shard), _ROWS, epoch, shard)[skipped:]
                skipped = max(0, skipped - self.counts[shard])

    def _batches(self, parts: Iterable[tuple[int, np.ndarray]], size: int) -> Iterator[Columns]:
        pieces, missing = list[Columns](), size
        for shard, rows in parts:
            while len(rows):
                pieces.append(self.table(shard).take(taken := rows[:missing]))
                rows, missing = rows[missing:], missing - len(taken)
                if not missing:
                    yield _joined(pieces)
                    pieces, missing = [], size
        if pieces:
            yield _joined(pieces)


def _joined(pieces: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}
