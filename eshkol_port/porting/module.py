"""Writing a graph as a module: a function for each kind of block, and `forward`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.syntax.forms import Atom, Form, Group
from eshkol_lang.syntax.layout import flat
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting import names
from eshkol_port.porting.blocks import Block
from eshkol_port.porting.bodies import Variable, binding
from eshkol_port.porting.functions import FunctionWriter, Surroundings
from eshkol_port.porting.names import Namespace
from eshkol_port.porting.spelling import form, name, option, spell_tensor
from eshkol_port.porting.weights import Path

CARRIED, LAYER = "x", "layer"


@dataclass(frozen=True)
class _Use:
    """A block, as a call of the function `title` on the weights at `home`."""

    block: Block
    title: str
    home: Path


class ModuleWriter:
    """`inputs` and `outputs` are keyed by their names in the source."""

    def __init__(
        self,
        graph: Graph,
        around: Surroundings,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        self.graph, self.around, self.outputs = graph, around, outputs
        parameters: dict[Value, str] = {graph.inputs[outside]: n for n, outside in inputs.items()}
        self.forward = FunctionWriter(around, parameters)
        self.titles = Namespace([*inputs, *around.reserved, CARRIED, LAYER])
        self.functions: dict[str, tuple[str, Form]] = {}

    def write(self, title: str, steps: Sequence[Node | Block]) -> Form:
        run: list[_Use] = []
        for step in steps:
            if isinstance(step, Node):
                self._call(run)
                self.forward.add_node(step)
                continue
            if run and not self._continues(run[-1], step):
                self._call(run)
            run.append(self._outline(step, run[-1].block.result if run else None))
        self._call(run)
        results = {
            field: spell_tensor(self.graph.outputs[outside], self.forward)
            for field, outside in self.outputs.items()
        }
        fields = (part for field, value in results.items() for part in option(field, value))
        is_single = [type(x) for x in self.graph.outputs.values()] == [Abstract]
        result = next(iter(results.values())) if is_single else form("record", *fields)
        taken = [function for function, _ in self.functions.values()]
        return form(
            "module",
            name(title),
            *(form("require", name(module)) for module in self.around.modules),
            form("provide", name("forward")),
            *self._declarations(),
            *(definition for _, definition in self.functions.values()),
            self.forward.define("forward", result, taken, typed=True),
        )

    def _continues(self, previous: _Use, block: Block) -> bool:
        """Return whether `block` takes the previous one's result, and nothing else does."""
        carried, inside = previous.block.result, set(block.nodes)
        if list(block.inputs) != [carried, *previous.block.inputs[1:]]:
            return False
        return all(user in inside for user in self.around.readers[carried])

    def _outline(self, block: Block, carried: Value | None) -> _Use:
        home = self.around.home(block.nodes, block.scope)
        local = Namespace(self.around.reserved)
        outer = [
            str(self.forward.references[v]) if v is not carried else CARRIED for v in block.inputs
        ]
        if block.inputs and (block.inputs[0] not in self.graph.inputs.values()):
            outer[0] = CARRIED
        parameters = {
            v: local.claim(text, "in", "-") for v, text in zip(block.inputs, outer, strict=True)
        }
        writer = FunctionWriter(self.around, parameters, home, len(block.scope))
        for node in block.nodes:
            writer.add_node(node)
        definition = writer.define("", writer.tensor(block.result), (), typed=False)
        key = flat(definition)
        if key not in self.functions:
            title = self.titles.claim(_title(block), "block", "-")
            self.functions[key] = title, _retitled(definition, title)
        return _Use(block, self.functions[key][0], home)

    def _call(self, run: list[_Use]) -> None:
        """Write the calls of a chain of blocks. Those that walk a list to its end are a fold."""
        while run:
            length = self._fold_length(run)
            first, last = run[0], run[length - 1]
            arguments = [self.forward.tensor(value) for value in first.block.inputs]
            call: Form
            if length == 1:
                call = form(first.title, self.forward.weights(first.home), *arguments)
            else:
                call = self._fold(first, arguments)
            self.forward.add_value(last.block.result, Variable(CARRIED, call, stays=True))
            del run[:length]

    def _fold_length(self, run: Sequence[_Use]) -> int:
        home, start = run[0].home[:-1], run[0].home[-1:]
        keys = self.around.children[home]
        positions = [str(position) for position in range(len(keys))]
        if start not in [("0",), ("1",)] or keys != set(positions):
            return 1
        expected = [(run[0].title, (*home, key)) for key in positions[int(start[0]) :]]
        found = [(use.title, use.home) for use in run[: len(expected)]]
        return len(expected) if found == expected else 1

    def _fold(self, first: _Use, arguments: Sequence[Form]) -> Form:
        carried, layer = Variable(CARRIED), Variable(LAYER)
        step = form(first.title, Atom(layer), Atom(carried), *arguments[1:])
        layers = self.forward.weights(first.home[:-1])
        return form(
            "fold",
            form("lambda", Group((binding(carried), binding(layer))), step),
            arguments[0],
            layers if first.home[-1] == "0" else form("cdr", layers),
        )

    def _declarations(self) -> list[Form]:
        """Declare the floats that do not train. Those with one last name share a line."""
        floats = {v: w for v, w in self.graph.weights.items() if dtypes.is_float(v.dtype)}
        by_field: dict[str, list[tuple[Path, str]]] = {}
        for value, weight in floats.items():
            path = self.around.paths[value]
            by_field.setdefault(path[-1], []).append((path, weight.role))
        groups = [
            [(("*", field), members[0][1])] if self._is_uniform(members) else members
            for field, members in by_field.items()
        ]
        return [
            form("weight", name(".".join(path)), *option("role", name(role)))
            for group in groups
            for path, role in group
            if role != "trained"
        ]

    def _is_uniform(self, members: Sequence[tuple[Path, str]]) -> bool:
        nested = all(len(path) > 1 for path, _ in members)
        return len(members) > 1 and nested and len({role for _, role in members}) == 1


def _title(block: Block) -> str:
    """Name an item of a list as `encoder-layer`, and any other block by its innermost scope."""
    if not block.scope[-1].isdigit():
        return names.kebab(names.common_start(n.scope for n in block.nodes if n.scope)[-1])
    words = [names.kebab(part) for part in block.scope if not part.isdigit()][-2:]
    title = "-".join(re.sub(r"(?<!s)s$", "", word) for word in words)
    return "block" if title == LAYER or len(title) < 2 else title


def _retitled(definition: Form, title: str) -> Form:
    assert isinstance(definition, Group)
    _, signature, body = definition.items
    assert isinstance(signature, Group)
    return form("define", form(title, *signature.items[1:]), body)
