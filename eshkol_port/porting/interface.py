"""`forward`: a model's inputs, sizes and outputs, under the names that they have in the source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from eshkol_lang.graph.extents import Extent, Value
from eshkol_lang.graph.graph import Graph
from eshkol_lang.syntax.forms import Atom, Form
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting.bodies import Element, Naming, Variable, assemble
from eshkol_port.porting.calls import write_steps
from eshkol_port.porting.functions import FunctionWriter, Surroundings
from eshkol_port.porting.lists import Table, title_and_fields
from eshkol_port.porting.names import WEIGHTS, Namespace, word
from eshkol_port.porting.signatures import Signature, typed
from eshkol_port.porting.spelling import form, name, record, spell_tensor
from eshkol_port.porting.steps import Block, Run


class Interface:
    """`inputs`, `outputs` and `sizes` have the outside name of each, by its name in the source.

    A fold whose every layer has some inputs of its own gets them as one parameter, its `table`.
    """

    def __init__(
        self, graph: Graph, body: Block, nouns: Mapping[Value, str], namespace: Namespace
    ) -> None:
        self.graph, self.body, self.nouns = graph, body, nouns
        ends = (*graph.outputs.items(), *graph.inputs.items())
        self._outside: dict[Value, str] = {value: text for text, value in ends}
        self.tables = dict(self._tables())
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self.parameters: dict[Value | Run, str] = {}
        self._name_inputs(namespace)
        free = _named_sizes(graph)
        self.size_names = {size: namespace.claim(text, "size") for size, text in free.items()}
        self.sizes = {self.size_names[size]: text for size, text in free.items()}

    def title_and_fields(self, values: Sequence[Value]) -> tuple[str | None, list[str]]:
        names = [self._outside.get(value, "") for value in values]
        return title_and_fields(names, [self.nouns[value] for value in values])

    def _tables(self) -> Iterator[tuple[Run, Table]]:
        free: set[Value] = {x for x in self.graph.inputs.values() if type(x) is Abstract}
        for run in (step for step in self.body.steps if isinstance(step, Run)):
            columns = []
            for column in run.columns:
                if len(set(column)) == len(column) and free.issuperset(column):
                    columns.append(column)
                    free -= set(column)
            if columns:
                title, fields = self.title_and_fields([column[0] for column in columns])
                yield run, Table(title or "caches", dict(zip(fields, columns, strict=True)))

    def _name_inputs(self, namespace: Namespace) -> None:
        cells = {x: (run, p) for run, t in self.tables.items() for p, x in t.cells().items()}
        for outside, value in self.graph.inputs.items():
            if value not in cells:
                self.parameters[value] = inside = namespace.claim(outside, "input")
            else:
                run, path = cells[value]
                if run not in self.parameters:
                    self.parameters[run] = namespace.claim(self.tables[run].title, "input")
                inside = f"{self.parameters[run]}.{path}"
            self.inputs[inside] = outside

    def write(self, around: Surroundings) -> Form:
        counts = {1, *(len(run.blocks) for run in self.tables)}
        signature = Signature({(s,) * n: t for s, t in self.size_names.items() for n in counts})
        variables = {given: Variable(text) for given, text in self.parameters.items()}
        references: dict[Value, Variable | Element] = {}
        size_names: dict[Extent, str] = {}
        head = []
        for given, variable in variables.items():
            if isinstance(given, Run):
                table = self.tables[given]
                references |= {x: Element(variable, path) for path, x in table.cells().items()}
                columns = list(table.columns.values())
                fields = map(typed, table.columns, map(signature.type_of, columns))
                type_: Form = form("List", form("Record", *fields), Atom(len(given.blocks)))
            else:
                references[given], columns, type_ = variable, [[given]], signature.type_of([given])
            head.append(typed(variable.wanted, type_))
            for column in columns:
                size_names |= signature.places(column)
        writer = FunctionWriter(around, self.body, references, size_names, {})
        lists = write_steps(writer, {run: (variables[run], t) for run, t in self.tables.items()})
        body = assemble(writer.variables, self._result(writer, lists))
        naming = Naming({each: each.wanted for each in variables.values()}, around.reserved)
        return form("define", form("forward", name(WEIGHTS), *head), naming(body))

    def _result(self, writer: FunctionWriter, lists: Mapping[Variable, Table]) -> Form:
        """A fold's list is an output whole, if each tensor in it is one."""
        outputs, namespace = self.graph.outputs, Namespace()
        cells: dict[Value, tuple[Variable, str]] = {}
        for variable, table in lists.items():
            paths = {value: path for path, value in table.cells().items()}
            if len(paths) == len(table.cells()) and set(outputs.values()).issuperset(paths):
                title, _ = self.title_and_fields([column[0] for column in table.columns.values()])
                variable.wanted = namespace.claim(title or "present", "output")
                cells |= {value: (variable, path) for value, path in paths.items()}
        fields: dict[str, Form] = {}
        for outside, value in outputs.items():
            if value in cells and outside == self._outside[value]:
                variable, path = cells[value]
                fields[variable.wanted] = Atom(variable)
                self.outputs[f"{variable.wanted}.{path}"] = outside
            else:
                fields[field := namespace.claim(outside, "output")] = spell_tensor(value, writer)
                self.outputs[field] = outside
        is_single = [type(x) for x in outputs.values()] == [Abstract]
        return next(iter(fields.values())) if is_single else record(fields)


def _named_sizes(graph: Graph) -> dict[Size, str]:
    free = (size for x in graph.inputs.values() for size in x.shape if isinstance(size, Size))
    return {size: text for size in free if word(text := getattr(size.factor, "name", ""))}
