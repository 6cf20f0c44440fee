"""`--dequantize`: a graph with float weights, in which no activation is rounded.

A fixed range stays, as a `clip`. Quantisers drop a ReLU, and let the next range do its work.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from eshkol_import_onnx.quantized.carrying import carried
from eshkol_import_onnx.quantized.constants import Constants, drop_replaced, read_weights
from eshkol_import_onnx.quantized.unrounding import Coding, Sums, Unrounded, Values
from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.graph.recorder import recording
from eshkol_lang.ops import quantization as q
from eshkol_lang.ops.codes import code_type, is_single
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.op import Op

_GEOMETRY = "stride", "padding", "dilation", "groups"
_RULES: dict[Op, Callable[..., Any]] = {}


def dequantize(graph: Graph) -> None:
    were_read, before = read_weights(graph), set(graph.weights)
    _rewrite(graph, Values(Constants(graph)))
    for each in graph.graphs():
        each.remove_dead_nodes()
    _absorb_reshapes(graph, graph.weights.keys() - before)
    drop_replaced(graph, were_read | (graph.weights.keys() - before))


def _absorb_reshapes(graph: Graph, made: set[Abstract]) -> None:
    """Some formats store a matrix as one row."""
    users = graph.users()
    for node in list(graph.nodes):
        flat = node.call["x"] if node.op is ops.reshape else None
        if flat in made and users[flat] == [node] and not any(True for _ in node.sizes):
            weight, (matrix,) = graph.weights.pop(flat), node.tensors
            graph.weights[matrix] = replace(weight, array=weight.array.reshape(matrix.shape))
            graph.nodes.remove(node)


def _rewrite(graph: Graph, values: Values) -> None:
    old, graph.nodes = graph.nodes, []
    for call in (node.call for node in old if node.op is q.dequantize):
        if call["scale"].content is not None and is_single(call["scale"]):
            values.scales[call["codes"]] = call["scale"]
    with recording(graph) as recorder, values.within(graph):
        for node in old:
            for part in node.subgraphs:
                _rewrite(part, values)
            recorder.scope = node.scope
            rule = _RULES.get(node.op)
            result = rule(values, node, **node.call.arguments) if rule else None
            if result is None:
                result = carried(values, node)
            results = result if isinstance(result, list) else [result]
            values.now.update(
                (a, b) for a, b in zip(node.values, results, strict=True) if a is not b
            )
        graph.outputs = {name: values.as_output(x) for name, x in graph.outputs.items()}


def _replaces(op: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rule returns what stands for the node's result, or None to leave the node."""

    def add(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES[op] = rule
        return rule

    return add


@_replaces(q.quantize)
def _quantize(
    values: Values, node: Node, x: Abstract, dtype: Any, axis: int, block: int, **rest: Any
) -> Any:
    x, coding = values.plain(x), values.coding(rest["scale"], rest["zero"], axis, block)
    if all(map(values.is_constant, (x, coding.scale, coding.zero))):
        return None  # A weight keeps the values that the model really used.
    return values.within_range(x, coding, code_type(coding.zero, dtype))


@_replaces(q.dequantize)
def _dequantize(values: Values, node: Any, codes: Abstract, dtype: Any, **coding: Any) -> Any:
    return values.real(codes, values.coding(**coding), node.result.dtype)


@_replaces(q.dequantize_packed)
def _dequantize_packed(values: Values, node: Any, data: Abstract, **_: Any) -> Any:
    if not values.is_constant(values.plain(data)):
        return None
    decoded = carried(values, node)
    assert values.is_constant(decoded)
    return values.weight(decoded, values.constants.array(decoded))


@_replaces(q.dynamic_quantize)
def _dynamic_quantize(values: Values, node: Node, x: Abstract) -> Any:
    one, zero = literal(np.ones((), x.dtype)), literal(np.zeros((), dtypes.U8))
    return [Unrounded(values.plain(x), Coding(one, zero), None), one, zero]


def _linear(
    values: Values, node: Node, x: Any, weight: Any, bias: Any, block: int = 0, **by: Any
) -> Any:
    real = values.real(weight, values.coding(**by, axis=0 if block else 1, block=block), x.dtype)
    return ops.linear(values.plain(x), real, bias and values.plain(bias))


_replaces(q.dynamic_linear)(_linear)
_replaces(q.block_linear)(_linear)


@_replaces(q.block_gather)
def _block_gather(values: Values, node: Any, indices: Any, weight: Any, **by: Any) -> Any:
    table = values.real(weight, values.coding(**by, axis=-1), node.result.dtype)
    return ops.gather(table, values.plain(indices))


def _factor(values: Values, given: dict[str, Any], name: str, axis: int) -> Abstract:
    coding = values.coding(given[f"{name}_scale"], given[f"{name}_zero"], axis)
    return values.real(given[name], coding, dtypes.in_effect(dtypes.F32))


@_replaces(q.quantized_matmul)
def _quantized_matmul(values: Values, node: Node, scale: Any, zero: Any, **given: Any) -> Any:
    product = ops.matmul(_factor(values, given, "a", -2), _factor(values, given, "b", -1))
    return values.within_range(product, values.coding(scale, zero), zero.dtype)


@_replaces(q.quantized_conv)
def _quantized_conv(values: Values, node: Node, scale: Any, zero: Any, **given: Any) -> Any:
    x, weight = _factor(values, given, "x", 1), _factor(values, given, "weight", 0)
    step = ops.multiply(*(values.plain(given[name]) for name in ("x_scale", "weight_scale")))
    bias = given["bias"] and values.real(given["bias"], Coding(step, None, 0), x.dtype)
    y = ops.conv(x, weight, bias, **{name: given[name] for name in _GEOMETRY})
    return values.within_range(y, values.coding(scale, zero), zero.dtype)


@_replaces(q.integer_matmul)
def _integer_matmul(values: Values, node: Node, a: Any, b: Any, a_zero: Any, b_zero: Any) -> Sums:
    def layer(x: Abstract, weight: Abstract, bias: Abstract | None) -> Abstract:
        return ops.matmul(x, weight) if bias is None else ops.add(ops.matmul(x, weight), bias)

    return Sums(layer, (a, a_zero, -2), (b, b_zero, -1), channel=-1)


@_replaces(q.integer_conv)
def _integer_conv(
    values: Values, node: Node, x: Any, weight: Any, x_zero: Any, weight_zero: Any, **geometry: Any
) -> Sums:
    def layer(*operands: Any) -> Abstract:
        return ops.conv(*operands, **geometry)

    return Sums(layer, (x, x_zero, 1), (weight, weight_zero, 0), channel=1 - x.ndim)


@_replaces(ops.cast)
def _cast(values: Values, node: Node, x: Abstract, dtype: dtypes.DType) -> Any:
    held = values.now.get(x)
    is_back = isinstance(held, Unrounded) and held.dtype == dtype
    return (
        held if isinstance(held, Sums | Unrounded) and (dtypes.is_float(dtype) or is_back) else None
    )


def _by_channel(values: Values, node: Any) -> tuple[Sums, Abstract] | None:
    """Return the node's integer product and its other operand, if that is one for each channel."""
    for first, second in ("ab", "ba"):
        sums, other = values.now.get(node.call[first]), node.call[second]
        if isinstance(sums, Sums) and not isinstance(values.now.get(other), Sums | Unrounded):
            other = values.plain(other)
            varying = {axis - other.ndim for axis, size in enumerate(other.shape) if size != 1}
            fits = varying <= {sums.channel} and node.result.shape == node.call[first].shape
            return (sums, other) if fits and values.is_constant(other) else None
    return None


@_replaces(ops.add)
def _add(values: Values, node: Any, **_: Any) -> Any:
    found = _by_channel(values, node)
    is_bias = found and not found[0].bias and dtypes.is_integer(node.result.dtype)
    if not (found and is_bias) or is_single(found[1]) != (node.result.shape[found[0].channel] == 1):
        return None
    return replace(found[0], bias=ops.reshape(found[1], [-1]))


@_replaces(ops.multiply)
def _multiply(values: Values, node: Any, **_: Any) -> Any:
    found = _by_channel(values, node)
    if not (found and dtypes.is_float(node.result.dtype)):
        return None
    return ops.cast(values.scaled(found[0], found[1]), node.result.dtype)
