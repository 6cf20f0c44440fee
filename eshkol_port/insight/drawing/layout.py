"""Where boxes, edges and panels go. Graphviz is told only sizes, and never a user's text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from eshkol_lang.extras import needing

Point = tuple[float, float]

_POINTS_IN_AN_INCH = 72
_SCREEN = 1280, 680


class Layout(NamedTuple):
    """Each of the `curves` is a start, and then three points for each cubic piece."""

    size: Point
    centres: dict[Any, Point]
    curves: list[list[Point]]


def laid_out(sizes: Mapping[Any, Point], edges: Iterable[tuple[Any, Any]]) -> Layout:
    with needing("eshkol-port[graph]"):
        import pygraphviz
    graph = pygraphviz.AGraph(directed=True, nodesep=0.14, ranksep=0.24)
    numbers = {box: number for number, box in enumerate(sizes)}
    for box, size in sizes.items():
        width, height = (each / _POINTS_IN_AN_INCH for each in size)
        graph.add_node(numbers[box], shape="box", label="", width=width, height=height)
    for source, target in edges:
        graph.add_edge(numbers[source], numbers[target], arrowhead="none")
    graph.layout("dot")
    *_, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return x, height - y

    centres = {box: point(graph.get_node(n).attr["pos"]) for box, n in numbers.items()}
    curves = [[*map(point, edge.attr["pos"].split())] for edge in graph.edges()]
    return Layout((width, height), centres, curves)


def packed(sizes: Sequence[Point]) -> tuple[Point, list[Point]]:
    """Return the size of the whole and each corner, for the packing that fits a screen best."""
    widths = [width for width, _ in sizes]
    limits = range(math.ceil(max(widths)), math.ceil(sum(widths)) + 40, 40)
    packings = (_within(sizes, limit) for limit in limits)
    return min(packings, key=lambda x: max(x[0][0] / _SCREEN[0], x[0][1] / _SCREEN[1]))


def _within(sizes: Sequence[Point], limit: float) -> tuple[Point, list[Point]]:
    """Each goes as high as it can, and then as far to the left."""
    placed: list[tuple[float, float, float, float]] = []
    for width, height in sizes:
        lefts = [x for x in (0, *(right for _, _, right, _ in placed)) if x + width <= limit]
        top, left = min(
            (max((b for a, _, r, b in placed if a < x + width and x < r), default=0), x)
            for x in lefts
        )
        placed.append((left, top, left + width, top + height))
    whole = max(each[2] for each in placed), max(each[3] for each in placed)
    return whole, [(left, top) for left, top, _, _ in placed]
