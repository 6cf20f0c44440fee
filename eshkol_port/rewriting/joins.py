"""Tensors that are cut apart and joined."""

from __future__ import annotations

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.engine import Rewriter, rewrites


def cut_from(part: Abstract, axis: int, known: Rewriter) -> tuple[Abstract, range] | None:
    """Return the tensor that `part` was cut from along `axis`, and the positions that it has."""
    node = known.maker(part, ops.slice_, ops.split)
    if not node or (node.call["axis"] - axis) % part.ndim or list(node.sizes):
        return None
    whole = node.call["x"]
    if not isinstance(size := whole.shape[axis], int):
        return None
    if node.op is ops.slice_:
        return whole, range(size)[slice(*node.call["bounds"])]
    lengths = [int(each.shape[axis]) for each in node.tensors]  # type: ignore[arg-type]
    position = node.tensors.index(part)
    return whole, range(sum(lengths[:position]), sum(lengths[: position + 1]))


@rewrites(ops.concat)
def _equal_parts_reordered(node: Node, known: Rewriter) -> Abstract | None:
    """That is how exporters put the gates of a recurrent layer in ONNX's order."""
    axis, count = node.call["axis"], len(node.operands)
    cuts = [cut for part in node.operands if (cut := cut_from(part, axis, known))]
    if count < 3 or len(cuts) < count or len({whole for whole, _ in cuts}) > 1:
        return None
    whole, length = cuts[0][0], len(cuts[0][1])
    even = [range(i * length, (i + 1) * length) for i in range(count)]
    if not length or whole.shape[axis] != count * length or {at for _, at in cuts} != set(even):
        return None
    return ops.reorder_parts(whole, [even.index(at) for _, at in cuts], axis)


@rewrites(ops.concat)
def _stack(node: Node, known: Rewriter) -> Abstract | None:
    rows = [known.maker(part, ops.unsqueeze) for part in node.operands]
    if node.call["axis"] != 0 or not all(row and row.call["axis"] == 0 for row in rows):
        return None
    return ops.stack([row.call["x"] for row in rows if row])


@rewrites(ops.unsqueeze)
def _reordered_row(node: Node, known: Rewriter) -> Abstract | None:
    inner = known.maker(node.call["x"], ops.reorder_parts)
    if not inner or node.call["axis"] != 0 or inner.call["axis"] != 0:
        return None
    return ops.reorder_parts(ops.unsqueeze(inner.call["x"], 0), inner.call["order"], 1)


@rewrites(ops.concat)
def _reordered_together(node: Node, known: Rewriter) -> Abstract | None:
    """The directions of a recurrent layer have their gates in one order."""
    rows = [row.call for x in node.operands if (row := known.maker(x, ops.reorder_parts))]
    ways = {(tuple(row["order"]), row["axis"]) for row in rows}
    if node.call["axis"] != 0 or len(rows) < len(node.operands):
        return None
    if ways != {(tuple(order := rows[0]["order"]), 1)}:
        return None
    return ops.reorder_parts(ops.concat([row["x"] for row in rows]), order, 1)
