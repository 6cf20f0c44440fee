"""The rules of the file format that onnx-ir does not enforce.

It reads a tensor without data as zeros, and of two things with one name it keeps either.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto

from eshkol_import_onnx.faults import Unsound
from eshkol_import_onnx.protos import nodes_in
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType, is_possible
from eshkol_lang.tensors.sizes import show_shape
from eshkol_onnx_ops.schemas import function_key
from eshkol_onnx_ops.table import Unsupported
from eshkol_onnx_ops.types import to_dtype
from eshkol_port.files import packing

_VALUE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
_TYPED_FIELDS = "float_data", "double_data", "int32_data", "int64_data", "uint64_data"
_INDEX_TYPES = TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64
# ONNX Runtime adds the keys `prepacked…`, which say where it keeps copies for itself.
_EXTERNAL_KEY = re.compile(r"location|offset|length|checksum|basepath|prepacked.*")
_UNREAD_FIELDS = "doc_string", "training_info"


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Unsound(problem)


def require_sound(message: Message) -> None:
    """A message's parts are checked before it is, so that its own check can rely on them."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        if field.name not in _UNREAD_FIELDS and (field.is_repeated or message.HasField(field.name)):
            held = getattr(message, field.name)
            for each in held if field.is_repeated else [held]:
                if isinstance(each, bytes):  # That is how protobuf gives such a string.
                    raise Unsound(f"the {field.name} {each[:40]!r} is not UTF-8")
                if isinstance(each, Message):
                    require_sound(each)
    if check := _CHECKS.get(type(message)):
        check(message)


def _model(model: onnx.ModelProto) -> None:
    _require_distinct("functions", model.functions, function_key)
    _require_one_meaning(model.graph, ChainMap())
    for node in nodes_in(model.graph.node):
        if any(attribute.ref_attr_name for attribute in node.attribute):
            raise Unsound(f"a {node.op_type} node is in no function, but reads one's attribute")


def _function(function: onnx.FunctionProto) -> None:
    subject = f"the function {function.name}"
    _require(len({*function.input}) == len(function.input), f"two inputs of {subject} share a name")
    _require_attributes(subject, function.attribute_proto)
    defined = {*function.input, *(name for node in function.node for name in node.output)}
    for name in function.output:
        _require(name and name in defined, f"nothing defines the output {name} of {subject}")


def _graph(graph: onnx.GraphProto) -> None:
    stored = [*graph.initializer, *(each.values for each in graph.sparse_initializer)]
    _require(all(each.name for each in stored), "an initializer has no name")
    _require_distinct("initializers", stored)
    _require_distinct("inputs", graph.input)


def _node(node: onnx.NodeProto) -> None:
    _require_attributes(f"a {node.op_type} node", node.attribute)


def _require_attributes(owner: str, attributes: Sequence[AttributeProto]) -> None:
    """A number, a string or a list may be left out, and is then 0 or empty."""
    _require_distinct(f"attributes of {owner}", attributes)
    for attribute in attributes:
        subject = f"the attribute {attribute.name} of {owner}"
        claimed = _VALUE_FIELDS.get(attribute.type)
        held = {field.name for field, _ in attribute.ListFields()} & {*_VALUE_FIELDS.values()}
        _require(claimed and held <= {claimed}, f"{subject} is not of the type that it claims")
        if attribute.ref_attr_name:
            problem = f"{subject} is a subgraph that a caller gives, which is not supported"
            _require(claimed not in ("g", "graphs"), problem)
        elif claimed in ("t", "g", "sparse_tensor", "tp"):
            _require(held, f"{subject} has no value")


def _require_distinct(
    kind: str, things: Sequence[Any], key: Callable[[Any], object] = lambda each: each.name
) -> None:
    first: dict[object, Any] = {}
    for each in things:
        earlier = first.setdefault(key(each), each)
        if earlier is not each and (kind == "inputs" or earlier != each):
            raise Unsound(f"two {kind} are named {each.name}")


