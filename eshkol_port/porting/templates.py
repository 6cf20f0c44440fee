"""What blocks must have in common to be calls of one function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from eshkol_lang.graph.extents import Extent, Extents, Recipe, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting.steps import Block, Run, Step, blocks_of

Site = tuple[Step, str, tuple[int, ...]]
"""A step, one of its parameters, and a position within that."""
Callee = Callable[[Block | Run, Block], tuple[Hashable, dict[str, Any]]]
"""Gives, for a step in a block, what it calls and the numbers that it passes, by name."""


class Template:
    """A block's `skeleton` is all of it but the `numbers`, which a function can take as arguments.

    `weight` says what identifies a weight that the block finds by itself.
    """

    def __init__(self, block: Block, weight: Callable[[Value], Hashable], callee: Callee) -> None:
        self.numbers: dict[Site, Any] = {}
        self._block, self._weight, self._callee = block, weight, callee
        self._places: dict[Value, int] = {}
        self._extents = Extents(block.inputs)
        self._in_subgraph = False
        self.body = self._define(block.inputs), self._steps(block.steps)
        results = tuple(map(self._value, (block.result, *block.extras)))
        self.skeleton = self.body, results, block.is_item and bool(block.extras)

    def _define(self, values: Iterable[Value]) -> Hashable:
        kinds: list[object] = []
        for value in values:
            self._places.setdefault(value, len(self._places))
            kinds.append((value.dtype, value.ndim) if type(value) is Abstract else type(value))
        return tuple(kinds)

    def _steps(self, steps: Sequence[Step]) -> Hashable:
        described: list[Hashable] = []
        for step in steps:
            if isinstance(step, Node):
                given = step.call.arguments.items()
                call = step.op, *(self._argument(x, (step, name, ())) for name, x in given)
                described.append((call, self._define(step.values)))
            else:
                described.append(self._call(step))
                self._define(step.values)
            self._extents.learn(step.values)
        return tuple(described)

    def _call(self, step: Block | Run) -> Hashable:
        function, numbers = self._callee(step, self._block)
        self.numbers |= {(step, name, ()): number for name, number in numbers.items()}
        first = blocks_of(step)[0].inputs
        columns = [first[:1], *step.columns] if isinstance(step, Run) else zip(first)
        spelled = ([*map(self._operand, column)] for column in columns)
        return function, *(each[0] if len(set(each)) == 1 else tuple(each) for each in spelled)

    def _operand(self, value: Value) -> Hashable:
        if isinstance(value, Size):
            return self._recipe(self._extents.recipe(value))
        return self._value(value)

    def _value(self, value: Value) -> Hashable:
        return self._places[value] if value in self._places else ("weight", self._weight(value))

    def _recipe(self, recipe: Recipe) -> Hashable:
        if isinstance(recipe, Extent):
            return "size", self._value(recipe.value), recipe.axis
        if isinstance(recipe, int):
            return recipe
        return recipe.operator, *map(self._recipe, recipe.operands)

    def _argument(self, given: Any, site: Site) -> Hashable:
        step, name, position = site
        if isinstance(given, Graph):
            return self._subgraph(given)
        if isinstance(given, Abstract) and given.content is not None:
            return given.dtype, given.shape, self._literal(given, site)
        if isinstance(given, Abstract | Size):
            return self._operand(given)
        is_control = self._in_subgraph or (isinstance(step, Node) and step.subgraphs)
        if _is_numeric(given) and not is_control:
            self.numbers[site] = given
            return "number"
        if isinstance(given, tuple):
            return tuple(
                self._argument(x, (step, name, (*position, i))) for i, x in enumerate(given)
            )
        return repr(given)

    def _literal(self, value: Abstract, site: Site) -> Hashable:
        content: Any = value.content
        if value.holds_sizes:
            return tuple(self._operand(x) if sizes.has_size(x) else (x,) for x in content.flat)
        if value.dtype == dtypes.STRING:
            return tuple(content.flat)
        return content.tobytes() if value.ndim else self._argument(dtypes.shortest(content), site)

    def _subgraph(self, graph: Graph) -> Hashable:
        outer = self._extents, self._in_subgraph
        self._extents, self._in_subgraph = self._extents.extended(graph.inputs.values()), True
        body = self._define(graph.inputs.values()), self._steps(graph.nodes)
        results = tuple(self._argument(x, (graph, "", ())) for x in graph.outputs.values())  # type: ignore[arg-type]
        self._extents, self._in_subgraph = outer
        return body, results


def _is_numeric(setting: Any) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_numeric, setting))
    return isinstance(setting, int | float)


def structure(block: Block) -> Template:
    """Return a template that knows no paths, and takes runs of any length to be alike."""
    places = {weight: place for place, weight in enumerate(block.weights)}
    has_runs = not all(isinstance(step, Node) for step in block.steps)
    return Template(
        block,
        lambda weight: None if has_runs else places[weight],  # type: ignore[index]
        lambda step, _: (structure(blocks_of(step)[0]).skeleton, {}),
    )
