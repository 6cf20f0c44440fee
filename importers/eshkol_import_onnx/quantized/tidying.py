"""Making layers of what a quantiser spelled out, with their codes and scales as weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from eshkol_import_onnx.quantized.constants import (
    Constants,
    drop_replaced,
    float_name,
    read_weights,
)
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops import quantization as q
from eshkol_lang.ops.narrowing import MODULE
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import Call, Op

_LAYERS = q.dynamic_linear, q.block_linear, q.block_gather


def is_quantized(graph: Graph) -> bool:
    return any(op.module == MODULE for op in graph.ops())


def tidy(graph: Graph) -> set[str]:
    """Return the names of the weights that turn out to be scales. No value changes."""
    scales: set[str] = set()
    constants, were_read = Constants(graph), read_weights(graph)
    for node in _in_order(graph):
        constants.learn(node)
    for each in graph.graphs():
        producers, users = each.producers(), each.users()
        for node in each.nodes:
            scales.update(_freeze_scales(node, constants))
            if node.op is ops.multiply:
                node.call = _dynamic_linear(node, constants) or node.call
            elif node.op is ops.add:
                node.call = _with_bias(node, producers, users, graph) or node.call
    for each in graph.graphs():
        each.remove_dead_nodes()
        _decode_where_used(each, constants)
    stored: dict[Abstract, Abstract] = {}
    for node in graph.all_nodes():
        if node.op in _LAYERS:
            _store_fields(node, constants, stored, graph)
    drop_replaced(graph, were_read | set(stored.values()))
    return scales


def _decode_where_used(graph: Graph, constants: Constants) -> None:
    """Quantisers dequantise every weight first. Each belongs with the layer that reads it."""
    decoders = (node for node in graph.nodes if node.op is q.dequantize)
    waiting = {node.tensors[0]: node for node in decoders if constants.has(node.tensors[0])}
    moved, nodes = set(waiting.values()), []

    def place(node: Node) -> None:
        for decoder in filter(None, [waiting.pop(x, None) for x in node.operands]):
            decoder.scope = node.scope
            place(decoder)
        nodes.append(node)

    for node in graph.nodes:
        if node not in moved:
            place(node)
    graph.nodes = nodes + list(waiting.values())


def _in_order(graph: Graph) -> list[Node]:
    return [
        each
        for node in graph.nodes
        for each in (*(inner for part in node.subgraphs for inner in _in_order(part)), node)
    ]


def _made_by(op: Op, value: Any, constants: Constants) -> Node | None:
    node = constants.producers.get(value)
    return node if node and node.op is op else None


def _either_way(node: Node) -> list[tuple[Abstract, Abstract]]:
    return [(node.call["a"], node.call["b"]), (node.call["b"], node.call["a"])]


def _sums(value: Abstract, constants: Constants) -> Node | None:
    """Return the integer product of which `value` is the conversion to floats."""
    cast = _made_by(ops.cast, value, constants)
    node = cast and constants.producers.get(cast.call["x"])
    return node if node and node.op in (q.integer_matmul, q.integer_conv) else None


def _freeze_scales(node: Node, constants: Constants) -> Iterator[str]:
    """Some scales are known only by their use, such as those that multiply an integer product."""
    scales = []
    if node.op in (q.quantize, q.dequantize):
        scales = [node.call["scale"]]
    elif node.op is ops.multiply:
        for first, second in _either_way(node):
            if _sums(first, constants) or _made_by(q.dynamic_quantize, first, constants):
                scales.append(second)
    for scale in filter(constants.has, scales):
        for weight in constants.sources(scale):
            weight.role = "constant"
            yield weight.name


def _dynamic_linear(node: Node, constants: Constants) -> Call | None:
    for scaled, factor in _either_way(node):
        sums, scales = _sums(scaled, constants), _made_by(ops.multiply, factor, constants)
        if not (sums and scales and sums.op is q.integer_matmul):
            continue
        source, call = _made_by(q.dynamic_quantize, sums.call["a"], constants), sums.call
        for own, scale in _either_way(scales):
            if source and source.values == [call["a"], own, call["a_zero"]]:
                given = source.call["x"], call["b"], scale, call["b_zero"]
                with suppress(EshkolError):
                    layer = q.dynamic_linear.bind(*given)
                    is_stored = all(map(constants.has, given[1:]))
                    if is_stored and layer.result_type() == type_of(node.result):
                        return layer
    return None


def _with_bias(node: Node, producers: Any, users: Any, graph: Graph) -> Call | None:
    for product, bias in _either_way(node):
        layer = producers.get(product)
        is_bare = (
            layer and layer.op in (q.dynamic_linear, q.block_linear) and not layer.call["bias"]
        )
        is_row = bias in graph.weights and bias.shape == product.shape[-1:]
        if is_bare and is_row and users[product] == [node]:
            return Call(layer.op, layer.call.arguments | {"bias": bias})
    return None


def _store_fields(
    node: Node, constants: Constants, stored: dict[Abstract, Abstract], graph: Graph
) -> None:
    """Unpack stored codes once, and make even a single scale a weight, so that layers are alike."""
    arguments = dict(node.call.arguments)
    owner = next(constants.sources(arguments["weight"]), None)
    for field, slot in node.op.fields.items():
        value = arguments[slot]
        if not (owner and value and constants.has(value)) or value in graph.weights:
            continue
        sources = list(constants.sources(value))
        if slot == "bias" or sources[1:] or _is_gathered(value, constants):
            continue
        if sources and sources[0].role == "trained" and dtypes.is_float(value.dtype):
            continue
        if not sources or value not in stored:
            name = sources[0].name if sources else f"{float_name(owner.name)}_{field}"
            stored[value] = constants.store(name, constants.array(value), "constant")
        arguments[slot] = stored[value]
    node.call = Call(node.op, arguments)


def _is_gathered(value: Abstract, constants: Constants) -> bool:
    """Scales that are looked up for each row would take more room than the codes."""
    return _made_by(ops.gather, value, constants) is not None
