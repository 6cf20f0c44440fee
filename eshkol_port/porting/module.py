"""Writing a program as a module: a function for each kind of block, and `forward`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph
from eshkol_lang.syntax.forms import Atom, Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import XLA
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting import nouns
from eshkol_port.porting.bodies import Element, Naming, Variable, assemble
from eshkol_port.porting.calls import LAYER, write_steps
from eshkol_port.porting.functions import FunctionWriter, Surroundings
from eshkol_port.porting.lists import Table, title_and_fields
from eshkol_port.porting.names import WEIGHTS, Namespace, is_builtin, kebab, word
from eshkol_port.porting.sharing import Function, Sharing
from eshkol_port.porting.signatures import Signature
from eshkol_port.porting.spelling import brackets, form, name, option, spell_tensor
from eshkol_port.porting.steps import Block, Path, Run, Wiring


class ModuleWriter:
    """`inputs`, `outputs` and `sizes` get the outside name of each, by its name in the source."""

    def __init__(self, body: Block, wiring: Wiring, paths: Mapping[Abstract, Path]) -> None:
        self.body, self.graph, self.paths = body, wiring.graph, paths
        graph, sharing = self.graph, Sharing(body, paths)
        self.modules = [XLA, *sorted({op.module for op in graph.ops()} - {XLA})]
        imported = sorted(op.name for op in graph.ops() if op.module != XLA)
        self.around = Surroundings(sharing, nouns.nouns(graph, paths), wiring.readers, imported)
        self.outside = {x: text for text, x in (*graph.outputs.items(), *graph.inputs.items())}
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self._tables = dict(self._input_tables())
        self._parameters = self._name_inputs(namespace := Namespace(imported))
        self._sizes = {
            size: namespace.claim(text, "size") for size, text in _named_sizes(graph).items()
        }
        self.sizes = {self._sizes[size]: text for size, text in _named_sizes(graph).items()}
        self.around.reserved += self.sizes
        self._name_functions(Namespace([*namespace.taken, nouns.STREAM, LAYER]))

    def _input_tables(self) -> Iterator[tuple[Run, Table]]:
        """A fold whose every layer takes some inputs of its own gets those as a list."""
        free = {x for x in self.graph.inputs.values() if type(x) is Abstract}
        for run in (step for step in self.body.steps if isinstance(step, Run)):
            columns = []
            for column in run.columns:
                if len(set(column)) == len(column) and free.issuperset(column):
                    columns.append(column)
                    free -= set(column)
            if columns:
                title, fields = self._title_and_fields([column[0] for column in columns])
                yield run, Table(title or "caches", dict(zip(fields, columns, strict=True)))

    def _title_and_fields(self, values: Sequence[Value]) -> tuple[str | None, list[str]]:
        names = [self.outside.get(x, "") for x in values]  # type: ignore[call-overload]
        return title_and_fields(names, [self.around.nouns[x] for x in values])

    def _name_inputs(self, namespace: Namespace) -> dict[Value | Run, str]:
        runs = {x: run for run, table in self._tables.items() for x in table.cells().values()}
        parameters: dict[Value | Run, str] = {}
        names = {}
        for outside, value in self.graph.inputs.items():
            if value not in runs:
                parameters[value] = names[value] = namespace.claim(outside, "input")
            elif value not in names:
                table = self._tables[runs[value]]
                parameters[runs[value]] = title = namespace.claim(table.title, "input")
                names |= {x: f"{title}.{path}" for path, x in table.cells().items()}  # type: ignore[misc]
            self.inputs[names[value]] = outside
        return parameters

    def _name_functions(self, namespace: Namespace) -> None:
        around, functions = self.around, self.around.sharing.functions
        firsts = [function.blocks[0] for function in functions]
        wishes = [nouns.titles(block, around.nouns[block.result]) for block in firsts]
        best = [titles[0] for titles in wishes]
        for function, block, titles in zip(functions, firsts, wishes, strict=True):
            others = titles[1:] if best.count(titles[0]) > 1 else []
            free = (t for t in (*others, *titles) if t not in namespace.taken and not is_builtin(t))
            around.titles[function] = namespace.claim(next(free, titles[0]), "block", "-")
            around.fields[function] = self._title_and_fields(block.extras)[1]
        around.reserved += around.titles.values()

    def write(self, title: str) -> Form:
        return form(
            "module",
            name(Namespace(self.around.reserved).claim(kebab(title), "model", "-")),
            *(form("require", name(module)) for module in self.modules),
            form("provide", name("forward")),
            *_declarations(self.graph, self.paths),
            *map(self._function, self.around.sharing.functions),
            self._forward(),
        )

    def _function(self, function: Function) -> Form:
        around, block = self.around, function.blocks[0]
        signature = Signature.of(function.blocks, self._sizes, around.reserved)
        local = Namespace(reserved := [*around.reserved, *signature.bound])
        calls = list(zip(*(each.inputs for each in function.blocks), strict=True))
        references, size_names, head = {}, {}, [name(WEIGHTS)] if block.owns else list[Form]()
        for values in calls:
            is_size = isinstance(values[0], Size)
            text = is_size and signature.size_name(values)
            text = text or local.claim(self._parameter(values, block), "in", "-")
            references[values[0]] = Variable(text)
            size_names |= signature.places(values)
            head.append(name(text) if is_size else _typed(text, signature.type_of(values)))
        numbers = {key: Variable(local.claim(n, "in", "-")) for key, n in function.nouns.items()}
        head += (name(str(variable)) for variable in numbers.values())
        sites = {site: numbers[key] for key, sites in function.sites.items() for site in sites}
        write_steps(writer := FunctionWriter(around, block, references, size_names, sites), {})
        result, *extras = map(writer.tensor, (block.result, *block.extras))
        if extras and block.is_item:
            extras = [_record(dict(zip(around.fields[function], extras, strict=True)))]
        body = assemble(writer.variables, brackets(result, *extras) if extras else result)
        naming = Naming({x: str(x) for x in (*references.values(), *numbers.values())}, reserved)
        return form("define", form(around.titles[function], *head), naming(body))

    def _parameter(self, values: Sequence[Value], block: Block) -> str:
        value, noun = values[0], self.around.nouns.get(values[0], "size")
        if len(set(values)) == 1 and value in self._parameters:
            return self._parameters[value]
        for table in self._tables.values():
            for field, column in table.columns.items():
                if value in column:
                    return f"past-{kebab(field)}"
        is_data = isinstance(value, Abstract) and dtypes.is_float(value.dtype)
        is_stream = is_data and value is block.inputs[0] and value not in self.paths
        return (
            nouns.STREAM
            if is_stream
            else "weights"
            if value in self.paths and len(set(values)) > 1
            else noun
        )

    def _forward(self) -> Form:
        counts = {1, *(len(run.blocks) for run in self._tables)}
        signature = Signature({(s,) * n: text for s, text in self._sizes.items() for n in counts})
        references: dict[Value, Variable | Element] = {}
        variables, lists, size_names, head = [], {}, {}, []
        for given, text in self._parameters.items():
            variables.append(variable := Variable(text))
            if isinstance(given, Run):
                table = self._tables[given]
                lists[given], columns = (variable, table), [*table.columns.values()]
                references |= {x: Element(variable, path) for path, x in table.cells().items()}
                fields = map(_typed, table.columns, map(signature.type_of, columns))
                type_ = form("List", form("Record", *fields), Atom(len(given.blocks)))
            else:
                references[given], columns, type_ = variable, [[given]], signature.type_of([given])
            head.append(_typed(text, type_))
            for column in columns:
                size_names |= signature.places(column)
        writer = FunctionWriter(self.around, self.body, references, size_names, {})
        body = assemble(writer.variables, self._result(writer, write_steps(writer, lists)))
        naming = Naming({x: str(x) for x in variables}, self.around.reserved)
        return form("define", form("forward", name(WEIGHTS), *head), naming(body))

    def _result(self, writer: FunctionWriter, lists: Mapping[Variable, Table]) -> Form:
        """A fold's list is an output whole, if each tensor in it is one."""
        outputs, namespace = self.graph.outputs, Namespace()
        cells: dict[Value, tuple[Variable, str]] = {}
        for variable, table in lists.items():
            paths = {x: path for path, x in table.cells().items()}
            if len(paths) == len(table.cells()) and set(outputs.values()).issuperset(paths):
                firsts = [column[0] for column in table.columns.values()]
                variable.wanted = namespace.claim(
                    self._title_and_fields(firsts)[0] or "present", "output"
                )
                cells |= {x: (variable, path) for x, path in paths.items()}
        fields: dict[str, Form] = {}
        for outside, value in outputs.items():
            if value in cells and outside == self.outside[value]:
                variable, path = cells[value]
                fields[variable.wanted] = Atom(variable)
                self.outputs[f"{variable.wanted}.{path}"] = outside
            else:
                fields[field := namespace.claim(outside, "output")] = spell_tensor(value, writer)
                self.outputs[field] = outside
        is_single = [type(x) for x in outputs.values()] == [Abstract]
        return next(iter(fields.values())) if is_single else _record(fields)


