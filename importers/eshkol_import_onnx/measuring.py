"""How large a model would be with its functions inlined, found without inlining them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from eshkol_import_onnx.faults import Unsound
from eshkol_lang import limits
from eshkol_onnx_ops.schemas import domain_of, function_key

_FunctionKey = tuple[str, str, str]

# A loop's body is translated several times, until the types that it carries have settled.
_PASSES = {"Loop": 4, "Scan": 2}
_BYTES_PER_ELEMENT = 8


@dataclass
class _Extent:
    """`uses` counts the copies of each attribute that a caller has yet to fill in."""

    nodes: int = 0
    bytes: int = 0
    depth: int = 0
    uses: Counter[str] = field(default_factory=Counter)

    def add(self, other: _Extent, times: int = 1, deeper: int = 0) -> None:
        self.nodes += times * other.nodes
        self.bytes += times * other.bytes
        self.depth = max(self.depth, other.depth + deeper)
        for name, count in other.uses.items():
            self.uses[name] += times * count


def check_extent(proto: onnx.ModelProto, path: Path) -> None:
    """Refuse a small file that would make a huge graph, or huge tensors."""
    extent = _Measure(proto, path).of_graph(proto.graph)
    limits.NODES.check(extent.nodes, f"{path} has or expands to too many nodes")
    limits.NESTING.check(extent.depth, f"the functions of {path} nest too deeply")
    if extent.bytes > limits.UNPACKED.value:
        limits.check_unpacked(path, proto.ByteSize(), extent.bytes)


class _Measure:
    """Only what can be repeated or blown up counts as `bytes`: attributes and sparse tensors."""

    def __init__(self, proto: onnx.ModelProto, path: Path) -> None:
        self._path = path
        self._functions = {function_key(each): each for each in proto.functions}
        self._known: dict[_FunctionKey, _Extent] = {}
        self._open: list[_FunctionKey] = []

    def of_graph(self, graph: onnx.GraphProto) -> _Extent:
        extent = self._of_nodes(graph.node)
        extent.bytes += sum(map(_dense_bytes, graph.sparse_initializer))
        return extent

    def _of_nodes(self, nodes: Iterable[onnx.NodeProto]) -> _Extent:
        extent = _Extent()
        for node in nodes:
            extent.nodes += 1
            key = domain_of(node.domain), node.op_type, node.overload
            if key not in self._functions:
                for attribute in node.attribute:
                    extent.add(self._of_attribute(attribute), _PASSES.get(node.op_type, 1))
                continue
            body = self._of_function(key)
            extent.add(_Extent(body.nodes, body.bytes, body.depth), deeper=1)
            for given in node.attribute:
                extent.add(self._of_attribute(given), body.uses[given.name], deeper=body.depth)
        return extent

    def _of_attribute(self, attribute: onnx.AttributeProto) -> _Extent:
        extent = _Extent(uses=Counter(filter(None, [attribute.ref_attr_name])))
        graphs = [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs
        for graph in graphs:
            extent.add(self.of_graph(graph), deeper=1)
            extent.bytes += sum(each.ByteSize() for each in graph.initializer if self._open)
        if attribute.HasField("sparse_tensor"):
            extent.bytes += _dense_bytes(attribute.sparse_tensor)
        elif self._functions and not graphs:
            extent.bytes += attribute.ByteSize()
        return extent

    def _of_function(self, key: _FunctionKey) -> _Extent:
        if key in self._open:
            raise Unsound(f"the function {key[1]} calls itself, so it expands without end")
        if key not in self._known:
            self._open.append(key)
            limits.NESTING.check(len(self._open), f"the functions of {self._path} nest too deeply")
            self._known[key] = body = self._of_nodes(self._functions[key].node)
            for default in self._functions[key].attribute_proto:
                body.add(self._of_attribute(default), body.uses[default.name])
            self._open.pop()
        return self._known[key]


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    code = sparse.values.data_type
    is_known = code in onnx.helper.get_all_tensor_dtypes()
    width = onnx.helper.tensor_dtype_to_np_dtype(code).itemsize if is_known else _BYTES_PER_ELEMENT
    return width * abs(math.prod(sparse.dims))
