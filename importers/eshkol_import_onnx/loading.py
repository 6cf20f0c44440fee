"""Reading an ONNX file, and refusing one that is not a sound graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from eshkol_import_onnx import protos, versions
from eshkol_import_onnx.faults import Unsound, invalid, refusing, undecodable
from eshkol_import_onnx.inlining import inline
from eshkol_import_onnx.measuring import check_extent
from eshkol_import_onnx.soundness import require_sound
from eshkol_lang.errors import listing
from eshkol_onnx_ops.schemas import full_name, function_key

GRADIENT = "ai.onnx.preview.training.Gradient"


@dataclass(frozen=True)
class OnnxModel:
    """A model with its functions inlined. `nodes` are those that the outputs need, in order."""

    content: ir.Model
    path: Path
    opsets: dict[str, int]
    nodes: list[ir.Node]

    def all_nodes(self) -> list[ir.Node]:
        return [inner for node in self.nodes for inner in with_subgraphs(node)]


def parse_file(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        hint = "export it again, with its weights as external data"
        raise invalid(path, "it is larger than the 2 GB that protobuf can read", hint)
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise undecodable(path, error) from None
    if not proto.HasField("graph"):
        raise undecodable(path)
    return proto


def holds_only_weights(proto: onnx.ModelProto) -> bool:
    graph = proto.graph
    return bool(graph.initializer) and not (graph.node or graph.input or graph.output)


def load_weights(proto: onnx.ModelProto, path: Path) -> OnnxModel:
    """For a file that holds only weights, which needs neither an opset nor outputs."""
    with refusing(path):
        check_extent(proto, path)
        require_sound(proto)
        return OnnxModel(ir.from_proto(protos.readable(proto)), path, {}, [])


def load_model(proto: onnx.ModelProto, path: Path) -> OnnxModel:
    with refusing(path):
        check_extent(proto, path)
        require_sound(proto)
        opsets = versions.of_model(proto, path)
        own = {function_key(x): versions.of_function(x, opsets, path) for x in proto.functions}
        model = ir.from_proto(proto := protos.readable(proto))
        for declared, value in zip(proto.graph.input, model.graph.inputs, strict=True):
            if value.is_graph_output():  # It has been given the output's type, which may say less.
                ir.serde.deserialize_value_info_proto(declared, value)
        for function in model.functions.values():
            _require_defined(function.graph, function, f" in the function {function.name}")
        inline(model, own)
        model.graph.sort()
        nodes = needed_nodes(model.graph)
        _require_defined(model.graph, nodes)
    if not model.graph.outputs:
        raise invalid(path, "the graph has no outputs, so it computes nothing")
    return OnnxModel(model, path, opsets, nodes)


def _require_defined(graph: ir.Graph, nodes: Iterable[ir.Node], where: str = "") -> None:
    read = [value for node in nodes for inner in with_subgraphs(node) for value in inner.inputs]
    read += [value for each in (graph, *graph.subgraphs()) for value in each.outputs]
    if undefined := {value.name for value in read if value and not _is_defined(value)}:
        raise Unsound(f"nothing defines {listing(sorted(map(str, undefined)))}{where}")


def _is_defined(value: ir.Value) -> bool:
    return bool(value.producer()) or value.is_graph_input() or value.is_initializer()


def needed_nodes(
    graph: ir.Graph, outputs: Iterable[ir.Value] | None = None, given: Collection[ir.Value] = ()
) -> list[ir.Node]:
    """Return, in order, the nodes that compute `outputs` from the inputs and what is `given`."""
    live, needed = set(graph.outputs if outputs is None else outputs), []
    for node in reversed(graph):
        if any(value in live and value not in given for value in node.outputs):
            needed.append(node)
            live.update(value for inner in with_subgraphs(node) for value in inner.inputs if value)
            live.update(
                x for inner in with_subgraphs(node) for g in _graphs(inner) for x in g.outputs
            )
            if full_name(node.domain, node.op_type) == GRADIENT:
                live.update(
                    filter(None, [values_by_name(graph).get(node.attributes.get_string("y"))])
                )
    return needed[::-1]


def values_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *made)}


def _graphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type is ir.AttributeType.GRAPH]


def with_subgraphs(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in _graphs(node):
        yield from graph.all_nodes()
