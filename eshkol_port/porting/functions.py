"""Writing nodes as the body of one Eshkol function."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eshkol_lang.graph.extents import Extent, Extents, Recipe, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.syntax.forms import Atom, Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.containers import ListType, OptionalType, Unranked, full_type
from eshkol_lang.tensors.op import XLA, Call
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting import flow, names
from eshkol_port.porting.bodies import Element, Naming, Variable, assemble
from eshkol_port.porting.names import WEIGHTS
from eshkol_port.porting.spelling import brackets, form, name, spell_call, spell_tensor
from eshkol_port.porting.weights import Path


class Surroundings:
    """What every function of one port shares."""

    def __init__(
        self, graph: Graph, paths: Mapping[Abstract, Path], sizes: Mapping[Size, str]
    ) -> None:
        self.paths, self.sizes = paths, sizes
        self.modules = [XLA, *sorted({op.module for op in graph.ops()} - {XLA})]
        self.reserved = [*sizes.values(), *(op.name for op in graph.ops() if op.module != XLA)]
        self.readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node, needed in (pair for each in graph.graphs() for pair in each.needs().items()):
            for value in needed:
                self.readers[value].append(node)
        self.children: defaultdict[Path, set[str]] = defaultdict(set)
        for path in paths.values():
            for length in range(len(path)):
                self.children[path[:length]].add(path[length])

    def home(self, nodes: Iterable[Node], scope: Sequence[str]) -> Path:
        """Return the path that holds all the weights of `nodes`: if it can be, that of `scope`."""
        used = (self.paths[v][:-1] for node in nodes for v in node.operands if v in self.paths)
        shared = names.common_start(used)
        ends = [n for n in range(2, len(shared) + 1) if shared[n - 2 : n] == tuple(scope[-2:])]
        return shared[: ends[-1]] if ends else shared


class FunctionWriter:
    """`home` is the path of the weights that the function gets as `p`."""

    def __init__(
        self, around: Surroundings, parameters: Mapping[Value, str], home: Path = (), depth: int = 0
    ) -> None:
        self.around, self.home, self.depth = around, home, depth
        self.references: dict[Value, Variable | Element] = {
            value: Variable(text) for value, text in parameters.items()
        }
        self.parameters = dict(parameters)
        self.extents = Extents(parameters)
        self.measured: set[Value] = set()
        self.variables: list[Variable] = []

    def weights(self, path: Path) -> Form:
        return name(".".join((WEIGHTS, *path[len(self.home) :])))

    def tensor(self, value: Value) -> Form:
        if isinstance(value, Abstract) and value in self.around.paths:
            return self.weights(self.around.paths[value])
        return Atom(self.references[value])

    def size(self, size: Size) -> Form:
        return self._computed(self.extents.recipe(size))

    def _computed(self, recipe: Recipe) -> Form:
        if isinstance(recipe, int):
            return Atom(recipe)
        if not isinstance(recipe, Extent):
            return form(recipe.operator, *map(self._computed, recipe.operands))
        value = recipe.value
        if recipe.axis is None or isinstance(value, Size):
            return self.tensor(value)
        size = value.shape[recipe.axis]
        if value in self.parameters and isinstance(size, Size) and size in self.around.sizes:
            self.measured.add(value)
            return name(self.around.sizes[size])
        return form("shape", self.tensor(value), Atom(recipe.axis))

    def layer(self, fields: Mapping[str, str], call: Call) -> Form | None:
        given = {slot: call[slot] for slot in fields.values() if call[slot] is not None}
        paths = {slot: self.around.paths.get(value, ()) for slot, value in given.items()}
        homes = {path[:-1] for path in paths.values()}
        if len(homes) != 1 or not all(p and fields.get(p[-1]) == slot for slot, p in paths.items()):
            return None
        home = homes.pop()
        return self.weights(home) if len(self.around.children[home]) == len(given) else None

    def add_node(self, node: Node) -> None:
        spell = flow.FORMS.get(node.op)
        expression = spell(node, self) if spell else spell_call(node.call, self)
        variable = Variable(self._name_for(node), expression)
        if isinstance(results := flow.kept_results(node, self), list):
            variable.stays = True
            self.references |= {part: Element(variable, i) for i, part in enumerate(results)}
        else:
            self.references[results] = variable
        self.variables.append(variable)
        self.extents.learn(results if isinstance(results, list) else [results])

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

    def add_value(self, value: Abstract, variable: Variable) -> None:
        self.references[value] = variable
        self.variables.append(variable)
        self.extents.learn([value])

    def _name_for(self, node: Node) -> str:
        """Name a value for the outermost module that it leaves, or else for how it was made."""
        readers = [user for value in node.values for user in self.around.readers[value] if user]
        shared = len(names.common_start([node.scope, *(reader.scope for reader in readers)]))
        left = [part for part in node.scope[max(shared, self.depth) :] if not part.isdigit()]
        if node.subgraphs and not left:
            return names.noun(node)
        sources = [self._called(value) for value in node.operands if value.content is None]
        if sources and all("mask" in source.lower() for source in sources):
            return "mask"
        if left:
            return "attended" if left[0] == "self" else names.kebab(left[0])
        if node.op in names.REARRANGING and sources:
            return sources[0]
        return "attended" if sources[:1] == ["probabilities"] else names.noun(node)

    def _called(self, value: Abstract) -> str:
        if value in self.around.paths:
            return names.kebab(self.around.paths[value][-1])
        reference = self.references[value]
        return reference.wanted if isinstance(reference, Variable) else "part"

    def define(self, title: str, result: Form, taken: Iterable[str], *, typed: bool) -> Form:
        """Return the definition. Unless all are `typed`, only parameters that name a size are."""
        given = {self.references[value]: text for value, text in self.parameters.items()}
        naming = Naming(given, [*taken, *self.around.reserved])  # type: ignore[arg-type]
        body = naming(assemble(self.variables, result))
        signature = (
            self._typed(value, text) if typed or value in self.measured else name(text)
            for value, text in self.parameters.items()
        )
        return form("define", form(title, name(WEIGHTS), *signature), body)

    def _typed(self, value: Value, text: str) -> Form:
        assert isinstance(value, Abstract)
        return brackets(name(text), name(":"), self._type(full_type(value)))

    def _type(self, type_: Any) -> Form:
        if isinstance(type_, OptionalType):
            return form("Optional", self._type(type_.inner))
        if isinstance(type_, ListType):
            return form("List", self._type(type_.item))
        extents = (
            Atom(size) if isinstance(size, int) else name(self.around.sizes.get(size, "?"))
            for size in getattr(type_, "shape", ())
        )
        shape = brackets(name("...")) if isinstance(type_, Unranked) else brackets(*extents)
        return form("Tensor", name(dtypes.name_of(type_.dtype)), shape)
