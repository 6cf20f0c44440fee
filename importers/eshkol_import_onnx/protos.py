"""What onnx-ir cannot read of a model, put in a form that it can."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from eshkol_import_onnx.faults import Unsound

MAP_READERS = ("CastMap", "DictVectorizer")


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g.node)


def _nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return nodes_in([*proto.graph.node, *(n for each in proto.functions for n in each.node)])


def _attributes(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    defaults = (each for function in proto.functions for each in function.attribute_proto)
    return [*defaults, *(each for node in _nodes(proto) for each in node.attribute)]


def _graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [proto.graph, *(each.g for each in _attributes(proto) if each.HasField("g"))]


def external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    stored = (each for graph in _graphs(proto) for each in graph.initializer)
    tensors = (*stored, *(each.t for each in _attributes(proto)))
    return [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]


def relocate(proto: onnx.ModelProto, locations: Mapping[str, str]) -> None:
    """Point the tensors with external data at other files."""
    for tensor in external_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = locations.get(entry.value, entry.value)


def _sparse_attributes(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [each for each in _attributes(proto) if each.type == onnx.AttributeProto.SPARSE_TENSOR]


def holds_map(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    is_wrapper = kind in ("sequence_type", "optional_type")
    return holds_map(getattr(type_, str(kind)).elem_type) if is_wrapper else kind == "map_type"


def _maps(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    values = (each for g in _graphs(proto) for each in (*g.input, *g.output, *g.value_info))
    inner = (each for function in proto.functions for each in function.value_info)
    return [each for each in (*values, *inner) if holds_map(each.type)]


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
        attribute.type = onnx.AttributeProto.TENSOR
        if not attribute.ref_attr_name:
            attribute.t.CopyFrom(_dense(attribute.sparse_tensor))
            attribute.ClearField("sparse_tensor")
    constants = (node for node in _nodes(copy) if node.op_type == "Constant")
    for attribute in (each for node in constants for each in node.attribute):
        attribute.name = attribute.name.removeprefix("sparse_")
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


def join_map_inputs(graph: onnx.GraphProto, maps: Iterable[onnx.ValueInfoProto]) -> None:
    """Make one input of each of `maps` again."""
    graph.input.extend(maps)
    for name, parts in map_inputs(graph).items():
        for each in [each for each in graph.input if each.name in parts]:
            graph.input.remove(each)
        for node in graph.node:
            if tuple(node.input) == parts:
                node.input[:] = [name]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if any(part.external_data for part in (sparse.values, sparse.indices)):
        raise Unsound(f"the sparse tensor {name} has external data, which is not supported")
    values = numpy_helper.to_array(sparse.values)
    dense = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
    if values.size:
        at = numpy_helper.to_array(sparse.indices)
        bounds = shape if at.ndim == 2 else (dense.size,)
        if ((at < 0) | (at >= bounds)).any():
            raise Unsound(f"the sparse tensor {name} has an index out of range")
        flat = np.ravel_multi_index(tuple(at.reshape(len(at), -1).T), bounds)
        if len(np.unique(flat)) < len(flat):
            raise Unsound(f"the sparse tensor {name} has two values at one index")
        dense[flat] = values
    return numpy_helper.from_array(dense.reshape(shape), name)