def _require_one_meaning(graph: onnx.GraphProto, outer: ChainMap[str, bool]) -> None:
    """A subgraph may reuse an outer name, but what reads that name too early could mean either.

    `outer` has the names in sight, and says of each whether it can be read.
    """
    made = (name for node in graph.node for name in node.output)
    names = outer.new_child({name: False for name in made if name and name in outer})
    names.update((each.name, True) for each in (*graph.input, *graph.initializer))
    for node in graph.node:
        for name in node.input:
            if not names.get(name, True):
                raise Unsound(f"a subgraph reads the outer value {name}, and then defines its own")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _require_one_meaning(attribute.g, names)
        names.update(dict.fromkeys(node.output, True))


def _tensor(tensor: TensorProto) -> None:
    name, code = tensor.name or "a constant", tensor.data_type
    _require(code, f"{name} has no element type")
    _require(code in TensorProto.DataType.values(), f"{name} has the unknown element type {code}")
    _require(not tensor.HasField("segment"), f"{name} is only a segment of a tensor")
    if tensor.data_location == TensorProto.EXTERNAL:
        _require_place(name, {entry.key: entry.value for entry in tensor.external_data})
        return
    try:
        type_ = TensorType(to_dtype(code), tuple(tensor.dims))
    except Unsupported:  # Translation refuses it, and says what reads it.
        return
    _require(is_possible(type_), f"the tensor {name} has the shape {show_shape(type_.shape)}")
    _require_elements(name, tensor, type_.dtype)


def _require_place(name: str, place: dict[str, str]) -> None:
    subject = f"the external data of {name}"
    _require(place.get("location"), f"{subject} has no location")
    for key, value in place.items():
        _require(_EXTERNAL_KEY.fullmatch(key), f"{subject} has the unknown key {key}")
        if key in ("offset", "length"):
            _require(re.fullmatch("[0-9]{1,19}", value), f"{subject} has the {key} {value!r}")


def _require_elements(name: str, tensor: TensorProto, dtype: dtypes.DType) -> None:
    """Raw bytes come first. A typed field has an entry for each element, or each packed byte."""
    shape = tuple(tensor.dims)
    typed = getattr(tensor, field := onnx.helper.tensor_dtype_to_field(tensor.data_type))
    bits = max(dtypes.width(dtype), 8)
    is_raw = tensor.HasField("raw_data") and dtype != dtypes.STRING
    if not is_raw and (others := [x for x in _TYPED_FIELDS if x != field and getattr(tensor, x)]):
        raise Unsound(f"{name} has {others[0]}, but its element type needs {field}")
    count = len(tensor.raw_data) if is_raw else len(typed) * bits // 8
    if count != packing.byte_count(dtype, shape):
        fault = f"the bytes of {name} do not match" if count else f"{name} has no data for"
        raise Unsound(f"{fault} its size, {show_shape(shape)}")
    if not is_raw and typed and isinstance(typed[0], int):
        fits = -(2 ** (bits - 1)) <= min(typed) and max(typed) < 2**bits
        _require(fits, f"{name} has an element that does not fit in {bits} bits")


def _sparse(sparse: onnx.SparseTensorProto) -> None:
    values, indices = sparse.values, sparse.indices
    subject = f"the sparse tensor {values.name}"
    _require(values.data_type and len(values.dims) == 1, f"{subject} needs a vector of values")
    _require(min(sparse.dims, default=0) >= 0, f"{subject} has a negative size")
    if values.dims[0]:
        _require(indices.data_type in _INDEX_TYPES, f"{subject} needs integers as its indices")
        shapes = [*values.dims], [*values.dims, len(sparse.dims)]
        _require([*indices.dims] in shapes, f"{subject} needs one index for each value")


_CHECKS: dict[type[Message], Callable[[Any], None]] = {
    onnx.ModelProto: _model,
    onnx.FunctionProto: _function,
    onnx.GraphProto: _graph,
    onnx.NodeProto: _node,
    TensorProto: _tensor,
    onnx.SparseTensorProto: _sparse,
}
