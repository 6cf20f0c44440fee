"""The size of an ONNX graph, and a copy of one without its names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import onnx


def node_count(model: onnx.ModelProto) -> int:
    """Count within functions and subgraphs too, but not `Constant`."""

    def within(nodes: Sequence[onnx.NodeProto]) -> int:
        graphs = (each.g for node in nodes for each in node.attribute if each.HasField("g"))
        own = sum(node.op_type != "Constant" for node in nodes)
        return own + sum(within(graph.node) for graph in graphs)

    return within(model.graph.node) + sum(within(function.node) for function in model.functions)


def stripped(original: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which each tensor has a serial number, and nothing else has a name."""
    (model := onnx.ModelProto()).CopyFrom(original)
    graph, serials = model.graph, count()
    names = defaultdict(lambda: f"n{next(serials)}", {"": ""})
    del graph.value_info[:], graph.metadata_props[:], model.metadata_props[:]
    for values in (graph.input, graph.initializer, graph.output):
        for value in values:
            value.name = names[value.name]
            del value.metadata_props[:]
    for node in graph.node:
        node.input[:], node.output[:] = (
            [names[x] for x in each] for each in (node.input, node.output)
        )
        node.name = node.doc_string = ""
        del node.metadata_props[:]
    return model
