"""What a layer is for, going by the ops around it. This names weights that have no names."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from eshkol_lang import ops
from eshkol_lang.graph.extents import Value
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import attention, rotary
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.names import word
from eshkol_port.porting.steps import Path, Run, Step, nodes_in
from eshkol_port.rewriting.views import VIEWS

ACTIVATIONS = (ops.relu, ops.gelu, ops.silu, ops.tanh, ops.leaky_relu, ops.elu, ops.mish)
NORMS = (ops.layer_norm, ops.rms_norm, ops.batch_norm, ops.group_norm)
ROLES = ("query", "key", "value")
_CARRYING = (*VIEWS, ops.slice_, ops.split, ops.concat, ops.stack, ops.expand, ops.cast)
_KINDS = {**dict.fromkeys(NORMS, "norm"), ops.multiply: "scale", ops.add: "shift"}


def projection(value: Abstract, makers: Mapping[Value, Node]) -> Iterator[Node]:
    """Yield the nodes that make an operand of attention, back to its linear layer if it has one."""
    while node := makers.get(value):
        if node.op not in (*VIEWS, rotary, ops.concat, ops.split, ops.slice_, ops.linear, *NORMS):
            return
        yield node
        if node.op is ops.linear:
            return
        value = node.operands[-1 if node.op is ops.concat else 0]


def memory_of(node: Node, makers: Mapping[Value, Node]) -> Abstract | None:
    """Return what an attention's keys are made from, unless its queries are made from that too."""
    queries, keys = ([None, *projection(x, makers)][-1] for x in node.operands[:2])
    are_layers = queries and keys and queries.op is keys.op is ops.linear
    return keys.call["x"] if are_layers and keys.call["x"] is not queries.call["x"] else None  # type: ignore[union-attr]


def _makers(steps: Sequence[Step]) -> dict[Value, Node]:
    return {value: node for node in nodes_in(steps) for value in node.values}


def list_title(run: Run, runs: Sequence[Run]) -> str:
    def crosses(run: Run) -> bool:
        makers = _makers(run.blocks[:1])
        return any(n.op is attention and memory_of(n, makers) for n in makers.values())

    if any(isinstance(step, Run) for step in run.blocks[0].steps):
        return "stages"
    if crosses(run):
        return "decoder"
    return "encoder" if len(runs) == 2 and any(map(crosses, runs)) else "layers"


def label_layers(
    nodes: Sequence[Node], steps: Sequence[Step], weights: Collection[Abstract]
) -> dict[Node, Path]:
    """Return a path for each of `nodes`, which read `weights` in `steps`."""
    makers, users = _makers(steps), defaultdict[Value, list[Node]](list)
    for node in nodes_in(steps):
        for operand in node.operands:
            users[operand].append(node)
    labels: dict[Node, Path] = {}
    groups, wanted = _Numbering(), set(nodes)
    for node in nodes_in(steps):
        group = _attention(node, makers, users) if node.op is attention else _mlp(node, makers)
        if members := {n: path for n, path in group.items() if n in wanted and n not in labels}:
            title = groups.take(next(iter(members.values()))[0])
            labels |= {member: (title, path[1]) for member, path in members.items()}
    kinds = {node: _kind(node, weights, users) for node in nodes if node not in labels}
    counts, seen = Counter(kinds.values()), Counter[str]()
    for node, kind in kinds.items():
        seen[kind] += 1
        labels[node] = (f"{kind}_{seen[kind]}" if counts[kind] > 1 else kind,)
    return labels


class _Numbering(Counter[str]):
    def take(self, title: str) -> str:
        self[title] += 1
        return f"{title}_{self[title]}" if self[title] > 1 else title


def _kind(node: Node, weights: Collection[Abstract], users: Mapping[Value, Sequence[Node]]) -> str:
    if node.op is ops.gather and node.call["x"] in weights:
        return "embedding"
    while node.op in _CARRYING and (readers := users.get(node.values[0])):
        node = readers[0]
    return _KINDS.get(node.op) or word(node.op.name.replace("-", "_")) or "layer"


def _attention(
    node: Node, makers: Mapping[Value, Node], users: Mapping[Value, Sequence[Node]]
) -> dict[Node, Path]:
    title, found = "cross_attention" if memory_of(node, makers) else "attention", {}
    for role, operand in zip(ROLES, node.operands, strict=False):
        for step in projection(operand, makers):
            is_fused = step in found
            found[step] = "qkv" if is_fused else role if step.op is ops.linear else f"{role}_norm"
    for _ in range(3):
        node = next(iter(users.get(node.values[0], ())), node)
        if node.op not in VIEWS:
            break
    found |= {node: "output"} if node.op is ops.linear else {}
    return {step: (title, role) for step, role in found.items()}


def _mlp(down: Node, makers: Mapping[Value, Node]) -> dict[Node, Path]:
    """Two layers with an activation between them, of which the second restores the width."""
    last = makers.get(down.call["x"]) if down.op is ops.linear else None
    factors = [*map(makers.get, last.operands)] if last and last.op is ops.multiply else [last]
    found = {down: "down"}
    for node in factors:
        is_activated = node is not None and node.op in ACTIVATIONS
        layer = makers.get(node.call["x"]) if node and is_activated else node
        if not layer or layer.op is not ops.linear or not (is_activated or factors[1:]):
            return {}
        found[layer] = "gate" if is_activated and factors[1:] else "up"
    widths = layer.call["weight"].shape  # type: ignore[union-attr]
    is_mlp = widths[0] != widths[1] and down.call["weight"].shape == widths[::-1]
    return {node: ("mlp", role) for node, role in found.items()} if is_mlp else {}
