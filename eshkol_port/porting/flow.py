"""Branches, loops and lists of a graph as Eshkol's own forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from eshkol_lang.graph import control
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.syntax.forms import Atom, Form, Group
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.containers import ListType
from eshkol_lang.tensors.op import Op
from eshkol_port.porting import names
from eshkol_port.porting.bodies import Variable, binding
from eshkol_port.porting.spelling import brackets, form, option, spell_number, spell_tensor

if TYPE_CHECKING:
    from eshkol_port.porting.functions import FunctionWriter

_LONGEST_NAME = 24


def kept_results(node: Node, writer: FunctionWriter) -> list[Value] | Value:
    """Return the results that the node's form gives: one by itself, and several as a list."""
    if node.op not in (control.BRANCH, control.LOOP):
        return node.result  # type: ignore[return-value]
    kept = [x for x in node.values if node.op is control.BRANCH or writer.around.readers[x]]
    return kept[0] if len(kept) == 1 else kept


def _together(forms: Sequence[Form]) -> Form:
    return forms[0] if len(forms) == 1 else brackets(*forms)


def _variables(graph: Graph) -> dict[Value, Variable]:
    """The original's names are kept, unless an exporter made them up."""

    def wanted(name: str) -> str:
        text = names.kebab(name).removesuffix("-in")
        return text if text[:1].isalpha() and len(text) <= _LONGEST_NAME else "state"

    return {value: Variable(wanted(name)) for name, value in graph.inputs.items()}


def _if(node: Node, writer: FunctionWriter) -> Form:
    sides = (writer.inside(node.call[side], {}, _together) for side in ("then", "otherwise"))
    return form("if", spell_tensor(node.call["test"], writer), *sides)


def _scan(node: Node, writer: FunctionWriter) -> Form:
    variables = _variables(node.call["body"])
    body = writer.inside(node.call["body"], variables, lambda results: brackets(*results))
    return form(
        "scan",
        form("lambda", Group(tuple(map(binding, variables.values()))), body),
        *(_list(node.call[key], writer) for key in ("states", "sequences")),
        *(option("reverse", Atom(True)) if node.call["reverse"] else ()),
    )


def _loop(node: Node, writer: FunctionWriter) -> Form:
    count, first_test, graph = (node.call[key] for key in ("count", "going", "body"))
    variables = _variables(graph)
    (turn, counter), *_ = variables.items()
    states, again, going = [*variables.values()][1:], Variable("loop"), Variable("going")
    counts = count is not None or any(turn in read for read in graph.needs().values())
    starts: dict[Variable, Form] = {counter: Atom(0)} if counts else {}
    tests: list[Form] = [form("<", Atom(counter), spell_number(count, writer))] if count else []
    if first_test is not None:
        starts[going] = spell_number(first_test, writer)
        tests.append(Atom(going))
    starts |= zip(states, _list(node.call["states"], writer).items, strict=True)

    def next_turn(results: Sequence[Form]) -> Form:
        return Group((Atom(again), *[form("+", Atom(counter), Atom(1))] * counts, *results))

    pairs = zip(states, node.values, strict=True)
    results = [Atom(state) for state, value in pairs if writer.around.readers[value]]
    return form(
        "let",
        binding(again),
        Group(tuple(brackets(binding(variable), start) for variable, start in starts.items())),
        form(
            "if",
            form("and", *tests) if tests[1:] else tests[0],
            writer.inside(graph, variables, next_turn),
            _together(results),
        ),
    )


def _list(values: Sequence[Abstract], writer: FunctionWriter) -> Group:
    return brackets(*(spell_tensor(value, writer) for value in values))


FORMS: dict[Op, Callable[[Node, FunctionWriter], Form]] = {
    control.BRANCH: _if,
    control.LOOP: _loop,
    control.SCAN: _scan,
    control.LIST: lambda node, writer: _list(node.call["items"], writer),
    control.NOTHING: lambda node, _: (
        brackets() if isinstance(node.call["type_"], ListType) else Atom(False)
    ),
}
