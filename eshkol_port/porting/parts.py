"""Cutting a long body into functions: one for each module of weights, and one for each mask."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.names import common_start
from eshkol_port.porting.steps import Block, Path, Run, Step, Wiring, blocks_of
from eshkol_port.rewriting.views import VIEWS

_SHORT_BODY = 10
_SHORT_FORWARD = 6
_SMALLEST_PART = 4
_MOST_INPUTS = 6
_MOST_EXTRAS = 2
_FARTHEST_JOIN = 32


def cut_parts(
    body: Block, wiring: Wiring, paths: Mapping[Abstract, Path], short: int = _SHORT_FORWARD
) -> None:
    """Make blocks of the parts of `body`, and of theirs, and settle which weights each owns."""
    if len(body.steps) > short:
        cutter = _Cutter(body, wiring, paths)
        parts = [*cutter.modules(body.home, cutter.anchors), *cutter.preparations()]
        rest = (step for step in body.steps if step not in cutter.taken)
        wanted = (value for step in body.steps for value in step.values)
        body.steps = wiring.ordered([*rest, *parts], [*body.values, *wanted])
    for step in body.steps:
        if isinstance(step, Run):
            _house_items(step, body, wiring, paths)
        for block in blocks_of(step):
            block.inputs += [weight for weight in block.weights if weight not in block.owns]
            cut_parts(block, wiring, paths, _SHORT_BODY)


def _house_items(run: Run, body: Block, wiring: Wiring, paths: Mapping[Abstract, Path]) -> None:
    """An item owns the weights that it alone reads. If there are none, the items share them all."""
    private = [body.owns.intersection(wiring.private_weights([block])) for block in run.blocks]
    is_tied = not any(private)
    for block, weights in zip(run.blocks, private, strict=True):
        block.owns = body.owns.intersection(block.weights) if is_tied else weights
        block.home = common_start(paths[weight][:-1] for weight in block.owns)
    depth = len(common_start(block.home for block in run.blocks if block.owns)) + 1
    for block in run.blocks:
        block.home = block.home[:depth] if block.owns else body.home


def _groups(home: Path, anchors: Mapping[Step, Path]) -> dict[Path, dict[Step, Path]]:
    groups: defaultdict[Path, dict[Step, Path]] = defaultdict(dict)
    for step, path in anchors.items():
        if len(path) > len(home):
            groups[path[: len(home) + 1]][step] = path
    return groups


def _is_list(path: Path, anchors: Mapping[Step, Path]) -> bool:
    return any(isinstance(step, Run) and own == path for step, own in anchors.items())


class _Cutter:
    """`anchors` are the steps that read weights, each with the path that holds those."""

    def __init__(self, body: Block, wiring: Wiring, paths: Mapping[Abstract, Path]) -> None:
        self.body, self.wiring, self.paths = body, wiring, paths
        self.order = {step: position for position, step in enumerate(body.steps)}
        self.makers = {value: step for step in body.steps for value in step.values}
        self.readers: defaultdict[Step, list[Step]] = defaultdict(list)
        self.anchors: dict[Step, Path] = {}
        self.weighted: set[Step] = set()
        self.taken: set[Step] = set()
        for step in body.steps:
            for source in self._sources(step):
                self.readers[source].append(step)
            if own := body.owns.intersection(self._untied_weights(step)):
                self.anchors[step] = common_start(paths[weight][:-1] for weight in own)
            if step in self.anchors or not self.weighted.isdisjoint(self._sources(step)):
                self.weighted.add(step)

    def _untied_weights(self, step: Step) -> list[Abstract]:
        """One that is read in slices is not tied, though it has several readers."""
        read = self.wiring.weights([step])
        readers = (reader for weight in read for reader in self.wiring.readers[weight])
        is_sliced = all(reader and reader.op is ops.slice_ for reader in readers)
        return read if is_sliced else self.wiring.private_weights([step])

    def _sources(self, step: Step) -> list[Step]:
        return list({self.makers[x]: None for x in self.wiring.reads(step) if x in self.makers})

    def modules(self, home: Path, anchors: Mapping[Step, Path]) -> Iterator[Block]:
        for path, members in _groups(home, anchors).items():
            steps = None if _is_list(path, members) else self._module(list(members))
            if steps and self._is_telling(steps, members) and (block := self._part(steps)):
                block.home = common_start(members.values())
                own = (x for x in block.weights if self.paths[x][: len(block.home)] == block.home)
                block.owns = self.body.owns.intersection(own)
                yield block
            else:
                yield from self.modules(path, members)

    def _is_telling(self, steps: set[Step], anchors: Mapping[Step, Path]) -> bool:
        """A module is no function if it is one small layer, or little more than a module in it."""
        inner = _groups(common_start(anchors.values()), anchors).items()
        modules = (self._module(list(group)) for path, group in inner if not _is_list(path, group))
        largest = max(map(len, filter(None, modules)), default=0)
        is_wrapper = largest > _SMALLEST_PART and len(steps) - largest < _SMALLEST_PART
        return not is_wrapper and (len(anchors) > 1 or len(steps) > _SHORT_FORWARD)

    def _module(self, anchors: Sequence[Step]) -> set[Step] | None:
        """Return the anchors, what lies between them, and what joins their results into one."""
        start, stop = self.order[anchors[0]], self.order[anchors[-1]]
        if stop - start > _FARTHEST_JOIN * len(anchors):
            return None
        after, before, between = set(anchors), set(anchors), self.body.steps[start : stop + 1]
        for step in between:
            after.update([step] if not after.isdisjoint(self._sources(step)) else ())
        for step in reversed(between):
            before.update(self._sources(step) if step in before else ())
        members = after & before
        for _ in range(_FARTHEST_JOIN):
            outside = {r for step in members for r in self.readers[step] if r not in members}
            exits = [s for s in members if not members.issuperset(self.readers[s])]
            following = min(outside, key=self.order.__getitem__, default=None)
            is_view = len(outside) == 1 and getattr(following, "op", None) in VIEWS
            if following is None or following in self.anchors or not (exits[1:] or is_view):
                break
            members.add(following)
        foreign = (step in self.anchors and step not in anchors for step in members)
        return None if any(foreign) else self._with_preparations(members)

    def _with_preparations(self, members: set[Step]) -> set[Step]:
        waiting = list(members)
        while waiting:
            for source in self._sources(waiting.pop()):
                is_free = source not in members and source not in self.weighted
                if is_free and members.issuperset(self.readers[source]):
                    members.add(source)
                    waiting.append(source)
        return members

    def preparations(self) -> Iterator[Block]:
        """Yield the connected steps that no weight goes into, and those that nothing else does."""
        stored: set[Value] = set(self.body.owns)
        rearranging = []
        for step in self.body.steps:
            if step in self.weighted and stored.issuperset(self.wiring.reads(step)):
                stored.update(step.values)
                rearranging.append(step)
        yield from self._connected(step for step in self.body.steps if step not in self.weighted)
        yield from self._connected(rearranging)

    def _connected(self, steps: Iterable[Step]) -> Iterator[Block]:
        free = [step for step in steps if step not in self.taken]
        left = set(free)
        for first in (step for step in free if step in left):
            group = [first]
            for step in group:
                left.discard(step)
                near = dict.fromkeys((*self._sources(step), *self.readers[step]))
                group += filter(left.__contains__, near)
                left.difference_update(near)
            if block := self._part(set(group)):
                yield block

    def _part(self, members: set[Step]) -> Block | None:
        """Return the steps as a block, if that is worth a function and can be called at once."""
        left = len(self.body.steps) - len(members)
        if len(members) < _SMALLEST_PART or left < 3 or not self.taken.isdisjoint(members):
            return None
        steps = sorted(members, key=self.order.__getitem__)
        is_weighted, results = not self.weighted.isdisjoint(members), self._leaving(steps)
        if not 0 < len(results) <= 1 + _MOST_EXTRAS:
            return None
        if type(result := results[-1 if is_weighted else 0]) is not Abstract:
            return None
        block = self.wiring.block(steps, result)
        passed = len(block.inputs) + (0 if is_weighted else len(block.weights))
        if passed > _MOST_INPUTS or not self._is_at_once(steps, is_weighted):
            return None
        self.taken |= members
        return block

    def _leaving(self, steps: Sequence[Step]) -> list[Value]:
        inside = set(steps)
        readers = {r for step in steps for r in self.readers[step] if r not in inside}
        read = {*self.body.values, *(x for reader in readers for x in self.wiring.reads(reader))}
        return [value for step in steps for value in step.values if value in read]

    def _is_at_once(self, steps: Sequence[Step], is_weighted: bool) -> bool:
        """Return whether nothing that the steps read can depend on what they give.

        It cannot if they read only the body's inputs, or if their readers all come after the last.
        """
        inside, last = set(steps), self.order[steps[-1]]
        readers = (r for step in steps for r in self.readers[step] if r not in inside)
        return not is_weighted or all(self.order[reader] > last for reader in readers)
