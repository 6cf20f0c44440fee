"""The core language, changed so that the checker sees each call, branch and function."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from eshkol_lang.data import Unknown
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import invoke
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Cell

if TYPE_CHECKING:
    from eshkol_lang.checking.checker import Checker


def instrumented(part: Any, checker: Checker) -> Any:
    if isinstance(part, list | tuple):
        return [instrumented(each, checker) for each in part]
    if not isinstance(part, Node) or isinstance(part, nodes.Constant):
        return part
    inner = {f.name: instrumented(getattr(part, f.name), checker) for f in fields(part)}
    match node := replace(part, **inner):
        case nodes.Apply(nodes.Constant(Primitive(takes_unknown=True)), _, None):
            return node  # If a signature is violated, the call that has it is at fault.
        case nodes.Apply(operator, operands, span):
            return nodes.Apply(nodes.Constant(checker.calls.at(span)), [operator, *operands], span)
        case nodes.If():
            return replace(node, fork=checker.paths.fork)
        case nodes.Function(code, _, body):
            checker.codes[code] = any(isinstance(n, nodes.If) for n in nodes.inside(body))
            return replace(
                node, body=nodes.Within(nodes.Constant(checker.calls.body_of(code)), body)
            )
        case nodes.Block(variables, body):
            # Where paths have joined, a pattern's variable may be read that only one of them set.
            blank = (x for x in variables if not (x.may_be_unset or x.assigned))
            writes = [nodes.Write(x, nodes.Constant(Unknown()), defines=True) for x in blank]
            return replace(node, body=nodes.Begin([*writes, body])) if writes else node
        case nodes.Read(Cell() as cell, span):
            return invoke(_Reader(lambda: checker.read(cell, span)), [])
        case nodes.Write(Cell() as cell, defines=False):
            checker.assigned.add(cell)
    return node


class _Reader(Primitive):
    """It skips the look at its function's signature, which would take longer than the check."""

    least = most = 0
    takes_unknown = True

    def __init__(self, function: Any) -> None:
        self.name, self.function = "variable", function