def _typed(text: str, type_: Form) -> Form:
    return brackets(name(text), name(":"), type_)


def _record(fields: Mapping[str, Form]) -> Form:
    return form("record", *(part for key, value in fields.items() for part in option(key, value)))


def _named_sizes(graph: Graph) -> dict[Size, str]:
    free = (size for x in graph.inputs.values() for size in x.shape if isinstance(size, Size))
    return {size: text for size in free if word(text := getattr(size.factor, "name", ""))}


def _declarations(graph: Graph, paths: Mapping[Abstract, Path]) -> list[Form]:
    """Declare the floats that do not train. Those with one last name share a line."""
    by_field: dict[str, list[tuple[Path, str]]] = {}
    for value, weight in graph.weights.items():
        if dtypes.is_float(value.dtype):
            by_field.setdefault(paths[value][-1], []).append((paths[value], weight.role))
    groups = [
        [(("*", field), members[0][1])] if _is_uniform(members) else members
        for field, members in by_field.items()
    ]
    return [
        form("weight", name(".".join(path)), *option("role", name(role)))
        for group in groups
        for path, role in group
        if role != "trained"
    ]


def _is_uniform(members: Sequence[tuple[Path, str]]) -> bool:
    nested = all(len(path) > 1 for path, _ in members)
    return len(members) > 1 and nested and len({role for _, role in members}) == 1
