"""Measures of ONNX graphs, and copies without names."""

from itertools import count

import onnx


def node_count(model):
    """Count within functions and subgraphs too, but not `Constant`."""

    def within(nodes):
        graphs = (each.g for node in nodes for each in node.attribute if each.HasField("g"))
        return sum(node.op_type != "Constant" for node in nodes) + sum(
            within(g.node) for g in graphs
        )

    return within(model.graph.node) + sum(within(function.node) for function in model.functions)


def stripped(original):
    """Return a copy in which each tensor has a serial number, and nothing else has a name."""
    (model := onnx.ModelProto()).CopyFrom(original)
    graph, serials, names = model.graph, count(), {"": ""}

    def rename(name):
        return names[name] if name in names else names.setdefault(name, f"n{next(serials)}")

    del graph.value_info[:], graph.metadata_props[:], model.metadata_props[:]
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = rename(value.name)
        del value.metadata_props[:]
    for node in graph.node:
        node.input[:], node.output[:] = (
            map(rename, list(node.input)),
            map(rename, list(node.output)),
        )
        node.name = node.doc_string = ""
        del node.metadata_props[:]
    return model
