"""The steps of a program: nodes, blocks of them that become calls, and runs that become folds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from eshkol_lang.graph.extents import Extents, UnknownSize, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Size

Path = tuple[str, ...]


@dataclass(eq=False)
class Block:
    """Steps that give a `result`, and perhaps `extras` that are read outside as well.

    It finds the weights that it `owns` in the record at `home`. Any others are among its `inputs`.
    The first input of a block that `is_item` of a run is the result of the one before.
    """

    steps: list[Step]
    inputs: list[Value]
    result: Abstract
    extras: list[Value]
    weights: list[Abstract]
    is_item: bool = False
    home: Path = ()
    owns: set[Abstract] = field(default_factory=set)

    @property
    def values(self) -> list[Value]:
        return list(dict.fromkeys([self.result, *self.extras]))

    @property
    def sizes(self) -> list[Size]:
        return [value for value in self.inputs if isinstance(value, Size)]


@dataclass(eq=False)
class Run:
    blocks: list[Block]

    @property
    def values(self) -> list[Value]:
        extras = (value for block in self.blocks for value in block.extras)
        return list(dict.fromkeys([self.blocks[-1].result, *extras]))

    @property
    def sizes(self) -> list[Size]:
        return [size for block in self.blocks for size in block.sizes]

    @property
    def columns(self) -> list[tuple[Value, ...]]:
        """What each block gets for each input but the first."""
        return list(zip(*(block.inputs[1:] for block in self.blocks), strict=True))


Step = Node | Block | Run


def blocks_of(step: Step) -> list[Block]:
    return step.blocks if isinstance(step, Run) else [step] if isinstance(step, Block) else []


def nodes_in(steps: Iterable[Step]) -> Iterator[Node]:
    for step in steps:
        if isinstance(step, Node):
            yield step
        for block in blocks_of(step):
            yield from nodes_in(block.steps)


class Wiring:
    """What each step reads, and which nodes read each value. None stands for being an output."""

    def __init__(self, graph: Graph) -> None:
        self.graph, given = graph, Extents(graph.inputs.values())
        self._reads: dict[Node | None, list[Value]] = {}
        for node, needed in graph.needs().items():
            with suppress(UnknownSize):  # Most sizes can be had without reading anything more.
                if node:
                    given.extended(operands := node.operands).sources(node.sizes)
                    needed = [*operands]
            self._reads[node] = [x for x in needed if getattr(x, "content", None) is None]
        self.outputs = self._reads[None]
        self.nodes = self.ordered(graph.nodes, self.outputs)
        self.readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for reader in (*nodes_in(self.nodes), None):
            for value in dict.fromkeys(self._reads[reader]):
                self.readers[value].append(reader)
        for subgraph in list(graph.graphs())[:-1]:  # Its own node stands for it, to outer values.
            own = subgraph.producers()
            for reader, needed in subgraph.needs().items():
                for value in filter(own.__contains__, needed):
                    self.readers[value].append(reader)

    def reads(self, step: Step) -> list[Value]:
        if isinstance(step, Node):
            return self._reads[step]
        if isinstance(step, Block):
            return [*step.inputs, *step.weights]
        others = (x for block in step.blocks for x in (*block.inputs[1:], *block.weights))
        return [*dict.fromkeys(others), step.blocks[0].inputs[0]]

    def weights(self, steps: Iterable[Step]) -> list[Abstract]:
        read = dict.fromkeys(value for step in steps for value in self.reads(step))
        return [x for x in read if isinstance(x, Abstract) and x in self.graph.weights]

    def private_weights(self, steps: Sequence[Step]) -> list[Abstract]:
        inside = set(nodes_in(steps))
        return [x for x in self.weights(steps) if not self._escapes(x, inside)]

    def _escapes(self, value: Value, inside: set[Node]) -> bool:
        return len(self.readers[value]) > len(inside) or not inside.issuperset(self.readers[value])

    def ordered(self, steps: Iterable[Step], wanted: Iterable[Value]) -> list[Step]:
        """Return the steps that `wanted` needs, each just after its operands, from left to right.

        So equal structures come in one order, whatever order the file had.
        """
        makers = {value: step for step in steps for value in step.values}
        done: dict[Step, None] = {}
        waiting = [(makers[x], False) for x in reversed(list(wanted)) if x in makers]
        while waiting:
            step, is_ready = waiting.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                operands = (makers[x] for x in reversed(self.reads(step)) if x in makers)
                waiting += [(step, True), *((operand, False) for operand in operands)]
        return list(done)

    def block(self, steps: Sequence[Step], result: Abstract, first: Value | None = None) -> Block:
        """Return `steps` as a block. It is an item of a run if its `first` input is given."""
        steps = self.ordered(steps, [result, *(x for step in steps for x in step.values)])
        inside, made = set(nodes_in(steps)), [value for step in steps for value in step.values]
        extras = [x for x in made if x is not result and self._escapes(x, inside)]
        own, weights = set(made), self.weights(steps)
        read = dict.fromkeys(
            [*filter(None, [first]), *(x for step in steps for x in self.reads(step))]
        )
        inputs = [x for x in read if x not in own and x not in self.graph.weights]
        return Block(
            steps, [*inputs, *_lacking(steps, inputs)], result, extras, weights, bool(first)
        )


def _lacking(steps: Sequence[Step], inputs: Sequence[Value]) -> list[Size]:
    """Return the sizes that the steps need, and that no tensor of theirs has."""
    extents, found = Extents(inputs), []
    for step in steps:
        waiting = list(step.sizes)
        while waiting:
            try:
                extents.recipe(waiting[-1])
                waiting.pop()
            except UnknownSize as unknown:
                found.append(Size({unknown.args: 1}))
                extents.learn(found[-1:])
        extents.learn(step.values)
    return found
