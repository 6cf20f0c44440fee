"""The spines of a graph: the chains of values through which all that came before them passes.

A network's layers lie end to end on a spine. It is a path in the tree of post-dominators.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.steps import Step, Wiring, nodes_in
from eshkol_port.rewriting.views import VIEWS

Source = Step | Value
"""A step, or a value that comes from outside the steps."""

_SLIGHT = 8


class Spines:
    """The deepest output has first claim on the steps. Other outputs only tap what it needs."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Value], wiring: Wiring) -> None:
        self.wiring, self.outputs = wiring, set(outputs)
        self.makers = {value: step for step in steps for value in step.values}
        self._depths: Counter[Source] = Counter()
        for step in steps:
            before = (self._depths[source] for source in self.sources(step))
            self._depths[step] = 1 + max(before, default=0)
        last = (self.makers[x] for x in outputs if x in self.makers)
        collected = (self._last_collected(step) for step in steps)
        sinks = [
            *filter(None, collected),
            *sorted(last, key=self._depths.__getitem__, reverse=True),
        ]
        self._owners = self._claims(sinks)
        self.readers: defaultdict[Source, list[Step]] = defaultdict(list)
        self.taps: defaultdict[Source, list[Step]] = defaultdict(list)
        for step in steps:
            for source in self.sources(step):
                is_own = self._owners[source] is self._owners[step]
                (self.readers if is_own else self.taps)[source].append(step)
        self._order = {step: position for position, step in enumerate(steps)}
        self._parents: dict[Source, Step] = {}
        self._children: defaultdict[Source, list[Source]] = defaultdict(list)
        outside = [source for source in self.readers if source not in self._order]
        for source in (*reversed(steps), *outside):
            if self.readers[source]:
                self._parents[source] = self._meeting(self.readers[source])
                self._children[self._parents[source]].append(source)
        self._bulks: Counter[Source] = Counter()
        for step in steps:
            below = sum(map(self._bulks.__getitem__, self._children[step]))
            self._bulks[step] = below + sum(1 for _ in nodes_in([step]))

    def sources(self, step: Step) -> list[Source]:
        read = (x for x in self.wiring.reads(step) if x not in self.wiring.graph.weights)
        return list(dict.fromkeys(self.makers.get(value, value) for value in read))

    def _last_collected(self, step: Step) -> Step | None:
        """A join of each layer's result is as good as an output for each, and ends their spine."""
        if not (isinstance(step, Node) and step.op in (ops.concat, ops.stack)):
            return None
        parts = [part for part in self.sources(step) if isinstance(part, Node)]
        results = [part.call["x"] if part.op in VIEWS else part.values[0] for part in parts]
        passed_on = {result for result in results if len(self.wiring.readers[result]) > 1}
        is_chain = len(passed_on) > 1 and len(passed_on) == len(self.wiring.reads(step)) - 1
        return max(parts, key=self._depths.__getitem__) if is_chain else None

    def _claims(self, sinks: Sequence[Step]) -> dict[Source, Step]:
        owners: dict[Source, Step] = {}
        for sink in sinks:
            waiting: list[Source] = [sink]
            while waiting:
                if (source := waiting.pop()) not in owners:
                    owners[source] = sink
                    waiting += self.sources(source) if isinstance(source, Step) else ()
        return owners

    def _meeting(self, readers: Sequence[Step]) -> Step:
        """Return the first step through which all that `readers` give must pass."""
        found = readers[0]
        for other in readers[1:]:
            while found is not other:
                earlier, found = sorted((found, other), key=self._order.__getitem__)
                other = self._parents[earlier]
        return found

    def _previous(self, step: Step) -> Source | None:
        """Prefer where a residual branch forks off. A mask, which each layer reads, is no such."""

        def is_fork(child: Source) -> bool:
            readers = self.readers[child]
            alike = [
                r for r in readers if isinstance(r, Node) and r.op is getattr(step, "op", None)
            ]
            return len(readers) > 1 and not (step in alike and len(alike) > 1)

        forks = list(filter(is_fork, self._children[step]))
        if weighty := [fork for fork in forks if self._bulks[fork] >= _SLIGHT]:
            return max(weighty, key=self._depths.__getitem__)
        direct = [fork for fork in forks if step in self.readers[fork]]
        choices = direct or forks or self._children[step]
        return max(choices, key=lambda x: (self._bulks[x], _is_float(x)), default=None)

    def value_of(self, source: Source) -> Abstract | None:
        """Return the one tensor that a source passes on along its spine."""
        values = source.values if isinstance(source, Step) else [source]
        if len(values) > 1:
            read = {x for reader in self.readers[source] for x in self.wiring.reads(reader)}
            values = [value for value in values if value in (read or self.outputs)]
        return values[0] if len(values) == 1 and type(values[0]) is Abstract else None

    def __iter__(self) -> Iterator[list[Source]]:
        """Yield each spine from its start, and before those that branch off it."""
        seen: set[Source] = set()
        for step in reversed(self._order):
            spine: list[Source] = []
            source: Source | None = step
            while source is not None and source not in seen:
                seen.add(source)
                spine.append(source)
                source = self._previous(source) if isinstance(source, Step) else None
            yield [each for each in reversed(spine) if self.value_of(each)]

    def between(self, start: Source, end: Source, most: float = float("inf")) -> list[Step] | None:
        """Return the steps after `start` that serve only `end`, unless they are over `most`."""
        assert isinstance(end, Step)
        found, counts = [end], Counter[Source]()
        for step in found:
            for source in self.sources(step):
                counts[source] += 1
                if source is start or not isinstance(source, Step):
                    continue
                is_spent = counts[source] == len(self.readers[source])
                found += [source] if is_spent and self._owners[source] is self._owners[end] else []
            if len(found) > most:
                return None
        return found


def _is_float(source: Source) -> bool:
    return isinstance(source, Abstract) and source.dtype.kind in "fV"
