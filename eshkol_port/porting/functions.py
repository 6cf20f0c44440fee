"""Writing steps as the body of one Eshkol function."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.extents import Extent, Extents, Recipe, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.attention import attention
from eshkol_lang.ops.quantization import qdq_conv, qdq_linear
from eshkol_lang.syntax.forms import Atom, Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Call
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting import flow
from eshkol_port.porting.bodies import Element, Variable, assemble
from eshkol_port.porting.layers import ACTIVATIONS
from eshkol_port.porting.names import WEIGHTS
from eshkol_port.porting.nouns import KEPT, STREAM
from eshkol_port.porting.sharing import Function, Sharing
from eshkol_port.porting.spelling import form, name, spell_call, spell_tensor
from eshkol_port.porting.steps import Block, Path, Run, Step, nodes_in
from eshkol_port.porting.templates import Site

_MOST_NAMED_PARTS = 4
_LAYERS = (ops.linear, ops.conv, qdq_linear, qdq_conv)


@dataclass(frozen=True)
class Surroundings:
    """What every function of one port shares.

    `fields` name a function's extra results, and `reserved` are the names that nothing may hide.
    """

    sharing: Sharing
    nouns: Mapping[Value, str]
    readers: Mapping[Value, Sequence[Node | None]]
    titles: Mapping[Function, str]
    fields: Mapping[Function, Sequence[str]]
    reserved: Sequence[str]


class FunctionWriter:
    """`size_names` are those that the signature binds, and `numbers` its other parameters."""

    def __init__(
        self,
        around: Surroundings,
        block: Block,
        references: Mapping[Value, Variable | Element],
        size_names: Mapping[Extent, str],
        numbers: Mapping[Site, Variable],
    ) -> None:
        self.around, self.block, self.size_names = around, block, size_names
        self.references, self.extents = dict(references), Extents(block.inputs)
        self.variables: list[Variable] = []
        self._numbers: dict[Step, dict[tuple[Any, ...], Variable]] = {}
        for (step, parameter, position), variable in numbers.items():
            self._numbers.setdefault(step, {})[parameter, *position] = variable
        self._nodes = nodes = set(nodes_in([block]))
        self._written: set[Node] = set()
        self._stream = next((x for x, given in references.items() if str(given) == STREAM), None)
        self._named = {x for node in nodes if node.op is attention for x in node.operands[:3]}
        activated = {node.tensors[0] for node in nodes if node.op in ACTIVATIONS}
        self._named |= activated & {node.call["x"] for node in nodes if node.op in _LAYERS}

    def weights(self, path: Path) -> Form:
        return name(".".join((WEIGHTS, *path[len(self.block.home) :])))

    def tensor(self, value: Value) -> Form:
        if isinstance(value, Abstract) and value in self.block.owns:
            return self.weights(self.around.sharing.paths[value])
        return Atom(self.references[value])

    def size(self, size: Size) -> Form:
        return self._computed(self.extents.recipe(size))

    def _computed(self, recipe: Recipe) -> Form:
        if isinstance(recipe, int):
            return Atom(recipe)
        if not isinstance(recipe, Extent):
            return form(recipe.operator, *map(self._computed, recipe.operands))
        if recipe.axis is None:
            return self.tensor(recipe.value)
        if recipe in self.size_names:
            return name(self.size_names[recipe])
        return form("shape", self.tensor(recipe.value), Atom(recipe.axis))

    def number(self, step: Step, *place: Any) -> Form | None:
        """Return the parameter that stands for one of a step's numbers, if there is one."""
        variable = self._numbers.get(step, {}).get(place)
        return Atom(variable) if variable else None

    def layer(self, fields: Mapping[str, str], call: Call) -> Form | None:
        given = {slot: call[slot] for slot in fields.values() if call[slot] is not None}
        if not self.block.owns.issuperset(given.values()):
            return None
        paths = {slot: self.around.sharing.paths[value] for slot, value in given.items()}
        homes = {path[:-1] for path in paths.values()}
        if len(homes) != 1 or any(fields.get(p[-1]) != slot for slot, p in paths.items()):
            return None
        home = homes.pop()
        return self.weights(home) if len(self.around.sharing.children[home]) == len(given) else None

    def add_node(self, node: Node) -> None:
        call = node.call
        if node in self._numbers:
            given = call.arguments.items()
            call = Call(node.op, {key: self._passed(value, node, key) for key, value in given})
        spell = flow.FORMS.get(node.op)
        expression = spell(Node(call, node.result), self) if spell else spell_call(call, self)
        results = flow.kept_results(node, self)
        if isinstance(results, list):
            self.add_several(node, results, expression)
        else:
            self.add(node, results, expression)

    def _passed(self, argument: Any, node: Node, *place: Any) -> Any:
        """Return an argument with the function's parameters in the places of its numbers."""
        if parameter := self.number(node, *place):
            is_literal = isinstance(argument, Abstract)
            return Abstract(argument.dtype, (), np.array(parameter)) if is_literal else parameter
        if not isinstance(argument, tuple):
            return argument
        return tuple(self._passed(item, node, *place, i) for i, item in enumerate(argument))

    def add(self, step: Step, value: Value, expression: Form, noun: str | None = None) -> None:
        """Operands of attention, hidden layers and calls on the stream get lines of their own."""
        wanted = self._name(step, value, noun)
        is_call = isinstance(step, Run) or (isinstance(step, Block) and wanted == STREAM)
        stays = is_call or value in self._named
        self.references[value] = variable = Variable(wanted, expression, stays)
        self.variables.append(variable)
        self.extents.learn([value])

    def add_several(
        self, step: Step, values: Sequence[Value], expression: Form, noun: str | None = None
    ) -> None:
        variable = Variable("parts", expression, stays=True)
        if len(values) > _MOST_NAMED_PARTS:
            self.references |= {x: Element(variable, str(i)) for i, x in enumerate(values)}
        else:
            names = [self._name(step, x, None if i else noun) for i, x in enumerate(values)]
            variable.parts = [*map(Variable, names)]
            self.references |= zip(values, variable.parts, strict=True)
        self.variables.append(variable)
        self.extents.learn(values)

    def add_with_record(self, step: Step, value: Value, expression: Form, title: str) -> Variable:
        """Bind the stream's new `value` and a second result. Return the variable of that."""
        stream, record = Variable(self._name(step, value, None)), Variable(title)
        self.references[value] = stream
        self.variables.append(Variable("parts", expression, stays=True, parts=[stream, record]))
        self.extents.learn(step.values)
        return record

    def _name(self, step: Step, value: Value, noun: str | None) -> str:
        """A value is the stream if it takes the stream's place, or starts one."""
        own, nodes = self.around.nouns[value], list(nodes_in([step]))
        self._written.update(nodes)
        is_float = type(value) is Abstract and dtypes.is_float(value.dtype)
        is_plain = value is step.values[0] and not getattr(step, "subgraphs", ())
        if own in KEPT or not (is_float and is_plain):
            return own
        readers = self.around.readers[self._stream] if self._stream else ()
        is_live = any(node in self._nodes and node not in self._written for node in readers)
        follows = own != "hidden" and not set(readers).isdisjoint(nodes)
        starts = isinstance(step, Block) and not noun and len(step.inputs) > len(step.sizes)
        is_folded = isinstance(step, Run) or value in self.around.sharing.carried
        if not is_folded and (is_live or not (follows or starts)):
            return noun or own
        self._stream = value
        return STREAM

    def inside(
        self,
        graph: Graph,
        parameters: Mapping[Value, Variable],
        finish: Callable[[list[Form]], Form],
    ) -> Form:
        """Return a subgraph as an expression, whose value `finish` makes of the outputs."""
        inner = copy.copy(self)
        inner.references, inner.variables = {**self.references, **parameters}, []
        inner.extents = self.extents.extended(parameters)
        for node in graph.nodes:
            inner.add_node(node)
        outputs = [spell_tensor(value, inner) for value in graph.outputs.values()]
        return assemble(inner.variables, finish(outputs))
