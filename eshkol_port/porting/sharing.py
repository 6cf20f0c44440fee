"""Which blocks are calls of one function, and what that function has to take as arguments."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.steps import Block, Path, Run, Step, blocks_of, nodes_in
from eshkol_port.porting.templates import Site, Template

_NUMBERED = re.compile(r"(.*?)([0-9]+)")


@dataclass(eq=False)
class Function:
    """The first of `blocks` is what gets written. `sites` are where each of its numbers goes."""

    blocks: list[Block]
    sites: dict[str, list[Site]]
    numbers: dict[Block, dict[str, Any]]

    @property
    def nouns(self) -> dict[str, str]:
        return {key: key.split()[0] for key in self.sites}


@dataclass(frozen=True)
class Items:
    """The fields of the record at `parent` that are `stem` and a number, from `start` on.

    There is no stem if they make a list. There is no `count` if they go on to the last.
    """

    parent: Path
    stem: str | None
    start: int
    count: int | None


class Sharing:
    """`functions` has each function after those that it calls."""

    def __init__(self, body: Block, paths: Mapping[Abstract, Path]) -> None:
        self.paths = paths
        self.children: defaultdict[Path, set[str]] = defaultdict(set)
        for path in paths.values():
            for length in range(len(path)):
                self.children[path[:length]].add(path[length])
        self.function_of: dict[Block, Function] = {}
        levels: defaultdict[int, list[Block]] = defaultdict(list)
        _height(body, levels)
        self.carried = {b.inputs[0] for blocks in levels.values() for b in blocks if b.is_item}
        for height in sorted(levels):
            alike: defaultdict[Hashable, dict[Block, Template]] = defaultdict(dict)
            for block in levels[height]:
                block.steps = [part for step in block.steps for part in self._uniform(step)]
                if block is not body:
                    template = self._template(block)
                    alike[template.skeleton, bool(block.owns)][block] = template
            for templates in alike.values():
                self.function_of |= dict.fromkeys(templates, _function(templates))
        self.functions = list(dict.fromkeys(self._called(body)))

    def _called(self, block: Block) -> Iterator[Function]:
        for step in block.steps:
            for inner in blocks_of(step)[:1]:
                yield from self._called(self.function_of[inner].blocks[0])
                yield self.function_of[inner]

    def _uniform(self, step: Step) -> list[Step]:
        """Part a run where its blocks turn out to need different functions."""
        if not isinstance(step, Run):
            return [step]
        groups = (list(group) for _, group in groupby(step.blocks, self.function_of.__getitem__))
        return [Run(group) if group[1:] else group[0] for group in groups]

    def _template(self, block: Block) -> Template:
        # Where a layer's record holds just what the block owns, it is passed whole.
        layers = (node.operands for node in nodes_in([block]) if node.op.fields)
        stored = ([x for x in operands if x in self.paths] for operands in layers)
        whole = {x for weights in stored if block.owns.issuperset(weights) for x in weights}

        def weight(value: Any) -> Hashable:
            path = self.paths[value]
            return path[len(block.home) :], value in whole and len(self.children[path[:-1]])

        return Template(block, weight, self._callee)

    def _callee(self, step: Block | Run, caller: Block) -> tuple[Hashable, dict[str, Any]]:
        blocks, depth = blocks_of(step), len(caller.home)
        place: Hashable = tuple(block.home[depth:] for block in blocks)
        if isinstance(step, Run) and (items := self.items(step)):
            place = items.parent[depth:], items.stem, items.start, items.count
        numbers = self.numbers(step)
        varying = tuple(isinstance(number, list) for number in numbers.values())
        return (self.function_of[blocks[0]], place, varying), numbers

    def numbers(self, step: Block | Run) -> dict[str, Any]:
        """Return what a call passes: a list with one for each block, where a run's differ."""
        blocks = blocks_of(step)
        function = self.function_of[blocks[0]]
        columns = {name: [function.numbers[b][name] for b in blocks] for name in function.sites}
        return {name: each if _differ(each) else each[0] for name, each in columns.items()}

    def items(self, run: Run) -> Items | None:
        """Return how to list the homes of a run's blocks, if they are numbered in order."""
        homes = [block.home for block in run.blocks]
        first = _NUMBERED.fullmatch(homes[0][-1]) if homes[0] and len(set(homes)) > 1 else None
        if not first:
            return None
        parent, stem = homes[0][:-1], first[1]
        fields = self.children[parent]
        numbered = re.compile(f"{re.escape(stem)}[0-9]+")
        keys = sorted(filter(numbered.fullmatch, fields), key=lambda key: int(key[len(stem) :]))
        start = keys.index(first[0])
        if [(*parent, key) for key in keys[start : start + len(homes)]] != homes:
            return None
        is_list = fields == set(map(str, range(len(fields))))
        count = len(homes) if start + len(homes) < len(keys) else None
        return Items(parent, None if is_list else stem, start, count)


def _height(block: Block, levels: defaultdict[int, list[Block]]) -> int:
    below = (_height(inner, levels) for step in block.steps for inner in blocks_of(step))
    levels[height := 1 + max(below, default=0)].append(block)
    return height


def _differ(numbers: Sequence[Any]) -> bool:
    return len(set(map(repr, numbers))) > 1


def _noun(site: Site) -> str:
    step, name, _ = site
    if not isinstance(step, Node):
        return name.split()[0]
    if not (parameter := step.op.parameters[name]).kind:
        return "sizes" if parameter.keyword == "shape" else parameter.keyword
    return "factor" if step.op in (ops.multiply, ops.divide) else "amount"


def _function(templates: Mapping[Block, Template]) -> Function:
    """Sites at which the blocks differ in the same way share a parameter."""
    blocks, first = list(templates), next(iter(templates.values()))
    function = Function(blocks, {}, {block: {} for block in blocks})
    columns = zip(*(template.numbers.values() for template in templates.values()), strict=True)
    names: dict[str, str] = {}
    for site, column in zip(first.numbers, columns, strict=True):
        if _differ(column):
            name = names.setdefault(repr(column), f"{_noun(site)} {len(names)}")
            function.sites.setdefault(name, []).append(site)
            for block, number in zip(blocks, column, strict=True):
                function.numbers[block][name] = number
    return function
