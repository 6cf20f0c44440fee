"""Changing a graph so that its layers read codes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Node, Weight
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.ops.quantization import dequantize, qdq_conv, qdq_gather, qdq_linear
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Call
from eshkol_port.quantizing.biases import least_scales
from eshkol_port.quantizing.plan import Plan, Use
from eshkol_port.quantizing.ranges import Range
from eshkol_port.quantizing.weights import encode


def encode_graph(
    graph: Graph, plan: Plan, ranges: Mapping[str, Range], *, per_channel: bool
) -> dict[str, str]:
    """Return the name of each planned weight's scale. `ranges` are those of the layers' inputs."""
    encoder, floors = _Encoder(graph), least_scales(graph, plan, ranges)
    for value, weight in list(graph.weights.items()):
        if uses := plan.uses.get(weight.name):
            axis = uses[0].axis
            direct = [x for x in uses if x.has_op_on_codes and (x.axis == axis or not per_channel)]
            covered = ranges.get(weight.name)
            codes, scale = encode(
                weight.array,
                axis,
                per_channel=per_channel,
                meets_codes=covered is not None,
                least_scale=floors.get(weight.name, 0),
            )
            encoder.replace(value, codes, scale, axis, direct, covered)
    encoder.finish()
    return encoder.scales


class _Encoder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scales: dict[str, str] = {}
        paths = [weight.name.split(".") for weight in graph.weights.values()]
        self._taken = {".".join(path[: n + 1]) for path in paths for n in range(len(path))}
        self._layers: dict[Node, list[Node]] = {}
        self._decoders: dict[Abstract, Node] = {}

    def replace(
        self,
        value: Abstract,
        array: np.ndarray,
        scales: np.ndarray,
        axis: int,
        uses: list[Use],
        covered: Range | None,
    ) -> None:
        """A reader that is not among `uses` gets the decoded weight."""
        path = self.graph.weights.pop(value).name
        codes, scale = self._store(path, array), self._beside(path, "scale", scales)
        self.scales[path] = self.graph.weights[scale].name
        rounding = {}
        if covered:
            rounding["input_scale"] = self._beside(path, "input_scale", covered.scale)
            rounding["input_zero"] = self._beside(path, "input_zero_point", covered.zero)
        dtype = None if value.dtype == dtypes.F32 else value.dtype
        decoding = dequantize.bind(codes, scale, dtype=dtype, axis=axis if scales.ndim else 1)
        self._decoders[value] = Node(decoding, value)
        for use in uses:
            self._layers[use.node] = _layer(use, codes, scale, rounding)

    def _store(self, path: str, array: np.ndarray) -> Abstract:
        self._taken.add(path)
        self.graph.weights[value := Abstract(array.dtype, array.shape)] = Weight(
            path, array, "constant"
        )
        return value

    def _beside(self, path: str, field: str, array: np.ndarray) -> Abstract:
        """`dense.weight` gets `dense.scale`, so that a layer can still be passed as one record."""
        is_field = path.rpartition(".")[2] == "weight"
        name = path.removesuffix("weight") + field if is_field else f"{path}_{field}"
        while name in self._taken:
            name += "_2"
        return self._store(name, array)

    def finish(self) -> None:
        for each in list(self.graph.graphs()):
            each.nodes = [new for node in each.nodes for new in self._layers.get(node, [node])]
            if each is not self.graph:
                each.remove_dead_nodes()
        nodes = []
        for node in self.graph.nodes:
            nodes += [self._decoders.pop(x) for x in node.operands if x in self._decoders]
            nodes.append(node)
        self.graph.nodes = [*nodes, *self._decoders.values()]
        self.graph.remove_dead_nodes()


def _layer(use: Use, codes: Abstract, scale: Abstract, rounding: dict[str, Abstract]) -> list[Node]:
    old, nodes = use.node, []

    def add(call: Call, result: Any = None) -> Abstract:
        call = abstracted(call)
        nodes.append(Node(call, result or infer(call), old.scope, old.span))
        return nodes[-1].tensors[0]

    codes = add(ops.transpose.bind(codes)) if use.is_transposed else codes
    given = old.call.arguments
    if use.is_table:
        call = qdq_gather.bind(given["indices"], codes, scale)
        if given["x"].dtype != dtypes.F32:
            call = ops.cast.bind(add(call), given["x"].dtype)
    elif old.op is ops.matmul:
        call = qdq_linear.bind(given["a"], codes, scale, **rounding)
    else:
        layer = qdq_conv if old.op is ops.conv else qdq_linear
        call = layer.bind(**given | {"weight": codes, "scale": scale}, **rounding)
    add(call, old.result)
    return nodes
