"""What to call a value."""

from __future__ import annotations

import re
from collections.abc import Mapping

from eshkol_lang import ops
from eshkol_lang.graph import control
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.attention import attention, rotary
from eshkol_lang.ops.quantization import qdq_conv, qdq_gather, qdq_linear
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.layers import ACTIVATIONS, NORMS, ROLES, memory_of, projection
from eshkol_port.porting.names import is_builtin, kebab
from eshkol_port.porting.steps import Path
from eshkol_port.rewriting.views import VIEWS

STREAM = "x"
KEPT = {*ROLES, "mask", "bias", "memory", "cosines", "sines", "angles"}
"""These say more than that a value is the latest of the stream."""

_NOUNS = {
    ops.add: "total",
    ops.subtract: "difference",
    ops.multiply: "scaled",
    ops.divide: "scaled",
    ops.matmul: "scores",
    ops.softmax: "probabilities",
    ops.log_softmax: "log-probabilities",
    ops.linear: "projected",
    ops.conv: "hidden",
    ops.conv_transpose: "hidden",
    ops.gather: "rows",
    qdq_linear: "projected",
    qdq_conv: "hidden",
    qdq_gather: "rows",
    ops.arange: "positions",
    ops.concat: "joined",
    ops.split: "part",
    ops.where: "chosen",
    ops.to_integer: "size",
    ops.full: "filled",
    ops.absolute: "distance",
    ops.resize: "resized",
    ops.reorder_parts: "reordered",
    **dict.fromkeys(NORMS, "normalized"),
    **dict.fromkeys([ops.max_pool, ops.avg_pool, ops.mean], "pooled"),
    **dict.fromkeys([ops.minimum, ops.maximum, ops.clip], "bounded"),
    **dict.fromkeys(ACTIVATIONS, "hidden"),
    ops.sigmoid: "gate",
    ops.nonzero: "positions",
    attention: "attended",
    control.BRANCH: "chosen",
    control.LOOP: "looped",
    control.SCAN: "scanned",
}
# A value keeps its name through these.
_REARRANGING = {*VIEWS, ops.expand, ops.cast, ops.slice_, rotary}
_FIELDS = "weight", "bias", "constant", "kernel", "embedding"
_SAY_NOTHING = re.compile(
    r"\d*|.|model|layers?|module|net|convolution|(dense|linear|weight|bias)(-\d+)?"
)


def choose_nouns(graph: Graph, paths: Mapping[Abstract, Path]) -> dict[Value, str]:
    """Name each value for what reads it, or for its weights, or else for how it was made."""
    found: dict[Value, str] = {x: kebab(name) or "in" for name, x in graph.inputs.items()}
    found |= {x: _of_weight(path) for x, path in paths.items()}
    nodes = graph.all_nodes()
    makers = {value: node for node in nodes for value in node.values}
    roles = {x: role for node in reversed(nodes) for x, role in _roles(node, makers).items()}
    found |= {x: roles[x] for x in graph.inputs.values() if x in roles}
    for node in nodes:
        noun = _noun(node, found, paths)
        found |= {x: noun if noun == "mask" else roles.get(x, noun) for x in node.values}
    return found


def _of_weight(path: Path) -> str:
    is_field = len(path) > 1 and path[-1] in _FIELDS
    return kebab(path[-2] if is_field and not path[-2].isdigit() else path[-1])


def _roles(node: Node, makers: Mapping[Value, Node]) -> dict[Value, str]:
    found: dict[Value, str] = {}
    if node.op is attention:
        for role, value in zip(ROLES, node.operands, strict=False):
            found[value] = role
            for step in projection(value, makers):
                if step.op not in (ops.split, ops.linear):
                    found |= dict.fromkeys(step.operands[: 1 + (step.op is ops.concat)], role)
        named = {name: node.call[name] for name in ("mask", "bias")}
        found |= {x: name for name, x in (named | {"memory": memory_of(node, makers)}).items() if x}
    elif node.op is rotary:
        found = {node.call["cos"]: "cosines", node.call["sin"]: "sines"}
    elif node.op in (ops.cos, ops.sin):
        found = {node.call["x"]: "angles"}
    elif node.op is ops.gather and node.call["indices"] in makers:
        is_counted = makers[node.call["indices"]].op in (*_REARRANGING, ops.arange, ops.add)
        found = {} if is_counted else {node.call["indices"]: "indices"}
    return found


def _noun(node: Node, found: Mapping[Value, str], paths: Mapping[Abstract, Path]) -> str:
    sources = [found.get(x, "y") for x in node.operands if x.content is None]
    is_test = {tensor.dtype for tensor in node.tensors} == {dtypes.BOOL}
    is_count = any(dtypes.is_integer(tensor.dtype) for tensor in node.tensors)
    if not (node.subgraphs or is_count) and sources and all("mask" in source for source in sources):
        return "mask"
    if node.op in _REARRANGING and sources:
        return sources[0]
    layer = next((found[x] for x in node.operands if x in paths), "")
    is_telling = not (_SAY_NOTHING.fullmatch(layer) or is_builtin(layer))
    if is_telling and not node.subgraphs and node.op not in (*NORMS, ops.split):
        return layer
    if sources[:1] == ["probabilities"]:
        return "attended"
    return "mask" if is_test else _NOUNS.get(node.op, "y")
