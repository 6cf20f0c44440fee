"""Rotary embedding, where an exporter spelled it out."""

from __future__ import annotations

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import rotary
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.engine import Rewriter, rewrites, rewrites_matches
from eshkol_port.rewriting.joins import cut_from
from eshkol_port.rewriting.patterns import Made, Match, Named, Pattern

x, a, b, cos, sin = map(Named, ("x", "a", "b", "cos", "sin"))


def _on_last_axis(node: Node) -> bool:
    return node.call["axis"] in (-1, node.tensors[0].ndim - 1)


def _paired(match: Match, known: Rewriter) -> tuple[Abstract, bool] | None:
    """Return the tensor whose pairs are `a` and `b`, and whether those are neighbours."""
    first, second = (cut_from(match[name], -1, known) for name in "ab")
    if not (first and second and first[0] is second[0] and _on_last_axis(match["joined"])):
        return None
    whole, is_interleaved = first[0], "flattened" in match.names
    everything, half = range(whole.shape[-1]), whole.shape[-1] // 2  # type: ignore[arg-type]
    parts = (
        [slice(0, None, 2), slice(1, None, 2)]
        if is_interleaved
        else [slice(half), slice(half, None)]
    )
    fits = [first[1], second[1]] == [everything[part] for part in parts]
    if is_interleaved:
        fits &= match["joined"].result.shape == (*whole.shape[:-1], half, 2)
        fits &= match["flattened"].result.shape == whole.shape
    return (whole, is_interleaved) if fits and whole.shape[-1] == 2 * half else None


def _joined(first: Pattern, second: Pattern) -> Pattern:
    columns = (Made(ops.unsqueeze, each) for each in (first, second))
    neighbours = Made(ops.reshape, Made(ops.concat, *columns, name="joined"), name="flattened")
    return Made(ops.concat, first, second, name="joined") | neighbours


@rewrites_matches(x * cos + _joined(Made(ops.negate, b), a) * sin)
def _by_whole_features(match: Match, known: Rewriter) -> Abstract | None:
    paired, tables = _paired(match, known), (match["cos"], match["sin"])
    if not paired or paired[0] is not match["x"] or tables[0].shape[-1:] != match["x"].shape[-1:]:
        return None
    return rotary(match["x"], *tables, interleaved=paired[1])


@rewrites_matches(_joined(a * cos - b * sin, b * cos + a * sin))
def _by_pairs(match: Match, known: Rewriter) -> Abstract | None:
    paired, tables = _paired(match, known), (match["cos"], match["sin"])
    if not paired or tables[0].shape[-1:] != match["a"].shape[-1:]:
        return None
    return rotary(paired[0], *tables, interleaved=paired[1])


def _halved(table: Abstract, known: Rewriter, depth: int = 4) -> Abstract | None:
    """Return the first half of the last axis, if the graph makes the second as a copy of it."""
    if node := known.maker(table, ops.concat):
        first, *others = node.operands
        return first if others == [first] and _on_last_axis(node) else None
    node = known.maker(table, ops.cos, ops.sin, ops.cast, ops.unsqueeze)
    if not (node and depth) or node.call["x"].shape[-1:] != table.shape[-1:]:
        return None
    half = _halved(node.call["x"], known, depth - 1)
    return half and node.op(**node.call.arguments | {"x": half})


@rewrites(rotary)
def _one_angle_for_each_pair(node: Node, known: Rewriter) -> Abstract | None:
    x, *tables = node.operands
    if node.call["interleaved"] or tables[0].shape[-1] != x.shape[-1]:
        return None
    halves = [_halved(table, known) for table in tables]
    return rotary(x, *halves) if all(halves) else None


@rewrites_matches(Made(ops.concat, Made(rotary, a, cos, sin, name="turn"), b, name="joined"))
def _of_leading_features(match: Match, known: Rewriter) -> Abstract | None:
    first, second = (cut_from(match[name], -1, known) for name in "ab")
    if not (first and second and first[0] is second[0] and _on_last_axis(match["joined"])):
        return None
    whole, turned = first[0], 2 * match["cos"].shape[-1]
    if (first[1], second[1]) != (range(turned), range(turned, whole.shape[-1])):  # type: ignore[arg-type]
        return None
    return rotary(**match["turn"].call.arguments | {"x": whole})
