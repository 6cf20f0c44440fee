"""Writing a block as a call, and a run of blocks as a fold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import attention
from eshkol_lang.syntax.forms import Atom, Form, Group
from eshkol_lang.tensors.sizes import Size
from eshkol_port.porting.bodies import Element, Variable, binding
from eshkol_port.porting.functions import FunctionWriter
from eshkol_port.porting.lists import Table
from eshkol_port.porting.nouns import STREAM
from eshkol_port.porting.sharing import Items
from eshkol_port.porting.spelling import brackets, form, name, spell_setting
from eshkol_port.porting.steps import Block, Run, nodes_in

LAYER = "layer"
InputLists = Mapping[Run, tuple[Variable, Table]]


def write_steps(writer: FunctionWriter, given: InputLists) -> dict[Variable, Table]:
    """Add each step of the writer's block. Return the lists of records that its folds give."""
    lists: dict[Variable, Table] = {}
    for step in writer.block.steps:
        if isinstance(step, Node):
            writer.add_node(step)
        elif isinstance(step, Block):
            _add_call(writer, step)
        else:
            lists |= _add_fold(writer, step, given.get(step))
    return lists


def _argument(writer: FunctionWriter, value: Value) -> Form:
    return writer.size(value) if isinstance(value, Size) else writer.tensor(value)


def _numbers(writer: FunctionWriter, step: Block | Run) -> dict[str, tuple[Form, bool]]:
    """Return each number that a call passes, and whether it is a list with one for each block."""
    found = {}
    for key, number in writer.around.sharing.numbers(step).items():
        varies = isinstance(number, list)
        spelled = spell_setting(tuple(number) if varies else number, writer)
        found[key] = writer.number(step, key) or spelled, varies
    return found


def _add_call(writer: FunctionWriter, block: Block) -> None:
    function = writer.around.sharing.function_of[block]
    call = form(
        writer.around.titles[function],
        *([writer.weights(block.home)] if block.owns else []),
        *(_argument(writer, value) for value in block.inputs),
        *(number for number, _ in _numbers(writer, block).values()),
    )
    attends = not block.is_item and any(node.op is attention for node in nodes_in([block]))
    noun = "attended" if attends and all(isinstance(s, Node) for s in block.steps) else None
    if not block.extras:
        writer.add(block, block.result, call, noun)
    elif not block.is_item:
        writer.add_several(block, block.values, call, noun)
    else:
        record = writer.add_with_record(block, block.result, call, "extras")
        for field, value in zip(writer.around.fields[function], block.extras, strict=True):
            writer.references.setdefault(value, Element(record, field))


def _add_fold(
    writer: FunctionWriter, run: Run, given: tuple[Variable, Table] | None
) -> dict[Variable, Table]:
    around, first, last = writer.around, run.blocks[0], run.blocks[-1]
    function, stream = around.sharing.function_of[first], Variable(STREAM)
    lists: dict[Variable, Form] = {}

    def each(noun: str, items: Form) -> Form:
        lists[variable := Variable(noun)] = items
        return Atom(variable)

    arguments: list[Form] = [Atom(stream)]
    if len({block.home for block in run.blocks}) > 1:
        arguments.insert(0, each(LAYER, _homes(writer, run)))
    elif first.owns:
        arguments.insert(0, writer.weights(first.home))
    fields = {column: field for field, column in given[1].columns.items()} if given else {}
    if given:
        lists[record := Variable("cache")] = Atom(given[0])
    for column in run.columns:
        if column in fields:
            arguments.append(Atom(Element(record, fields[column])))
        elif len(set(column)) == 1:
            arguments.append(_argument(writer, column[0]))
        else:
            items = brackets(*(_argument(writer, value) for value in column))
            arguments.append(each(around.nouns.get(column[0], "size"), items))
    for key, (number, varies) in _numbers(writer, run).items():
        arguments.append(each(function.nouns[key], number) if varies else number)
    if not lists:
        each("turn", form("range", Atom(len(run.blocks))))
    parameters = Group(tuple(map(binding, (stream, *lists))))
    fold = form(
        "fold-map" if first.extras else "fold",
        form("lambda", parameters, form(around.titles[function], *arguments)),
        writer.tensor(first.inputs[0]),
        *lists.values(),
    )
    if not first.extras:
        writer.add(run, last.result, fold)
        return {}
    columns: Sequence[Sequence[Value]] = list(zip(*(b.extras for b in run.blocks), strict=True))
    table = Table("extras", dict(zip(around.fields[function], columns, strict=True)))
    records = writer.add_with_record(run, last.result, fold, table.title)
    for path, value in table.cells().items():
        writer.references.setdefault(value, Element(records, path))
    return {records: table}


def _homes(writer: FunctionWriter, run: Run) -> Form:
    match writer.around.sharing.items(run):
        case Items(parent, stem, start, count):
            found = writer.weights(parent)
            if stem is not None:
                found = form("numbered", found, *([form("quote", name(stem))] if stem else []))
            if start:
                found = form("cdr", found) if start == 1 else form("drop", found, Atom(start))
            return found if count is None else form("take", found, Atom(count))
    return brackets(*(writer.weights(block.home) for block in run.blocks))
