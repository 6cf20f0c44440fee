"""Reading an ONNX file, and refusing one that is not a sound graph."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from eshkol_import_onnx import protos
from eshkol_import_onnx.measuring import check_extent
from eshkol_lang.errors import EshkolError, listing
from eshkol_onnx_ops.schemas import full_name, schema_of

OLDEST_OPSET = 7
GRADIENT = "ai.onnx.preview.training.Gradient"
DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class OnnxModel:
    """A model with its functions inlined. `nodes` are those that the outputs need, in order."""

    content: ir.Model
    path: Path
    opset: int
    nodes: list[ir.Node]

    def all_nodes(self) -> list[ir.Node]:
        return [inner for node in self.nodes for inner in with_subgraphs(node)]

    @property
    def opsets(self) -> dict[str, int]:
        return {**self.content.opset_imports, "": self.opset}


def invalid(path: Path, problem: str, hint: str = "export the model again") -> EshkolError:
    return EshkolError("invalid-model", f"{path}: {problem}", hint=hint)


def parse_file(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise undecodable(path, error) from None
    if not proto.HasField("graph"):
        raise undecodable(path)
    return proto


def undecodable(path: Path, error: DecodeError | None = None) -> EshkolError:
    if "depth" in str(error).lower():
        return invalid(path, "its subgraphs or types nest more deeply than protobuf can read")
    return EshkolError(
        "file",
        f"{path} is not an ONNX model, or it is corrupt or cut short",
        hint="if it was downloaded, check its size and download it again",
    )


def holds_only_weights(proto: onnx.ModelProto) -> bool:
    graph = proto.graph
    return bool(graph.initializer) and not (graph.node or graph.input or graph.output)


def load_model(proto: onnx.ModelProto, path: Path) -> OnnxModel:
    opset = _opset(proto, path)
    check_extent(proto, path)
    try:
        with quiet():
            protos.require_sound_names(proto)
            model = ir.from_proto(protos.readable(proto))
            _keep_versions_of_functions(model)
            InlinePass()(model)
            model.graph.sort()
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError, RecursionError) as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise invalid(path, f"the graph is not valid: {str(error)[:200]}") from None
    graph = model.graph
    if not graph.outputs:
        raise invalid(path, "the graph has no outputs, so it computes nothing")
    nodes = needed_nodes(graph)
    read = [value for node in nodes for inner in with_subgraphs(node) for value in inner.inputs]
    read += [value for each in (graph, *graph.subgraphs()) for value in each.outputs]
    if undefined := {value.name for value in read if value and not _is_defined(value)}:
        raise invalid(path, f"nothing defines {listing(sorted(map(str, undefined)))}")
    return OnnxModel(model, path, opset, nodes)


def _keep_versions_of_functions(model: ir.Model) -> None:
    """A function may have other opsets than its model, which inlining would refuse."""
    for function in model.functions.values():
        for node in function.all_nodes():
            node.version = function.opset_imports.get(node.domain)
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)


def _is_defined(value: ir.Value) -> bool:
    return bool(value.producer()) or value.is_graph_input() or value.is_initializer()


def _opset(proto: onnx.ModelProto, path: Path) -> int:
    newest = onnx.defs.onnx_opset_version()
    versions = [each.version for each in proto.opset_import if each.domain in DEFAULT_DOMAINS]
    opset = max(versions, default=newest)
    if 0 < opset < OLDEST_OPSET and _means_the_same(proto, opset):
        return OLDEST_OPSET
    if not OLDEST_OPSET <= opset <= newest:
        raise EshkolError(
            "unsupported",
            f"{path} uses opset {opset}; opsets {OLDEST_OPSET} to {newest} are supported",
            hint="export it again at one of those, or convert it with onnx.version_converter",
        )
    return opset


def _means_the_same(proto: onnx.ModelProto, opset: int) -> bool:
    """Return whether none of the model's operators changed between `opset` and the oldest."""
    names = {full_name(node.domain, node.op_type) for node in protos.nodes_in(proto.graph.node)}
    schemas = (schema_of(name, OLDEST_OPSET) for name in names if "." not in name)
    return all(schema is not None and schema.since_version <= opset for schema in schemas)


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


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the library's warnings about faults that get a message of ours."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
