"""Writing a program as a module: a function for each kind of block, and `forward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from eshkol_lang.graph.extents import Extent, Value
from eshkol_lang.syntax.forms import Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import XLA
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting.bodies import Naming, Variable, assemble
from eshkol_port.porting.calls import LAYER, write_steps
from eshkol_port.porting.declarations import declarations
from eshkol_port.porting.functions import FunctionWriter, Surroundings
from eshkol_port.porting.interface import Interface
from eshkol_port.porting.names import WEIGHTS, Namespace, kebab
from eshkol_port.porting.nouns import STREAM, choose_nouns
from eshkol_port.porting.sharing import Function, Sharing
from eshkol_port.porting.signatures import Signature, typed
from eshkol_port.porting.spelling import brackets, form, name, record
from eshkol_port.porting.steps import Block, Path, Wiring
from eshkol_port.porting.titles import choose_titles


class ModuleWriter:
    def __init__(self, body: Block, wiring: Wiring, paths: Mapping[Abstract, Path]) -> None:
        self.graph, self.paths = (graph := wiring.graph), paths
        self.modules = [XLA, *sorted({op.module for op in graph.ops()} - {XLA})]
        imported = sorted(op.name for op in graph.ops() if op.module != XLA)
        sharing, nouns = Sharing(body, paths), choose_nouns(graph, paths)
        namespace = Namespace(imported)
        self.interface = interface = Interface(graph, body, nouns, namespace)
        namespace.taken |= {STREAM, LAYER}
        titles = choose_titles(sharing.functions, nouns, namespace)
        fields = {f: interface.title_and_fields(f.blocks[0].extras)[1] for f in sharing.functions}
        reserved = [*imported, *interface.sizes, *titles.values()]
        self.around = Surroundings(sharing, nouns, wiring.readers, titles, fields, reserved)

    def write(self, title: str) -> Form:
        return form(
            "module",
            name(Namespace(self.around.reserved).claim(kebab(title), "model", "-")),
            *(form("require", name(module)) for module in self.modules),
            form("provide", name("forward")),
            *declarations(self.graph, self.paths),
            *map(self._function, self.around.sharing.functions),
            self.interface.write(self.around),
        )

    def _function(self, function: Function) -> Form:
        around, block = self.around, function.blocks[0]
        signature = Signature.of(function.blocks, self.interface.size_names, around.reserved)
        local = Namespace(reserved := [*around.reserved, *signature.bound])
        references: dict[Value, Variable] = {}
        size_names: dict[Extent, str] = {}
        head: list[Form] = [name(WEIGHTS)] if block.owns else []
        for values in zip(*(each.inputs for each in function.blocks), strict=True):
            is_size = isinstance(values[0], Size)
            text = is_size and signature.size_name(values)
            text = text or local.claim(self._parameter(values, block), "in", "-")
            references[values[0]] = Variable(text)
            size_names |= signature.places(values)
            head.append(name(text) if is_size else typed(text, signature.type_of(values)))
        numbers = {key: Variable(local.claim(n, "in", "-")) for key, n in function.nouns.items()}
        head += [name(variable.wanted) for variable in numbers.values()]
        sites = {site: numbers[key] for key, sites in function.sites.items() for site in sites}
        write_steps(writer := FunctionWriter(around, block, references, size_names, sites), {})
        result, *extras = map(writer.tensor, (block.result, *block.extras))
        if extras and block.is_item:
            extras = [record(dict(zip(around.fields[function], extras, strict=True)))]
        body = assemble(writer.variables, brackets(result, *extras) if extras else result)
        naming = Naming({x: x.wanted for x in (*references.values(), *numbers.values())}, reserved)
        return form("define", form(around.titles[function], *head), naming(body))

    def _parameter(self, values: Sequence[Value], block: Block) -> str:
        """Return a name for the parameter that has one of `values` in each call."""
        value, is_constant = values[0], len(set(values)) == 1
        if is_constant and value in self.interface.parameters:
            return self.interface.parameters[value]
        for table in self.interface.tables.values():
            for field, column in table.columns.items():
                if value in column:
                    return f"past-{kebab(field)}"
        if value in self.paths:
            return self.around.nouns[value] if is_constant else "weights"
        is_float = isinstance(value, Abstract) and dtypes.is_float(value.dtype)
        is_stream = is_float and value is block.inputs[0]
        return STREAM if is_stream else self.around.nouns.get(value, "size")
