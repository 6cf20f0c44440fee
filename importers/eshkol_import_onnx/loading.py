"""Reading an ONNX file, and refusing one that is not a sound graph."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from eshkol_lang.errors import EshkolError, listing

OLDEST_OPSET = 7
DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class OnnxModel:
    """A model with its functions inlined. `nodes` are those that the outputs need, in order."""

    content: ir.Model
    path: Path
    opset: int
    nodes: list[ir.Node]

    @property
    def opsets(self) -> dict[str, int]:
        return {**self.content.opset_imports, "": self.opset}


def invalid(path: Path, problem: str, hint: str = "export the model again") -> EshkolError:
    return EshkolError("invalid-model", f"{path}: {problem}", hint=hint)


def parse_file(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        proto = None
    if proto is None or not proto.HasField("graph"):
        raise EshkolError(
            "file",
            f"{path} is not an ONNX model, or it is corrupt or cut short",
            hint="if it was downloaded, check its size and download it again",
        )
    return proto


def holds_only_weights(proto: onnx.ModelProto) -> bool:
    graph = proto.graph
    return bool(graph.initializer) and not (graph.node or graph.input or graph.output)


def load_model(proto: onnx.ModelProto, path: Path) -> OnnxModel:
    opset = _opset(proto, path)
    if proto.graph.sparse_initializer:
        raise EshkolError("unsupported", f"{path} has sparse initializers, which are not supported")
    try:
        with quiet():
            model = ir.from_proto(proto)
            InlinePass()(model)
            model.graph.sort()
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError, RecursionError) as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise invalid(path, f"the graph is not valid: {str(error)[:200]}") from None
    graph = model.graph
    if not graph.outputs:
        raise invalid(path, "the graph has no outputs, so it computes nothing")
    nodes = _needed(graph)
    read = [*(value for node in nodes for value in node.inputs if value), *graph.outputs]
    defined = {*graph.inputs, *graph.initializers.values()}
    if undefined := {v.name for v in read if v.producer() is None and v not in defined}:
        raise invalid(path, f"nothing defines {listing(sorted(map(str, undefined)))}")
    return OnnxModel(model, path, opset, nodes)


def _opset(proto: onnx.ModelProto, path: Path) -> int:
    newest = onnx.defs.onnx_opset_version()
    versions = [each.version for each in proto.opset_import if each.domain in DEFAULT_DOMAINS]
    opset = max(versions, default=newest)
    if not OLDEST_OPSET <= opset <= newest:
        raise EshkolError(
            "unsupported",
            f"{path} uses opset {opset}; opsets {OLDEST_OPSET} to {newest} are supported",
            hint="export it again at one of those, or convert it with onnx.version_converter",
        )
    return opset


def _needed(graph: ir.Graph) -> list[ir.Node]:
    live, needed = set(graph.outputs), []
    for node in reversed(graph):
        if not live.isdisjoint(node.outputs):
            needed.append(node)
            live.update(value for inner in with_subgraphs(node) for value in inner.inputs if value)
    return needed[::-1]


def with_subgraphs(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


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
