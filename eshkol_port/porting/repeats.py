"""Finding a network's repeated layers from its structure. Names only say where a layer starts."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.names import common_start
from eshkol_port.porting.spines import Source, Spines
from eshkol_port.porting.steps import Block, Path, Run, Step, Wiring, nodes_in
from eshkol_port.porting.templates import structure

_LONGEST_PERIOD = 48
_LARGEST_LINK = 400
_WORTH_A_FOLD = 6
"""The fewest nodes that a fold must save."""
_WORTH_RENAMING = 5
"""The fewest layers for whose sake weights give up dotted names that no list could hold."""


def fold_repeats(
    steps: list[Step], outputs: Sequence[Value], wiring: Wiring, paths: dict[Abstract, Path]
) -> list[Step]:
    """Return `steps` with their repeats as runs. Paths that no list could hold are dropped."""
    while len(steps) > _WORTH_A_FOLD:
        search = _Search(Spines(steps, outputs, wiring), paths)
        runs = [run for spine in search.spines for run in search.runs_on(spine)]
        if not runs:
            break
        for block in (block for run in runs for block in run.blocks):
            block.steps = fold_repeats(block.steps, block.values, wiring, paths)
        steps = wiring.ordered([*(s for s in steps if s not in search.taken), *runs], outputs)
    return steps


def _stretches(tokens: Sequence[int]) -> list[tuple[range, int]]:
    """Return each stretch that repeats, with its least period. The most repeats come first."""
    found: dict[range, int] = {}
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // 2) + 1):
        start = 0
        for is_equal, group in groupby(map(int.__eq__, tokens, tokens[period:])):
            length = sum(1 for _ in group)
            if is_equal and length >= period:
                found.setdefault(range(start, start + length + period), period)
            start += length
    return sorted(found.items(), key=lambda item: (-(len(item[0]) // item[1]), item[1]))


class _Search:
    def __init__(self, spines: Spines, paths: dict[Abstract, Path]) -> None:
        self.spines, self.wiring, self.paths = spines, spines.wiring, paths
        self.taken: set[Step] = set()

    def runs_on(self, spine: Sequence[Source]) -> Iterator[Run]:
        if len(spine) < 3 or spine[-1] in self.taken:
            return
        links = [self._block(*ends, most=_LARGEST_LINK) for ends in pairwise(spine)]
        kinds: dict[Hashable, int] = {}
        bodies = (structure(link).body if link else object() for link in links)
        tokens = [kinds.setdefault(body, len(kinds)) for body in bodies]
        for stretch, period in _stretches(tokens):
            if spine[stretch[len(stretch) // 2] + 1] not in self.taken:
                cuts = self._cuts(links, stretch, period)
                yield from self._runs([spine[cut] for cut in cuts])

    def _block(self, start: Source, end: Source, most: float = float("inf")) -> Block | None:
        steps = self.spines.between(start, end, most)
        first, result = self.spines.value_of(start), self.spines.value_of(end)
        return self.wiring.block(steps, result, first) if steps and result else None

    def _cuts(self, links: Sequence[Any], stretch: range, period: int) -> range:
        """Return where the layers start: as their names have it, or else at their largest link."""
        named = {at: self._named(links[at].steps) for at in stretch}

        def merit(cuts: range) -> tuple[int, ...]:
            layers = ([p for at in range(*ends) for p in named[at]] for ends in pairwise(cuts))
            first = links[cuts[0]]
            size = sum(weight.ndim for weight in first.weights), len(first.steps)
            return _alike(list(layers)), len(cuts), *size

        return max((range(at, stretch.stop + 1, period) for at in stretch[:period]), key=merit)

    def _named(self, steps: Sequence[Step]) -> list[Path]:
        """A run may have any length, so its first block stands for it."""
        firsts = [step.blocks[0] if isinstance(step, Run) else step for step in steps]
        return [self.paths[x] for x in self.wiring.private_weights(firsts) if x in self.paths]

    def _runs(self, cuts: Sequence[Source]) -> Iterator[Run]:
        blocks = [self._with_taps(self._block(*ends)) for ends in pairwise(cuts)]
        blocks[:0] = self._one_before(cuts[0], blocks[0])
        inside = {value for block in blocks for step in block.steps for value in step.values}

        def kind(block: Block) -> Hashable:
            is_free = self.taken.isdisjoint(block.steps) and inside.isdisjoint(block.inputs[1:])
            return structure(block).body if is_free else block

        for _, alike in groupby(blocks, kind):
            group = list(alike)
            saved = sum(1 for _ in nodes_in(group[1:]))
            if saved >= _WORTH_A_FOLD and self._settle_names(group):
                self.taken.update(step for block in group for step in block.steps)
                self._tap_results(group)
                yield Run(group)

    def _with_taps(self, block: Any) -> Block:
        """Take in the steps that only prepare the block's values to be outputs."""
        steps, inside = list(block.steps), set(block.steps)
        for step in steps:
            for reader in self.spines.taps[step] if block.result not in step.values else ():
                is_plain = isinstance(reader, Node) and not self.wiring.weights([reader])
                if is_plain and reader not in inside and inside >= set(self.spines.sources(reader)):
                    steps.append(reader)
                    inside.add(reader)
        return self.wiring.block(steps, block.result, block.inputs[0])

    def _one_before(self, end: Source, model: Block) -> list[Block]:
        """Return the block like `model` that ends at `end`, if there is one.

        The first layer is on no spine if its input is also read after the last.
        """
        makers, reads, inside = self.spines.makers, self.wiring.reads, set(model.steps)
        twins: dict[Step, Any] = {makers[model.result]: end}
        waiting, first = [makers[model.result]], None
        for step in waiting:
            if not isinstance(twins[step], Step) or len(reads(twins[step])) != len(reads(step)):
                return []
            for theirs, ours in zip(reads(step), reads(twins[step]), strict=True):
                first = ours if theirs is model.inputs[0] else first
                if (maker := makers.get(theirs)) and maker in inside and maker not in twins:
                    twins[maker] = makers.get(ours)
                    waiting.append(maker)
        steps, result = list(dict.fromkeys(twins.values())), self.spines.value_of(end)
        is_closed = all(set(steps).issuperset(self.spines.readers[step]) for step in steps[1:])
        if not (is_closed and result and type(first) is Abstract) or makers.get(first) in steps:
            return []
        return [self._with_taps(self.wiring.block(steps, result, first))]

    def _settle_names(self, blocks: Sequence[Block]) -> bool:
        """Return whether the blocks' weights can be a list. They may lose their paths for that."""
        named = [self._named(block.steps) for block in blocks]
        if _alike(named) == len(blocks):
            return True
        is_worth_it = len(blocks) >= _WORTH_RENAMING and Run not in map(type, blocks[0].steps)
        if not is_worth_it and any(len(path) > 1 for path in named[0]):
            return False
        for weight in (x for block in blocks for x in self.wiring.private_weights([block])):
            self.paths.pop(weight, None)
        return True

    def _tap_results(self, blocks: Sequence[Block]) -> None:
        """A result that the next block is not alone in reading is an extra too."""
        inside = set(nodes_in(blocks))
        tapped = [b for b in blocks[:-1] if not inside.issuperset(self.wiring.readers[b.result])]
        for block in blocks if tapped else ():
            block.extras.append(block.result)


def _alike(layers: Sequence[Sequence[Path]]) -> int:
    """Return the most layers in a row that have the same paths, each in a home of its own."""
    homes = [common_start(path[:-1] for path in paths) for paths in layers]
    depth = len(common_start(homes)) + 1
    if any(layers) and len({home[:depth] for home in homes if home[depth - 1 :]}) < len(layers):
        return 0
    layouts = ([path[depth:] for path in paths] for paths in layers)
    return max((sum(1 for _ in group) for _, group in groupby(layouts)), default=0)
