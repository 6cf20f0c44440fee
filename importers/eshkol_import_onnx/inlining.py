"""Putting the bodies of a model's own functions in place of their calls."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from eshkol_import_onnx.faults import Unsound


def inline(model: ir.Model, opsets: Mapping[ir.OperatorIdentifier, Mapping[str, int]]) -> None:
    """`opsets` are those of each function. Its nodes keep them, as their `version`."""
    for function in model.functions.values():
        function.sort()
        _give_own_outputs(function)
        for node in function.all_nodes():
            node.version = opsets[function.identifier()].get(node.domain)
        for domain, version in function.opset_imports.items():  # The pass refuses a difference.
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    if model.functions:
        _name_every_output(model)
        InlinePass()(model)


def _give_own_outputs(function: ir.Function) -> None:
    """The pass renames each output, which must then be neither an input nor another output."""
    for position, value in enumerate(function.outputs):
        if value.is_graph_input() or value in function.outputs[:position]:
            function.append(node := ir.node("Identity", [value]))
            function.outputs[position] = node.outputs[0]


def _name_every_output(model: ir.Model) -> None:
    """A call may leave out an output that the function's own nodes still need."""
    serials = count()
    for body in (model.graph, *(each.graph for each in model.functions.values())):
        for node in body.all_nodes():
            if (function := model.functions.get(node.op_identifier())) is None:
                continue
            if len(node.outputs) > len(function.outputs):
                raise Unsound(f"a call of {function.name} has more outputs than that function")
            node.resize_outputs(len(function.outputs))
            for value in node.outputs:
                value.name = value.name or f"{function.name}.unused_{next(serials)}"
