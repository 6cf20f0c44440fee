"""Panels as SVG. It is built as a tree, so a name is never anything but text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from eshkol_lang.errors import Span
from eshkol_port.insight.drawing.flow import Flow
from eshkol_port.insight.drawing.layout import Point, laid_out, packed
from eshkol_port.insight.drawing.panels import Box, Panel, panels_of
from eshkol_port.insight.words import printable, shortened

_STYLE = """
.eshkol-graph text { font: 12px ui-monospace, Menlo, Consolas, monospace; fill: #1c2330 }
.eshkol-graph .panel > rect { fill: #f6f7f9; stroke: #d5d9e0 }
.eshkol-graph .heading, .eshkol-graph .call .name { font-weight: bold }
.eshkol-graph .type, .eshkol-graph .remark { fill: #4a5464 }
.eshkol-graph .box text { text-anchor: middle }
.eshkol-graph .box rect { fill: white; stroke: #8a94a3 }
.eshkol-graph .input rect, .eshkol-graph .output rect { fill: #e6eefb; stroke: none }
.eshkol-graph .call rect { stroke: #1c2330; stroke-width: 1.6 }
.eshkol-graph .warm rect { fill: #fff0d6 }
.eshkol-graph .costly rect { fill: #ffc98f }
.eshkol-graph .edge { fill: none; stroke: #6b7686; marker-end: url(#eshkol-arrow) }
"""
_CHARACTER, _LINE, _PADDING, _HEADING, _GAP = 7.3, 14, 10, 22, 10
_LONGEST_LABEL, _LONGEST_SIZE = 44, 4
_LEAST_SCALE = 0.85
_HEAT = {"costly": 0.2, "warm": 0.05}
_SIZE_NAME = re.compile(r"(?<![\w-])[^\W\d][\w-]*(?=[^\[\]]*\])")


@dataclass(frozen=True)
class Looks:
    """`link` gives the address of a form's source, if a page has it."""

    shapes: bool = True
    dtypes: bool = True
    costs: bool = True
    link: Callable[[Span], str | None] = lambda _: None


def as_svg(flow: Flow, looks: Looks) -> str:
    return ElementTree.tostring(_Drawing(flow, looks).whole(), encoding="unicode")


def _add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    spelled = {
        name.rstrip("_"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    child = ElementTree.SubElement(parent, tag, spelled)
    child.text = printable(text)
    return child


def _initials(types: Iterable[str]) -> dict[str, str]:
    """Return a short name for each long name of a size."""
    names = dict.fromkeys(name for type_ in types for name in _SIZE_NAME.findall(type_))
    short: dict[str, str] = {}
    for name in (each for each in names if len(each) > _LONGEST_SIZE):
        choices = name[0], "".join(word[:1] for word in re.split("[_-]", name)), name[:3]
        free = (each for each in choices if each not in names and each not in short.values())
        short[name] = next(free, name)
    return short


class _Drawing:
    def __init__(self, flow: Flow, looks: Looks) -> None:
        self._flow, self._looks, self._panels = flow, looks, panels_of(flow)
        boxes = (box for panel in self._panels for box in panel.boxes.values())
        self._short = _initials(x for box in boxes for x in box.types.values() if looks.shapes)

    def whole(self) -> Element:
        groups, sizes = zip(*map(self._panel, self._panels), strict=True)
        (width, height), corners = packed([(w + _GAP, h + _GAP) for w, h in sizes])
        width = max(width + _GAP, 480)
        remarks = textwrap.wrap(" ".join(self._remarks()), int((width - 2 * _GAP) / _CHARACTER))
        size = {
            "width": f"{width:.0f}",
            "height": f"{height + 2 * _GAP + _LINE * len(remarks):.0f}",
        }
        svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")
        svg.attrib |= {"class": "eshkol-graph", "viewBox": f"0 0 {' '.join(size.values())}"}
        svg.set("style", f"max-width: max(100%, {_LEAST_SCALE * width:.0f}px); height: auto")
        _add(svg, "title", f"The graph of {self._flow.root.name}")
        _add(svg, "style", _STYLE)
        arrow = _add(svg, "marker", id="eshkol-arrow", orient="auto", overflow="visible")
        _add(arrow, "path", d="M0 0l-6 3v-6z", fill="#6b7686")
        _add(svg, "rect", fill="white", **size)
        for group, (x, y) in zip(groups, corners, strict=True):
            group.set("transform", f"translate({x + _GAP:.1f} {y + _GAP:.1f})")
            svg.append(group)
        for row, text in enumerate(remarks, 1):
            _add(svg, "text", text, class_="remark", x=_GAP, y=height + _GAP + _LINE * row - 2)
        return svg

    def _remarks(self) -> list[str]:
        sizes = ", ".join(f"{short} is {name}" for name, short in self._short.items())
        remarks = self._flow.remarks if self._looks.costs else []
        return [f"Sizes: {sizes}.", *remarks] if sizes else remarks

    def _panel(self, panel: Panel) -> tuple[Element, Point]:
        labels = {box: self._labels(box) for box in panel.boxes.values()}
        sizes = {
            box: (_CHARACTER * max(map(len, lines.values())) + 14, _LINE * len(lines) + 6.0)
            for box, lines in labels.items()
        }
        (inner, height), centres, curves = laid_out(sizes, panel.edges)
        heading = shortened(panel.name, _LONGEST_LABEL)
        if len(panel.calls) > 1:
            heading += f", called {len(panel.calls)} times"
        width = max(inner, _CHARACTER * len(heading)) + 2 * _PADDING
        height += _HEADING + 2 * _PADDING
        group = Element("g", {"class": "panel"})
        _add(group, "rect", width=width, height=height, rx=6)
        _add(group, "text", heading, class_="heading", x=_PADDING, y=_PADDING + 10)
        shift = f"translate({(width - inner) / 2:.1f} {_HEADING + _PADDING})"
        body = _add(group, "g", transform=shift)
        for start, *rest in ([f"{x:.1f},{y:.1f}" for x, y in curve] for curve in curves):
            _add(body, "path", class_="edge", d=f"M{start}C{' '.join(rest)}")
        for box, lines in labels.items():
            self._box(body, box, lines, centres[box], sizes[box])
        return group, (width, height)

    def _share(self, box: Box) -> float:
        return self._flow.shares.get(box.span, 0) if self._looks.costs and box.span else 0

    def _labels(self, box: Box) -> dict[str, str]:
        """Return the lines of a box, by their classes."""
        name = shortened(f"{box.name} {box.weights_label}", _LONGEST_LABEL)
        if (repeats := box.repeats) not in ([], [1]):
            counts = dict.fromkeys(map(str, (repeats[0], repeats[-1])))
            name += " \N{MULTIPLICATION SIGN}" + " to ".join(counts)
        if (share := self._share(box)) >= 0.01:
            name += f" · {share:.0%}"
        first, *others = dict.fromkeys(map(self._type, box.types.values())) or [""]
        type_ = shortened(first, _LONGEST_LABEL) + (", …" if others else "")
        return {"name": name} | ({"type": type_} if type_ else {})

    def _type(self, type_: str) -> str:
        type_ = _SIZE_NAME.sub(lambda name: self._short.get(name[0], name[0]), type_)
        type_ = type_ if self._looks.dtypes else re.sub(r"\w+ (?=\[)", "", type_)
        return type_ if self._looks.shapes else re.sub(r" ?\[.*?\]", "", type_)

    def _box(self, body: Element, box: Box, lines: dict[str, str], at: Point, size: Point) -> None:
        address = box.span and self._looks.link(box.span)
        heat = [name for name, least in _HEAT.items() if self._share(box) >= least][:1]
        parent = _add(body, "a", href=address) if address else body
        group = _add(parent, "g", class_=" ".join(["box", box.kind, *heat]))
        source = [f"line {box.span.line}: {shortened(box.span.text, 200)}"] if box.span else []
        types = dict.fromkeys(box.types.values() if self._looks.shapes else ())
        _add(group, "title", "\n".join([box.name, *source, *types, *box.weights]))
        (x, y), (width, height) = at, size
        corner = 12 if box.kind in ("input", "output") else 3
        top = y - height / 2
        _add(group, "rect", x=x - width / 2, y=top, width=width, height=height, rx=corner)
        for row, (role, text) in enumerate(lines.items(), 1):
            _add(group, "text", text, class_=role, x=x, y=top + _LINE * row)
