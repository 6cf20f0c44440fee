"""What onnx-ir cannot read of a model, put in a form that it can."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

MAP_READERS = ("CastMap", "DictVectorizer")


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g.node)


def _graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    attributes = (each for node in nodes_in(proto.graph.node) for each in node.attribute)
    return [proto.graph, *(each.g for each in attributes if each.HasField("g"))]


def require_sound_names(proto: onnx.ModelProto) -> None:
    """Of two things with one name, onnx-ir would keep either, and say nothing."""
    for graph in _graphs(proto):
        sparse = (each.values for each in graph.sparse_initializer)
        _require_distinct("initializers", (*graph.initializer, *sparse))
        _require_distinct("inputs", graph.input)
    for node in nodes_in([*proto.graph.node, *(n for each in proto.functions for n in each.node)]):
        _require_distinct(f"attributes of a {node.op_type} node", node.attribute)
    _require_text(proto)


def _require_distinct(kind: str, things: Sequence[Any]) -> None:
    first: dict[str, Any] = {}
    for each in things:
        earlier = first.setdefault(each.name, each)
        if earlier is not each and (kind == "inputs" or earlier != each):
            raise ValueError(f"two {kind} are named {each.name}")


def _require_text(message: Message) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name == "doc_string":
            continue
        if field.is_repeated or message.HasField(field.name):
            held = getattr(message, field.name)
            for each in held if field.is_repeated else [held]:
                if isinstance(each, bytes):
                    raise ValueError(f"the {field.name} {each[:40]!r} is not UTF-8")
                if isinstance(each, Message):
                    _require_text(each)


def relocate(proto: onnx.ModelProto, locations: Mapping[str, str]) -> None:
    """Point the tensors with external data at other files."""
    tensors = [each.t for node in nodes_in(proto.graph.node) for each in node.attribute]
    for tensor in (*tensors, *(each for graph in _graphs(proto) for each in graph.initializer)):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = locations.get(entry.value, entry.value)


def _sparse_attributes(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    nodes = nodes_in([*proto.graph.node, *(n for each in proto.functions for n in each.node)])
    return [each for node in nodes for each in node.attribute if each.HasField("sparse_tensor")]


def holds_map(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    is_wrapper = kind in ("sequence_type", "optional_type")
    return holds_map(getattr(type_, str(kind)).elem_type) if is_wrapper else kind == "map_type"


def _maps(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    values = (each for g in _graphs(proto) for each in (*g.input, *g.output, *g.value_info))
    return [each for each in values if holds_map(each.type)]


def readable(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its sparse tensors dense, and its maps without a type.

    An input that is a map becomes two, `NAME.keys` and `NAME.values`.
    """
    is_sparse = any(graph.sparse_initializer for graph in _graphs(proto))
    if not (is_sparse or _sparse_attributes(proto) or _maps(proto)):
        return proto
    (copy := onnx.ModelProto()).CopyFrom(proto)
    for graph in _graphs(copy):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in _sparse_attributes(copy):
        name = attribute.name.removeprefix("sparse_")
        attribute.CopyFrom(onnx.helper.make_attribute(name, _dense(attribute.sparse_tensor)))
    _split_map_inputs(copy.graph)
    for value in _maps(copy):
        value.ClearField("type")
    return copy


def map_inputs(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    """Return the names of the keys and of the values, for each input that is a map."""
    names = (each.name for each in graph.input if each.type.HasField("map_type"))
    return {name: (f"{name}.keys", f"{name}.values") for name in names}


def _split_map_inputs(graph: onnx.GraphProto) -> None:
    parts, inputs = map_inputs(graph), []
    for each in graph.input:
        codes = each.type.map_type.key_type, each.type.map_type.value_type.tensor_type.elem_type
        pairs = zip(parts.get(each.name, ()), codes, strict=False)
        vectors = [onnx.helper.make_tensor_value_info(*p, [f"{each.name}_size"]) for p in pairs]
        inputs += vectors or [onnx.ValueInfoProto.FromString(each.SerializeToString())]
    graph.ClearField("input")
    graph.input.extend(inputs)
    for node in graph.node:
        if node.op_type in MAP_READERS and node.input and node.input[0] in parts:
            node.input[:] = parts[node.input[0]]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if any(part.external_data for part in (sparse.values, sparse.indices)):
        raise ValueError(f"the sparse tensor {name} has external data, which is not supported")
    values = numpy_helper.to_array(sparse.values)
    dense = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
    if values.size:
        at = numpy_helper.to_array(sparse.indices)
        bounds = shape if at.ndim == 2 else (dense.size,)
        if len(at) != len(values) or at.size != len(at) * len(bounds):
            raise ValueError(f"the sparse tensor {name} needs one index for each value")
        if ((at < 0) | (at >= bounds)).any():
            raise ValueError(f"the sparse tensor {name} has an index out of range")
        dense[np.ravel_multi_index(tuple(at.reshape(len(at), -1).T), bounds)] = values
    return numpy_helper.from_array(dense.reshape(shape), name)
